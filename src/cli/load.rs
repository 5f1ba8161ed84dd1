//! Streams JSON Lines into the shards. A bad line is reported by its number, and the rest are loaded.

use std::io::{BufRead, BufReader, Read};

use anyhow::{Context, Result, bail, ensure};
use indicatif::ProgressBar;
use itertools::Itertools;
use serde_json::json;
use tokio::sync::mpsc;

use super::{
    direct::{Retry, store_ring},
    output::{self, count, note},
    session::{Session, open},
};
use crate::{
    client::{
        bulk::{self, CHUNK_BYTES},
        retry,
    },
    placement::Ring,
    protocol::{
        batch::{Outcome, Refusal, Write},
        line, text,
    },
};

/// Room for the largest document with every byte escaped.
const MAX_LINE_BYTES: u64 = 8 << 20;
const BATCH_LINES: usize = 4000;

type Batch = Vec<(u64, Write)>;

/// Gives the number of bad lines.
fn read(input: impl Read, bar: &ProgressBar, batches: &mpsc::Sender<Batch>) -> Result<u64> {
    let mut input = text::reader(BufReader::with_capacity(1 << 16, bar.wrap_read(input)))?;
    let mut text = vec![];
    let mut batch = vec![];
    let mut bytes = 0;
    let mut bad = 0;
    for number in 1u64.. {
        text.clear();
        let length = input.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut text)? as u64;
        let parsed = if length == MAX_LINE_BYTES && !text.ends_with(b"\n") {
            input.skip_until(b'\n').map(|_| Some(Err("it is longer than the limit of 8 MiB".into())))?
        } else {
            // Files that were joined end to end may each have had a mark.
            let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text).trim_ascii();
            (!text.is_empty()).then(|| line::parse(text))
        };
        match parsed {
            Some(Ok(write)) => {
                bytes += write.bytes();
                batch.push((number, write));
            }
            Some(Err(problem)) => {
                bar.suspend(|| note(format_args!("line {number}: {problem}")));
                bad += 1;
            }
            None => {}
        }
        if length == 0 || batch.len() == BATCH_LINES || bytes >= CHUNK_BYTES {
            bytes = 0;
            if batches.blocking_send(std::mem::take(&mut batch)).is_err() || length == 0 {
                break;
            }
        }
    }
    Ok(bad)
}

/// Gives the lines that their vnodes will not take.
async fn write(session: &Session, ring: &mut Ring, batch: Batch) -> Result<Vec<(u64, Refusal)>> {
    // Only a key's last line counts, so sending a refused line again cannot undo a later one.
    let (mut numbers, mut writes): (Vec<_>, Vec<_>) =
        batch.into_iter().rev().unique_by(|(_, write)| write.key.clone()).unzip();
    let mut refused = vec![];
    let mut attempts = Retry::start();
    while !writes.is_empty() {
        let outcomes = bulk::write(&session.clients, ring, &writes, None).await;
        let mut again = vec![];
        for ((number, write), outcome) in numbers.into_iter().zip(writes).zip(outcomes) {
            let pnode = || ring.locate(&write.key).pnode.name();
            match outcome {
                Outcome::Refused(refusal @ (Refusal::ReadOnly(_) | Refusal::Disabled(_)))
                    if !retry::is_transient(&refusal, ring.version()) =>
                {
                    refused.push((number, refusal))
                }
                Outcome::Refused(refusal) if !attempts.has_time() || refusal == Refusal::Quarantined => {
                    bail!("pnode {}: {refusal}", pnode())
                }
                Outcome::Refused(_) => again.push((number, write)),
                Outcome::Unknown(why) => bail!("pnode {}: {why}", pnode()),
                Outcome::TimedOut => bail!("pnode {} did not answer", pnode()),
                _ => {}
            }
        }
        (numbers, writes) = again.into_iter().unzip();
        if !writes.is_empty() {
            attempts.wait(session, ring).await;
        }
    }
    refused.sort_by_key(|(number, _)| *number);
    Ok(refused)
}

pub(super) async fn run(session: &Session, file: &str) -> Result<()> {
    let input = open(file)?;
    let mut ring = store_ring(session).await?;
    let bar = output::progress_bar();
    bar.set_length(
        std::fs::metadata(file).ok().map(|found| found.len()).filter(|length| *length > 0).unwrap_or(u64::MAX),
    );
    let (sender, mut batches) = mpsc::channel(2);
    let reader_bar = bar.clone();
    let reading = tokio::task::spawn_blocking(move || read(input, &reader_bar, &sender));

    let mut loaded = 0;
    let mut refused = 0;
    while let Some(batch) = batches.recv().await {
        let first = batch.first().map_or(0, |(number, _)| *number);
        let lines = batch.len() as u64;
        let left_out = write(session, &mut ring, batch).await.with_context(|| {
            format!("stopped: lines from {first} on may not be loaded, and loading them again is safe")
        })?;
        left_out.iter().for_each(|(number, refusal)| bar.suspend(|| note(format_args!("line {number}: {refusal}"))));
        (loaded, refused) = (loaded + lines - left_out.len() as u64, refused + left_out.len() as u64);
        bar.set_message(format!("{} objects", count(loaded)));
    }
    let failed = refused + reading.await?.with_context(|| format!("cannot read {file}"))?;
    bar.finish_and_clear();
    session.show(&json!({"loaded": loaded, "failed": failed}), |_| {
        output::line(format_args!("loaded {} objects", count(loaded)))
    })?;
    ensure!(failed == 0, "{} lines were not loaded", count(failed));
    Ok(())
}
