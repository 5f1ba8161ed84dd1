//! What has gone wrong with this proxy's requests, by pnode. Control shows it, since its own way to a pnode may be fine.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use crate::protocol::finding::PnodeFailure;

/// Attempts that fail for less than this are a restart or a failover, which held requests ride out.
const BRIEF: Duration = Duration::from_secs(2);
/// A streak ends after this long with no new failure.
const QUIET: Duration = Duration::from_secs(5);
const REMEMBERED_FOR: Duration = Duration::from_secs(10);

/// Failures with no success between them.
struct Streak {
    since: Instant,
    last: Instant,
    cause: String,
}

impl Streak {
    fn extend(streak: &mut Option<Self>, began: Instant, now: Instant, cause: &str) {
        let since = streak.as_ref().filter(|streak| now - streak.last < QUIET).map_or(began, |streak| streak.since);
        *streak = Some(Self { since, last: now, cause: cause.into() });
    }

    fn lasting(streak: &Option<Self>, now: Instant) -> Option<&str> {
        streak.as_ref().filter(|it| it.last - it.since >= BRIEF && now - it.last < QUIET).map(|it| &*it.cause)
    }
}

#[derive(Default)]
struct Record {
    /// Of reads, and of writes.
    attempts: [Option<Streak>; 2],
    probes: Option<Streak>,
    failed_request: Option<(Instant, String)>,
    /// When a request was last found to have waited long for a user's server, which may only be slow.
    stalled_at: Option<Instant>,
}

impl Record {
    fn is_recent(&self, now: Instant) -> bool {
        let streaks = self.attempts.iter().chain([&self.probes]).flatten().map(|streak| streak.last);
        streaks
            .chain(self.stalled_at)
            .chain(self.failed_request.as_ref().map(|(at, _)| *at))
            .any(|at| now - at < REMEMBERED_FOR)
    }

    fn report(&self, pnode: &str, now: Instant) -> Option<PnodeFailure> {
        let unreachable = Streak::lasting(&self.probes, now);
        let [reads, writes] = self.attempts.each_ref().map(|streak| unreachable.or(Streak::lasting(streak, now)));
        let lately = self.failed_request.as_ref().filter(|(at, _)| now - *at < REMEMBERED_FOR).map(|(_, why)| &**why);
        let cause = reads.or(writes).or(lately)?.into();
        Some(PnodeFailure { pnode: pnode.into(), cause, reads: reads.is_some(), writes: writes.is_some() })
    }
}

#[derive(Default)]
pub struct Failures {
    /// Spares each success the lock, while all is well.
    any: AtomicBool,
    records: Mutex<BTreeMap<String, Record>>,
}

impl Failures {
    fn update(&self, pnode: &str, change: impl FnOnce(&mut Record)) {
        let mut records = self.records.lock();
        change(records.entry(pnode.into()).or_default());
        self.any.store(true, Relaxed);
    }

    /// The request may yet be sent again. `began` is when it was first sent.
    pub fn attempt_failed(&self, pnode: &str, writes: bool, began: Instant, cause: &str) {
        self.update(pnode, |record| {
            Streak::extend(&mut record.attempts[usize::from(writes)], began, Instant::now(), cause)
        });
    }

    /// A client has had an error.
    pub fn request_failed(&self, pnode: &str, cause: &str) {
        self.update(pnode, |record| record.failed_request = Some((Instant::now(), cause.into())));
    }

    pub fn stalled(&self, pnode: &str) {
        self.update(pnode, |record| record.stalled_at = Some(Instant::now()));
    }

    /// A failure after which the request is not sent again.
    pub fn failed(&self, pnode: &str, writes: bool, began: Instant, cause: &str) {
        self.attempt_failed(pnode, writes, began, cause);
        self.request_failed(pnode, cause);
    }

    pub fn succeeded(&self, pnode: &str, writes: bool) {
        if self.any.load(Relaxed)
            && let Some(record) = self.records.lock().get_mut(pnode)
        {
            (record.attempts[usize::from(writes)], record.probes) = (None, None);
        }
    }

    /// A probe that succeeds says nothing of requests, unless they failed for the reason that probes did.
    pub fn probed(&self, pnode: &str, began: Instant, failure: Option<&str>) {
        self.update(pnode, |record| match failure {
            Some(cause) => Streak::extend(&mut record.probes, began, Instant::now(), cause),
            None if record.probes.take().is_some() => (record.attempts, record.stalled_at) = ([None, None], None),
            None => record.stalled_at = None,
        });
    }

    /// The pnodes that have failed lately, and whether each has stalled. The others are forgotten.
    pub fn suspects(&self) -> Vec<(String, bool)> {
        let mut records = self.records.lock();
        records.retain(|_, record| record.is_recent(Instant::now()));
        self.any.store(!records.is_empty(), Relaxed);
        records.iter().map(|(pnode, record)| (pnode.clone(), record.stalled_at.is_some())).collect()
    }

    pub fn report(&self, now: Instant) -> Vec<PnodeFailure> {
        self.records.lock().iter().filter_map(|(pnode, record)| record.report(pnode, now)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_is_reported_once_it_has_lasted_or_reached_a_client() {
        let failures = Failures::default();
        let shown = |later| {
            let report = failures.report(Instant::now() + later);
            report.first().map(|failure| (failure.reads, failure.writes))
        };
        failures.attempt_failed("a", false, Instant::now() - BRIEF / 4, "brief");
        assert_eq!(shown(Duration::ZERO), None);
        failures.attempt_failed("a", true, Instant::now() - BRIEF, "long");
        failures.request_failed("a", "long");
        failures.probed("a", Instant::now(), None);
        assert_eq!(
            [Duration::ZERO, QUIET, REMEMBERED_FOR].map(shown),
            [Some((false, true)), Some((false, false)), None]
        );
        failures.probed("a", Instant::now() - BRIEF, Some("down"));
        assert_eq!(shown(Duration::ZERO), Some((true, true)));
        failures.probed("a", Instant::now(), None);
        assert_eq!(shown(Duration::ZERO), Some((false, false)));
    }
}
