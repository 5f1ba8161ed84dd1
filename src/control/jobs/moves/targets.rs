//! A move does not count on its targets keeping their commits, so it asks them what they still have.

use std::{collections::BTreeMap, time::Duration};

use itertools::Itertools;

use crate::{
    control::{
        fleet::shards::Shards,
        rules::{
            fault::Fault,
            step::Task,
            wave::{HandoffStage, Leg, Wave},
        },
    },
    placement::{PointRange, coalesce},
    protocol::{
        fence::{RangeState, RangeStatus},
        operation::HoldCode,
        shard::Inspection,
    },
};

const TIMEOUT: Duration = Duration::from_secs(1);

/// Before the commit, a target that has gone back needs no person, only a new copy. After it, the range
/// stays closed until a recovery returns it to its source.
pub async fn explain(shards: &Shards, wave: &Wave, task: Task, fault: Fault) -> Fault {
    let is_refusal = matches!(fault.hold, Some(HoldCode::FenceMismatch | HoldCode::ForeignIdentity));
    let is_for_target = matches!(task, Task::Receive | Task::Transfer | Task::Recompare | Task::ArmTargets);
    if wave.stage() == Some(HandoffStage::Released) && fault.spoils_copy {
        let target = fault.pnode.as_deref().unwrap_or_default();
        let message =
            format!("pnode {target} lost commits as its source released the wave; the source still has every row");
        return Fault { hold: Some(HoldCode::FenceMismatch), message, spoils_copy: false, ..fault };
    }
    if !is_refusal || !is_for_target || wave.stage() == Some(HandoffStage::Released) {
        return fault;
    }
    let found = match shards.inspect_all(&wave.pnodes(), TIMEOUT).await {
        Ok(found) => found,
        // The next attempt meets the refusal again, if it is a lasting one.
        Err(silence) if silence.hold.is_none() => return silence,
        Err(_) => return fault,
    };
    let is_behind =
        |status: RangeStatus| task != Task::Receive && !status.state.serves() && status.copy != Some(wave.copy);
    let has_forgotten = |leg: &&Leg| {
        let Inspection { identity, fence, .. } = &found[&leg.to];
        identity.current().is_none() || fence.within(leg.range).any(|interval| is_behind(interval.status))
    };
    if let Some(Leg { to, range, .. }) = wave.legs.iter().find(has_forgotten) {
        return Fault::lost_copy(format!("the database of pnode {to} has lost commits, so {range} is copied again"));
    }
    // A command that arrived late has since put back what a target lost, so the refusal no longer shows.
    let is_copying = |pnode: &String, leg: &Leg| {
        found[pnode].fence.within(leg.range).all(|interval| interval.status.copy == Some(wave.copy))
    };
    if wave.legs.iter().all(|leg| is_copying(&leg.from, leg) && is_copying(&leg.to, leg)) {
        return Fault::lost_copy(format!("{}, so it is copied again", fault.message));
    }
    fault
}

/// The ranges that the targets and all their standbys have, which their sources may purge.
pub async fn secured(shards: &Shards, wave: &Wave) -> Result<Vec<PointRange>, Fault> {
    let targets = wave.legs.iter().map(|leg| &*leg.to).unique().collect_vec();
    let found = match shards.inspect_all(&targets, TIMEOUT).await {
        Err(fault) if fault.hold.is_none() => return Ok(vec![]),
        found => found?,
    };
    for leg in &wave.legs {
        if let Some(lost) =
            found[&leg.to].fence.within(leg.range).find(|interval| interval.status.state != RangeState::Owned)
        {
            let message =
                format!("pnode {}: it has opened {}, and its fence is now {}", leg.to, lost.range, lost.status.state);
            return Err(Fault::permanent(HoldCode::FenceMismatch, message).on(&leg.to));
        }
    }
    Ok(coalesce(found.values().flat_map(Inspection::secured)))
}

/// A copy begins by clearing its range, so a vnode may not move back while its old rows are still needed.
pub fn check_kept_rows(wave: &Wave, found: &BTreeMap<String, Inspection>) -> Result<(), Fault> {
    let is_too_soon = |leg: &&Leg| {
        let mut kept =
            found[&leg.to].fence.within(leg.range).filter(|interval| interval.status.state == RangeState::Kept);
        kept.any(|kept| found[&leg.from].unreplicated.iter().any(|range| range.overlaps(kept.range)))
    };
    wave.legs.iter().find(is_too_soon).map_or(Ok(()), |Leg { range, from, to, .. }| {
        Err(Fault::transient(format!(
            "pnode {to} keeps the rows of {range} until the standbys of pnode {from} have them"
        )))
    })
}
