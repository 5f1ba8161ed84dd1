//! One request and its answer on a connection to a user's server, driven in the request's own task.
//! A connection is used again only if both ended cleanly.

use std::{
    future::poll_fn,
    io,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, Waker, ready},
    time::Instant,
};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use http::{Response, request::Parts};
use http_body_util::{Either, Full};
use hyper::body::{Body as HttpBody, Frame, Incoming};
use parking_lot::Mutex;
use tokio::{io::AsyncWrite, time::Sleep};

use super::{
    framing::Framing,
    head::{self, Answer, Hop},
};
use crate::{
    protocol::{ApiError, Code},
    proxy::{
        Proxy,
        route::Body,
        view::{Upstream, View},
    },
    transport::{
        let_others_catch_up,
        pool::REUSE_WITHIN,
        stream::{Origin, Stream},
    },
};

const HEAD_BUFFER_BYTES: usize = 8 << 10;
const STREAM_BUFFER_BYTES: usize = 64 << 10;

struct Link {
    stream: Stream,
    input: BytesMut,
    output: BytesMut,
    /// Which of the pnode's URLs it leads to.
    origin: usize,
    used_at: Instant,
    /// Kept between requests, since putting a timer off is cheaper than setting one.
    deadline: Pin<Box<Sleep>>,
}

/// A pnode's addresses, and the idle connections to them.
pub(in crate::proxy) struct Servers {
    origins: Vec<Origin>,
    preferred: AtomicUsize,
    #[expect(clippy::vec_box, reason = "a link is moved several times in each request")]
    idle: Mutex<Vec<Box<Link>>>,
}

impl Servers {
    pub fn new(urls: &[String]) -> Self {
        Self {
            origins: urls.iter().map(|url| Origin::new(url)).collect(),
            preferred: AtomicUsize::new(0),
            idle: Mutex::default(),
        }
    }

    fn take_idle(&self, now: Instant) -> Option<Box<Link>> {
        let (mut idle, preferred) = (self.idle.lock(), self.preferred.load(Relaxed));
        if idle.first().is_some_and(|link| now - link.used_at >= REUSE_WITHIN) {
            idle.retain(|link| now - link.used_at < REUSE_WITHIN);
        }
        // Anything to read on an idle connection means that the server has closed it.
        let mut links = std::iter::from_fn(|| idle.pop())
            .filter(|link| link.origin == preferred && now - link.used_at < REUSE_WITHIN);
        links.find_map(|mut link| {
            link.poll_fill(&mut Context::from_waker(Waker::noop()), HEAD_BUFFER_BYTES).is_pending().then_some(link)
        })
    }

    fn pass_over(&self, origin: usize) {
        _ = self.preferred.compare_exchange(origin, (origin + 1) % self.origins.len(), Relaxed, Relaxed);
    }

    async fn dial(&self, proxy: &Proxy) -> Result<Box<Link>, String> {
        let (first, mut why) = (self.preferred.load(Relaxed), String::new());
        for origin in (0..self.origins.len()).map(|offset| (first + offset) % self.origins.len()) {
            match self.origins[origin].dial(&proxy.server.credentials).await {
                Ok(stream) => {
                    return Ok(Box::new(Link {
                        stream,
                        input: BytesMut::new(),
                        output: BytesMut::new(),
                        origin,
                        used_at: Instant::now(),
                        deadline: Box::pin(tokio::time::sleep(proxy.settings.upstream_timeout)),
                    }));
                }
                Err(error) => why = error,
            }
            self.pass_over(origin);
        }
        Err(why)
    }
}

impl Link {
    fn poll_fill(&mut self, context: &mut Context<'_>, room: usize) -> Poll<io::Result<usize>> {
        if self.input.capacity() - self.input.len() < room / 4 {
            self.input.reserve(room);
        }
        tokio_util::io::poll_read_buf(Pin::new(&mut self.stream), context, &mut self.input)
    }
}

