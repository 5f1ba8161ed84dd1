//! Forwards any request on an `http` ring to the owner of its key, streamed both ways. The request
//! keeps its view of the ring until the answer has ended, which is what a barrier waits for.

use std::{sync::Arc, time::Instant};

use http::{Method, Request, Response, request::Parts};
use http_body_util::{Either, Full};
use hyper::body::{Body as _, Incoming};

use super::{
    body::Body,
    exchange::{Download, Exchange, Trouble},
};
use crate::{
    client::retry,
    placement::{Point, Ring, rule::KeyRule},
    protocol::{ApiError, Code, batch::Refusal},
    proxy::{
        context::Proxy,
        hold::{HeldRequest, Refused},
        request::Context,
        upstream::{
            framing::Framing,
            head::{self, Answer, Hop},
            pnode::Upstream,
        },
        view::View,
    },
    transport::{stream::DialError, yield_to_ready_tasks},
};

fn point(ring: &Ring, head: &Parts) -> Result<Point, ApiError> {
    let path = head.uri.path();
    if let Some(KeyRule::Header(name)) = &ring.header().key {
        let mut values = head.headers.get_all(name).into_iter();
        if let (Some(value), None) = (values.next(), values.next())
            && !value.is_empty()
            && path.starts_with('/')
        {
            return Ok(ring.header().hash.point(value.as_bytes()));
        }
    }
    Ok(ring.locate_path(path)?.point)
}

pub async fn answer(context: &mut Context<'_>, request: Request<Incoming>) -> Result<Response<Body>, ApiError> {
    let worker = &context.client.worker;
    let proxy = &context.client.worker.proxy;
    let (head, body) = request.into_parts();
    let mut view = worker.view()?;
    let point = point(&view.ring, &head)?;
    let writes = !matches!(head.method, Method::GET | Method::HEAD | Method::OPTIONS);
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
    let mut hold = HeldRequest::new(proxy, context.started, writes, 0);
    loop {
        let found = view.ring.locate_point(point);
        let routed = view.ring.version();
        let upstream = &context.placed.insert(view.place(&found)).upstream;
        let (refusal, by_ring) = match retry::gate(&found.entry, routed, writes) {
            Err(refusal) => (refusal, true),
            Ok(()) => match send(proxy, &view, upstream, &mut outgoing).await {
                Ok(response) => return Ok(response),
                Err(Failure::Unsent(why)) => (Refusal::Unavailable(why.0), false),
                Err(Failure::Final(error)) => return Err(error),
            },
        };
        drop(view);
        hold.wait(Refused { refusal, routed, upstream: Arc::clone(upstream), by_ring }).await?;
        (view, outgoing.now) = (worker.view()?, std::time::Instant::now());
    }
}

pub struct Outgoing<'a> {
    pub head: Parts,
    pub hop: Hop<'a>,
    pub length: Option<u64>,
    pub body: Option<Incoming>,
    pub writes: bool,
    pub now: Instant,
}

pub enum Failure {
    Unsent(DialError),
    Final(ApiError),
}

pub async fn send(
    proxy: &Proxy,
    view: &Arc<View>,
    upstream: &Arc<Upstream>,
    outgoing: &mut Outgoing<'_>,
) -> Result<Response<Body>, Failure> {
    let servers = &upstream.servers;
    let mut link = servers.take_idle(outgoing.now);
    let mut may_repeat = !outgoing.writes && outgoing.body.is_none();
    let (mut exchange, Answer { status, mut framing, keep_alive }) = loop {
        let mut link = match link.take() {
            Some(link) => link,
            None => Box::pin(servers.dial(proxy)).await.map_err(Failure::Unsent)?,
        };
        link.used_at = link.used_at.max(outgoing.now);
        head::write_request(
            &mut link.output,
            &outgoing.head,
            &outgoing.hop,
            &servers.origins[link.origin].authority,
            outgoing.length,
        );
        let mut exchange = Exchange {
            link,
            upload: outgoing.body.take(),
            chunked: outgoing.length.is_none(),
            sent: false,
            reusable: true,
        };
        yield_to_ready_tasks().await;
        let error = match exchange.answer(proxy, &mut outgoing.head).await {
            Ok(answer) => break (exchange, answer),
            Err(Trouble::Client) => return Err(Failure::Final(Code::BadRequest.because("the body was cut short"))),
            Err(Trouble::Closed) if std::mem::take(&mut may_repeat) => continue,
            Err(Trouble::Closed) => Code::OutcomeUnknown.because("it closed the connection"),
            Err(Trouble::Garbled(why)) => Code::OutcomeUnknown.because(why),
            Err(Trouble::Silence) => Code::Timeout.because("nothing moved for the whole of --upstream-timeout"),
        };
        servers.pass_over(exchange.link.origin);
        return Err(Failure::Final(
            error.about(format_args!("pnode {} may or may not have applied the request", upstream.pnode.name)),
        ));
    };

    exchange.reusable &= keep_alive;
    let body = match framing {
        Framing::Length(length) if length <= exchange.link.input.len() as u64 => {
            let whole = framing.take(&mut exchange.link.input).ok().flatten().unwrap_or_default();
            exchange.finish(servers);
            Either::Left(Full::new(whole))
        }
        _ => Either::Right(Either::Left(Box::new(Download {
            exchange: Some(exchange),
            framing,
            upstream: Arc::clone(upstream),
            _view: Arc::clone(view),
        }))),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    *response.headers_mut() = std::mem::take(&mut outgoing.head.headers);
    Ok(response)
}
