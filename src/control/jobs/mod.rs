//! What each kind of operation does. A job may be dropped at any await and run again from its memo,
//! so it records a stage before acting on it, and only acts in ways that are safe to repeat.

pub(crate) mod archive;
mod bulk;
mod lifecycle;
mod ranges;
mod recover;
mod topology;
mod verify;

use std::collections::BTreeMap;

use super::{
    job::Job,
    moves,
    work::{Stop, Work},
};
use crate::{
    placement::{Mode, PointRange, Ring, coalesce, transitions::Condition},
    protocol::{
        ApiError, Code,
        fence::{Command, Order},
    },
};

/// Gives what to say of the finished operation.
pub(super) async fn run(job: &Job) -> Result<String, Stop> {
    moves::finish_wave(job).await?;
    match job.record().work {
        Work::Topology { version, resize } => topology::run(job, version, resize).await,
        Work::Verify => verify::run(job).await,
        Work::Split { vnode, at, halve } => ranges::split(job, vnode, at, halve).await,
        Work::Merge { range } => ranges::merge(job, range).await,
        Work::SetState { ranges, mode } => ranges::set_state(job, &ranges, mode).await,
        Work::Export { name, ranges } => bulk::export(job, &name, &ranges).await,
        Work::Import { name } => bulk::import(job, &name).await,
        Work::Clone { source, source_id } => lifecycle::clone(job, &source, &source_id).await,
        Work::Delete => lifecycle::delete(job).await,
        Work::Recover { version, accepted } => recover::run(job, version, &accepted).await,
    }
}

/// Checks each vnode in the ranges against the table of transitions.
pub(super) fn check_transition(ring: &Ring, ranges: &[PointRange], next: Condition) -> Result<(), ApiError> {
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

pub(super) fn check_mergeable(ring: &Ring, range: PointRange) -> Result<(), ApiError> {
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
pub(super) fn widened(ring: &Ring, ranges: &[PointRange]) -> Vec<PointRange> {
    coalesce(ranges.iter().map(|range| PointRange {
        start: ring.vnode_at(range.start).range.start,
        end: ring.vnode_at(range.end).range.end,
    }))
}

/// For each pnode, a command for the parts of the ranges that it owns.
fn to_owners(ring: &Ring, ranges: &[PointRange], command: fn(Mode) -> Command) -> BTreeMap<String, Vec<Order>> {
    let mut orders = BTreeMap::<String, Vec<Order>>::new();
    for vnode in ranges.iter().flat_map(|range| ring.vnodes_in(*range)) {
        let (own, command) =
            (orders.entry(ring.owner(&vnode.entry).name.clone()).or_default(), command(vnode.entry.mode));
        match own.last_mut().filter(|last| last.command == command && last.range.end.next() == Some(vnode.range.start))
        {
            Some(last) => last.range.end = vnode.range.end,
            None => own.push(Order { range: vnode.range, command }),
        }
    }
    orders
}
