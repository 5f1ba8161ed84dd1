//! A shard's routes. All but the first three are for ringway's own processes.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    Router,
    extract::State,
    response::IntoResponse,
    routing::{get, post},
};
use http::Method;
use jiff::Timestamp;
use serde::Serialize;

use super::{
    Shard,
    batch::Addressed,
    directive::{is_behind, obey},
    metrics::{REPLACED, REPLACED_AGE},
    source,
    store::{Authority, replaced, rows},
    transfer,
};
use crate::{
    placement::Key,
    protocol::{
        ApiError, PROTOCOL,
        batch::{Batch, Outcome, Read, Write},
        listing::{Answer, Ask, Query},
        shard::*,
        status::Status,
    },
    transport::{
        batcher::{Batcher, Runner},
        guard::Access,
        metrics::{self, NO_LABELS},
        web::{self, Binary, Json},
    },
};

/// Less than a proxy waits, so that it hears "not applied" rather than nothing.
const QUEUE_TIME: Duration = Duration::from_secs(2);

type Shared = State<Arc<Shard>>;
type Reply<T> = Result<Json<T>, ApiError>;

pub(super) fn access(_: &Method, route: &str) -> Access {
    if route.starts_with("/v1/") { Access::Full } else { Access::Read }
}

pub(super) fn router(shard: Arc<Shard>) -> Router {
    Router::new()
        .route("/status", get(status))
        .route("/ready", get(async |shard: Shared| shard.health.lock().clone().map(|()| web::ready())))
        .route("/metrics", get(scrape))
        .route("/v1/read", post(read))
        .route("/v1/write", post(write))
        .route("/v1/list", post(list))
        .route("/v1/inspect", post(inspect))
        .route("/v1/directive", post(direct))
        .route(
            "/v1/step",
            post(async |shard: Shared, Json(step)| {
                transfer::step(&shard.store, &shard.directory, &step).await.map(Json)
            }),
        )
        .route("/v1/rows", post(async |shard: Shared, Json(pull)| source::chunk(&shard.store, &pull).await.map(Binary)))
        .route(
            "/v1/summary",
            post(async |shard: Shared, Json(pull)| source::summary(&shard.store, &pull).await.map(Binary)),
        )
        .route(
            "/v1/changes",
            post(async |shard: Shared, Json(pull)| source::changes(&shard.store, &pull).await.map(Binary)),
        )
        .route(
            "/v1/taken",
            post(async |shard: Shared, Json(taken)| source::forget(&shard.store, &taken).await.map(Json)),
        )
        .route("/v1/audit", post(async |shard: Shared, Json(pull)| source::audit(&shard.store, &pull).await.map(Json)))
        .route("/v1/sample", post(sample))
        .route("/v1/replaced", post(replaced_page))
        .route("/v1/replaced/ack", post(replaced_ack))
        .with_state(shard)
}

#[derive(Serialize)]
struct ShardStatus {
    #[serde(flatten)]
    process: Status,
    database_id: String,
    database_error: Option<String>,
    ring: Option<String>,
    pnode: Option<String>,
    quarantined: bool,
}

async fn status(shard: Shared) -> Json<ShardStatus> {
    let identity = &shard.store.last_seen().identity;
    Json(ShardStatus {
        process: Status::of("shard", &shard.id),
        database_id: identity.database_id.clone(),
        database_error: shard.health.lock().clone().err().map(|error| error.message),
        ring: identity.current().map(|member| member.ring.clone()),
        pnode: identity.current().map(|member| member.address.pnode.clone()),
        quarantined: identity.quarantined,
    })
}

async fn scrape(shard: Shared) -> impl IntoResponse {
    shard.store.database.update_metrics();
    let backlog = async { replaced::backlog(&shard.store.database.connect().await?).await };
    if let Ok(Ok((length, age))) = tokio::time::timeout(Duration::from_secs(2), backlog).await {
        REPLACED.with_label_values(NO_LABELS).set(length as f64);
        REPLACED_AGE.with_label_values(NO_LABELS).set(age);
    }
    metrics::render("shard")
}

fn log_access(kind: &str, [account, bucket, name]: [&str; 3], trace: &str) {
    let (request_id, traceparent) = trace.split_once(' ').unwrap_or((trace, ""));
    tracing::info!(target: "access", kind, account, bucket, name, request_id, traceparent);
}

