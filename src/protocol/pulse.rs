//! A copy of a database has every id that the original has, so only something that keeps changing
//! tells them apart. That is the pulse: a value that control replaces on each shard every second.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub(crate) const INTERVAL: Duration = Duration::from_secs(1);
/// A longer gap between two pulses is an outage, and counts as one interval.
const LONGEST_GAP: Duration = Duration::from_secs(5);

/// The default is what a database shows before its first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Pulse {
    pub number: u64,
    /// Tells the pulses of two controls apart.
    pub nonce: u64,
    /// How much time all pulses up to this one have covered, outages left out.
    pub covered_ms: u64,
    /// By the clock of control's database.
    pub at: Timestamp,
}

impl Pulse {
    pub fn next(&self, now: Timestamp, nonce: u64) -> Self {
        let gap = Duration::try_from(now.duration_since(self.at)).ok().filter(|gap| *gap <= LONGEST_GAP);
        let covered_ms = self.covered_ms + gap.unwrap_or(INTERVAL).as_millis() as u64;
        Self { number: self.number + 1, nonce, covered_ms, at: now }
    }
}

/// What control knows of a database's pulse.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct ExpectedPulse {
    pub acknowledged: Pulse,
    pub max_rewind_ms: u64,
    /// The pulses that the database lost when it last went back.
    pub lost: Option<std::ops::RangeInclusive<u64>>,
}

impl ExpectedPulse {
    /// How far a database that shows this pulse has gone back, if it has.
    pub fn rewind(&self, shown: &Pulse) -> Option<Duration> {
        (shown.number < self.acknowledged.number)
            .then(|| Duration::from_millis(self.acknowledged.covered_ms.saturating_sub(shown.covered_ms)))
    }

    /// A database must not serve if it has gone back too far. Nor may one that shows a pulse which
    /// the pnode has lost, since that is a second database, such as an old primary.
    pub fn rules_out(&self, shown: &Pulse) -> bool {
        self.rewind(shown).is_some_and(|span| span > Duration::from_millis(self.max_rewind_ms))
            || self.lost.as_ref().is_some_and(|lost| lost.contains(&shown.number))
    }

    /// Whether `shown` is ours to replace, and not the pulse of another control.
    pub fn may_replace(&self, shown: &Pulse) -> bool {
        *shown == self.acknowledged || (self.rewind(shown).is_some() && !self.rules_out(shown))
    }
}

/// A database's pulse, as its shard reports it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct ShownPulse {
    pub latest: Pulse,
    /// What `latest` replaced. It gives a rewind away even if the answer that first showed it was lost.
    pub previous: Pulse,
    pub lineage: Lineage,
    /// Why the pulse that came with this look could not be stored.
    pub error: Option<String>,
}

/// Where a database is. A logical copy has another server or OID, and a promoted standby another timeline.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Lineage {
    pub server: Option<String>,
    pub database: u64,
    pub timeline: Option<String>,
}

impl Lineage {
    pub fn same_but_for_timeline(&self, other: &Self) -> bool {
        (&self.server, self.database) == (&other.server, other.database)
    }
}

/// Writes one value, if it is given, and asks which of the others the database has.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Probe {
    pub write: Option<i64>,
    pub read: Vec<i64>,
}
