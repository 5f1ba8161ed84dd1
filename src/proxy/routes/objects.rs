//! The data routes of a `store` ring.

use std::{
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode, header, request::Parts};
use hyper::body::{Body, Incoming};
use jiff::Timestamp;

use super::listing;
use crate::{
    client::retry,
    placement::{
        Key,
        path::{Resource, resource},
    },
    protocol::{
        ApiError, Code,
        batch::{Outcome, Read, Write},
        listing::Query,
        object::{self, Conditions, MAX_DOC_BYTES, Object},
        path,
    },
    proxy::{
        hold::{HeldRequest, Refused},
        request::{self, Context},
        upstream::pnode::Upstream,
    },
    transport::{batcher::Ticket, server::read_body},
};

/// A body this small is bounded by the number of connections alone.
const SMALL_BODY_BYTES: u64 = 16 << 10;

pub async fn answer(context: &mut Context<'_>, request: Request<Incoming>) -> Result<Response<Bytes>, ApiError> {
    let (head, body) = request.into_parts();
    let unknown =
        || Code::NotFound.because("there is no such route; an object is at /ACCOUNT/buckets/BUCKET/objects/NAME");
    let query = head.uri.query().unwrap_or_default();
    match (resource(head.uri.path())?.ok_or_else(unknown)?, &head.method) {
        (Resource::Key(key), &Method::GET | &Method::HEAD) => get(context, &head, key).await,
        (Resource::Key(key), &Method::PUT) => put(context, &head, key, body).await,
        (Resource::Key(key), &Method::DELETE) => delete(context, &head, key).await,
        (Resource::Objects { account, bucket }, &Method::GET | &Method::HEAD) => {
            Box::pin(listing::answer(context, &head.headers, path::listing_query(account, Some(bucket), query)?)).await
        }
        (Resource::Buckets { account }, &Method::GET | &Method::HEAD) => {
            Box::pin(listing::answer(context, &head.headers, path::listing_query(account, None, query)?)).await
        }
        (resource, method) => {
            let allowed = if matches!(resource, Resource::Key(_)) { "GET, HEAD, PUT, DELETE" } else { "GET, HEAD" };
            let mut response =
                Code::MethodNotAllowed.because(format!("this route takes {allowed}, and not {method}")).response();
            response.headers_mut().insert(header::ALLOW, HeaderValue::from_static(allowed));
            Ok(response)
        }
    }
}

/// Sends until the outcome is not a refusal, or until waiting is of no more use.
async fn exchange(
    context: &mut Context<'_>,
    key: &Key,
    written: Option<usize>,
    submit: impl Fn(&Upstream, Instant) -> Ticket,
) -> Result<Outcome, ApiError> {
    let worker = &context.client.worker;
    let point = key.point();
    worker.proxy.traffic[worker.number].note(point, context.started);
    let mut hold = HeldRequest::new(
        &worker.proxy,
        if written.is_some() { Instant::now() } else { context.started },
        written.is_some(),
        written.unwrap_or(0),
    );
    loop {
        let view = worker.view()?;
        let found = view.ring.locate_point(point);
        let routed = view.ring.version();
        let upstream = &context.placed.insert(view.place(&found)).upstream;
        let (failures, pnode) = (&worker.proxy.failures, &upstream.pnode.name);
        let (refusal, by_ring) = match retry::gate(&view.ring, &found.entry, written.is_some()) {
            Err(refusal) => (refusal, true),
            Ok(()) => match submit(upstream, hold.queue_deadline()).outcome().await {
                Outcome::Refused(refusal) if view.follow(&refusal) => continue,
                Outcome::Refused(refusal) => (refusal, false),
                Outcome::Unknown(why) => {
                    let message = format!("the write may or may not have been applied; read it to find out: {why}");
                    failures.failed(pnode, true, context.started, &why);
                    return Err(Code::OutcomeUnknown.because(message));
                }
                Outcome::TimedOut => {
                    let message =
                        "the pnode did not answer, so the write may or may not be applied; read it to find out";
                    failures.failed(pnode, true, context.started, "it did not answer in time");
                    return Err(Code::Timeout.because(message));
                }
                outcome => {
                    failures.succeeded(pnode, written.is_some());
                    return Ok(outcome);
                }
            },
        };
        drop(view);
        hold.wait(Refused { refusal, routed, upstream: Arc::clone(upstream), by_ring }).await?;
    }
}

fn missing(key: &Key) -> ApiError {
    Code::NotFound.because(if key.name().is_empty() {
        "the bucket has no document of its own"
    } else {
        "there is no such object"
    })
}

fn condition_failed() -> ApiError {
    Code::PreconditionFailed
        .because("If-Match or If-None-Match does not hold, so nothing was done; read the object for its present ETag")
}