async fn run_batch<T, R>(
    shard: &Shard,
    batcher: &Arc<Batcher<R>>,
    batch: Batch<T>,
    describe: fn(&T) -> (&'static str, &Key, &str),
) -> Binary<Vec<Outcome>>
where
    R: Runner<Item = Addressed<T>>,
{
    if shard.access_log {
        for (kind, key, trace) in batch.items.iter().map(describe) {
            log_access(kind, [key.account(), key.bucket(), key.name()], trace);
        }
    }
    let (to, under) = (Arc::new(batch.to), batch.under);
    let tickets = batcher.submit_all(
        batch.items.into_iter().map(|item| Addressed { to: Arc::clone(&to), under, item }),
        Instant::now() + QUEUE_TIME,
    );
    let mut outcomes = Vec::with_capacity(tickets.len());
    for ticket in tickets {
        outcomes.push(ticket.outcome().await);
    }
    Binary(outcomes)
}

async fn read(shard: Shared, Binary(batch): Binary<Batch<Read>>) -> Binary<Vec<Outcome>> {
    run_batch(&shard, &shard.reads, batch, |read| ("read", &read.key, &read.trace)).await
}

async fn write(shard: Shared, Binary(batch): Binary<Batch<Write>>) -> Binary<Vec<Outcome>> {
    run_batch(&shard, &shard.writes, batch, |write| ("write", &write.key, &write.trace)).await
}

async fn list(shard: Shared, Json(ask): Json<Ask>) -> Result<Binary<Answer>, ApiError> {
    if shard.access_log {
        let Query { account, bucket, prefix, .. } = &ask.query;
        log_access("list", [account, bucket.as_deref().unwrap_or_default(), prefix], &ask.trace);
    }
    shard.store.list(&ask).await.map(Binary)
}

async fn quarantine_if_behind(shard: &Shard, identity: &Identity, expected: &Expected) -> Result<(), ApiError> {
    if is_behind(identity, expected) && !identity.quarantined {
        tracing::error!(
            "this database is behind what control has confirmed, so it was restored; serving nothing until `ringway \
             pnode recover`"
        );
        let quarantine = |old: &Authority, _| {
            let mut new = old.clone();
            new.identity.quarantined |= is_behind(&old.identity, expected);
            Ok(new)
        };
        shard.store.change(quarantine).await?;
    }
    Ok(())
}

async fn inspect(shard: Shared, Json(request): Json<Inspect>) -> Reply<Inspection> {
    let store = &shard.store;
    if let Some(expected) = &request.expected {
        let authority = store.authority(&store.database.connect().await?).await?;
        quarantine_if_behind(&shard, &authority.identity, expected).await?;
    }
    let db = store.database.connect().await?;
    let authority = store.authority(&db).await?;
    Ok(Json(Inspection {
        protocol: PROTOCOL,
        identity: authority.identity.clone(),
        fence: authority.fence.clone(),
        witnessed: store.witness(&db, request.witness.as_ref()).await?,
        warnings: store.warnings(&db).await?,
    }))
}

async fn direct(shard: Shared, Json(directive): Json<Directive>) -> Reply<Confirmed> {
    let changed = shard.store.change(|old, has_replaced| obey(old, has_replaced, &directive, Timestamp::now())).await;
    if changed.is_err() {
        quarantine_if_behind(&shard, &shard.store.last_seen().identity, &directive.expected).await?;
    }
    shard.chores.notify_one();
    Ok(Json(Confirmed { serial: changed?.identity.serial }))
}

async fn sample(shard: Shared, Json(request): Json<Measure>) -> Reply<Sample> {
    let db = shard.store.database.connect().await?;
    shard.store.authority(&db).await?.check(&request.to)?;
    Ok(Json(rows::sample(&db, request.pages).await?))
}

async fn replaced_page(shard: Shared, Json(query): Json<ReplacedQuery>) -> Reply<Vec<Replaced>> {
    let db = shard.store.database.connect().await?;
    shard.store.authority(&db).await?.check(&query.to)?;
    Ok(Json(replaced::page(&db, &query.to.pnode, query.after.as_deref(), query.limit).await?))
}

async fn replaced_ack(shard: Shared, Json(ack): Json<ReplacedAck>) -> Reply<u64> {
    let db = shard.store.database.connect().await?;
    shard.store.authority(&db).await?.check(&ack.to)?;
    Ok(Json(replaced::remove(&db, &ack.ids).await?))
}
