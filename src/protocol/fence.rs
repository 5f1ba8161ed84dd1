//! A shard's record of what it may do with each point, and the rules for changing that record.
//! The intervals are in order and cover every point. The rules exist only here: the database stores
//! the result, and confirms in each transaction that the copy being consulted is current.

use itertools::Itertools;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{ApiError, Code, batch::Refusal};
use crate::{
    placement::{Mode, Point, PointRange, RingVersion, coalesce, join_adjacent, without},
    sabotage::{self, Safeguard},
};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::EnumString, strum::IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub(crate) enum RangeState {
    Absent,
    Owned,
    /// Owned, and each write is logged for a copy.
    Logging,
    /// The source of a move that is paused at its cutover: reads only.
    Frozen,
    Receiving,
    /// Only the tail of a handoff may still be written.
    Sealed,
    /// The target of a committed move: reads only.
    Adopted,
    Released,
    /// Released, with its rows kept at least until a set time.
    Kept,
    Purging,
}

impl RangeState {
    pub fn serves(self) -> bool {
        matches!(self, Self::Owned | Self::Logging | Self::Frozen | Self::Adopted)
    }

    /// Whether the rows are all that the range held at some moment.
    pub fn is_whole(self) -> bool {
        self.serves() || matches!(self, Self::Sealed | Self::Released | Self::Kept)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct RangeStatus {
    #[serde(rename = "hold")]
    pub state: RangeState,
    pub mode: Mode,
    /// The ring version that last ordered a change.
    pub version: RingVersion,
    /// The version at which the copy under way began. It tells one attempt from the next.
    /// For kept rows, the version at which they were last served.
    pub copy: Option<RingVersion>,
    pub brake_ms: u16,
    /// When kept rows are purged, or when the brake comes off.
    pub until: Option<Timestamp>,
}

impl RangeStatus {
    const NEW: Self = Self {
        state: RangeState::Absent,
        mode: Mode::Writable,
        version: RingVersion(0),
        copy: None,
        brake_ms: 0,
        until: None,
    };

    pub fn admit_read(&self) -> Result<(), Refusal> {
        match self.mode {
            _ if sabotage::removed(Safeguard::Fence) => Ok(()),
            _ if !self.state.serves() => Err(Refusal::NotOwner),
            Mode::Disabled => Err(Refusal::Disabled(self.version)),
            _ => Ok(()),
        }
    }

    pub fn admit_write(&self, under: Option<RingVersion>) -> Result<(), Refusal> {
        if let Some(version) = under {
            return (self.state == RangeState::Owned && self.version == version).then_some(()).ok_or(Refusal::NotOwner);
        }
        self.admit_read()?;
        match (self.mode, self.state) {
            _ if sabotage::removed(Safeguard::Fence) => Ok(()),
            (Mode::ReadOnly | Mode::Snapshot, _) => Err(Refusal::ReadOnly(self.version)),
            (_, RangeState::Frozen | RangeState::Adopted) => Err(Refusal::Moving),
            _ => Ok(()),
        }
    }

    /// The ring version that these rows date from, if they are a whole copy.
    pub fn whole_as_of(&self) -> Option<RingVersion> {
        self.state.is_whole().then(|| self.copy.filter(|_| self.state == RangeState::Kept).unwrap_or(self.version))
    }

    /// Whether a handoff has opened it here, and control has not yet finished that move.
    pub fn is_newly_opened(&self) -> bool {
        matches!(self.state, RangeState::Owned | RangeState::Adopted) && self.copy.is_some()
    }

    pub fn braked(self, brake_ms: u16, now: Timestamp) -> Self {
        Self { brake_ms, until: (brake_ms > 0).then(|| now + BRAKE_LASTS), ..self }
    }

    /// Whether these are kept rows whose time has come.
    pub fn is_due(&self, now: Timestamp) -> bool {
        self.state == RangeState::Kept && self.until.is_some_and(|until| until <= now)
    }

    fn ended(self, state: RangeState) -> Self {
        Self { state, until: None, copy: None, ..self }
    }

    pub fn logs_writes(&self) -> bool {
        self.state == RangeState::Logging && !sabotage::removed(Safeguard::ChangeLog)
    }

    pub fn brake_ms(&self, now: Timestamp) -> u16 {
        if self.until.is_some_and(|until| now < until) { self.brake_ms } else { 0 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Interval {
    pub range: PointRange,
    #[serde(flatten)]
    pub status: RangeStatus,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub(crate) enum Command {
    /// Takes a range of a new ring.
    Own(Mode),
    SetMode(Mode),
    Log {
        brake_ms: u16,
    },
    Freeze,
    Release,
    Purge {
        after_seconds: u64,
    },
    Reopen,
    Receive(Mode),
    Seal,
    Adopt,
    Open,
    Discard,
    /// Recovery: serves whatever whole copy is here, or nothing.
    Assume(Mode),
    /// Recovery: stops serving, from any state.
    Disown {
        after_seconds: u64,
    },
    /// The ring is being deleted.
    Erase,
}

const BRAKE_LASTS: jiff::SignedDuration = jiff::SignedDuration::from_secs(10);

impl Command {
    /// The one table of legal changes.
    fn leads(self, old: RangeStatus) -> Option<RangeState> {
        use {Command as C, RangeState::*};
        let from = old.state;
        Some(match (self, from) {
            // After a handoff, these change only the version.
            (C::Adopt, _) if old.is_newly_opened() => from,
            (C::Open, _) if old.is_newly_opened() => Owned,
            (C::Release, Released) => Released,
            (C::Reopen, Released) if sabotage::removed(Safeguard::ReleaseIsFinal) => Owned,
            (C::Own(_), Absent) | (C::SetMode(_), Owned) => Owned,
            (C::Log { .. }, Owned | Logging) => Logging,
            (C::Freeze, Logging | Frozen) => Frozen,
            (C::Release, Frozen) => Released,
            (C::Purge { .. }, Released) => Kept,
            (C::Reopen, Owned | Logging | Frozen) => Owned,
            (C::Receive(_), Absent | Receiving | Sealed | Kept | Purging) => Receiving,
            (C::Seal, Receiving) => Sealed,
            (C::Adopt, Sealed) => Adopted,
            (C::Open, Adopted) => Owned,
            (C::Discard, Receiving | Sealed) | (C::Disown { .. }, Receiving) => Purging,
            (C::Discard | C::Disown { .. }, Absent | Kept | Purging) => from,
            (C::Disown { .. }, _) => Kept,
            (C::Erase, _) => Purging,
            (C::Assume(_), _) if from == Absent || from.is_whole() => Owned,
            _ => return None,
        })
    }

    /// Whether a range that this command has already reached could be in this state.
    fn explains(self, state: RangeState) -> bool {
        use {Command as C, RangeState::*};
        match self {
            C::Own(_) | C::SetMode(_) | C::Reopen | C::Open | C::Assume(_) => state == Owned,
            C::Log { .. } => state == Logging,
            C::Freeze => state == Frozen,
            C::Release => state == Released,
            C::Receive(_) => state == Receiving,
            C::Seal => state == Sealed,
            C::Adopt => matches!(state, Adopted | Owned),
            C::Purge { .. } | C::Discard | C::Disown { .. } | C::Erase => matches!(state, Kept | Purging | Absent),
        }
    }

    fn apply(self, old: Interval, version: RingVersion, now: Timestamp) -> Result<RangeStatus, ApiError> {
        let Interval { range, status: old } = old;
        let refuse = |code: Code| {
            code.because(format!(
                "cannot {self} {range} at ring version {version}: its fence is {} as of version {}",
                old.state, old.version
            ))
        };
        let unversioned = sabotage::removed(Safeguard::Version);
        if version < old.version && !unversioned {
            return Err(refuse(Code::StaleCommand));
        }
        let state = match self.leads(old) {
            _ if version == old.version && self.explains(old.state) => old.state,
            Some(state) if version > old.version || unversioned => state,
            _ => return Err(refuse(Code::FenceMismatch)),
        };
        let mut new = RangeStatus { state, mode: old.mode, version, ..RangeStatus::NEW };
        match self {
            Self::Own(mode) | Self::SetMode(mode) | Self::Assume(mode) => new.mode = mode,
            Self::Receive(mode) => (new.mode, new.copy) = (mode, Some(version)),
            Self::Log { brake_ms } => new = RangeStatus { copy: Some(version), ..new }.braked(brake_ms, now),
            Self::Freeze | Self::Seal => new.copy = old.copy,
            Self::Adopt if old.is_newly_opened() => new.copy = old.copy,
            _ if state == old.state && state == RangeState::Kept => (new.until, new.copy) = (old.until, old.copy),
            Self::Purge { after_seconds } | Self::Disown { after_seconds } if state == RangeState::Kept => {
                match after_seconds {
                    0 => new.state = RangeState::Purging,
                    _ => {
                        (new.copy, new.until) = (
                            Some(old.version),
                            Some(
                                now.checked_add(std::time::Duration::from_secs(after_seconds))
                                    .unwrap_or(Timestamp::MAX),
                            ),
                        )
                    }
                }
            }
            _ => {}
        }
        Ok(new)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct RangeCommand {
    pub range: PointRange,
    pub command: Command,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Vec<Interval>")]
pub(crate) struct Fence(Vec<Interval>);

impl Default for Fence {
    fn default() -> Self {
        Self(vec![Interval { range: PointRange::ALL, status: RangeStatus::NEW }])
    }
}

impl TryFrom<Vec<Interval>> for Fence {
    type Error = ApiError;

    fn try_from(intervals: Vec<Interval>) -> Result<Self, ApiError> {
        let follow = |next: Option<Point>, interval: &Interval| {
            (next == Some(interval.range.start)).then(|| interval.range.end.next())
        };
        match intervals.iter().try_fold(Some(Point::MIN), follow) {
            Some(None) => Ok(Self(intervals)),
            _ => Err(Code::FenceMismatch.because("the fence does not cover every point once")),
        }
    }
}

impl Fence {
    pub fn intervals(&self) -> &[Interval] {
        &self.0
    }

    fn index(&self, point: Point) -> usize {
        self.0.partition_point(|interval| interval.range.end < point)
    }

    pub fn at(&self, point: Point) -> &RangeStatus {
        &self.0[self.index(point)].status
    }

    /// The intervals that overlap `range`, cut to fit it.
    pub fn within(&self, range: PointRange) -> impl Iterator<Item = Interval> {
        self.0[self.index(range.start)..]
            .iter()
            .map_while(move |interval| Some(Interval { range: interval.range.intersect(range)?, ..*interval }))
    }

    pub fn newest_version(&self) -> RingVersion {
        self.0.iter().map(|interval| interval.status.version).max().unwrap_or_default()
    }

    /// All of the orders take effect, or none.
    pub fn apply(&self, version: RingVersion, orders: &[RangeCommand], now: Timestamp) -> Result<Self, ApiError> {
        let mut new = Vec::with_capacity(self.0.len() + 2 * orders.len());
        let mut rest = Some(PointRange::ALL);
        for order in orders.iter().sorted_by_key(|order| order.range) {
            let open = rest
                .filter(|rest| rest.start <= order.range.start)
                .ok_or_else(|| Code::BadRequest.because("two orders overlap"))?;
            new.extend(open.before(order.range.start).into_iter().flat_map(|gap| self.within(gap)));
            for old in self.within(order.range) {
                new.push(Interval { status: order.command.apply(old, version, now)?, ..old });
            }
            rest = open.after(order.range.end);
        }
        new.extend(rest.into_iter().flat_map(|rest| self.within(rest)));
        Ok(Self::joined(new))
    }

    /// The ranges whose standing passes a test, in order.
    pub fn ranges(&self, wanted: impl Fn(&RangeStatus) -> bool) -> Vec<PointRange> {
        coalesce(self.0.iter().filter(|interval| wanted(&interval.status)).map(|interval| interval.range))
    }

    /// Changes the intervals in `ranges`. The caller has checked that it may.
    pub fn changed(&self, ranges: &[PointRange], change: impl Fn(RangeStatus) -> RangeStatus) -> Self {
        let ranges = coalesce(ranges.iter().copied());
        let outside = without(PointRange::ALL, &ranges).into_iter().flat_map(|range| self.within(range));
        let inside = ranges.iter().flat_map(|range| self.within(*range));
        let inside = inside.map(|interval| Interval { status: change(interval.status), ..interval });
        Self::joined(outside.merge_by(inside, |a, b| a.range < b.range))
    }

    /// Starts the purge of the kept rows in `ranges` whose time has come.
    pub fn expired(&self, ranges: &[PointRange], now: Timestamp) -> Self {
        self.changed(ranges, |status| if status.is_due(now) { status.ended(RangeState::Purging) } else { status })
    }

    /// Ends the purge of `emptied`, if it is still the same purge.
    pub fn purged(&self, emptied: Interval) -> Self {
        let is_same = emptied.status.state == RangeState::Purging && self.0.contains(&emptied);
        self.changed(&[emptied.range], |status| if is_same { status.ended(RangeState::Absent) } else { status })
    }

    fn joined(intervals: impl IntoIterator<Item = Interval>) -> Self {
        let joined = join_adjacent(intervals.into_iter().map(|interval| (interval.range, interval.status)));
        Self(joined.map(|(range, status)| Interval { range, status }).collect())
    }

    /// Checks that all of `range` is in one of `states`, for the copy that began at `copy`.
    pub fn admit_copy(&self, range: PointRange, copy: RingVersion, states: &[RangeState]) -> Result<(), ApiError> {
        let fits = |status: &RangeStatus| {
            states.contains(&status.state) && (status.copy == Some(copy) || sabotage::removed(Safeguard::Version))
        };
        let Some(Interval { range, status }) = self.within(range).find(|interval| !fits(&interval.status)) else {
            return Ok(());
        };
        let code = if status.version > copy { Code::StaleCommand } else { Code::FenceMismatch };
        Err(code.because(format!(
            "the copy of version {copy} cannot go on: the fence of {range} is {} as of version {}",
            status.state, status.version
        )))
    }

    /// Checks that copied rows may still be written.
    pub fn admit_chunk(&self, range: PointRange, copy: RingVersion) -> Result<(), ApiError> {
        if sabotage::removed(Safeguard::Seal) {
            return Ok(());
        }
        self.admit_copy(range, copy, &[RangeState::Receiving])
    }
}

#[cfg(test)]
mod tests {
    use super::{Command::*, *};

    const NOW: Timestamp = Timestamp::UNIX_EPOCH;
    const MIDDLE: PointRange = PointRange { start: Point(100), end: Point(199) };

    fn order(fence: &Fence, version: u64, range: PointRange, command: Command) -> Result<Fence, Code> {
        fence.apply(RingVersion(version), &[RangeCommand { range, command }], NOW).map_err(|error| error.code)
    }

    fn after(commands: &[Command]) -> Fence {
        commands.iter().zip(1..).fold(Fence::default(), |fence, (command, version)| {
            let next = order(&fence, version, MIDDLE, *command).unwrap();
            assert_eq!(order(&next, version, MIDDLE, *command).as_ref(), Ok(&next), "{command} is safe to repeat");
            next
        })
    }

    #[test]
    fn a_released_range_returns_only_by_a_new_copy() {
        let released = after(&[Own(Mode::Writable), Log { brake_ms: 0 }, Freeze, Release]);
        for command in [Reopen, Open, Adopt, Own(Mode::Writable), SetMode(Mode::Writable)] {
            assert_eq!(order(&released, 9, MIDDLE, command), Err(Code::FenceMismatch));
        }
        assert_eq!(released.at(Point(150)).admit_read(), Err(Refusal::NotOwner));
    }

    #[test]
    fn an_owned_range_is_never_purged() {
        let owned = after(&[Receive(Mode::Writable), Seal, Adopt, Open]);
        for command in [Purge { after_seconds: 0 }, Discard, Receive(Mode::Writable)] {
            assert_eq!(order(&owned, 9, PointRange::ALL, command), Err(Code::FenceMismatch));
        }
    }

    #[test]
    fn a_late_command_is_refused_by_any_interval_that_it_overlaps() {
        let fence = after(&[Discard, Discard]);
        assert_eq!(order(&fence, 1, PointRange::ALL, Receive(Mode::Writable)), Err(Code::StaleCommand));
        assert_eq!(order(&fence, 2, MIDDLE, Receive(Mode::Writable)), Err(Code::FenceMismatch));
    }

    #[test]
    fn kept_rows_are_purged_when_their_time_comes() {
        let kept =
            after(&[Own(Mode::Writable), Log { brake_ms: 0 }, Freeze, Release, Purge { after_seconds: 60 }, Discard]);
        assert_eq!(kept.expired(&[PointRange::ALL], NOW), kept);
        let upper = PointRange { start: Point(150), end: Point::MAX };
        let purging = kept.expired(&[upper], NOW + jiff::SignedDuration::from_secs(60));
        assert_eq!([149, 150].map(|point| purging.at(Point(point)).state), [RangeState::Kept, RangeState::Purging]);
        assert_eq!(purging.purged(purging.within(upper).next().unwrap()).at(Point(150)).state, RangeState::Absent);
    }
}
