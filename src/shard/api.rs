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
use http::{HeaderMap, Method};

use serde::Serialize;

use super::{
    batch::Addressed,
    context::Shard,
    directive::apply_directive,
    handoff,
    inspect::{inspect, quarantine_if_behind},
    metrics::{REPLACED, REPLACED_AGE},
    source,
    store::{arrivals, pulse, replaced, rows},
    transfer,
};
use crate::{
    clock,
    placement::Key,
    protocol::{
        ApiError, Code,
        batch::{Batch, Outcome, Read, Refusal, SUCCESSORS, Write},
        listing::{Answer, Ask, Query},
        pulse::Probe,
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

pub fn access(_: &Method, route: &str) -> Access {
    if route.starts_with("/v1/") { Access::Full } else { Access::Read }
}

pub fn router(shard: Arc<Shard>) -> Router {
    Router::new()
        .route("/status", get(status))
        .route("/ready", get(async |shard: Shared| shard.health.lock().clone().map(|()| web::ready())))
        .route("/metrics", get(scrape))
        .route("/v1/read", post(read))
        .route("/v1/write", post(write))
        .route("/v1/list", post(list))
        .route("/v1/inspect", post(async |shard: Shared, Json(request)| inspect(&shard.store, request).await.map(Json)))
        .route("/v1/probe", post(probe))
        .route("/v1/directive", post(direct))
        .route(
            "/v1/step",
            post(async |shard: Shared, Json(step)| transfer::step(&shard.store, &shard.clients, &step).await.map(Json)),
        )
        .route("/v1/rows", post(async |shard: Shared, Json(pull)| source::chunk(&shard.store, &pull).await.map(Binary)))
        .route(
            "/v1/summary",
            post(async |shard: Shared, Json(pull)| source::summary(&shard.store, &pull).await.map(Binary)),
        )
        .route(
            "/v1/round",
            post(async |shard: Shared, Json(pull)| source::round(&shard.store, &pull).await.map(Binary)),
        )
        // For targets of protocol 1.
        .route(
            "/v1/changes",
            post(async |shard: Shared, Json(pull)| {
                source::round(&shard.store, &pull).await.map(|round| Binary(round.changes))
            }),
        )
        .route(
            "/v1/taken",
            post(async |shard: Shared, Json(taken)| source::forget(&shard.store, &taken).await.map(Json)),
        )
        .route(
            "/v1/tail",
            post(async |shard: Shared, Json(pull)| handoff::source::tail(&shard.store, &pull).await.map(Binary)),
        )
        .route(
            "/v1/handoff",
            post(async |shard: Shared, Json(query)| shard.arrivals.status(&shard.store, &query).await.map(Json)),
        )
        .route("/v1/load", post(load))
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
        process: Status {
            problems: shard.store.database.problems(),
            ..Status::of("shard", &shard.id, shard.tasks.statuses())
        },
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
    metrics::render("shard", &shard.tasks)
}

fn log_access(kind: &str, [account, bucket, name]: [&str; 3], trace: &str) {
    let (request_id, traceparent) = trace.split_once(' ').unwrap_or((trace, ""));
    tracing::info!(target: "access", kind, account, bucket, name, request_id, traceparent);
}

fn readable_by(caller: &HeaderMap, refusal: Refusal) -> Refusal {
    match refusal {
        Refusal::Moved(_) if !caller.contains_key(SUCCESSORS) => Refusal::NotOwner,
        other => other,
    }
}

fn note_served(shard: &Shard, since: Instant) {
    let (requests, micros) = &mut *shard.served.lock();
    (*requests, *micros) = (*requests + 1, *micros + since.elapsed().as_micros() as u64);
}

async fn run_batch<T, R>(
    shard: &Shard,
    batcher: &Arc<Batcher<R>>,
    caller: HeaderMap,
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
    let since = Instant::now();
    let to = Arc::new(batch.to);
    let under = batch.under;
    let tickets = batcher.submit_all(
        batch.items.into_iter().map(|item| Addressed { to: Arc::clone(&to), under, item }),
        since + QUEUE_TIME,
    );
    let mut outcomes = Vec::with_capacity(tickets.len());
    for ticket in tickets {
        outcomes.push(match ticket.outcome().await {
            Outcome::Refused(refusal) => Outcome::Refused(readable_by(&caller, refusal)),
            outcome => outcome,
        });
    }
    // An operation's own writes are not a client's.
    if under.is_none() {
        note_served(shard, since);
    }
    Binary(outcomes)
}

async fn read(shard: Shared, caller: HeaderMap, Binary(batch): Binary<Batch<Read>>) -> Binary<Vec<Outcome>> {
    run_batch(&shard, &shard.reads, caller, batch, |read| ("read", &read.key, &read.trace)).await
}

async fn write(shard: Shared, caller: HeaderMap, Binary(batch): Binary<Batch<Write>>) -> Binary<Vec<Outcome>> {
    run_batch(&shard, &shard.writes, caller, batch, |write| ("write", &write.key, &write.trace)).await
}

async fn list(shard: Shared, caller: HeaderMap, Json(ask): Json<Ask>) -> Result<Binary<Answer>, ApiError> {
    if shard.access_log {
        let Query { account, bucket, prefix, .. } = &ask.query;
        log_access("list", [account, bucket.as_deref().unwrap_or_default(), prefix], &ask.trace);
    }
    let since = Instant::now();
    let answer = shard.store.list(&ask).await?;
    note_served(&shard, since);
    Ok(Binary(match answer {
        Answer::Refused(refusal) => Answer::Refused(readable_by(&caller, refusal)),
        listed => listed,
    }))
}

async fn load(shard: Shared) -> Reply<Load> {
    let (requests, micros) = *shard.served.lock();
    let standby_lag_bytes = arrivals::standby_lag(&shard.store.database.connect().await?).await?;
    Ok(Json(Load { process: shard.id.clone(), requests, micros, standby_lag_bytes }))
}

async fn direct(shard: Shared, Json(directive): Json<Directive>) -> Reply<Confirmed> {
    let store = &shard.store;
    let changed = store.change(|old, contents| apply_directive(old, contents, &directive, clock::now())).await;
    match (&changed, &directive.change) {
        (Err(error), _) if error.code == Code::ShardRestored => {
            quarantine_if_behind(store, &directive.expected).await?
        }
        (Ok(_), Change::Accept { .. }) => {
            pulse::raise(&store.database.connect().await?, &directive.expected.pulse.acknowledged).await?;
        }
        _ => {}
    }
    shard.wake_purge.notify_one();
    shard.arrivals.wake.notify_one();
    Ok(Json(Confirmed { serial: changed?.identity.serial }))
}

async fn probe(shard: Shared, Json(probe): Json<Probe>) -> Reply<Vec<i64>> {
    pulse::probe(&shard.store.database.connect().await?, &probe).await.map(Json)
}

async fn sample(shard: Shared, Json(request): Json<Measure>) -> Reply<Sample> {
    let db = shard.store.database.connect().await?;
    shard.store.shard_state(&db).await?.check(&request.to)?;
    Ok(Json(rows::sample(&db, request.pages).await?))
}

async fn replaced_page(shard: Shared, Json(query): Json<ReplacedQuery>) -> Reply<Vec<Replaced>> {
    let db = shard.store.database.connect().await?;
    shard.store.shard_state(&db).await?.check(&query.to)?;
    Ok(Json(replaced::page(&db, &query.to.pnode, query.after.as_deref(), query.limit).await?))
}

async fn replaced_ack(shard: Shared, Json(ack): Json<ReplacedAck>) -> Reply<u64> {
    let db = shard.store.database.connect().await?;
    shard.store.shard_state(&db).await?.check(&ack.to)?;
    Ok(Json(replaced::remove(&db, &ack.ids).await?))
}
