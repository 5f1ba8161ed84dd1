//! An export on disk: parts in the format of `dump`, and a manifest that is written last. A part is
//! only ever used after its length, checksum and lines have been checked against the manifest.

use std::{
    fs,
    io::{self, Write as _},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{
    durable,
    placement::{PointRange, RingVersion, any_overlap, coalesce},
    protocol::{self, batch::Write, line},
};

const FORMAT: u32 = 1;
const MANIFEST: &str = "manifest.json";
const MAX_FILE_BYTES: u64 = 256 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Part {
    pub file: String,
    pub rows: u64,
    pub bytes: u64,
    pub sha256: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub format: u32,
    pub ring: String,
    pub ring_version: RingVersion,
    pub ranges: Vec<PointRange>,
    /// In all, so that a part cannot go missing from the list unnoticed.
    pub rows: u64,
    pub parts: Vec<Part>,
}

impl Manifest {
    pub fn new(ring: &str, ring_version: RingVersion, ranges: &[PointRange], parts: Vec<Part>) -> Self {
        Self {
            format: FORMAT,
            ring: ring.into(),
            ring_version,
            ranges: ranges.to_vec(),
            rows: parts.iter().map(|part| part.rows).sum(),
            parts,
        }
    }

    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let damaged = |error| format!("{MANIFEST} is damaged: {error}");
        match serde_json::from_slice::<Versioned>(bytes).map_err(damaged)?.format {
            FORMAT => {}
            other => return Err(format!("it has format {other}, and this release reads format {FORMAT}")),
        }
        let manifest: Self = serde_json::from_slice(bytes).map_err(damaged)?;
        manifest.parts.iter().try_for_each(|part| protocol::check_name("file", &part.file))?;
        if manifest.parts.iter().try_fold(0u64, |rows, part| rows.checked_add(part.rows)) != Some(manifest.rows) {
            return Err(format!("the parts in {MANIFEST} do not add up to its {} rows", manifest.rows));
        }
        Ok(Self { ranges: coalesce(manifest.ranges), ..manifest })
    }
}

pub(crate) struct Archive(pub PathBuf);

fn read(file: &Path) -> io::Result<Vec<u8>> {
    if fs::metadata(file)?.len() > MAX_FILE_BYTES {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    fs::read(file)
}

impl Archive {
    fn put(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        durable::replace(&self.0.join(name), 0o640, |file| file.write_all(bytes))
    }

    pub fn put_part(&self, file: String, lines: &[u8], rows: u64) -> io::Result<Part> {
        self.put(&file, lines).map(|()| Part {
            file,
            rows,
            bytes: lines.len() as u64,
            sha256: hex::encode(Sha256::digest(lines)),
        })
    }

    pub fn put_manifest(&self, manifest: &Manifest) -> io::Result<()> {
        if let Some(part) = manifest.parts.iter().find(|part| !self.0.join(&part.file).exists()) {
            return Err(io::Error::other(format!(
                "{} is not there; every manager needs the same --export-dir",
                part.file
            )));
        }
        self.put(MANIFEST, &serde_json::to_vec_pretty(manifest)?)
    }

    /// Removes what an unfinished export wrote, and nothing else.
    pub fn discard(&self, parts: &[Part]) {
        parts.iter().for_each(|part| _ = fs::remove_file(self.0.join(&part.file)));
        _ = fs::remove_dir(&self.0);
    }

    pub fn manifest(&self) -> Result<Manifest, String> {
        Manifest::parse(&read(&self.0.join(MANIFEST)).map_err(|error| format!("cannot read its {MANIFEST}: {error}"))?)
    }

    pub fn rows(&self, manifest: &Manifest, part: &Part) -> Result<Vec<Write>, String> {
        let (file, bytes) = (
            &part.file,
            read(&self.0.join(&part.file)).map_err(|error| format!("cannot read {}: {error}", part.file))?,
        );
        if bytes.len() as u64 != part.bytes || hex::encode(Sha256::digest(&bytes)) != part.sha256 {
            return Err(format!(
                "{file} is damaged or cut short: its {} bytes do not have the checksum in {MANIFEST}",
                bytes.len()
            ));
        }
        let parse = |(text, number): (&[u8], u64)| {
            line::parse(text).map_err(|problem| format!("{file}, line {number}: {problem}"))
        };
        let rows = bytes.split_inclusive(|byte| *byte == b'\n').zip(1..).map(parse).collect::<Result<Vec<_>, _>>()?;
        let inside =
            |row: &Write| any_overlap(&[PointRange { start: row.key.point(), end: row.key.point() }], &manifest.ranges);
        if rows.len() as u64 != part.rows || !rows.iter().all(inside) {
            return Err(format!("{file} does not hold the rows that {MANIFEST} says"));
        }
        Ok(rows)
    }
}