enum Trouble {
    /// The client did not send all of its body.
    Client,
    Closed,
    Garbled(&'static str),
    Silence,
}

struct Exchange {
    link: Box<Link>,
    upload: Option<Incoming>,
    chunked: bool,
    /// All of the request has been written, or the server would take no more.
    sent: bool,
    reusable: bool,
}

impl Exchange {
    /// Sends what it can of the request, and says whether that was anything.
    fn push(&mut self, context: &mut Context<'_>) -> Result<bool, Trouble> {
        let (Link { stream, output, .. }, mut progressed) = (&mut *self.link, false);
        while !self.sent {
            while let Some(upload) = self.upload.as_mut().filter(|_| output.len() < STREAM_BUFFER_BYTES) {
                let Poll::Ready(frame) = Pin::new(upload).poll_frame(context) else { break };
                match frame.transpose().map_err(|_| Trouble::Client)?.map(Frame::into_data) {
                    Some(Ok(data)) if self.chunked && !data.is_empty() => {
                        output.put(format!("{:x}\r\n", data.len()).as_bytes().chain(data).chain(&b"\r\n"[..]))
                    }
                    Some(Ok(data)) => output.put(data),
                    Some(Err(_trailers)) => {}
                    None => {
                        output.put_slice(if self.chunked { b"0\r\n\r\n" } else { b"" });
                        self.upload = None;
                    }
                }
            }
            let written = match output.is_empty() {
                true => Pin::new(&mut *stream).poll_flush(context).map_ok(|()| None),
                false => Pin::new(&mut *stream).poll_write(context, output).map_ok(Some),
            };
            match written {
                Poll::Pending => break,
                Poll::Ready(Ok(None)) if self.upload.is_some() => break,
                Poll::Ready(Ok(None)) => self.sent = true,
                // The server may have answered early and closed, so its answer is still read.
                Poll::Ready(Ok(Some(0)) | Err(_)) => (self.sent, self.reusable) = (true, false),
                Poll::Ready(Ok(Some(count))) => {
                    output.advance(count);
                    progressed = true;
                }
            }
        }
        Ok(progressed)
    }

    async fn answer(&mut self, proxy: &Proxy, request: &mut Parts) -> Result<Answer, Trouble> {
        let patience = proxy.settings.upstream_timeout;
        self.link.deadline.as_mut().reset((self.link.used_at + patience).into());
        poll_fn(|context| {
            if self.push(context)? && self.upload.is_some() {
                self.link.deadline.as_mut().reset(tokio::time::Instant::now() + patience);
            }
            while let Poll::Ready(read) = self.link.poll_fill(context, HEAD_BUFFER_BYTES) {
                if !matches!(read, Ok(1..)) {
                    return Poll::Ready(Err(Trouble::Closed));
                }
                if let Some(answer) = head::read_answer(&mut self.link.input, &request.method, &mut request.headers)
                    .map_err(Trouble::Garbled)?
                {
                    return Poll::Ready(Ok(answer));
                }
            }
            self.link.deadline.as_mut().poll(context).map(|()| Err(Trouble::Silence))
        })
        .await
    }

    fn finish(self, servers: &Servers) {
        if self.reusable && self.sent && self.link.input.is_empty() {
            servers.idle.lock().push(self.link);
        }
    }
}

pub(super) struct Outgoing<'a> {
    pub head: Parts,
    pub hop: Hop<'a>,
    pub length: Option<u64>,
    pub body: Option<Incoming>,
    pub writes: bool,
    pub now: Instant,
}

pub(super) enum Failure {
    Unsent(String),
    Final(ApiError),
}

pub(super) async fn send(
    proxy: &Proxy,
    view: &Arc<View>,
    upstream: &Arc<Upstream>,
    outgoing: &mut Outgoing<'_>,
) -> Result<Response<Body>, Failure> {
    let servers = &upstream.servers;
    let (mut link, mut may_repeat) = (servers.take_idle(outgoing.now), !outgoing.writes && outgoing.body.is_none());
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
        let_others_catch_up().await;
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

/// The rest of an answer, read no faster than the client takes it.
pub(in crate::proxy) struct Download {
    exchange: Option<Exchange>,
    framing: Framing,
    upstream: Arc<Upstream>,
    _view: Arc<View>,
}

impl HttpBody for Download {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let this = self.get_mut();
        while let Some(exchange) = &mut this.exchange {
            exchange.push(context).map_err(|_| io::Error::other("the request's body was cut short"))?;
            let data = this.framing.take(&mut exchange.link.input).map_err(io::Error::other)?;
            if let Some(exchange) = this.exchange.take_if(|_| this.framing.is_done()) {
                exchange.finish(&this.upstream.servers);
            }
            if let Some(data) = data {
                return Poll::Ready(Some(Ok(Frame::data(data))));
            }
            if let Some(exchange) = &mut this.exchange
                && ready!(exchange.link.poll_fill(context, STREAM_BUFFER_BYTES))? == 0
            {
                return Poll::Ready(
                    (this.framing != Framing::UntilClose).then(|| Err(io::ErrorKind::UnexpectedEof.into())),
                );
            }
        }
        Poll::Ready(None)
    }
}
