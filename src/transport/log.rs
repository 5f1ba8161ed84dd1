//! Writes the log so that a reader that stops cannot stop the process. Lines wait in memory, and
//! past a limit they are dropped and counted.

use std::{
    fs::File,
    io::{self, Write},
    os::fd::AsFd,
    sync::OnceLock,
    time::Duration,
};

use jiff::Timestamp;
use parking_lot::{Condvar, Mutex};

use crate::protocol::status::TaskStatus;

const MAX_WAITING_BYTES: usize = 1 << 20;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

static LOG: OnceLock<Log> = OnceLock::new();

#[derive(Default)]
struct Backlog {
    lines: Vec<u8>,
    is_being_written: bool,
    dropped: u64,
    /// The first drop since the log last caught up.
    dropping_since: Option<Timestamp>,
}

impl Backlog {
    fn count_dropped(&mut self, lines: &[u8]) {
        self.dropped += lines.iter().filter(|byte| **byte == b'\n').count() as u64;
        self.dropping_since.get_or_insert_with(Timestamp::now);
    }
}

pub(crate) struct Log {
    output: File,
    /// A file has no reader to wait for, and writing it at once loses nothing in a crash.
    is_file: bool,
    backlog: Mutex<Backlog>,
    changed: Condvar,
}

/// Takes over standard error.
pub(crate) fn start() -> io::Result<&'static Log> {
    let output = File::from(io::stderr().as_fd().try_clone_to_owned()?);
    let is_file = output.metadata()?.is_file();
    let log = LOG.get_or_init(|| Log { output, is_file, backlog: Mutex::default(), changed: Condvar::new() });
    if !is_file {
        std::thread::Builder::new().name("log".into()).spawn(|| log.keep_writing())?;
    }
    Ok(log)
}

impl Log {
    fn put(&self, lines: &[u8]) {
        let written = (&self.output).write_all(lines);
        let mut backlog = self.backlog.lock();
        if written.is_err() {
            return backlog.count_dropped(lines);
        }
        if backlog.lines.is_empty() && backlog.dropping_since.take().is_some() {
            let dropped = backlog.dropped;
            drop(backlog);
            // From another thread, since this one may be inside the logger.
            _ = std::thread::Builder::new().spawn(move || tracing::warn!("the log has dropped {dropped} lines in all"));
        }
    }

    fn keep_writing(&self) {
        loop {
            let mut backlog = self.backlog.lock();
            backlog.is_being_written = false;
            self.changed.notify_all();
            self.changed.wait_while(&mut backlog, |backlog| backlog.lines.is_empty());
            backlog.is_being_written = true;
            let lines = std::mem::take(&mut backlog.lines);
            drop(backlog);
            // A line at a time, since a pipe keeps only small writes whole among those of other processes.
            lines.split_inclusive(|byte| *byte == b'\n').for_each(|line| self.put(line));
        }
    }
}

impl Write for &Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if self.is_file {
            self.put(line);
            return Ok(line.len());
        }
        let mut backlog = self.backlog.lock();
        if backlog.lines.len() < MAX_WAITING_BYTES {
            backlog.lines.extend_from_slice(line);
            self.changed.notify_all();
        } else {
            backlog.count_dropped(line);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Gives the last lines a moment to be written, before the process ends. Says whether they were.
pub(crate) fn finish() -> bool {
    LOG.get().is_none_or(|log| {
        let is_busy = |backlog: &mut Backlog| backlog.is_being_written || !backlog.lines.is_empty();
        !log.changed.wait_while_for(&mut log.backlog.lock(), is_busy, FLUSH_TIMEOUT).timed_out()
    })
}

pub(crate) fn dropped_lines() -> u64 {
    LOG.get().map_or(0, |log| log.backlog.lock().dropped)
}

/// The log shows among a process's tasks once it has dropped a line.
pub(super) fn status() -> Option<TaskStatus> {
    let backlog = LOG.get()?.backlog.lock();
    (backlog.dropped > 0).then(|| TaskStatus {
        name: "write_log".into(),
        failing: backlog.dropping_since.is_some(),
        failing_since: backlog.dropping_since,
        last_error: Some(format!(
            "{} lines were dropped, because nothing took them from standard error",
            backlog.dropped
        )),
        last_error_at: backlog.dropping_since.map(|_| Timestamp::now()),
        ..TaskStatus::default()
    })
}
