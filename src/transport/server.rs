//! Accepts connections and serves HTTP/1.1 on them, within limits, until a drain has run its course.

use std::{
    convert::Infallible,
    net::SocketAddr,
    pin::{Pin, pin},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use futures_util::FutureExt;
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode, header};
use http_body_util::BodyExt;
use hyper::{
    body::{Body, Frame, Incoming, SizeHint},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpSocket},
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, timeout},
};

use super::{
    credentials::Credentials,
    echo::{self, CallId},
    interim::{InterimAnswers, WithInterimAnswers},
    pool::REUSE_WITHIN,
    shutdown::Shutdown,
    stream, yield_to_ready_tasks,
};
use crate::protocol::{ApiError, Code, error::to_json};

const MAX_HEAD_BYTES: usize = 64 << 10;
const MAX_DRAIN: Duration = Duration::from_secs(30);
const TICK: Duration = Duration::from_millis(400);
/// How much of a body that is too large we read, so that its sender gets to see the refusal.
const MAX_DISCARDED_BYTES: usize = 64 << 20;
const MAX_LINGER: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub(crate) struct Server {
    pub credentials: Arc<Credentials>,
    pub shutdown: Shutdown,
    pub max_connections: u32,
    /// How long a client may take over a head or a body, or sit idle, or leave an answer unread.
    pub client_timeout: Duration,
}

pub(crate) struct Accepted {
    socket: std::net::TcpStream,
    pub peer: SocketAddr,
    pub interim_answers: InterimAnswers,
    _slot: OwnedSemaphorePermit,
}

pub(crate) fn listen(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(4096)
}

#[derive(Default)]
struct Activity {
    handling: AtomicBool,
    /// Rises with each request, and with each piece of an answer.
    progress: AtomicU32,
    leaving: AtomicBool,
    /// The last request had a body, and got an error.
    refused_body: AtomicBool,
}

impl Activity {
    fn touch(&self) {
        self.progress.store(self.progress.load(Relaxed).wrapping_add(1), Relaxed);
    }
}

struct Watched<B> {
    body: B,
    activity: Arc<Activity>,
}

