//! Finds the newest whole copy of each point, whatever vnode it is in now. This is pure.

use std::collections::BTreeMap;

use itertools::Itertools;

use crate::{
    placement::{Entry, Point, PointRange, Ring, Slot},
    protocol::fence::{Fence, RangeState, RangeStatus},
};

/// Points for which one pnode has the best copy, or none has any.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stretch {
    pub range: PointRange,
    pub best: Option<(Slot, RangeStatus)>,
}

fn best_at(fences: &BTreeMap<Slot, Fence>, point: Point) -> Option<(Slot, RangeStatus)> {
    let whole = fences
        .iter()
        .map(|(slot, fence)| (*slot, *fence.at(point)))
        .filter(|(_, it)| it.state.is_whole())
        .collect_vec();
    // Both ends of one copy may have one version. The source has all that a sealed target can have, and
    // a target that has opened has all that its source has.
    let rank = |it: &RangeStatus| match it.state {
        RangeState::Sealed => Some(0),
        RangeState::Logging | RangeState::Frozen | RangeState::Released => Some(1),
        _ => it.is_newly_opened().then_some(2),
    };
    let is_outranked = |it: &RangeStatus| {
        let same_copy = whole.iter().filter(|(_, other)| it.copy.is_some() && other.copy == it.copy);
        rank(it).is_some() && same_copy.map(|(_, other)| rank(other)).max().flatten() > rank(it)
    };
    whole
        .iter()
        .copied()
        .filter(|(_, it)| !is_outranked(it))
        .max_by_key(|(slot, it)| (it.whole_as_of(), it.state.serves(), *slot))
}

/// Covers every point once, in order.
pub fn best_copies(fences: &BTreeMap<Slot, Fence>) -> Vec<Stretch> {
    let edges = fences.values().flat_map(Fence::intervals).map(|interval| interval.range.start).chain([Point::MIN]);
    let starts =
        edges.sorted().dedup().map(|start| (start, best_at(fences, start))).dedup_by(|a, b| a.1 == b.1).collect_vec();
    let ends = starts.iter().skip(1).filter_map(|(start, _)| start.previous()).chain([Point::MAX]);
    starts.iter().zip(ends).map(|(&(start, best), end)| Stretch { range: PointRange { start, end }, best }).collect()
}

/// The stretches that overlap `range`, cut to fit it.
pub fn within(stretches: &[Stretch], range: PointRange) -> impl Iterator<Item = Stretch> {
    stretches[stretches.partition_point(|stretch| stretch.range.end < range.start)..]
        .iter()
        .map_while(move |stretch| Some(Stretch { range: stretch.range.intersect(range)?, ..*stretch }))
}

/// The entries that change if the ring follows the handoffs that have opened without it.
pub fn opened_handoffs(ring: &Ring, fences: &BTreeMap<Slot, Fence>) -> Vec<Entry> {
    let opened = best_copies(fences)
        .into_iter()
        .filter_map(|stretch| Some((stretch.range, stretch.best.filter(|(_, status)| status.is_newly_opened())?.0)));
    let vnodes = opened.flat_map(|(range, slot)| ring.vnodes_in(range).map(move |vnode| (vnode.entry, slot)));
    vnodes.filter(|(entry, slot)| entry.slot != *slot).map(|(entry, slot)| Entry { slot, ..entry }).dedup().collect()
}
