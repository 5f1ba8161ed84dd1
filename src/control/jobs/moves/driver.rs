//! Observes, asks `step` what to do, and does it.

use std::time::Duration;

use itertools::Itertools;
use tokio::time::{Instant, timeout, timeout_at};

use super::{copy, targets, webhook};
use crate::{
    control::{
        context::compute,
        fleet::shards::{INSPECT_TIMEOUT, Shards},
        jobs::{barrier, job::Job},
        metrics::{MOVE_PHASES, READ_ONLY_SECONDS},
        rules::{
            fault::{Fault, Stop},
            operation::Checkpoint,
            step::{Action, Effect, Mover, Seen, Task, is_timed, step},
            wave::{Leg, Wave},
        },
    },
    placement::{Backend, Ring, coalesce, planner::Move, without},
    protocol::{
        operation::{HoldCode, Phase},
        shard::Change,
        topology::Topology,
    },
    sabotage::failpoint,
    transport::metrics::NO_LABELS,
};

const STORE_BUDGET: Duration = Duration::from_secs(2);
const WEBHOOK_BUDGET: Duration = Duration::from_secs(5);
const BRIEF_BARRIER: Duration = Duration::from_millis(500);
const MISMATCHES_BEFORE_HOLD: u32 = 3;

/// Moves what `plan` asks for, planning again until it asks for nothing.
pub async fn run(job: &Job, plan: impl Fn(&Ring) -> Vec<Move>) -> Result<(), Stop> {
    'plan: loop {
        job.check_stop_requested()?;
        let ring = job.ring().await?;
        let planned = compute(|| plan(&ring));
        let change = job.begin().await?;
        let done = change.plan_moves(job.id, &ring, &planned).await?;
        job.meter.set_moves(done, done + planned.len() as u64);
        job.commit(change, job.checkpoint()).await?;
        if planned.is_empty() {
            return Ok(());
        }
        if job.tuning.pause_at == Some(Phase::Pending) {
            return Err(Stop::Paused("paused at pending".into()));
        }

        let size =
            job.tuning.max_parallel_moves.map_or((ring.vnode_count() / 64).clamp(4, 1024), |count| count as usize);
        for moves in planned.chunks(size) {
            // An operation that holds its whole range needs no claim for each wave.
            if !job.checkpoint().keeps_claim {
                job.claim(&coalesce(moves.iter().map(|step| step.vnode.range))).await?;
            }
            let now = job.ring().await?;
            let name = |ring: &Ring, slot| ring.header().index_of(slot).map(|at| ring.pnodes()[at].name.clone());
            if moves.iter().any(|step| {
                now.vnode_at(step.vnode.range.start) != step.vnode || name(&now, step.to) != name(&ring, step.to)
            }) {
                continue 'plan;
            }
            drive(job, Wave::new(&now, moves)).await?;
        }
    }
}

/// Takes up the wave in the record, if there is one.
pub async fn finish_wave(job: &Job) -> Result<(), Stop> {
    match job.checkpoint().wave {
        Some(wave) => drive(job, wave).await,
        None => Ok(()),
    }
}

struct Driver<'a> {
    job: &'a Job,
    topology: Topology,
    shards: Shards,
}

