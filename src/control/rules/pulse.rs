//! What control remembers of one database's pulse, and how a look changes that. This is pure.

use std::{ops::RangeInclusive, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::watch::Reading;
use crate::protocol::pulse::{ExpectedPulse, Lineage, Pulse, ShownPulse};

/// Fewer failures in a row are not worth a person's time.
const FAILURES_TO_REPORT: u32 = 3;

/// It is stored as JSON, so a field may be added but never changed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PulseRecord {
    pub acknowledged: Pulse,
    /// Committed here, and perhaps on the shard already.
    pub next: Option<Pulse>,
    /// Where the database was when it last acknowledged one.
    pub lineage: Option<Lineage>,
    /// The last time that it went back and served on.
    pub rewind: Option<Rewind>,
    /// It was silent when this control took over, and gets no command until it has been seen.
    pub unseen: bool,
    /// It has just become a member, and may still have the pulse of an earlier stay in some ring.
    pub is_new: bool,
    /// How many advances have failed in a row, and why.
    pub failing: Option<(u32, String)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rewind {
    pub lost: RangeInclusive<u64>,
    /// The last pulse that survived, if any did.
    pub from: Option<Timestamp>,
    /// When it was noticed.
    pub to: Timestamp,
    /// The time that the lost pulses covered.
    pub span_ms: u64,
}

impl std::fmt::Display for Rewind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let since = self.from.map_or_else(|| "before".to_owned(), |from| format!("between {from:.0} and"));
        write!(
            f,
            "its database went back by about {} s, as in an asynchronous failover, and serves on; writes that it \
             acknowledged {since} {:.0} may be lost",
            self.span_ms.div_ceil(1000),
            self.to + Duration::from_secs(1),
        )
    }
}

impl PulseRecord {
    pub fn expected(&self, max_rewind: Duration) -> ExpectedPulse {
        ExpectedPulse {
            acknowledged: self.acknowledged,
            max_rewind_ms: max_rewind.as_millis() as u64,
            lost: self.rewind.as_ref().map(|rewind| rewind.lost.clone()),
        }
    }

    /// A pulse that may have reached the shard is sent again until it has been acknowledged.
    pub fn prepared(&self, now: Timestamp, nonce: u64) -> Self {
        Self {
            next: self.next.or((!self.unseen && !self.is_new).then(|| self.acknowledged.next(now, nonce))),
            ..self.clone()
        }
    }

    /// Whether some other control made this pulse. The record must have been read after the look.
    pub fn is_foreign(&self, shown: &Pulse) -> bool {
        !self.is_new
            && shown.number >= self.acknowledged.number
            && *shown != self.acknowledged
            && Some(*shown) != self.next
    }

    /// The record after a look at its database.
    pub fn after(&self, shown: &ShownPulse, now: Timestamp) -> Self {
        if self.is_new {
            return Self { acknowledged: shown.latest, lineage: Some(shown.lineage.clone()), ..Self::default() };
        }
        if self.is_foreign(&shown.latest) {
            return self.clone();
        }
        if Some(shown.latest) != self.next {
            // The first failure is the cause: behind a commit that hangs, later ones only meet its lock.
            let failing = shown.error.clone().map(|why| self.failing.clone().unwrap_or((0, why)));
            let failing = failing.map(|(count, why)| ((count + 1).min(FAILURES_TO_REPORT), why));
            return Self { unseen: false, failing, ..self.clone() };
        }
        let survivor = shown.previous;
        let rewind = self.expected(Duration::MAX).rewind(&survivor).map(|span| Rewind {
            lost: survivor.number + 1..=self.acknowledged.number,
            from: (survivor.number > 0).then_some(survivor.at),
            to: now,
            span_ms: span.as_millis() as u64,
        });
        Self {
            acknowledged: shown.latest,
            lineage: Some(shown.lineage.clone()),
            rewind: rewind.or_else(|| self.rewind.clone()),
            ..Self::default()
        }
    }

    /// The record of a control that takes over, given what the database showed if it answered. One
    /// that is behind the record still counts as having gone back.
    pub fn taken_over(&self, reading: Reading) -> Self {
        match reading {
            Reading::Pulse(shown) if self.is_foreign(&shown) => Self { acknowledged: shown, ..Self::default() },
            _ => Self { unseen: reading == Reading::Silent, ..self.clone() },
        }
    }

    /// Why its database takes no pulse, once that has lasted.
    pub fn failure(&self) -> Option<&str> {
        self.failing.as_ref().filter(|(count, _)| *count >= FAILURES_TO_REPORT).map(|(_, why)| &**why)
    }
}
