//! Finds the newest whole copy of each point, whatever vnode it is in now. This is pure.

use std::collections::BTreeMap;

use itertools::Itertools;

use crate::{
    placement::{Point, PointRange, Slot},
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
    // A sealed copy may not have been confirmed, and its frozen source has all that it can have.
    let is_outranked = |sealed: &RangeStatus| {
        sealed.state == RangeState::Sealed
            && whole.iter().any(|(_, source)| source.state == RangeState::Frozen && source.copy == sealed.copy)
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