#[tracing::instrument(name = "wave", skip_all, fields(ring = job.ring_name, moves = %wave))]
async fn drive(job: &Job, mut wave: Wave) -> Result<(), Stop> {
    let driver = Driver { job, topology: job.ring_row().await?.topology, shards: job.shards().await? };
    let (mover, budget) = match (driver.topology.backend, &driver.topology.webhook) {
        (Some(Backend::Http), Some(_)) => {
            (Mover::Webhook, driver.topology.read_only_budget.map_or(WEBHOOK_BUDGET, |span| span.0))
        }
        (Some(Backend::Http), None) => (Mover::Person, Duration::ZERO),
        _ => (Mover::Shards, STORE_BUDGET),
    };
    if wave.phase == Phase::Pending {
        driver.check_before(&wave, mover).await?;
    }
    let mut seen = Seen {
        mover,
        done: 0,
        fault: None,
        stop_request: job.stop_request,
        pause_at: job.tuning.pause_at,
        overdue: false,
    };
    let mut frozen: Option<Instant> = None;
    loop {
        seen.overdue = frozen.is_none_or(|since| since.elapsed() >= budget);
        match step(&wave, &seen) {
            Action::Do(task) => {
                job.meter.say_waiting(format!("{}: {wave}", wave.phase), matches!(task, Task::Hook(_)));
                let late = || {
                    Fault::transient(format!(
                        "writes had waited {}, at `{task}` ({})",
                        humantime::format_duration(budget),
                        job.meter.detail()
                    ))
                };
                let result = match frozen.filter(|_| is_timed(&wave, &seen)) {
                    Some(since) => {
                        timeout_at(since + budget, driver.perform(task, &wave)).await.unwrap_or_else(|_| Err(late()))
                    }
                    None => driver.perform(task, &wave).await,
                };
                seen.done += usize::from(result.is_ok());
                seen.fault = result.err();
            }
            Action::Enter(phase) => {
                failpoint(format!("{}.after", wave.phase)).await;
                if matches!(phase, Phase::Done | Phase::Pending) {
                    return driver.end(wave, phase).await;
                }
                frozen = frozen.or((phase == Phase::ReadOnly).then(Instant::now));
                wave = driver.enter(Wave { fault: seen.fault.take(), ..wave }, phase).await?;
                if let (Phase::Writable | Phase::RollingBack, Some(since)) = (phase, frozen) {
                    READ_ONLY_SECONDS.with_label_values(NO_LABELS).observe(since.elapsed().as_secs_f64());
                }
                seen.done = 0;
                failpoint(format!("{phase}.before")).await;
            }
            Action::Pause => {
                let awaits_copy = mover == Mover::Person && wave.phase == Phase::Moving;
                let advice = if awaits_copy { "; copy their data, then resume" } else { "" };
                let detail = format!("paused at {}: {wave}{advice}", wave.phase);
                job.remember(Checkpoint {
                    wave: Some(Wave { paused_at: Some(wave.phase), ..wave }),
                    awaits_copy,
                    ..job.checkpoint()
                });
                return Err(Stop::Paused(detail));
            }
            Action::Report(fault) => return Err(fault.into()),
        }
    }
}

