//! Gives each point of a lost pnode to whoever has its newest whole copy, or starts it empty. A vnode
//! whose points go different ways is cut. This is pure.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::copies::{best_copies, within};
use crate::{
    placement::{Entry, PointRange, Ring, RingVersion, Slot, Transit, Vnode, VnodeId, join_adjacent},
    protocol::{
        fence::{Fence, RangeState},
        ring::RecoveredRange,
    },
};

/// Of a vnode, or of a part of one.
#[derive(Debug, PartialEq)]
pub struct Fate {
    range: PointRange,
    to: Slot,
    rows_as_of: Option<RingVersion>,
}

/// `fences` has the lost pnode's own only if its database is adopted. `None` if nothing can take the points.
pub fn decide(ring: &Ring, lost: Slot, fences: &BTreeMap<Slot, Fence>) -> Option<Vec<Fate>> {
    let copies = best_copies(fences);
    // A source may have released a vnode that the ring still gives it, and its target may be what was lost.
    let is_released = |vnode: &Vnode| {
        let fence = fences.get(&vnode.entry.slot).filter(|_| vnode.entry.transit == Transit::Moving);
        fence.is_some_and(|fence| fence.within(vnode.range).all(|it| it.status.state == RangeState::Released))
    };
    let parts = ring
        .vnodes()
        .filter(|vnode| vnode.entry.slot == lost || is_released(vnode))
        .flat_map(|vnode| within(&copies, vnode.range));
    let mut fates = parts
        .map(|part| Fate {
            range: part.range,
            to: part.best.map_or(lost, |(slot, _)| slot),
            rows_as_of: part.best.and_then(|(_, status)| status.whole_as_of()),
        })
        .collect_vec();
    if fences.contains_key(&lost) {
        return Some(fates);
    }
    // The empty ones go out in unbroken runs, by weight.
    let heirs = ring.pnodes().iter().filter(|pnode| pnode.slot != lost && pnode.weight > 0.0).collect_vec();
    let total = heirs.iter().map(|pnode| pnode.weight).sum::<f64>();
    let ends = heirs
        .iter()
        .scan(0.0, |sum, pnode| Some(std::mem::replace(sum, *sum + pnode.weight) + pnode.weight))
        .collect_vec();
    let mut empty = fates.iter_mut().filter(|fate| fate.to == lost).collect_vec();
    let count = empty.len() as f64;
    for (at, fate) in empty.iter_mut().enumerate() {
        fate.to = heirs.get(ends.partition_point(|end| *end < (at as f64 + 0.5) / count * total))?.slot;
    }
    (!heirs.is_empty()).then_some(fates)
}

/// The entries that change: the lost pnode's, and those of any move that was under way.
pub fn upserts(ring: &Ring, fates: &[Fate], first_free: VnodeId) -> Vec<Entry> {
    let mut fresh = first_free.0..;
    let owners = fates
        .iter()
        .map(|fate| (ring.vnode_at(fate.range.start).entry, fate))
        .dedup_by(|a, b| (a.0.id, a.1.to) == (b.0.id, b.1.to));
    let given = owners.map(|(entry, fate)| {
        let id = if entry.start == fate.range.start { entry.id } else { VnodeId(fresh.next().unwrap_or_default()) };
        Entry { start: fate.range.start, id, slot: fate.to, ..entry }
    });
    let has_fate = |entry: &Entry| fates.binary_search_by_key(&entry.start, |fate| fate.range.start).is_ok();
    let moving = ring.entries().filter(|entry| entry.transit != Transit::Settled && !has_fate(entry)).copied();
    given.merge_by(moving, |a, b| a.start < b.start).map(|entry| Entry { transit: Transit::Settled, ..entry }).collect()
}

pub fn report(ring: &Ring, fates: &[Fate]) -> Vec<RecoveredRange> {
    let runs = join_adjacent(fates.iter().map(|fate| (fate.range, (fate.to, fate.rows_as_of))));
    let describe = |(range, (to, rows_as_of))| RecoveredRange {
        range,
        vnodes: ring.vnodes_in(range).count() as u64,
        to: ring.pnodes()[ring.index_of(to)].name.clone(),
        rows_as_of,
    };
    runs.map(describe).collect()
}
