//! What control's routes share: their types, their query for a change, and the answer to one.

use std::{collections::HashMap, sync::Arc};

use axum::extract::State;
use http::StatusCode;
use serde::Deserialize;
use utoipa::IntoParams;

use crate::{
    control::{
        context::Control,
        store::{
            moves,
            operations::{self, Record},
            rings::Author,
        },
    },
    protocol::{
        ApiError, Code,
        operation::{Operation, OperationId, Phase, Tuning},
    },
    transport::web::Json,
};

pub type Shared = State<Arc<Control>>;

pub type Reply<T> = Result<Json<T>, ApiError>;

pub type Started = Result<(StatusCode, Json<Operation>), ApiError>;

/// Who asks for a change, why, and how it is to run.
#[derive(Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct ChangeQuery {
    /// Kept in the history.
    #[param(max_length = 1000)]
    pub reason: Option<String>,
    /// Kept in the history, on the caller's word.
    #[param(max_length = 1000)]
    pub requested_by: Option<String>,
    /// Stops each move once this phase is in force.
    #[param(inline)]
    pub pause_at: Option<Phase>,
    /// For the whole operation. 0 is no limit, and the default is 5,000.
    pub max_rows_per_second: Option<u32>,
    /// The most vnodes in a wave.
    pub max_parallel_moves: Option<u32>,
}

impl ChangeQuery {
    pub fn split(self) -> Result<(Author, Tuning), ApiError> {
        let author = Author {
            requested_by: self.requested_by.unwrap_or_else(|| "api".into()),
            reason: self.reason.unwrap_or_default(),
        };
        if [&author.requested_by, &author.reason].iter().any(|text| text.chars().count() > 1000) {
            return Err(Code::BadRequest.because("reason and requested_by may each be 1,000 characters at most"));
        }
        Ok((
            author,
            Tuning {
                max_rows_per_second: self.max_rows_per_second,
                max_parallel_moves: self.max_parallel_moves,
                pause_at: self.pause_at,
            }
            .checked()?,
        ))
    }
}

pub async fn started(control: &Control, id: OperationId) -> Started {
    control.wake_loops.send_replace(());
    let lost = |error| {
        Code::OutcomeUnknown.because(format!("operation {id} has started, but cannot be read just now: {error}"))
    };
    Ok((StatusCode::ACCEPTED, Json(document(control, id, None, None).await.map_err(lost)?)))
}

pub fn page_size(limit: Option<u32>, default: u32, most: u32) -> Result<i64, ApiError> {
    let limit = limit.unwrap_or(default);
    (1..=most)
        .contains(&limit)
        .then_some(limit.into())
        .ok_or_else(|| Code::BadRequest.because(format!("limit must be from 1 to {most}")))
}

pub async fn document(
    control: &Control,
    id: OperationId,
    after: Option<u32>,
    limit: Option<u32>,
) -> Result<Operation, ApiError> {
    let snapshot = control.database.snapshot().await?;
    let limit = limit.unwrap_or(1000).min(100_000) as usize;
    let Record { mut shown, checkpoint, .. } = operations::get(&snapshot, id).await?;
    shown.moves = moves::page(&snapshot, id, after, limit as i64 + 1).await?;
    let has_more = shown.moves.len() > limit;
    shown.moves.truncate(limit);
    shown.next_moves_after = shown.moves.last().filter(|_| has_more).map(|last| last.vnode);
    drop(snapshot);

    let mut under_way = HashMap::new();
    if let Some(wave) = checkpoint.wave.filter(|_| limit > 0)
        && let Ok((_, ring)) = control.ring(&shown.ring).await
    {
        under_way.extend(wave.vnodes(&ring).map(|(_, vnode)| (vnode.entry.id, wave.phase)));
    }
    for step in shown.moves.iter_mut().filter(|step| step.phase == Phase::Pending) {
        step.phase = match (under_way.get(&step.vnode), shown.state.is_finished()) {
            (phase, false) => phase.copied().unwrap_or(Phase::Pending),
            (Some(Phase::Committed | Phase::Writable), true) => Phase::Done,
            (_, true) => Phase::Cancelled,
        };
    }
    Ok(shown)
}
