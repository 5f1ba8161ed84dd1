//! The moves that are under way. They go through the phases together.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::fault::Fault;
use crate::{
    placement::{
        Edit, Entry, Mode, PointRange, Ring, RingVersion, Transit, Vnode, join_adjacent, planner::Move, reshape,
    },
    protocol::{
        PROTOCOL,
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
    /// Of the manager that last recorded it. One of protocol 1 records none.
    #[serde(default)]
    pub protocol: u32,
    /// Each leg is copied as two halves, so that one is being read while the other is written.
    #[serde(default)]
    pub is_halved: bool,
    /// Its sources are to refuse writes, for a `pause_at`.
    #[serde(default)]
    pub freezes: bool,
    /// Only in `moving`. From here on the shards may commit by themselves.
    pub handoff: Option<Handoff>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Handoff {
    /// The ring version that armed it.
    pub version: RingVersion,
    pub stage: HandoffStage,
    pub reads_only: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum HandoffStage {
    Armed,
    /// The wave is to turn back, as far as its sources have not released.
    Disarming,
    /// The wave has only the legs that their sources had released, and can only go forward.
    Released,
}

/// A source and a target. All legs between them commit together.
pub type Pair = (String, String);

impl Leg {
    pub fn pair(&self) -> Pair {
        (self.from.clone(), self.to.clone())
    }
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
        let legs: Vec<Leg> = join_adjacent(ways).map(leg).collect();
        let version = ring.version();
        Self {
            phase: Phase::Pending,
            version,
            copy: version,
            is_halved: legs.len() < 2 * legs.iter().map(|leg| &leg.to).unique().count(),
            legs,
            paused_at: None,
            fault: None,
            frozen_at: None,
            protocol: PROTOCOL,
            freezes: false,
            handoff: None,
        }
    }

    /// The ranges that are copied one by one.
    pub fn pieces(&self) -> impl Iterator<Item = (&Leg, PointRange)> {
        let halves = |leg: &Leg| match reshape::middle(leg.range).filter(|_| self.is_halved) {
            Some(middle) => [leg.range.before(middle), PointRange::new(middle, leg.range.end)],
            None => [Some(leg.range), None],
        };
        self.legs.iter().flat_map(move |leg| halves(leg).into_iter().flatten().map(move |range| (leg, range)))
    }

    /// Each pair's pieces, in order.
    pub fn pairs(&self) -> BTreeMap<Pair, Vec<PointRange>> {
        let mut pairs = BTreeMap::<_, Vec<_>>::new();
        for (leg, range) in self.pieces().sorted_by_key(|(_, range)| *range) {
            pairs.entry(leg.pair()).or_default().push(range);
        }
        pairs
    }

    pub fn pnodes(&self) -> Vec<&str> {
        self.legs.iter().flat_map(|leg| [&*leg.from, &leg.to]).unique().collect()
    }

    pub fn stage(&self) -> Option<HandoffStage> {
        self.handoff.map(|handoff| handoff.stage)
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
        let frozen_at = self.frozen_at.filter(|_| transit != Transit::Settled);
        (Self { phase, version, copy, frozen_at, handoff: None, ..self.clone() }, edit)
    }

    /// The wave at a stage of its handoff, and the ring's next version. At `Released` it keeps only the
    /// legs of `released`, and the others stay with their sources.
    pub fn handing_off(&self, stage: HandoffStage, reads_only: bool, released: &[Pair], ring: &Ring) -> (Self, Edit) {
        let version = ring.version().next();
        let handoff = Handoff { stage, ..self.handoff.unwrap_or(Handoff { version, stage, reads_only }) };
        let goes_on = |leg: &Leg| stage != HandoffStage::Released || released.contains(&leg.pair());
        let (legs, undone) = self.legs.iter().cloned().partition(goes_on);
        let (_, edit) = Self { legs: undone, ..self.clone() }.entering(Phase::RollingBack, ring);
        (Self { version, legs, freezes: false, handoff: Some(handoff), ..self.clone() }, edit)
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
