//! What is wrong with a database, as one process has seen it. Nothing here does I/O.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use crate::protocol::finding::{FindingCode, Problem};

pub(super) const READ_ONLY: &str = "its database is read-only";
pub(super) const COMMITS_WAIT: &str =
    "its database confirms no commit, because a synchronous standby is gone or behind";

/// A commit that has waited this long for a standby stops further writes.
const LONGEST_WAIT: Duration = Duration::from_secs(2);
/// A full disk or a connection limit shows only in errors, so each counts for this long after its last.
const REMEMBERED_FOR: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Condition {
    /// Why the last check failed.
    pub unreachable: Option<String>,
    pub is_read_only: bool,
    /// Some session has turned out to be read-only since the last check.
    pub has_refused_write: bool,
    /// When a pool with no connection at all was last refused one. The others then give way.
    pub starved_at: Option<Instant>,
    /// The id of each transaction whose commit waits for a standby, and when it was first seen to.
    waiting: HashMap<String, Instant>,
    pub commits_are_blocked: bool,
    pub disk_full: Option<(Instant, String)>,
    pub connection_refused: Option<(Instant, String)>,
    pub has_unusable_certificates: bool,
}

impl Condition {
    pub fn saw_waiting(&mut self, commits: Vec<String>, now: Instant) {
        let first_seen = |commit: String| {
            let since = self.waiting.get(&commit).copied().unwrap_or(now);
            (commit, since)
        };
        self.waiting = commits.into_iter().map(first_seen).collect();
        self.commits_are_blocked = self.waiting.values().any(|since| now - *since >= LONGEST_WAIT);
    }

    pub fn problems(&self, now: Instant) -> Vec<Problem> {
        let recent = |seen: &Option<(Instant, String)>| {
            seen.as_ref().filter(|(at, _)| now - *at < REMEMBERED_FOR).map(|(_, detail)| detail.clone())
        };
        let lasting = |holds: bool, detail: &str| (holds && self.unreachable.is_none()).then(|| detail.to_owned());
        let unusable = "the certificate files for its database have changed, and are unusable";
        [
            (FindingCode::DatabaseUnreachable, self.unreachable.clone()),
            (FindingCode::CommitsBlocked, lasting(self.commits_are_blocked, COMMITS_WAIT)),
            (FindingCode::DatabaseReadOnly, lasting(self.is_read_only, READ_ONLY)),
            (FindingCode::DiskFull, recent(&self.disk_full)),
            (FindingCode::ConnectionLimit, recent(&self.connection_refused)),
            (FindingCode::CertificatesUnusable, self.has_unusable_certificates.then(|| unusable.into())),
        ]
        .into_iter()
        .filter_map(|(code, detail)| Some(Problem { code, detail: detail? }))
        .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_one_commit_that_keeps_waiting_blocks_writes() {
        let (start, mut condition) = (Instant::now(), Condition::default());
        let mut blocked_after = |second: u64, commits: &[i64]| {
            condition
                .saw_waiting(commits.iter().map(ToString::to_string).collect(), start + Duration::from_secs(second));
            condition.commits_are_blocked
        };
        assert!(!blocked_after(0, &[1]) && !blocked_after(3, &[2]) && !blocked_after(4, &[2]));
        assert!(blocked_after(5, &[2]));
        assert!(!blocked_after(6, &[]));
    }
}
