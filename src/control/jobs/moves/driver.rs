//! Observes, asks `step` what to do, and does it.

use std::{collections::BTreeMap, time::Duration};

use itertools::Itertools;
use tokio::time::{Instant, timeout, timeout_at};

use super::{copy, handoff, targets, webhook};
use crate::{
    control::{
        context::compute,
        fleet::{
            addresses::inspect_each,
            shards::{INSPECT_TIMEOUT, Shards},
        },
        jobs::{
            barrier,
            job::{Job, RingChange},
        },
        metrics::{MOVE_PHASES, READ_ONLY_SECONDS},
        rules::{
            fault::{Fault, Stop},
            operation::Checkpoint,
            step::{Action, Effect, Mover, Seen, Task, is_timed, must_freeze, step},
            wave::{HandoffStage, Leg, Pair, Wave},
        },
    },
    placement::{Backend, Edit, Ring, coalesce, planner::Move, without},
    protocol::{
        cluster::ProxySession,
        operation::{HoldCode, Phase},
        shard::{Change, Inspect, Inspection},
        topology::Topology,
    },
    sabotage::failpoint,
    transport::metrics::NO_LABELS,
};

/// Only while a proxy of protocol 1 is live.
const STORE_BUDGET: Duration = Duration::from_secs(2);
const WEBHOOK_BUDGET: Duration = Duration::from_secs(5);

const GLANCE_TIMEOUT: Duration = Duration::from_millis(500);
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
        proxies_hold_writes: driver.proxies_hold_writes(mover).await?,
        released: vec![],
    };
    let mut frozen: Option<Instant> = None;
    loop {
        seen.overdue = frozen.is_none_or(|since| since.elapsed() >= budget);
        match step(&wave, &seen) {
            Action::Do(task) => {
                job.meter.say_waiting(format!("{}: {wave}", wave.phase), matches!(task, Task::Hook(_)));
                let late = || {
                    Fault::transient(format!(
                        "writes had waited {}{}, at `{task}` ({})",
                        humantime::format_duration(budget),
                        if mover == Mover::Shards { " in a proxy that needs upgrading" } else { "" },
                        job.meter.detail()
                    ))
                };
                let result = match frozen.filter(|_| is_timed(&wave, &seen)) {
                    Some(since) => {
                        timeout_at(since + budget, driver.perform(task, &wave)).await.unwrap_or_else(|_| Err(late()))
                    }
                    None => driver.perform(task, &wave).await,
                };
                match result {
                    Ok(learned) => (seen.done, seen.released) = (seen.done + 1, learned),
                    Err(fault) => seen.fault = Some(fault),
                }
            }
            Action::HandOff(stage) => {
                failpoint(if stage == HandoffStage::Armed { "moving.after" } else { "disarming" }).await;
                let fault = seen.fault.take().filter(|_| stage == HandoffStage::Disarming);
                wave = driver.hand_off(Wave { fault, ..wave }, stage, &seen).await?;
                seen.done = 0;
            }
            Action::Enter(phase) => {
                failpoint(
                    wave.stage().map_or_else(|| format!("{}.after", wave.phase), |stage| format!("{stage}.after")),
                )
                .await;
                if matches!(phase, Phase::Done | Phase::Pending) {
                    return driver.end(wave, phase).await;
                }
                if phase == Phase::ReadOnly {
                    seen.proxies_hold_writes = driver.proxies_hold_writes(mover).await?;
                    frozen = (seen.proxies_hold_writes || must_freeze(phase, &seen)).then(Instant::now);
                }
                wave = driver.enter(Wave { fault: seen.fault.take().or(wave.fault), ..wave }, phase, &seen).await?;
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
            Action::Report(fault) => {
                if wave.handoff.is_some()
                    && wave.frozen_at.is_none()
                    && handoff::has_closed_ranges(&driver.shards, &wave).await
                {
                    wave.frozen_at = Some(job.ring_row().await?.now);
                    job.save(Checkpoint { wave: Some(wave), ..job.checkpoint() }).await?;
                }
                return Err(fault.into());
            }
        }
    }
}

