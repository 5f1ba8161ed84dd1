//! An operation's pace, and what it shows of its progress.

use std::{collections::BTreeMap, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::protocol::operation::{Phase, Progress};

const DEFAULT_ROWS_PER_SECOND: u32 = 5000;
const MAX_CHUNK_ROWS: u32 = 4000;

pub struct Pace {
    /// 0 is no limit.
    rows_per_second: u32,
    paid_until: Mutex<Instant>,
}

impl Pace {
    pub fn new(rows_per_second: Option<u32>) -> Self {
        Self {
            rows_per_second: rows_per_second.unwrap_or(DEFAULT_ROWS_PER_SECOND),
            paid_until: Mutex::new(Instant::now()),
        }
    }

    /// Small chunks keep a paced copy from being felt as bursts.
    pub fn chunk_rows(&self) -> u32 {
        if self.rows_per_second == 0 {
            MAX_CHUNK_ROWS
        } else {
            (self.rows_per_second / 100).clamp(self.rows_per_second.min(10), MAX_CHUNK_ROWS)
        }
    }

    pub async fn spend(&self, rows: u32) {
        if self.rows_per_second == 0 {
            return;
        }
        let until = {
            // The time that the work itself took counts, but idle time earns no burst.
            let mut paid_until = self.paid_until.lock();
            let cost = Duration::from_secs_f64(f64::from(rows) / f64::from(self.rows_per_second));
            *paid_until = (*paid_until + cost).max(Instant::now());
            *paid_until
        };
        tokio::time::sleep_until(until).await;
    }
}

struct Reading {
    progress: Progress,
    detail: String,
    /// How many moves' worth of each leg of the wave is behind it.
    legs: BTreeMap<usize, f64>,
}

pub struct Meter {
    reading: Mutex<Reading>,
    /// Rates are measured from here.
    start: (Instant, Progress),
}

impl Meter {
    pub fn new(progress: Progress, detail: String) -> Self {
        Self {
            start: (Instant::now(), progress.clone()),
            reading: Mutex::new(Reading { progress, detail, legs: BTreeMap::new() }),
        }
    }

    pub fn say(&self, detail: impl Into<String>) {
        self.reading.lock().detail = detail.into().replace('\0', "");
    }

    pub fn detail(&self) -> String {
        self.reading.lock().detail.clone()
    }

    pub fn enter(&self, phase: Option<Phase>, detail: &str) {
        self.reading.lock().progress.phase = phase;
        self.say(detail);
    }

    pub fn set_moves(&self, done: u64, total: u64) {
        let progress = &mut self.reading.lock().progress;
        (progress.moves_done, progress.moves_total) = (done, total);
    }

    pub fn leg_reached(&self, leg: usize, moves: f64) {
        self.reading.lock().legs.insert(leg, moves);
    }

    pub fn end_wave(&self, moves_done: u64) {
        let mut reading = self.reading.lock();
        reading.legs.clear();
        (reading.progress.moves_done, reading.progress.phase) = (reading.progress.moves_done + moves_done, None);
    }

    pub fn add_rows(&self, rows: u64) {
        self.reading.lock().progress.rows_copied += rows;
    }

    /// For work that is not moves.
    pub fn set_fraction(&self, fraction: f64) {
        self.reading.lock().progress.fraction = fraction;
    }

    pub fn progress(&self) -> Progress {
        let reading = self.reading.lock();
        let (since, first) = &self.start;
        let mut now = reading.progress.clone();
        if now.moves_total > 0 {
            now.fraction =
                ((now.moves_done as f64 + reading.legs.values().sum::<f64>()) / now.moves_total as f64).min(1.0);
        }
        let seconds = since.elapsed().as_secs_f64().max(0.1);
        let gained = now.fraction - first.fraction;
        now.rows_per_second = (now.rows_copied.saturating_sub(first.rows_copied) as f64 / seconds) as u64;
        now.eta_seconds = (gained > 0.0).then(|| (seconds * (1.0 - now.fraction) / gained).ceil() as u64);
        now
    }
}
