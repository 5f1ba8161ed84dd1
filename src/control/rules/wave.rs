//! The moves that are under way. They go through the phases together.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::fault::Fault;
use crate::{
    placement::{Edit, Entry, Mode, PointRange, Ring, RingVersion, Transit, Vnode, join_adjacent, planner::Move},
    protocol::{
        fence::{Command, RangeCommand},
        operation::Phase,
    },
};

/// Adjacent vnodes that go the same way.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Leg {
    pub range: PointRange,
    pub from: String,
    pub to: String,
    pub mode: Mode,
    pub vnodes: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Wave {
    pub phase: Phase,
    /// The ring version of this phase.
    pub version: RingVersion,
    /// The ring version of `copying`, which tells this attempt from any other.
    pub copy: RingVersion,
    pub legs: Vec<Leg>,
    /// The last phase in which it was paused.
    #[serde(rename = "lingered")]
    pub paused_at: Option<Phase>,
    /// Why it is rolling back.
    pub fault: Option<Fault>,
    /// When its vnodes last stopped taking writes.
    pub frozen_at: Option<jiff::Timestamp>,
}

impl Wave {
    pub fn new(ring: &Ring, moves: &[Move]) -> Self {
        let ways = moves.iter().map(|step| (step.vnode.range, (step.vnode.entry.slot, step.to, step.vnode.entry.mode)));
        let name = |slot| ring.pnodes()[ring.index_of(slot)].name.clone();
        let leg = |(range, (from, to, mode))| Leg {
            range,
            from: name(from),
            to: name(to),
            mode,
            vnodes: ring.vnodes_in(range).count() as u32,
        };
        let legs = join_adjacent(ways).map(leg).collect();
        let version = ring.version();
        Self { phase: Phase::Pending, version, copy: version, legs, paused_at: None, fault: None, frozen_at: None }
    }

    pub fn vnodes<'a>(&'a self, ring: &'a Ring) -> impl Iterator<Item = (&'a Leg, Vnode)> {
        self.legs.iter().flat_map(|leg| ring.vnodes_in(leg.range).map(move |vnode| (leg, vnode)))
    }

    pub fn size(&self) -> u64 {
        self.legs.iter().map(|leg| u64::from(leg.vnodes)).sum()
    }

    /// The wave in its next phase, and the ring's next version.
    pub fn entering(&self, phase: Phase, ring: &Ring) -> (Self, Edit) {
        let (committed, transit) = match phase {
            Phase::Pending | Phase::Copying | Phase::RollingBack | Phase::Cancelled => (false, Transit::Settled),
            Phase::ReadOnly => (false, Transit::ReadOnly),
            Phase::Moving => (false, Transit::Moving),
            Phase::Committed => (true, Transit::ReadOnly),
            Phase::Writable | Phase::Done => (true, Transit::Settled),
        };
        let entries = self.legs.iter().flat_map(|leg| {
            let owner = ring.header().pnode(if committed { &leg.to } else { &leg.from }).map(|pnode| pnode.slot);
            ring.vnodes_in(leg.range)
                .map(move |Vnode { entry, .. }| (entry, Entry { slot: owner.unwrap_or(entry.slot), transit, ..entry }))
        });
        let edit =
            Edit { upserts: entries.filter(|(old, new)| old != new).map(|(_, new)| new).collect(), ..Edit::default() };
        let version = ring.version().next();
        let copy = if phase == Phase::Copying { version } else { self.copy };
        (
            Self {
                phase,
                version,
                copy,
                frozen_at: self.frozen_at.filter(|_| transit != Transit::Settled),
                ..self.clone()
            },
            edit,
        )
    }

    /// What to tell each pnode on one side.
    pub fn orders(&self, side: Side, command: impl Fn(&Leg) -> Command) -> BTreeMap<String, Vec<RangeCommand>> {
        let mut orders = BTreeMap::<_, Vec<_>>::new();
        for leg in &self.legs {
            let pnode = if side == Side::Source { &leg.from } else { &leg.to };
            orders.entry(pnode.clone()).or_default().push(RangeCommand { range: leg.range, command: command(leg) });
        }
        orders
    }
}

impl std::fmt::Display for Wave {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let pairs = self.legs.iter().map(|leg| format!("{} to {}", leg.from, leg.to)).unique().collect_vec();
        let plural = if self.size() == 1 { "" } else { "s" };
        let more = if pairs.len() > 3 { ", and more" } else { "" };
        write!(f, "{} vnode{plural} from {}{more}", self.size(), pairs.iter().take(3).join(", "))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Side {
    Source,
    Target,
}
