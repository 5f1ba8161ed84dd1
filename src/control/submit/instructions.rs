//! Passes an operator's pause, resume, cancel or tuning on to a running operation.

use crate::{
    control::{
        context::Control,
        rules::operation::{StopRequest, Work},
        store::operations::{self, Record},
    },
    protocol::{
        ApiError, Code,
        operation::{OperationId, OperationState, Phase, Retune, Tuning},
    },
};

#[derive(Clone, Copy)]
pub enum Instruction {
    Pause,
    Resume,
    Cancel,
    Tune(Retune),
}

/// A record's new state, order and tuning, and the word for the change.
type Decision = (OperationState, Option<StopRequest>, Tuning, &'static str);

/// `None` if the record is as asked already.
pub fn decide(record: &Record, instruction: Instruction) -> Result<Option<Decision>, ApiError> {
    use OperationState::*;
    let state = record.shown.state;
    let tuning = record.shown.tuning;
    let cancelled = record.stop_request == Some(StopRequest::Cancel);
    let blocks_writes = record.checkpoint.wave.as_ref().is_some_and(|wave| !matches!(wave.phase, Phase::Copying));
    Ok(Some(match (instruction, state) {
        (Instruction::Cancel, Cancelled | Cancelling | Done) | (Instruction::Pause | Instruction::Resume, Done) => {
            return Ok(None);
        }
        (_, Done | Cancelled) | (Instruction::Pause, Cancelling) => {
            return Err(Code::Conflict.because(format!("operation {} is {state}", record.shown.id)));
        }
        (Instruction::Cancel, _) if matches!(record.work, Work::Recover { .. }) => {
            return Err(Code::Conflict.because("a recovery cannot be cancelled; a new one takes its place"));
        }
        (Instruction::Cancel, _) => (Cancelling, Some(StopRequest::Cancel), tuning, "cancelling"),
        (Instruction::Pause, Held) => return Ok(None),
        (Instruction::Pause, Paused) if !blocks_writes => (Paused, Some(StopRequest::Pause), tuning, "paused"),
        (Instruction::Pause, _) => (Running, Some(StopRequest::Pause), tuning, "pausing"),
        (Instruction::Resume, _) if cancelled => (Cancelling, record.stop_request, tuning, "cancelling"),
        (Instruction::Resume, _) => (Running, None, Tuning { pause_at: None, ..tuning }, "resuming"),
        (Instruction::Tune(change), _) => {
            let new = tuning.retuned(change).checked()?;
            let released = state == Paused
                && !record.checkpoint.awaits_copy
                && record.stop_request.is_none()
                && tuning.pause_at.is_some()
                && new.pause_at != tuning.pause_at;
            (if released { Running } else { state }, record.stop_request, new, "retuned")
        }
    }))
}

pub async fn instruct(control: &Control, id: OperationId, instruction: Instruction) -> Result<(), ApiError> {
    let transaction = control.database.begin().await?;
    let record = operations::lock(&transaction, id).await?;
    let Some((state, stop_request, tuning, word)) = decide(&record, instruction)? else { return Ok(()) };
    let detail = if word == "retuned" && state == record.shown.state { &record.shown.detail } else { word };
    operations::instruct(&transaction, id, state, stop_request, tuning, detail).await?;
    operations::announce(&transaction, id, &format!("operation_{word}")).await?;
    transaction.commit().await
}
