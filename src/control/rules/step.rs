//! The next step of a wave: a pure function of its record and of what has been seen.

use std::collections::BTreeMap;

use super::{
    fault::Fault,
    operation::StopRequest,
    wave::{HandoffStage, Leg, Pair, Side, Wave},
};
use crate::{
    protocol::{
        fence::{Command, RangeCommand},
        operation::Phase,
    },
    sabotage::{self, Safeguard},
};

/// What moves the data.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mover {
    Shards,
    Webhook,
    /// The operator, while the wave is paused at `moving`.
    Person,
}

#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Task {
    Log,
    Receive,
    /// Copy, compare, and catch up until the backlog is small.
    Transfer,
    Recompare,
    Freeze,
    ArmSources,
    ArmTargets,
    /// Wait until every target has opened.
    Handoff,
    /// Reopen each source, or find that it has released.
    Disarm,
    Adopt,
    Release,
    Open,
    Purge,
    Reopen,
    Discard,
    Barrier,
    #[strum(to_string = "webhook_{0}")]
    Hook(Hook),
}

#[derive(Clone, Copy, Debug, PartialEq, strum::Display, serde::Serialize, utoipa::ToSchema)]
#[strum(serialize_all = "snake_case")]
#[serde(rename_all = "snake_case")]
pub enum Hook {
    Prepare,
    Copy,
    Verify,
    Abort,
    Purge,
}

impl Task {
    /// What the task comes to. Rows that a source keeps for `purge_after` seconds may differ by leg.
    pub fn effect(self, wave: &Wave, purge_after: impl Fn(&Leg) -> u64) -> Effect {
        let tell = |side, command| Effect::Fence(wave.orders(side, |_| command));
        match self {
            Self::Log => tell(Side::Source, Command::Log { brake_ms: 0 }),
            Self::Freeze => tell(Side::Source, Command::Freeze),
            Self::Release => tell(Side::Source, Command::Release),
            Self::Purge => {
                Effect::Fence(wave.orders(Side::Source, |leg| Command::Purge { after_seconds: purge_after(leg) }))
            }
            Self::Reopen => tell(Side::Source, Command::Reopen),
            Self::Receive => Effect::Fence(wave.orders(Side::Target, |leg| Command::Receive(leg.mode))),

            Self::Adopt => tell(Side::Target, Command::Adopt),
            Self::Open => tell(Side::Target, Command::Open),
            Self::Discard => tell(Side::Target, Command::Discard),
            Self::Transfer => Effect::Copy(CopyTask::Transfer),
            Self::Recompare => Effect::Copy(CopyTask::Recompare),
            Self::ArmSources => Effect::Arm(Side::Source),
            Self::ArmTargets => Effect::Arm(Side::Target),
            Self::Handoff => Effect::AwaitOpening,
            Self::Disarm => Effect::Disarm,
            Self::Barrier => Effect::Barrier,
            Self::Hook(hook) => Effect::Hook(hook),
        }
    }
}

pub enum Effect {
    /// Commands for each pnode's fence.
    Fence(BTreeMap<String, Vec<RangeCommand>>),
    Copy(CopyTask),
    Arm(Side),
    AwaitOpening,
    Disarm,
    Barrier,
    Hook(Hook),
}

/// The tasks that a target does in steps.
#[derive(Clone, Copy)]
pub enum CopyTask {
    Transfer,
    Recompare,
}

/// What a phase does, in order. A wave that has stood paused is compared whole once more.
pub fn script(mover: Mover, wave: &Wave) -> &'static [Task] {
    use {self::Hook as H, Task::*};
    match (mover, wave.phase) {
        (_, Phase::Pending | Phase::Done | Phase::Cancelled) => &[],
        (Mover::Shards, Phase::Copying) if wave.paused_at.is_some() => &[Log, Receive, Transfer, Recompare, Barrier],
        (Mover::Shards, Phase::Copying) => &[Log, Receive, Transfer, Barrier],
        (Mover::Shards, Phase::ReadOnly) if wave.freezes => &[Freeze, Barrier],
        (Mover::Shards, Phase::ReadOnly) => &[Barrier],
        (Mover::Shards, Phase::Moving) => match wave.stage() {
            None if wave.paused_at > Some(Phase::Copying) => &[Freeze, Barrier, Transfer, Recompare],
            None if wave.freezes => &[Freeze, Barrier, Transfer],
            None => &[Barrier, Transfer],
            Some(HandoffStage::Armed) if sabotage::removed(Safeguard::AwaitOpening) => &[ArmSources, ArmTargets],
            Some(HandoffStage::Armed) => &[ArmSources, ArmTargets, Handoff],
            Some(HandoffStage::Disarming) => &[Disarm],
            Some(HandoffStage::Released) => &[ArmTargets, Handoff],
        },
        // After a handoff these change only versions. They do more for a wave of protocol 1.
        (Mover::Shards, Phase::Committed) => &[Adopt, Barrier, Release],
        (Mover::Shards, Phase::Writable) => &[Open, Barrier, Purge],
        (Mover::Shards, Phase::RollingBack) => &[Reopen, Discard],
        (Mover::Webhook, Phase::Copying) => &[Hook(H::Prepare), Barrier],
        (Mover::Webhook, Phase::Moving) => &[Barrier, Hook(H::Copy), Hook(H::Verify)],
        (Mover::Webhook, Phase::Writable) => &[Barrier, Hook(H::Purge)],
        (Mover::Webhook, Phase::RollingBack) => &[Hook(H::Abort)],
        (Mover::Person, Phase::RollingBack) => &[],
        (Mover::Webhook | Mover::Person, _) => &[Barrier],
    }
}

