//! Split, merge and change of state. None touches an object's row, unless a merge must first gather
//! its vnodes on one pnode.

use super::{barrier, job::Job, moves};
use crate::{
    control::rules::{
        fault::{Fault, Stop},
        operation::{Checkpoint, Stage},
        transitions::{check_mergeable, check_transition, to_owners, widened},
    },
    placement::{Backend, Edit, Entry, Mode, Point, PointRange, Ring, VnodeId, reshape, transitions::Condition},
    protocol::{fence::Command, operation::HoldCode},
};

async fn announce(job: &Job, detail: String) -> Result<String, Stop> {
    barrier::announce(job, job.checkpoint().version).await;
    Ok(detail)
}

fn closing(ring: &Ring) -> Checkpoint {
    Checkpoint { stage: Stage::Closing, version: ring.version().next(), ..Checkpoint::default() }
}

pub async fn split(job: &Job, vnode: VnodeId, at: Point, halve: bool) -> Result<String, Stop> {
    if job.checkpoint().stage == Stage::Fresh {
        job.check_stop_requested()?;
        let cut = |ring: &Ring| {
            ring.vnode(vnode).filter(|_| halve).and_then(|vnode| reshape::middle(vnode.range)).unwrap_or(at)
        };
        let ring = job.claim_for(|ring| vec![ring.vnode_at(cut(ring)).range]).await?;
        let at = cut(&ring);
        let whole = ring.vnode_at(cut(&ring));
        if whole.range.start == at {
            return Ok(format!("vnode {} already starts at {at}", whole.entry.id));
        }
        check_transition(&ring, &[whole.range], Condition::Splitting)?;
        let change = job.begin_on_ring().await?;
        let edit = reshape::split(&change.ring, &[at], change.row.next_vnode);
        let checkpoint = closing(&change.ring);
        let summary = format!("split vnode {} at {at}, making vnode {}", whole.entry.id, change.row.next_vnode);
        job.meter.say(&summary);
        job.commit_version(change, edit, &summary, checkpoint).await?;
    }
    announce(job, job.meter.detail()).await
}

pub async fn merge(job: &Job, range: PointRange) -> Result<String, Stop> {
    if job.checkpoint().stage == Stage::Fresh {
        job.check_stop_requested()?;
        let ring = job.claim_for(|ring| widened(ring, &[range])).await?;
        let range = widened(&ring, &[range])[0];
        check_mergeable(&ring, range)?;
        job.remember(Checkpoint { keeps_claim: true, ..job.checkpoint() });
        moves::run(job, |ring| reshape::gather(ring, range)).await?;

        let change = job.begin_on_ring().await?;
        let edit = reshape::merge(&change.ring, &[range]);
        let checkpoint = closing(&change.ring);
        let summary = format!(
            "merged {} vnodes into vnode {}",
            edit.removed.len() + 1,
            change.ring.vnode_at(range.start).entry.id
        );
        job.meter.say(&summary);
        job.commit_version(change, edit, &summary, checkpoint).await?;
    }
    announce(job, job.meter.detail()).await
}

/// Records a version that gives the ranges a mode, and the stage that is to enforce it.
pub async fn record_mode(
    job: &Job,
    ranges: &[PointRange],
    mode: Mode,
    stage: Stage,
    summary: &str,
) -> Result<(), Stop> {
    let change = job.begin_on_ring().await?;
    let differing =
        ranges.iter().flat_map(|range| change.ring.vnodes_in(*range)).filter(|vnode| vnode.entry.mode != mode);
    let edit = Edit { upserts: differing.map(|vnode| Entry { mode, ..vnode.entry }).collect(), ..Edit::default() };
    let checkpoint = Checkpoint { stage, version: change.ring.version().next(), keeps_claim: true, ..job.checkpoint() };
    job.commit_version(change, edit, summary, checkpoint).await.map(drop)
}

/// Brings the fences to the recorded version.
pub async fn enforce_mode(job: &Job, ranges: &[PointRange]) -> Result<(), Stop> {
    if job.backend == Backend::Store {
        job.shards()
            .await?
            .fence(job.checkpoint().version, to_owners(&*job.ring().await?, ranges, Command::SetMode))
            .await?;
    }
    Ok(())
}

pub async fn set_state(job: &Job, ranges: &[PointRange], mode: Mode) -> Result<String, Stop> {
    let count = |ring: &Ring| ranges.iter().map(|range| ring.vnodes_in(*range).count()).sum::<usize>();
    let summary = |ring: &Ring| format!("made {} of {} vnodes {mode}", count(ring), ring.vnode_count());
    if job.checkpoint().stage == Stage::Fresh {
        job.check_stop_requested()?;
        let ring = job.claim_for(|ring| widened(ring, ranges)).await?;
        if widened(&ring, ranges) != ranges {
            return Err(Fault::permanent(
                HoldCode::IllegalTransition,
                "a merge has joined these vnodes with others; cancel this, and ask again",
            )
            .into());
        }
        check_transition(&ring, ranges, mode.into())?;
        record_mode(job, ranges, mode, Stage::Begun, &summary(&ring)).await?;
    }
    enforce_mode(job, ranges).await?;
    let detail = summary(&*job.ring().await?);
    if job.backend == Backend::Store {
        return announce(job, detail).await;
    }
    barrier::reach(job, job.checkpoint().version).await?;
    Ok(detail)
}
