//! Findings about operations that need a person, or are getting nowhere.

use crate::protocol::{
    finding::{Finding, FindingCode},
    operation::{HoldCode, Operation, OperationState, Progress},
};

const STALLED_AFTER_SECONDS: f64 = 10.0;
/// Even a wait that is part of the work is critical after this long, if it is a step that keeps being refused.
const REFUSED_FOR_SECONDS: f64 = 60.0;
/// One rollback is a hiccup.
const ROLLBACKS_TO_REPORT: u32 = 2;

pub struct Seen<'a> {
    pub operation: &'a Operation,
    pub seconds_without_progress: f64,
    /// Its group has a live manager.
    pub is_staffed: bool,
    /// The share of keys whose writes wait for its wave.
    pub frozen_share: f64,
    /// Some pnode of its ring is listening at another's address.
    pub has_wrong_address: bool,
}

/// Whether an active operation's rate and ETA would mislead.
pub fn is_stuck(progress: &Progress, seconds_without_progress: f64) -> bool {
    seconds_without_progress >= STALLED_AFTER_SECONDS || progress.rollbacks >= ROLLBACKS_TO_REPORT
}

pub fn find(seen: &Seen<'_>) -> Option<Finding> {
    let Operation { id, ring, state, detail, held, progress, .. } = seen.operation;
    let finding = |code, what: String, remedy: String| {
        let found = Finding::new(code, id, format!("operation {id} on ring {ring} {what}"), remedy);
        Some(Finding { ring: Some(ring.clone()), ..found.costing(0.0, seen.frozen_share) })
    };
    let mend = format!("mend what it waits for, and it goes on by itself; or run `ringway operation cancel {id}`");
    let seconds = seen.seconds_without_progress;
    if let Some(held) = held {
        let remedy = match held.code {
            HoldCode::ForeignIdentity if seen.has_wrong_address => {
                format!("mend the pnodes' addresses, and run `ringway operation resume {id}`")
            }
            _ => format!("`{}`", held.next_command),
        };
        finding(FindingCode::OperationHeld, format!("is held ({}): {detail}", held.code), remedy)
    } else if *state == OperationState::Paused && seen.frozen_share > 0.0 {
        finding(
            FindingCode::OperationPaused,
            "is paused with vnodes read-only".into(),
            format!("`ringway operation resume {id}`"),
        )
    } else if !state.is_active() {
        None
    } else if !seen.is_staffed {
        finding(FindingCode::OperationStalled, format!("is {detail}"), "start a manager".into())
    } else if progress.rollbacks >= ROLLBACKS_TO_REPORT {
        let cause = progress.rollback_cause.as_deref().unwrap_or_default();
        let what = format!("has rolled back {} times in a row, the last because {cause}", progress.rollbacks);
        finding(FindingCode::MoveRollingBack, what, mend)
    } else if seconds >= STALLED_AFTER_SECONDS {
        let is_mild = progress.expects_delay && !(detail.starts_with("waiting:") && seconds > REFUSED_FOR_SECONDS);
        let what = format!("has made no progress for {seconds:.0} s, and is at: {detail}");
        finding(FindingCode::OperationStalled, what, mend).map(|found| found.downgraded_if(is_mild))
    } else {
        None
    }
}
