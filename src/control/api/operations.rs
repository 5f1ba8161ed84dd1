//! Routes that start, show and steer operations.

use serde::Deserialize;
use utoipa::IntoParams;

use super::common::{ChangeQuery, Reply, Shared, Started, document, page_size, started};
use crate::{
    control::{
        context::Control,
        store::operations,
        submit::{self, instructions::Instruction},
    },
    protocol::{
        Code,
        operation::{Operation, OperationId, OperationList, OperationRequest, Retune},
    },
    transport::web::{Json, Path, Query},
};

/// Starts an operation. 409 if a vnode's state forbids it.
#[utoipa::path(
    post, path = "/v1/rings/{ring}/operations", tag = "control", params(("ring" = String, Path), ChangeQuery),
    request_body = OperationRequest, responses((status = 202, description = "The operation", body = Operation))
)]
pub async fn start_operation(
    control: Shared,
    Path(name): Path<String>,
    Query(change): Query<ChangeQuery>,
    Json(request): Json<OperationRequest>,
) -> Started {
    let (author, tuning) = change.split()?;
    started(&control, submit::operations::start(&control, &name, request, tuning, &author).await?).await
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Filter {
    ring: Option<String>,
    /// Only operations with a lower id.
    before: Option<i64>,
    /// How many of the latest, up to 10,000. The default is 1,000.
    limit: Option<u32>,
}

/// Lists operations.
#[utoipa::path(
    get, path = "/v1/operations", tag = "control", params(Filter),
    responses((status = 200, description = "The operations", body = OperationList))
)]
pub async fn list_operations(control: Shared, Query(filter): Query<Filter>) -> Reply<OperationList> {
    let limit = page_size(filter.limit, 1000, 10_000)?;
    let records = operations::list(
        &control.database.connect().await?,
        filter.ring.as_deref(),
        filter.before.unwrap_or(i64::MAX),
        limit,
    )
    .await?;
    Ok(Json(OperationList { operations: records.into_iter().map(|record| record.shown).collect() }))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct MovesPage {
    /// Only moves of vnodes with a higher id.
    moves_after: Option<u32>,
    /// At most 100,000. The default is 1,000.
    moves_limit: Option<u32>,
}

/// Shows an operation, with a page of its moves.
#[utoipa::path(
    get, path = "/v1/operations/{id}", tag = "control", params(("id" = i64, Path), MovesPage),
    responses((status = 200, description = "The operation", body = Operation))
)]
pub async fn show_operation(
    control: Shared,
    Path(id): Path<OperationId>,
    Query(page): Query<MovesPage>,
) -> Reply<Operation> {
    document(&control, id, page.moves_after, page.moves_limit).await.map(Json)
}

async fn instruct(control: &Control, id: OperationId, instruction: Instruction) -> Reply<Operation> {
    submit::instructions::instruct(control, id, instruction).await?;
    control.wake_loops.send_replace(());
    document(control, id, None, None).await.map(Json).map_err(|error| {
        Code::OutcomeUnknown.because(format!("the order was taken, but the operation cannot be read just now: {error}"))
    })
}

/// Retunes an operation.
#[utoipa::path(
    patch, path = "/v1/operations/{id}", tag = "control", params(("id" = i64, Path)), request_body = Retune,
    responses((status = 200, description = "The operation", body = Operation))
)]
pub async fn tune(control: Shared, Path(id): Path<OperationId>, Json(change): Json<Retune>) -> Reply<Operation> {
    instruct(&control, id, Instruction::Tune(change)).await
}

/// Pauses an operation. It is `paused` once no vnode is read-only.
#[utoipa::path(
    post, path = "/v1/operations/{id}/pause", tag = "control", params(("id" = i64, Path)),
    responses((status = 200, description = "The operation", body = Operation))
)]
pub async fn pause(control: Shared, Path(id): Path<OperationId>) -> Reply<Operation> {
    instruct(&control, id, Instruction::Pause).await
}

/// Resumes a paused or held operation, and clears its `pause_at`.
#[utoipa::path(
    post, path = "/v1/operations/{id}/resume", tag = "control", params(("id" = i64, Path)),
    responses((status = 200, description = "The operation", body = Operation))
)]
pub async fn resume(control: Shared, Path(id): Path<OperationId>) -> Reply<Operation> {
    instruct(&control, id, Instruction::Resume).await
}

/// Undoes the moves that are not yet committed, and finishes the rest.
#[utoipa::path(
    post, path = "/v1/operations/{id}/cancel", tag = "control", params(("id" = i64, Path)),
    responses((status = 200, description = "The operation", body = Operation))
)]
pub async fn cancel(control: Shared, Path(id): Path<OperationId>) -> Reply<Operation> {
    instruct(&control, id, Instruction::Cancel).await
}
