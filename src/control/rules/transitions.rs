//! Which changes the vnodes of a range allow, and which pnodes have to hear of them.

use std::collections::BTreeMap;

use crate::{
    placement::{Mode, PointRange, Ring, coalesce, join_adjacent, transitions::Condition},
    protocol::{
        ApiError, Code,
        fence::{Command, RangeCommand},
    },
};

/// Checks each vnode in the ranges against the table of transitions.
pub fn check_transition(ring: &Ring, ranges: &[PointRange], next: Condition) -> Result<(), ApiError> {
    let illegal = ranges
        .iter()
        .flat_map(|range| ring.vnodes_in(*range))
        .map(|vnode| vnode.entry)
        .find(|entry| !Condition::from(entry.mode).may_become(next));
    illegal.map_or(Ok(()), |entry| {
        let advice = if next == Condition::Exporting { "; run `ringway vnode set-state read_only` first" } else { "" };
        let refusal = format!("vnode {} is {}, and cannot become {next}{advice}", entry.id, entry.mode);
        Err(Code::IllegalTransition.because(refusal))
    })
}

pub fn check_mergeable(ring: &Ring, range: PointRange) -> Result<(), ApiError> {
    check_transition(ring, &[range], Condition::Merging)?;
    let first = ring.vnode_at(range.start).entry;
    let unlike = ring.vnodes_in(range).map(|vnode| vnode.entry).find(|entry| entry.mode != first.mode);
    unlike.map_or(Ok(()), |other| {
        Err(Code::IllegalTransition.because(format!(
            "vnode {} is {} and vnode {} is {}, so they cannot merge",
            first.id, first.mode, other.id, other.mode
        )))
    })
}

/// The whole vnodes that the ranges touch.
pub fn widened(ring: &Ring, ranges: &[PointRange]) -> Vec<PointRange> {
    coalesce(ranges.iter().map(|range| PointRange {
        start: ring.vnode_at(range.start).range.start,
        end: ring.vnode_at(range.end).range.end,
    }))
}

/// For each pnode, a command for the parts of the ranges that it owns.
pub fn to_owners(
    ring: &Ring,
    ranges: &[PointRange],
    command: fn(Mode) -> Command,
) -> BTreeMap<String, Vec<RangeCommand>> {
    let mut orders = BTreeMap::<String, Vec<RangeCommand>>::new();
    let vnodes = ranges.iter().flat_map(|range| ring.vnodes_in(*range));
    for (range, (owner, command)) in
        join_adjacent(vnodes.map(|vnode| (vnode.range, (ring.owner(&vnode.entry).name(), command(vnode.entry.mode)))))
    {
        orders.entry(owner.into()).or_default().push(RangeCommand { range, command });
    }
    orders
}
