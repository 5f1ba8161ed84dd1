//! Export and import. Each holds its claim from start to end, so nothing moves or changes state
//! under it.

use std::io;

use tokio::task::block_in_place;

use super::{
    job::Job,
    ranges::{enforce_mode, record_mode},
};
use crate::{
    client::bulk::{self, CHUNK_BYTES},
    control::rules::{
        fault::{Fault, Stop},
        manifest::Manifest,
        operation::{Memo, Order, Stage},
        transitions::{check_transition, widened},
    },
    placement::{Mode, Point, PointRange, Ring, RingVersion, transitions::Condition},
    protocol::{
        batch::{Outcome, Write},
        line,
        operation::HoldCode,
    },
};

const PART_BYTES: usize = 16 << 20;

/// What is left of the ranges from `cursor` on.
fn rest(ranges: &[PointRange], cursor: Option<Point>) -> Option<PointRange> {
    let from = PointRange { start: cursor?, end: Point::MAX };
    ranges.iter().find_map(|range| range.intersect(from))
}

fn disk_fault(error: io::Error) -> Fault {
    Fault::grave(
        if error.kind() == io::ErrorKind::StorageFull { HoldCode::DiskFull } else { HoldCode::BadExport },
        format!("cannot write the export: {error}"),
    )
}

pub async fn export(job: &Job, name: &str, ranges: &[PointRange]) -> Result<String, Stop> {
    let archive = job.control.archive(name)?;
    if job.order == Some(Order::Cancel) {
        archive.discard(&job.memo().parts);
    }
    job.heed()?;
    if job.memo().stage == Stage::Fresh {
        let ring = job.claim_for(|ring| widened(ring, ranges)).await?;
        check_transition(&ring, ranges, Condition::Exporting)?;
        job.save(Memo {
            stage: Stage::Begun,
            version: ring.version(),
            keeps_claim: true,
            cursor: Some(Point::MIN),
            ..job.memo()
        })
        .await?;
    }
    job.meter.say(format!("exporting to {name}"));
    let mut memo = job.memo();
    while rest(ranges, memo.cursor).is_some() {
        let (mut lines, mut rows) = (vec![], 0);
        while let Some(range) = rest(ranges, memo.cursor).filter(|_| lines.len() < PART_BYTES) {
            let chunk =
                bulk::scan(&job.control.directory, &*job.ring().await?, range, job.pace.chunk_rows().saturating_mul(4))
                    .await?;
            chunk.rows.iter().for_each(|row| line::write(row, &mut lines));
            (memo.cursor, rows) = (chunk.next.or(range.end.next()), rows + chunk.rows.len() as u64);
            let behind =
                ranges.iter().filter_map(|whole| whole.before(range.start)).map(PointRange::share).sum::<f64>();
            job.meter.set_fraction(behind / ranges.iter().map(|range| range.share()).sum::<f64>());
            job.pace.spend(chunk.rows.len() as u32 / 4).await;
        }
        // The epoch keeps a manager that was replaced from overwriting its successor's file.
        let file = format!("part-{:06}-{}.jsonl", memo.parts.len() + 1, job.record().shown.epoch);
        memo.parts.push(block_in_place(|| archive.put_part(file, &lines, rows)).map_err(disk_fault)?);
        job.meter.add_rows(rows);
        job.save(memo.clone()).await?;
    }
    let manifest = Manifest::new(&job.ring_name, memo.version, ranges, memo.parts);
    block_in_place(|| archive.put_manifest(&manifest)).map_err(disk_fault)?;
    Ok(format!("exported {} objects to {}", manifest.rows, archive.0.display()))
}

/// Writes rows that apply only while their fences are at `version`, at the operation's pace.
pub async fn fill(job: &Job, ring: &Ring, version: RingVersion, mut rows: &[Write]) -> Result<(), Fault> {
    while !rows.is_empty() {
        let sizes = rows
            .iter()
            .take(job.pace.chunk_rows() as usize)
            .scan(0, |bytes, row| Some(std::mem::replace(bytes, *bytes + row.bytes())));
        let chunk;
        (chunk, rows) = rows.split_at(sizes.take_while(|bytes| *bytes < CHUNK_BYTES).count());
        for (row, outcome) in chunk.iter().zip(bulk::write(&job.control.directory, ring, chunk, Some(version)).await) {
            let why = match outcome {
                Outcome::Refused(refusal) => refusal.to_string(),
                Outcome::Unknown(why) => why,
                Outcome::TimedOut => "it did not answer".into(),
                _ => continue,
            };
            return Err(Fault::passing(format!("pnode {}: {why}", ring.locate(&row.key).pnode.name)));
        }
        job.meter.add_rows(chunk.len() as u64);
        job.pace.spend(chunk.len() as u32).await;
    }
    Ok(())
}

pub async fn import(job: &Job, name: &str) -> Result<String, Stop> {
    let archive = job.control.archive(name)?;
    let bad = |problem| Fault::grave(HoldCode::BadExport, format!("export {name}: {problem}"));
    if job.memo().stage == Stage::Fresh {
        job.heed()?;
        job.meter.say(format!("checking export {name}"));
        let manifest = archive.manifest().map_err(bad)?;
        for part in &manifest.parts {
            block_in_place(|| archive.rows(&manifest, part)).map_err(bad)?;
            tokio::task::yield_now().await;
        }
        let ring = job.claim_for(|ring| widened(ring, &manifest.ranges)).await?;
        let ranges = widened(&ring, &manifest.ranges);
        check_transition(&ring, &ranges, Condition::Importing)?;
        job.remember(Memo { ranges: ranges.clone(), ..job.memo() });
        record_mode(job, &ranges, Mode::Writable, Stage::Begun, &format!("importing {name}")).await?;
    }
    let ranges = job.memo().ranges;
    if job.memo().stage == Stage::Begun {
        if job.order != Some(Order::Cancel) {
            job.heed()?;
            job.meter.say(format!("importing {name}"));
            enforce_mode(job, &ranges).await?;
            let manifest = archive.manifest().map_err(bad)?;
            for (at, part) in manifest.parts.iter().enumerate().skip(job.memo().parts_loaded) {
                let rows = block_in_place(|| archive.rows(&manifest, part)).map_err(bad)?;
                fill(job, &*job.ring().await?, job.memo().version, &rows).await?;
                job.meter.set_fraction((at + 1) as f64 / manifest.parts.len() as f64);
                job.save(Memo { parts_loaded: at + 1, ..job.memo() }).await?;
            }
        }
        // A new version on the fences shuts out any of our writes that is still on its way.
        record_mode(job, &ranges, Mode::Writable, Stage::Closing, &format!("the import of {name} has ended")).await?;
    }
    enforce_mode(job, &ranges).await?;
    if job.order == Some(Order::Cancel) {
        return Err(Stop::Cancelled);
    }
    Ok(format!("imported {name}"))
}