impl Driver<'_> {
    async fn check_before(&self, wave: &Wave, mover: Mover) -> Result<(), Stop> {
        if let Some(needed) = self.topology.min_proxies {
            let live =
                self.job.control.ledger.proxies(&self.job.ring_id).await?.iter().filter(|proxy| proxy.live).count();
            if live < needed as usize {
                return Err(Fault::transient(format!("{live} proxies are live, and min_proxies is {needed}")).into());
            }
        }
        let pnodes = wave.legs.iter().flat_map(|leg| [leg.from.as_str(), &leg.to]).unique().collect_vec();
        if mover != Mover::Shards {
            return Ok(self.shards.check(&pnodes, false).await?);
        }
        let found = self.shards.inspect_all(&pnodes, INSPECT_TIMEOUT).await?;
        targets::check_kept_rows(wave, &found)?;
        // A pnode that owns nothing may have lost its joining, and is not quarantined for that.
        let join = Change::Join { ring: self.job.ring_name.clone(), keep_replaced: self.topology.keep_replaced };
        let strangers = found.into_iter().filter(|(_, found)| found.identity.current().is_none());
        Ok(self
            .shards
            .direct_all(wave.version, strangers.map(|(pnode, _)| (pnode, join.clone())).collect_vec())
            .await?)
    }

    async fn perform(&self, task: Task, wave: &Wave) -> Result<(), Fault> {
        failpoint(task).await;
        match self.attempt(task, wave).await {
            Err(fault) => Err(targets::explain(&self.shards, wave, task, fault).await),
            done => done,
        }
    }

    async fn attempt(&self, task: Task, wave: &Wave) -> Result<(), Fault> {
        let Self { job, topology, shards } = self;
        let secured = if task == Task::Purge { targets::secured(shards, wave).await? } else { vec![] };
        // Rows that are kept at all are purged by the patrol, once it finds their range secured.
        let purge_after =
            |leg: &Leg| topology.purge_after_seconds().max(u64::from(!without(leg.range, &secured).is_empty()));
        match task.effect(wave, purge_after) {
            Effect::Fence(orders) => {
                let told = shards.fence_for_copy(wave.version, Some(wave.copy), orders);
                if task != Task::Discard {
                    return told.await;
                }
                // A target that is down must not keep a move from being undone. The patrol tells it later.
                _ = timeout(Duration::from_secs(1), told).await;
                Ok(())
            }
            Effect::Copy(task) => copy::perform(job, shards, task, wave).await,
            Effect::Barrier => barrier::reach(job, wave.version).await,
            Effect::BriefBarrier => {
                timeout(BRIEF_BARRIER, barrier::reach(job, wave.version)).await.map_or(Ok(()), |_| Ok(()))
            }
            Effect::Hook(hook) => webhook::call(job, topology.webhook.as_deref().unwrap_or_default(), hook, wave).await,
        }
    }

    async fn enter(&self, wave: Wave, phase: Phase) -> Result<Wave, Stop> {
        let job = self.job;
        let why = wave.fault.as_ref().map_or_else(String::new, |fault| format!(", because {}", fault.message));
        let summary = format!("{phase}: {wave}{why}");
        job.meter.enter(Some(phase), &summary);
        let change = job.begin_on_ring().await?;
        let (mut wave, edit) = wave.entering(phase, &change.ring);
        wave.frozen_at = wave.frozen_at.or((phase == Phase::ReadOnly).then_some(change.row.now));
        change
            .transaction
            .set_phase(job.id, &wave.vnodes(&change.ring).map(|(_, vnode)| vnode.entry.id).collect_vec(), phase)
            .await?;
        job.commit_version(
            change,
            edit,
            &summary,
            Checkpoint { wave: Some(wave.clone()), awaits_copy: false, ..job.checkpoint() },
        )
        .await?;
        MOVE_PHASES.with_label_values(&[<&str>::from(phase)]).inc_by(wave.size());
        tracing::info!(version = wave.version.0, "{phase}{why}");
        Ok(wave)
    }

    /// The wave is done, or has been rolled back.
    async fn end(&self, wave: Wave, phase: Phase) -> Result<(), Stop> {
        let job = self.job;
        let ring = self.job.ring().await?;
        let mut checkpoint = Checkpoint { wave: None, ..job.checkpoint() };
        let mut fault = (phase == Phase::Pending).then(|| {
            wave.fault
                .clone()
                .unwrap_or_else(|| Fault::transient("a cutover was interrupted, and is being tried again"))
        });
        match &mut fault {
            Some(fault) if fault.hold == Some(HoldCode::ComparisonFailed) => {
                checkpoint.mismatches = (checkpoint.mismatches + 1) % MISMATCHES_BEFORE_HOLD;
                fault.hold.take_if(|_| checkpoint.mismatches > 0);
            }
            Some(_) => {}
            None => checkpoint.mismatches = 0,
        }
        let change = job.begin().await?;
        change.set_phase(job.id, &wave.vnodes(&ring).map(|(_, vnode)| vnode.entry.id).collect_vec(), phase).await?;
        if !checkpoint.keeps_claim {
            change.release_claim(job.id).await?;
        }
        job.meter.end_wave(fault.as_ref().map_or(Ok(wave.size()), |fault| Err(&fault.message)));
        job.commit(change, checkpoint).await?;
        tracing::info!("{}", if fault.is_none() { "done" } else { "rolled back" });
        MOVE_PHASES.with_label_values(&[<&str>::from(phase)]).inc_by(wave.size());
        job.check_stop_requested()?;
        fault.map_or(Ok(()), |fault| Err(fault.into()))
    }
}
