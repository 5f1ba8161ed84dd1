//! Control's routes. Each is declared once, for both the router and the OpenAPI document.

mod cluster;
mod console;
mod operations;
mod poll;
mod replaced;
mod rings;
mod topology;

use std::sync::Arc;

use axum::{Router, extract::State, routing::get};
use http::{Method, StatusCode};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::{router::OpenApiRouter, routes};

use super::{Control, store::rings::Author};
use crate::{
    protocol::{
        ApiError, Code,
        operation::{Operation, OperationId, Phase, Tuning},
    },
    transport::{guard::Access, web::Json},
};

type Shared = State<Arc<Control>>;
type Reply<T> = Result<Json<T>, ApiError>;
type Started = Result<(StatusCode, Json<Operation>), ApiError>;

pub(super) fn access(method: &Method, route: &str) -> Access {
    match (method, route.strip_prefix("/v1/rings/{ring}/")) {
        // The queue shows objects.
        (_, Some("replaced")) => Access::Full,
        // A poll that registers a proxy asks for more, in its handler.
        (&Method::GET | &Method::HEAD, _) | (&Method::POST, Some("plan" | "poll")) => Access::Read,
        _ => Access::Full,
    }
}

fn documented() -> OpenApiRouter<Arc<Control>> {
    OpenApiRouter::new()
        .routes(routes!(cluster::status))
        .routes(routes!(cluster::ready))
        .routes(routes!(cluster::scrape))
        .routes(routes!(cluster::health))
        .routes(routes!(cluster::managers))
        .routes(routes!(cluster::events))
        .routes(routes!(cluster::proxies))
        .routes(routes!(cluster::evict))
        .routes(routes!(rings::list_rings))
        .routes(routes!(rings::show_ring))
        .routes(routes!(rings::lookup))
        .routes(routes!(rings::history))
        .routes(routes!(rings::diff))
        .routes(routes!(rings::sizes))
        .routes(routes!(rings::export_fash))
        .routes(routes!(poll::poll))
        .routes(routes!(topology::get_topology, topology::put_topology))
        .routes(routes!(topology::plan))
        .routes(routes!(topology::import_layout))
        .routes(routes!(topology::set_url))
        .routes(routes!(topology::recover_ring))
        .routes(routes!(topology::recover_pnode))
        .routes(routes!(operations::start_operation))
        .routes(routes!(operations::list_operations))
        .routes(routes!(operations::show_operation, operations::tune))
        .routes(routes!(operations::pause))
        .routes(routes!(operations::resume))
        .routes(routes!(operations::cancel))
        .routes(routes!(replaced::list_replaced))
        .routes(routes!(replaced::acknowledge))
}

pub(crate) fn openapi() -> utoipa::openapi::OpenApi {
    documented().into_openapi()
}

pub(super) fn router(control: Arc<Control>) -> Router {
    Router::from(documented())
        .route("/", get(console::page))
        .route("/console/{file}", get(console::asset))
        .route("/console/picture/{ring}", get(console::picture))
        .with_state(control)
}

/// Who asks for a change, why, and how it is to run.
#[derive(Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct Asking {
    /// Kept in the history.
    #[param(max_length = 1000)]
    reason: Option<String>,
    /// Kept in the history, on the caller's word.
    #[param(max_length = 1000)]
    requested_by: Option<String>,
    /// Stops each move once this phase is in force.
    #[param(inline)]
    pause_at: Option<Phase>,
    /// For the whole operation. 0 is no limit, and the default is 5,000.
    max_rows_per_second: Option<u32>,
    /// The most vnodes in a wave.
    max_parallel_moves: Option<u32>,
}

impl Asking {
    fn split(self) -> Result<(Author, Tuning), ApiError> {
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

async fn started(control: &Control, id: OperationId) -> Started {
    control.news.send_replace(());
    let lost = |error| {
        Code::OutcomeUnknown.because(format!("operation {id} has started, but cannot be read just now: {error}"))
    };
    Ok((StatusCode::ACCEPTED, Json(operations::document(control, id, None, None).await.map_err(lost)?)))
}

fn page_size(limit: Option<u32>, default: u32, most: u32) -> Result<i64, ApiError> {
    let limit = limit.unwrap_or(default);
    (1..=most)
        .contains(&limit)
        .then_some(limit.into())
        .ok_or_else(|| Code::BadRequest.because(format!("limit must be from 1 to {most}")))
}