impl Driver<'_> {
    async fn proxies_hold_writes(&self, mover: Mover) -> Result<bool, Stop> {
        let is_old = |proxy: &ProxySession| proxy.live && proxy.protocol < 2;
        Ok(mover != Mover::Shards || self.job.control.ledger.proxies(&self.job.ring_id).await?.iter().any(is_old))
    }

    /// A process that does not answer cannot hold this up. If it is an old one, the fence still binds it.
    async fn check_protocols(&self, found: &BTreeMap<String, Inspection>) -> Result<(), Fault> {
        for (pnode, found) in found {
            let (_, urls) = self.shards.address(pnode)?;
            let others = if urls.len() > 1 { &urls[..] } else { &[] };
            let others = inspect_each(&self.job.control, pnode, others, &Inspect::default(), GLANCE_TIMEOUT).await;
            if others.iter().flat_map(|(_, found)| found).chain([found]).any(|found| found.protocol < 2) {
                return Err(Fault::transient(format!(
                    "pnode {pnode} has a shard of protocol 1; its moves start once that has been upgraded"
                )));
            }
        }
        Ok(())
    }

    async fn check_before(&self, wave: &Wave, mover: Mover) -> Result<(), Stop> {
        if let Some(needed) = self.topology.min_proxies {
            let live =
                self.job.control.ledger.proxies(&self.job.ring_id).await?.iter().filter(|proxy| proxy.live).count();
            if live < needed as usize {
                return Err(Fault::transient(format!("{live} proxies are live, and min_proxies is {needed}")).into());
            }
        }
        let pnodes = wave.pnodes();
        if mover != Mover::Shards {
            return Ok(self.shards.check(&pnodes, false).await?);
        }
        let found = self.shards.inspect_all(&pnodes, INSPECT_TIMEOUT).await?;
        self.check_protocols(&found).await?;
        targets::check_kept_rows(wave, &found)?;
        // A pnode that owns nothing may have lost its joining, and is not quarantined for that.
        let join = Change::Join { ring: self.job.ring_name.clone(), keep_replaced: self.topology.keep_replaced };
        let strangers = found.into_iter().filter(|(_, found)| found.identity.current().is_none());
        Ok(self
            .shards
            .direct_all(wave.version, strangers.map(|(pnode, _)| (pnode, join.clone())).collect_vec())
            .await?)
    }

    /// Gives the pairs that it has found released.
    async fn perform(&self, task: Task, wave: &Wave) -> Result<Vec<Pair>, Fault> {
        failpoint(task).await;
        match self.attempt(task, wave).await {
            Err(fault) => Err(targets::explain(&self.shards, wave, task, fault).await),
            done => done,
        }
    }

    async fn attempt(&self, task: Task, wave: &Wave) -> Result<Vec<Pair>, Fault> {
        let Self { job, topology, shards } = self;
        let secured = if task == Task::Purge { targets::secured(shards, wave).await? } else { vec![] };
        // Rows that are kept at all are purged by the patrol, once it finds their range secured.
        let purge_after =
            |leg: &Leg| topology.purge_after_seconds().max(u64::from(!without(leg.range, &secured).is_empty()));
        match task.effect(wave, purge_after) {
            // A target that is down must not keep a move from being undone. The patrol tells it later.
            Effect::Fence(orders) if task == Task::Discard => {
                _ = timeout(Duration::from_secs(1), shards.fence_for_copy(wave.version, Some(wave.copy), orders)).await
            }
            Effect::Fence(orders) => shards.fence_for_copy(wave.version, Some(wave.copy), orders).await?,
            Effect::Copy(task) => copy::perform(job, shards, task, wave).await?,
            Effect::Arm(side) => handoff::arm(shards, wave, side).await?,
            Effect::AwaitOpening => {
                let closed = handoff::await_opening(shards, wave).await?;
                if wave.frozen_at.is_none() {
                    READ_ONLY_SECONDS.with_label_values(NO_LABELS).observe(closed.as_secs_f64());
                }
            }
            Effect::Disarm => return handoff::disarm(shards, wave).await,
            Effect::Barrier => barrier::reach(job, wave.version).await?,
            Effect::Hook(hook) => {
                webhook::call(job, topology.webhook.as_deref().unwrap_or_default(), hook, wave).await?
            }
        }
        Ok(vec![])
    }

    async fn enter(&self, wave: Wave, phase: Phase, seen: &Seen) -> Result<Wave, Stop> {
        let change = self.job.begin_on_ring().await?;
        let (mut wave, edit) = wave.entering(phase, &change.ring);
        wave.freezes |= must_freeze(phase, seen);
        if matches!(phase, Phase::ReadOnly | Phase::Moving) && (seen.proxies_hold_writes || wave.freezes) {
            wave.frozen_at.get_or_insert(change.row.now);
        }
        self.record(change, &wave, edit, phase.into()).await?;
        MOVE_PHASES.with_label_values(&[<&str>::from(phase)]).inc_by(wave.size());
        Ok(wave)
    }

    async fn hand_off(&self, wave: Wave, stage: HandoffStage, seen: &Seen) -> Result<Wave, Stop> {
        let change = self.job.begin_on_ring().await?;
        let reads_only = seen.pause_at == Some(Phase::Committed);
        let (mut wave, edit) = wave.handing_off(stage, reads_only, &seen.released, &change.ring);
        let is_closed = seen.proxies_hold_writes || reads_only || stage == HandoffStage::Released;
        wave.frozen_at = is_closed.then(|| wave.frozen_at.unwrap_or(change.row.now));
        self.record(change, &wave, edit, &stage.to_string()).await.map(|()| wave)
    }

    async fn record(&self, change: RingChange, wave: &Wave, edit: Edit, word: &str) -> Result<(), Stop> {
        let job = self.job;
        let why = wave.fault.as_ref().map_or_else(String::new, |fault| format!(", because {}", fault.message));
        let summary = format!("{word}: {wave}{why}");
        job.meter.enter(Some(wave.phase), &summary);
        let checkpoint = Checkpoint { wave: Some(wave.clone()), awaits_copy: false, ..job.checkpoint() };
        job.commit_version(change, edit, &summary, checkpoint).await?;
        tracing::info!(version = wave.version.0, "{word}{why}");
        Ok(())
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
        if phase == Phase::Done {
            change.record_wave(job.id, &wave.vnodes(&ring).map(|(_, vnode)| vnode.entry.id).collect_vec()).await?;
        }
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
