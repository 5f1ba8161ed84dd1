//! The next step of a wave: a pure function of its record and of what has been seen.

use std::collections::BTreeMap;

use super::{
    fault::Fault,
    operation::StopRequest,
    wave::{Leg, Side, Wave},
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
    /// Take the last of the backlog.
    Drain,
    Seal,
    Confirm,
    Adopt,
    Release,
    Open,
    Purge,
    Reopen,
    Discard,
    Barrier,
    /// A barrier that gives up soon, because writes are waiting and the fence makes it safe.
    BriefBarrier,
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
            Self::Seal => tell(Side::Target, Command::Seal),
            Self::Adopt => tell(Side::Target, Command::Adopt),
            Self::Open => tell(Side::Target, Command::Open),
            Self::Discard => tell(Side::Target, Command::Discard),
            Self::Transfer => Effect::Copy(CopyTask::Transfer),
            Self::Recompare => Effect::Copy(CopyTask::Recompare),
            Self::Drain => Effect::Copy(CopyTask::Drain),
            Self::Confirm => Effect::Copy(CopyTask::Confirm),
            Self::Barrier => Effect::Barrier,
            Self::BriefBarrier => Effect::BriefBarrier,
            Self::Hook(hook) => Effect::Hook(hook),
        }
    }
}

pub enum Effect {
    /// Commands for each pnode's fence.
    Fence(BTreeMap<String, Vec<RangeCommand>>),
    Copy(CopyTask),
    Barrier,
    BriefBarrier,
    Hook(Hook),
}

/// The tasks that a target does in steps.
#[derive(Clone, Copy)]
pub enum CopyTask {
    Transfer,
    Recompare,
    Drain,
    Confirm,
}

/// What a phase does, in order. A wave that has stood paused is compared whole once more.
pub fn script(mover: Mover, wave: &Wave) -> &'static [Task] {
    use {self::Hook as H, Task::*};
    let unreleased = sabotage::removed(Safeguard::Release);
    match (mover, wave.phase) {
        (_, Phase::Pending | Phase::Done | Phase::Cancelled) => &[],
        (Mover::Shards, Phase::Copying) if wave.paused_at.is_some() => {
            &[Log, Receive, Transfer, Recompare, Barrier, Transfer]
        }
        (Mover::Shards, Phase::Copying) => &[Log, Receive, Transfer, Barrier, Transfer],
        (Mover::Shards, Phase::ReadOnly) => &[Freeze, Barrier],
        (Mover::Shards, Phase::Moving) if wave.paused_at > Some(Phase::Copying) => &[Drain, Seal, Recompare, Confirm],
        (Mover::Shards, Phase::Moving) => &[Drain, Seal, Confirm],
        (Mover::Shards, Phase::Committed) if unreleased => &[Adopt, BriefBarrier],
        (Mover::Shards, Phase::Committed) => &[Adopt, BriefBarrier, Release],
        (Mover::Shards, Phase::Writable) if unreleased => &[Open, BriefBarrier, Release, Purge],
        (Mover::Shards, Phase::Writable) => &[Open, BriefBarrier, Purge],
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
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Do(Task),
    Enter(Phase),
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
}

pub fn step(wave: &Wave, seen: &Seen) -> Action {
    let ends_copy = seen.fault.as_ref().is_some_and(|fault| fault.hold.is_some() || fault.spoils_copy);
    let (turn_back, next) = match wave.phase {
        Phase::Pending => (false, Phase::Copying),
        // Nobody waits on a copy, so it keeps its progress through a transient fault or a pause.
        Phase::Copying => (ends_copy || seen.stop_request == Some(StopRequest::Cancel), Phase::ReadOnly),
        Phase::ReadOnly | Phase::Moving => {
            let next = if wave.phase == Phase::ReadOnly { Phase::Moving } else { Phase::Committed };
            (seen.fault.is_some() || seen.stop_request.is_some() || (seen.overdue && is_timed(wave, seen)), next)
        }
        Phase::Committed => (false, Phase::Writable),
        Phase::Writable | Phase::Done => (false, Phase::Done),
        Phase::RollingBack | Phase::Cancelled => (false, Phase::Pending),
    };
    let awaits_person =
        seen.mover == Mover::Person && wave.phase == Phase::Moving && wave.paused_at != Some(Phase::Moving);
    match (&seen.fault, script(seen.mover, wave).get(seen.done)) {
        _ if turn_back => Action::Enter(Phase::RollingBack),
        (Some(fault), _) => Action::Report(fault.clone()),
        _ if wave.phase == Phase::Copying && seen.stop_request == Some(StopRequest::Pause) => Action::Pause,
        (None, Some(task)) => Action::Do(*task),
        _ if seen.stop_request.is_none() && (seen.pause_at == Some(wave.phase) || awaits_person) => Action::Pause,
        _ => Action::Enter(next),
    }
}
