//! The next step of a wave: a pure function of its record and of what has been seen.

use super::{
    fault::Fault,
    operation::StopRequest,
    wave::{Leg, Side, Wave},
};
use crate::{
    protocol::{fence::Command, operation::Phase},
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
    /// The fence command that this task is, if it is one.
    pub fn command(self, purge_after: impl Fn(&Leg) -> u64) -> Option<(Side, impl Fn(&Leg) -> Command)> {
        let (side, command) = match self {
            Self::Log => (Side::Source, Command::Log { brake_ms: 0 }),
            Self::Freeze => (Side::Source, Command::Freeze),
            Self::Release => (Side::Source, Command::Release),
            Self::Purge => (Side::Source, Command::Purge { after_seconds: 0 }),
            Self::Reopen => (Side::Source, Command::Reopen),
            Self::Receive => (Side::Target, Command::Receive(Default::default())),
            Self::Seal => (Side::Target, Command::Seal),
            Self::Adopt => (Side::Target, Command::Adopt),
            Self::Open => (Side::Target, Command::Open),
            Self::Discard => (Side::Target, Command::Discard),
            _ => return None,
        };
        Some((side, move |leg: &Leg| match command {
            Command::Receive(_) => Command::Receive(leg.mode),
            Command::Purge { .. } => Command::Purge { after_seconds: purge_after(leg) },
            other => other,
        }))
    }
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
