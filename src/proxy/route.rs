//! The way of every request through a proxy: the guard, the ring's backend, then the meters.

use std::{
    net::IpAddr,
    sync::{Arc, LazyLock},
    time::Instant,
};

use axum::body::Body as AdminBody;
use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response};
use http_body_util::{Either, Full};
use hyper::body::Incoming;

use super::{
    admin,
    forward::{self, Download},
    metrics::Meters,
    objects,
    view::Placed,
    worker::Worker,
};
use crate::{
    placement::Backend,
    protocol::ApiError,
    transport::{
        guard::{self, Access},
        let_others_catch_up, web,
    },
};

pub(super) const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
const MAX_TRACE_BYTES: usize = 128;

pub(super) type Body = Either<Full<Bytes>, Either<Box<Download>, AdminBody>>;

pub(super) fn whole(response: Response<Bytes>) -> Response<Body> {
    response.map(|bytes| Either::Left(Full::new(bytes)))
}

/// One connection.
pub(super) struct Client {
    pub worker: Arc<Worker>,
    pub ip: IpAddr,
    /// The same, as text.
    pub address: String,
}

/// One request.
pub(super) struct Context<'a> {
    pub client: &'a Client,
    pub started: Instant,
    pub placed: Option<Placed>,
}

fn usable<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Option<&'a str> {
    headers.get(name)?.to_str().ok().filter(|text| (1..=MAX_TRACE_BYTES).contains(&text.len()) && !text.contains(' '))
}

/// Gives the request an id if its client did not.
fn identify(headers: &mut HeaderMap) -> Option<HeaderValue> {
    if usable(headers, &REQUEST_ID).is_none() {
        headers.insert(REQUEST_ID, hex::encode(fastrand::u64(..).to_be_bytes()).try_into().ok()?);
    }
    headers.get(REQUEST_ID).cloned()
}

/// What a shard logs of a request.
pub(super) fn trace(headers: &HeaderMap) -> String {
    let id = usable(headers, &REQUEST_ID).unwrap_or_default();
    usable(headers, &const { HeaderName::from_static("traceparent") })
        .map_or_else(|| id.to_owned(), |parent| format!("{id} {parent}"))
}

pub(super) async fn answer(client: Arc<Client>, mut request: Request<Incoming>) -> Response<Body> {
    static UNPLACED: LazyLock<Meters> = LazyLock::new(|| Meters::new(""));
    let (worker, proxy) = (&client.worker, &client.worker.proxy);
    if let Some(router) = worker.admin.as_ref().filter(|_| admin::PATHS.contains(&request.uri().path())) {
        return Box::pin(web::answer(router.clone(), client.ip, request))
            .await
            .map(|body| Either::Right(Either::Right(body)));
    }

    let mut context = Context { client: &client, started: Instant::now(), placed: None };
    let backend = guard::authorize(&proxy.server.credentials, request.headers(), Access::Data)
        .and_then(|()| worker.view())
        .map(|view| view.ring.backend());
    let id = (proxy.access_log || backend != Ok(Backend::Http)).then(|| identify(request.headers_mut())).flatten();
    let logged = proxy.access_log.then(|| Box::new((request.method().clone(), request.uri().path().to_owned())));
    let result: Result<_, ApiError> = match backend {
        Ok(Backend::Http) => forward::answer(&mut context, request).await,
        Ok(Backend::Store) => Box::pin(objects::answer(&mut context, request)).await.map(whole),
        Err(error) => Err(error),
    };
    let mut response = result.unwrap_or_else(|error| whole(error.response()));

    let (took, upstream) = (context.started.elapsed(), context.placed.as_ref().map(|placed| &placed.upstream));
    upstream.map_or_else(|| &*UNPLACED, |upstream| upstream.meters()).record(response.status(), took);
    if let Some((method, path)) = logged.as_deref() {
        let (pnode, request_id) =
            (upstream.map(|upstream| upstream.pnode.name()), id.as_ref().and_then(|id| id.to_str().ok()));
        tracing::info!(
            target: "access", client = client.address, %method, path, status = response.status().as_u16(),
            ms = took.as_secs_f64() * 1e3, pnode, request_id
        );
    }
    if let Some(placed) = context.placed {
        placed.label(response.headers_mut());
    }
    if let Some(id) = id {
        response.headers_mut().insert(REQUEST_ID, id);
    }
    let_others_catch_up().await;
    response
}