impl<B: Body + Unpin> Body for Watched<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        let frame = Pin::new(&mut self.body).poll_frame(context);
        if frame.is_ready() {
            self.activity.touch();
        }
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Server {
    /// Hands over each connection until the drain begins, and returns when the last has closed.
    pub async fn accept(&self, listener: TcpListener, mut hand_over: impl FnMut(Accepted)) {
        let slots = Arc::new(Semaphore::new(self.max_connections as usize));
        let mut admit = |socket: std::net::TcpStream, peer| match Arc::clone(&slots).try_acquire_owned() {
            Ok(slot) => hand_over(Accepted { socket, peer, interim_answers: InterimAnswers::default(), _slot: slot }),
            Err(_) => self.turn_away(socket),
        };
        while let Some(accepted) = self.shutdown.draining.run_until_cancelled(listener.accept()).await {
            match accepted.and_then(|(socket, peer)| Ok((socket.into_std()?, peer))) {
                Ok((socket, peer)) => admit(socket, peer),
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(TICK).await;
                }
            }
        }
        // Closing would reset the connections that the kernel has already accepted.
        if let Ok(listener) = listener.into_std() {
            let backlog = std::iter::from_fn(|| listener.accept().ok())
                .filter(|(socket, _)| socket.set_nonblocking(true).is_ok());
            backlog.take(4096).for_each(|(socket, peer)| admit(socket, peer));
        }
        _ = timeout(MAX_DRAIN, slots.acquire_many(self.max_connections)).await;
    }

    fn turn_away(&self, socket: std::net::TcpStream) {
        let (false, Ok(mut socket)) = (self.credentials.serves_tls(), tokio::net::TcpStream::from_std(socket)) else {
            return;
        };
        let body = to_json(&Code::Overloaded.because(format!(
            "there are already {} connections; try again, or raise --max-connections",
            self.max_connections
        )));
        tokio::spawn(timeout(2 * TICK, async move {
            // A proxy holds a write and sends it again only if the refusal echoes its call.
            let mut request = Vec::with_capacity(4096);
            _ = timeout(TICK, socket.read_buf(&mut request)).await;
            let echo = CallId::in_raw_head(&request)
                .map(|call| format!("{}: {}\r\n", echo::ANSWER, call.echo(StatusCode::SERVICE_UNAVAILABLE)));
            let head = format!(
                "HTTP/1.1 503 Service Unavailable\r\nretry-after: 1\r\nconnection: close\r\n{}content-type: \
                 application/json\r\ncontent-length: {}\r\n\r\n",
                echo.unwrap_or_default(),
                body.len()
            );
            socket.write_all(&[head.as_bytes(), &body].concat()).await?;
            socket.shutdown().await?;
            // Closing with the request unread would reset the connection, and could lose the answer.
            tokio::io::copy(&mut socket, &mut tokio::io::sink()).await
        }));
    }

    pub async fn serve<F, B>(self, accepted: Accepted, handle: impl Fn(Request<Incoming>) -> F)
    where
        F: Future<Output = Response<B>>,
        B: Body<Error: Into<Box<dyn std::error::Error + Send + Sync>>> + Unpin + 'static,
    {
        let Ok(mut stream) = stream::accept(accepted.socket, &self.credentials).await else { return };
        let activity =
            Arc::new(Activity { leaving: self.shutdown.leaving.is_cancelled().into(), ..Activity::default() });
        let service = service_fn(|request: Request<Incoming>| {
            let activity = Arc::clone(&activity);
            let has_body = !request.body().is_end_stream();
            activity.handling.store(true, Relaxed);
            // One async block around both would hold the handler's future twice.
            handle(request).then(move |mut response| async move {
                // hyper then notices a body that was dropped unread, in time to say `connection: close`.
                if has_body {
                    yield_to_ready_tasks().await;
                }
                activity.handling.store(false, Relaxed);
                activity.refused_body.store(has_body && response.status().as_u16() >= 400, Relaxed);
                activity.touch();
                if activity.leaving.load(Relaxed) {
                    response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
                }
                Ok::<_, Infallible>(response.map(|body| Watched { body, activity }))
            })
        });
        // With half_close, a request runs on when its client leaves, so it is counted until it ends.
        let mut connection =
            http1::Builder::new().half_close(true).writev(false).max_header_size(MAX_HEAD_BYTES).serve_connection(
                TokioIo::new(WithInterimAnswers { stream: &mut stream, answers: accepted.interim_answers }),
                service,
            );

        let mut tick = pin!(tokio::time::sleep(TICK));
        let mut progress = 0;
        let mut quiet_since = Instant::now();
        loop {
            tokio::select! {
                biased;
                _ = &mut connection => break,
                () = tick.as_mut() => {}
            }
            let now = Instant::now();
            tick.as_mut().reset(now + TICK);
            if activity.handling.load(Relaxed) || progress != activity.progress.load(Relaxed) {
                (progress, quiet_since) = (activity.progress.load(Relaxed), now);
            }
            activity.leaving.store(self.shutdown.leaving.is_cancelled(), Relaxed);
            if now - quiet_since >= self.client_timeout {
                return;
            }
            if now - quiet_since > REUSE_WITHIN && self.shutdown.draining.is_cancelled() {
                Pin::new(&mut connection).graceful_shutdown();
            }
        }
        drop(connection);
        if activity.refused_body.load(Relaxed) {
            linger(stream).await;
        }
    }
}

/// Closing with a body unread resets the connection, and its sender would see only a broken pipe.
async fn linger(stream: impl AsyncRead + Unpin) {
    let mut rest = stream.take(MAX_DISCARDED_BYTES as u64);
    _ = timeout(MAX_LINGER, tokio::io::copy(&mut rest, &mut tokio::io::sink())).await;
}

/// Reads a whole body of at most `limit` bytes.
pub(crate) async fn read_body<B>(
    headers: &HeaderMap,
    mut body: B,
    limit: usize,
    within: Duration,
) -> Result<Bytes, ApiError>
where
    B: Body<Data = Bytes, Error: std::fmt::Display> + Unpin,
{
    let too_large = || Code::TooLarge.because(format!("the body is larger than the limit of {limit} bytes"));
    let announced = body.size_hint().lower() as usize;
    if announced > limit && (announced > MAX_DISCARDED_BYTES || headers.contains_key(header::EXPECT)) {
        return Err(too_large());
    }
    let read = async {
        let mut first = Bytes::new();
        let mut joined = Vec::new();
        let mut length = 0;
        while !body.is_end_stream() && length <= limit.max(MAX_DISCARDED_BYTES) {
            let Some(frame) = body.frame().await else { break };
            let frame = frame.map_err(|error| Code::BadRequest.because(format!("the body was cut short: {error}")))?;
            let Ok(data) = frame.into_data() else { continue };
            length += data.len();
            match length {
                _ if length > limit => {}
                _ if length == data.len() => first = data,
                _ => [std::mem::take(&mut first), data].iter().for_each(|piece| joined.extend_from_slice(piece)),
            }
        }
        match length {
            _ if length > limit => Err(too_large()),
            _ if joined.is_empty() => Ok(first),
            _ => Ok(joined.into()),
        }
    };
    let slow = |_| {
        Code::RequestTimeout.because(format!("the body did not arrive within {}", humantime::format_duration(within)))
    };
    timeout(within, read).await.map_err(slow)?
}