fn describe(status: StatusCode, etag: &str, modified: Timestamp) -> Response<Bytes> {
    let mut response = Response::new(Bytes::new());
    *response.status_mut() = status;
    *response.headers_mut() = HeaderMap::with_capacity(12);
    let date =
        httpdate::fmt_http_date(SystemTime::UNIX_EPOCH + Duration::from_secs(modified.as_second().max(0) as u64));
    for (name, value) in [(header::ETAG, object::quoted(etag)), (header::LAST_MODIFIED, date)] {
        response.headers_mut().extend(HeaderValue::try_from(value).ok().map(|value| (name, value)));
    }
    response
}

async fn get(context: &mut Context<'_>, head: &Parts, key: Key) -> Result<Response<Bytes>, ApiError> {
    let conditions = Conditions::of(&head.headers)?;
    let read = Read { key, trace: request::trace(&head.headers) };
    let outcome =
        exchange(context, &read.key, None, |upstream, deadline| upstream.reads.submit(read.clone(), deadline)).await?;
    let Outcome::Found(Object { etag, modified, doc }) = outcome else { return Err(missing(&read.key)) };
    if conditions.match_fails(&etag) {
        return Err(condition_failed());
    }
    if conditions.none_match_fails(&etag) {
        return Ok(describe(StatusCode::NOT_MODIFIED, &etag, modified));
    }
    let mut response = describe(StatusCode::OK, &etag, modified);
    // A document is its writer's text, and a browser must never take it for anything but data.
    response.headers_mut().insert(header::CONTENT_TYPE, const { HeaderValue::from_static("application/json") });
    response.headers_mut().insert(header::X_CONTENT_TYPE_OPTIONS, const { HeaderValue::from_static("nosniff") });
    response.headers_mut().insert(header::CONTENT_SECURITY_POLICY, const { HeaderValue::from_static("sandbox") });
    *response.body_mut() = doc;
    Ok(response)
}

async fn put(context: &mut Context<'_>, head: &Parts, key: Key, body: Incoming) -> Result<Response<Bytes>, ApiError> {
    let proxy = &context.client.worker.proxy;
    let size = body.size_hint().upper().unwrap_or(u64::MAX).min(MAX_DOC_BYTES as u64);
    let full = || Code::Overloaded.because("too many large documents are under way; nothing was applied");
    let reservation =
        (size > SMALL_BODY_BYTES).then(|| proxy.bodies.reserve(size as usize).ok_or_else(full)).transpose();
    // Without a reservation the body is still read, and thrown away, so that the client gets to see why.
    let doc = read_body(
        &head.headers,
        body,
        if reservation.is_ok() { MAX_DOC_BYTES } else { 0 },
        proxy.server.client_timeout,
    )
    .await;
    let _reservation = reservation?;
    let doc = doc?;
    object::check_doc(&doc)?;
    write(context, head, key, Some(doc)).await
}

async fn delete(context: &mut Context<'_>, head: &Parts, key: Key) -> Result<Response<Bytes>, ApiError> {
    if key.name().is_empty() {
        let any =
            Query { account: key.account().into(), bucket: Some(key.bucket().into()), limit: 1, ..Query::default() };
        if !Box::pin(listing::page(context, &head.headers, &any)).await?.items.is_empty() {
            let view = context.client.worker.view()?;
            context.placed = Some(view.place(&view.ring.locate(&key)));
            return Err(Code::BucketNotEmpty.because("the bucket has objects; delete them first"));
        }
    }
    write(context, head, key, None).await
}

async fn write(
    context: &mut Context<'_>,
    head: &Parts,
    key: Key,
    doc: Option<Bytes>,
) -> Result<Response<Bytes>, ApiError> {
    let write = Write {
        key,
        doc,
        etag: object::new_etag(),
        modified: None,
        conditions: Conditions::of(&head.headers)?,
        trace: request::trace(&head.headers),
    };
    let (status, receipt) = match exchange(context, &write.key, Some(write.bytes()), |upstream, deadline| {
        upstream.writes.submit(write.clone(), deadline)
    })
    .await?
    {
        Outcome::Created(receipt) => (StatusCode::CREATED, receipt),
        Outcome::Replaced(receipt) => (StatusCode::OK, receipt),
        Outcome::Deleted(receipt) => (StatusCode::NO_CONTENT, receipt),
        Outcome::ConditionFailed => return Err(condition_failed()),
        _ => return Err(missing(&write.key)),
    };
    if receipt.brake_ms > 0 {
        tokio::time::sleep(Duration::from_millis(receipt.brake_ms.into())).await;
    }
    let mut response = describe(status, &write.etag, receipt.modified);
    if write.doc.is_none() {
        response.headers_mut().clear();
    }
    Ok(response)
}
