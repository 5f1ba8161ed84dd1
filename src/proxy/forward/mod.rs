//! Forwards any request on an `http` ring to the owner of its key, streamed both ways. The request
//! keeps its view of the ring until the answer has ended, which is what a barrier waits for.

mod exchange;
pub(crate) mod framing;
pub(crate) mod head;

use std::{borrow::Cow, sync::Arc};

pub(super) use exchange::{Download, Servers};
use http::{Method, Request, Response, request::Parts};
use hyper::body::{Body as _, Incoming};
use percent_encoding::percent_decode_str;

use self::exchange::{Failure, Outgoing};
use super::{
    hold::{Hold, Refused},
    route::{Body, Context},
};
use crate::{
    client::retry,
    placement::{
        Point, Ring,
        rule::{self, KeyRule},
    },
    protocol::{
        ApiError, Code,
        batch::Refusal,
        path::{self, Resource},
    },
};

fn point(ring: &Ring, head: &Parts) -> Result<Point, ApiError> {
    let no_key =
        |expected: &str| Code::InvalidKey.because(format!("the request has no key: this ring expects {expected}"));
    let (hash, path) = (ring.header().hash, head.uri.path());
    if !path.starts_with('/') {
        return Err(no_key("a path"));
    }
    match &ring.header().key {
        Some(KeyRule::Header(name)) => {
            let mut values = head.headers.get_all(name).into_iter();
            match (values.next(), values.next()) {
                (Some(value), None) if !value.is_empty() => Ok(hash.point(value.as_bytes())),
                _ => Err(no_key(&format!("one {name} header"))),
            }
        }
        Some(KeyRule::Path) => Ok(hash.point(&Cow::from(percent_decode_str(path)))),
        Some(KeyRule::Parent) => Ok(hash.point(rule::parent(&path::decode(path)?).as_bytes())),
        Some(KeyRule::MantaParent) => Ok(hash.point(rule::manta_parent(&path::decode(path)?).as_bytes())),
        Some(KeyRule::Template(_)) | None => match path::resource(path)? {
            Some(Resource::Key(key)) => Ok(ring.locate(&key).point),
            _ => Err(no_key("a path such as /ACCOUNT/buckets/BUCKET or /ACCOUNT/buckets/BUCKET/objects/NAME")),
        },
    }
}

pub(super) async fn answer(context: &mut Context<'_>, request: Request<Incoming>) -> Result<Response<Body>, ApiError> {
    let (worker, proxy) = (&context.client.worker, &context.client.worker.proxy);
    let (head, body) = request.into_parts();
    let mut view = worker.view()?;
    let (point, writes) =
        (point(&view.ring, &head)?, !matches!(head.method, Method::GET | Method::HEAD | Method::OPTIONS));
    proxy.traffic[worker.number].note(point, context.started);

    let credentials = &proxy.server.credentials;
    let hop = head::Hop {
        client: &context.client.address,
        tls: credentials.serves_tls(),
        authorization_is_ours: credentials.has_tokens(),
    };
    let length = if body.is_end_stream() { Some(0) } else { body.size_hint().exact() };
    let mut outgoing =
        Outgoing { head, hop, length, body: (length != Some(0)).then_some(body), writes, now: context.started };
    // A waiting request's body stays in its socket.
    let mut hold = Hold::new(proxy, context.started, writes, 0);
    loop {
        let (found, routed) = (view.ring.locate_point(point), view.ring.version());
        let upstream = &context.placed.insert(view.place(&found)).upstream;
        let (refusal, by_ring) = match retry::gate(&found.entry, routed, writes) {
            Err(refusal) => (refusal, true),
            Ok(()) => match exchange::send(proxy, &view, upstream, &mut outgoing).await {
                Ok(response) => return Ok(response),
                Err(Failure::Unsent(why)) => (Refusal::Unavailable(why), false),
                Err(Failure::Final(error)) => return Err(error),
            },
        };
        drop(view);
        hold.wait(Refused { refusal, routed, upstream: Arc::clone(upstream), by_ring }).await?;
        (view, outgoing.now) = (worker.view()?, std::time::Instant::now());
    }
}
