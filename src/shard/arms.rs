//! What a database records of its handoffs. It is stored beside the fence and changes with it. An arm
//! counts only while the fence is as the arm left it, so any later command ends it. This is pure.

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::{
    placement::{Point, PointRange, RingVersion, coalesce, without},
    protocol::{
        ApiError, Code,
        batch::{Refusal, Successor},
        fence::{Fence, RangeState, RangeStatus},
        handoff::{Arm, HandoffId, Opening},
        shard::Token,
    },
    sabotage::{self, Safeguard},
};

/// Besides those of the latest handoff. They serve proxies that are many versions behind.
const EARLIER_SUCCESSORS: usize = 256;
const SUCCESSORS_A_REFUSAL: usize = 256;
/// Two processes of one database may have clocks so far apart.
const CLOCK_SKEW: SignedDuration = SignedDuration::from_millis(250);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Arms {
    armed: Vec<Armed>,
    /// Oldest first.
    successors: Vec<Successor>,
    /// The version of the last recovery. No earlier arm is taken.
    pub disarmed_at: RingVersion,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Armed {
    pub arm: Arm,
    /// On the source.
    pub parking: Option<Parking>,
    pub grant: Option<Grant>,
    /// On the target.
    pub opening: Option<Opening>,
}

/// A time in which the source refuses writes, and so proxies hold them.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Parking {
    pub since: Timestamp,
    pub millis: u16,
}

impl Parking {
    fn covers(self, now: Timestamp, lengths: i32) -> bool {
        let length = SignedDuration::from_millis(self.millis.into());
        (-CLOCK_SKEW..length * lengths).contains(&now.duration_since(self.since))
    }

    pub fn is_in_force(self, now: Timestamp) -> bool {
        self.covers(now, 1) || sabotage::removed(Safeguard::ParkingEnds)
    }

    /// Writes flow for as long as they waited, before they may be parked again.
    pub fn is_recent(self, now: Timestamp) -> bool {
        self.covers(now, 2)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Grant {
    pub serial: u64,
    /// As they were at the commit, since a later failover of the source changes its lineage.
    pub tokens: Vec<Token>,
}

fn statuses<'a>(fence: &'a Fence, arm: &'a Arm) -> impl Iterator<Item = RangeStatus> + 'a {
    arm.pieces.iter().flat_map(|piece| fence.within(*piece)).map(|interval| interval.status)
}

impl Armed {
    /// Whether the fence is still as arming left it: `Logging` on the source, and `Sealed` on the target.
    pub fn stands(&self, fence: &Fence, state: RangeState) -> bool {
        let Arm { id, copy, .. } = &self.arm;
        statuses(fence, &self.arm)
            .all(|status| (status.state, status.version, status.copy) == (state, id.version, Some(*copy)))
    }
}

impl Arms {
    pub fn all(&self) -> &[Armed] {
        &self.armed
    }

    pub fn get(&self, id: &HandoffId) -> Option<&Armed> {
        self.armed.iter().find(|armed| armed.arm.id == *id)
    }

    pub fn update(&mut self, id: &HandoffId, change: impl FnOnce(&mut Armed)) {
        self.armed.iter_mut().find(|armed| armed.arm.id == *id).map(change);
    }

    /// Gives the armed fence. A repeat changes nothing but the source's addresses.
    pub fn arm(&mut self, fence: &Fence, arm: &Arm, is_source: bool) -> Result<Fence, ApiError> {
        let version = arm.id.version;
        if self.get(&arm.id).is_some() {
            self.update(&arm.id, |armed| armed.arm.source_urls.clone_from(&arm.source_urls));
            return Ok(fence.clone());
        }
        if arm.pieces.is_empty() || !arm.pieces.is_sorted_by(|a, b| a.end < b.start) {
            return Err(Code::BadRequest.because("an arm needs ranges that are in order"));
        }
        let states = if is_source {
            [RangeState::Logging, RangeState::Frozen]
        } else {
            [RangeState::Sealed, RangeState::Receiving]
        };
        arm.pieces.iter().try_for_each(|piece| fence.admit_copy(*piece, arm.copy, &states))?;
        if version < self.disarmed_at || statuses(fence, arm).any(|status| status.version > version) {
            return Err(
                Code::StaleCommand.because(format!("a ring version later than {version} has ended that handoff"))
            );
        }
        self.armed.push(Armed { arm: arm.clone(), parking: None, grant: None, opening: None });
        Ok(fence.changed(&arm.pieces, |status| RangeStatus { state: states[0], version, ..status }))
    }

    pub fn disarm(&mut self, version: RingVersion) {
        self.armed.retain(|armed| armed.arm.id.version > version);
        self.successors.retain(|successor| successor.version > version);
        self.disarmed_at = self.disarmed_at.max(version);
    }

    /// Gives the fence in which the source has released the arm's ranges.
    pub fn release(&mut self, fence: &Fence, arm: &Arm, grant: Grant) -> Fence {
        self.update(&arm.id, |armed| (armed.parking, armed.grant) = (None, Some(grant)));
        let earlier = self.successors.iter().filter(|successor| successor.version < arm.id.version).count();
        self.successors.drain(..earlier.saturating_sub(EARLIER_SUCCESSORS));
        let successor = |range| Successor { range, pnode: arm.id.target.clone(), version: arm.id.version };
        self.successors.extend(coalesce(arm.pieces.iter().copied()).into_iter().map(successor));
        fence.changed(&arm.pieces, |status| RangeStatus {
            state: RangeState::Released,
            brake_ms: 0,
            until: None,
            ..status
        })
    }

    /// Drops the arms of moves that have ended, and the successors of ranges that have come back.
    pub fn forget_what_ended(&mut self, fence: &Fence) {
        self.armed.retain(|Armed { arm, .. }| statuses(fence, arm).all(|status| status.copy == Some(arm.copy)));
        let served = fence.ranges(|status| status.state.serves());
        let still_away = |successor: Successor| {
            without(successor.range, &served).into_iter().map(move |range| Successor { range, ..successor.clone() })
        };
        self.successors = std::mem::take(&mut self.successors).into_iter().flat_map(still_away).collect();
    }

    pub fn parks(&self, point: Point, now: impl Fn() -> Timestamp) -> bool {
        self.armed.iter().any(|Armed { arm, parking, .. }| {
            let piece = || arm.pieces.get(arm.pieces.partition_point(|piece| piece.end < point));
            parking
                .is_some_and(|parking| piece().is_some_and(|piece| piece.contains(point)) && parking.is_in_force(now()))
        })
    }

    /// Adds to a refusal where the ranges that were asked for went.
    pub fn explain(&self, refusal: Refusal, asked: &[PointRange]) -> Refusal {
        if refusal != Refusal::NotOwner {
            return refusal;
        }
        let known =
            self.successors.iter().filter(|successor| asked.iter().any(|range| range.overlaps(successor.range)));
        let known: Vec<_> = known.take(SUCCESSORS_A_REFUSAL).cloned().collect();
        if known.is_empty() { refusal } else { Refusal::Moved(known) }
    }
}