#[derive(Clone, Debug)]
pub struct Seen {
    pub mover: Mover,
    /// How many of the phase's tasks have been confirmed. After a crash it is 0.
    pub done: usize,
    /// What the next task met.
    pub fault: Option<Fault>,
    pub stop_request: Option<StopRequest>,
    pub pause_at: Option<Phase>,
    /// The time for which writes may wait has run out, or nobody knows when it began.
    pub overdue: bool,
    /// From `read_only` on, some proxy holds writes because its ring says so: any of an `http` ring, or
    /// one of protocol 1.
    pub proxies_hold_writes: bool,
    /// What `Disarm` found.
    pub released: Vec<Pair>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Do(Task),
    Enter(Phase),
    HandOff(HandoffStage),
    Pause,
    /// Wait and try again, or hold.
    Report(Fault),
}

/// Whether the wave is racing the clock.
pub fn is_timed(wave: &Wave, seen: &Seen) -> bool {
    let blocks_writes = |phase: Option<Phase>| matches!(phase, Some(Phase::ReadOnly | Phase::Moving));
    blocks_writes(Some(wave.phase))
        && !blocks_writes(wave.paused_at)
        && !blocks_writes(seen.pause_at)
        && seen.mover != Mover::Person
        && seen.proxies_hold_writes
        && matches!(wave.stage(), None | Some(HandoffStage::Armed))
}

/// Whether a wave that enters `phase` has to stop its sources' writes, in order to pause there.
pub fn must_freeze(phase: Phase, seen: &Seen) -> bool {
    seen.mover == Mover::Shards && matches!(phase, Phase::ReadOnly | Phase::Moving) && seen.pause_at == Some(phase)
}

/// A wave that nobody waits on keeps its copy through any transient fault.
fn turns_back(wave: &Wave, seen: &Seen) -> bool {
    let ends_copy = seen.fault.as_ref().is_some_and(|fault| fault.hold.is_some() || fault.spoils_copy);
    let is_of_protocol_1 = seen.mover == Mover::Shards && wave.protocol < 2;
    let writes_wait = seen.proxies_hold_writes || wave.freezes;
    match (wave.phase, wave.stage()) {
        (Phase::Copying, _) => ends_copy || is_of_protocol_1 || seen.stop_request == Some(StopRequest::Cancel),
        (Phase::ReadOnly | Phase::Moving, None | Some(HandoffStage::Armed)) => {
            ends_copy
                || is_of_protocol_1
                || seen.stop_request.is_some()
                || (seen.fault.is_some() && writes_wait)
                || (seen.overdue && is_timed(wave, seen))
        }
        _ => false,
    }
}

/// What follows once a phase's tasks are done.
fn onward(wave: &Wave, seen: &Seen) -> Action {
    let awaits_person =
        seen.mover == Mover::Person && wave.phase == Phase::Moving && wave.paused_at != Some(Phase::Moving);
    let pauses = seen.stop_request.is_none() && (seen.pause_at == Some(wave.phase) || awaits_person);
    match (wave.phase, wave.stage()) {
        (_, Some(HandoffStage::Disarming)) if seen.released.is_empty() => Action::Enter(Phase::RollingBack),
        (_, Some(HandoffStage::Disarming)) => Action::HandOff(HandoffStage::Released),
        (_, Some(_)) => Action::Enter(Phase::Committed),
        // `pause_at` was set after the phase had begun.
        (phase, _) if pauses && must_freeze(phase, seen) && !wave.freezes => Action::Enter(phase),
        _ if pauses => Action::Pause,
        (Phase::Pending, _) => Action::Enter(Phase::Copying),
        (Phase::Copying, _) => Action::Enter(Phase::ReadOnly),
        (Phase::ReadOnly, _) => Action::Enter(Phase::Moving),
        (Phase::Moving, _) if seen.mover == Mover::Shards => Action::HandOff(HandoffStage::Armed),
        (Phase::Moving, _) => Action::Enter(Phase::Committed),
        (Phase::Committed, _) => Action::Enter(Phase::Writable),
        (Phase::Writable | Phase::Done, _) => Action::Enter(Phase::Done),
        (Phase::RollingBack | Phase::Cancelled, _) => Action::Enter(Phase::Pending),
    }
}

pub fn step(wave: &Wave, seen: &Seen) -> Action {
    let must_disarm = wave.handoff.is_some() && !sabotage::removed(Safeguard::DisarmToRollBack);
    match (&seen.fault, script(seen.mover, wave).get(seen.done)) {
        _ if turns_back(wave, seen) && must_disarm => Action::HandOff(HandoffStage::Disarming),
        _ if turns_back(wave, seen) => Action::Enter(Phase::RollingBack),
        (Some(fault), _) => Action::Report(fault.clone()),
        _ if wave.phase == Phase::Copying && seen.stop_request == Some(StopRequest::Pause) => Action::Pause,
        (None, Some(task)) => Action::Do(*task),
        (None, None) => onward(wave, seen),
    }
}
