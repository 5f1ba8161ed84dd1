//! One request and its answer on a connection to a user's server, driven in the request's own task.
//! A connection is used again only if both ended cleanly.

use std::{
    future::poll_fn,
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::{Buf, BufMut, Bytes};
use http::{StatusCode, Version, header, request::Parts};
use hyper::body::{Body as HttpBody, Frame, Incoming};
use tokio::io::AsyncWrite;

use crate::proxy::{
    context::Proxy,
    request::Client,
    upstream::{
        framing::Framing,
        head::{self, Answer},
        pnode::Upstream,
        servers::{HEAD_BUFFER_BYTES, Link, Servers},
    },
    view::View,
};

const STREAM_BUFFER_BYTES: usize = 64 << 10;

#[derive(Debug, thiserror::Error)]
pub enum Trouble {
    #[error("the body was cut short")]
    Client,
    #[error("it closed the connection")]
    Closed,
    #[error("{0}")]
    Garbled(&'static str),
    #[error("nothing moved for the whole of --upstream-timeout")]
    Silence,
}

pub struct Exchange {
    pub link: Box<Link>,
    pub upload: Option<Incoming>,
    pub chunked: bool,
    /// All of the request has been written, or the server would take no more.
    pub sent: bool,
    pub reusable: bool,
}

impl Exchange {
    /// Sends what it can of the request, and says whether that was anything.
    fn push(&mut self, context: &mut Context<'_>) -> Result<bool, Trouble> {
        let Link { stream, output, .. } = &mut *self.link;
        let mut progressed = false;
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

    pub async fn answer(&mut self, client: &Client, request: &mut Parts) -> Result<Answer, Trouble> {
        let patience = client.worker.proxy.settings.upstream_timeout;
        self.link.deadline.as_mut().reset((self.link.used_at + patience).into());
        // A client that asked for 100 gets it from hyper, as its body is first read.
        let expects_continue = self.upload.is_some() && request.headers.contains_key(header::EXPECT);
        let takes_interim = request.version == Version::HTTP_11;
        let mut has_interim = false;
        let answer = poll_fn(|context| {
            if self.push(context)? && self.upload.is_some() {
                self.link.deadline.as_mut().reset(tokio::time::Instant::now() + patience);
            }
            // Nothing more is read until the client has taken what it was sent.
            while (!has_interim || client.interim_answers.poll_sent(context).is_ready())
                && let Poll::Ready(read) = self.link.poll_fill(context, HEAD_BUFFER_BYTES)
            {
                if !matches!(read, Ok(1..)) {
                    return Poll::Ready(Err(Trouble::Closed));
                }
                let Link { input, deadline, .. } = &mut *self.link;
                let interim = |status, head: &[u8]| {
                    deadline.as_mut().reset(tokio::time::Instant::now() + patience);
                    if takes_interim && !(expects_continue && status == StatusCode::CONTINUE) {
                        client.interim_answers.push(head);
                        has_interim = true;
                    }
                };
                if let Some(answer) = head::read_answer(input, &request.method, &mut request.headers, interim)
                    .map_err(Trouble::Garbled)?
                {
                    return Poll::Ready(Ok(answer));
                }
            }
            self.link.deadline.as_mut().poll(context).map(|()| Err(Trouble::Silence))
        })
        .await;
        if has_interim {
            let sent = tokio::time::timeout(patience, poll_fn(|context| client.interim_answers.poll_sent(context)));
            Box::pin(sent).await.map_err(|_| Trouble::Client)?;
        }
        answer
    }

    pub fn finish(self, servers: &Servers) {
        if self.reusable && self.sent && self.link.input.is_empty() {
            servers.put_back(self.link);
        }
    }
}

/// The rest of an answer, read no faster than the client takes it.
pub struct Download {
    pub exchange: Option<Exchange>,
    pub framing: Framing,
    pub upstream: Arc<Upstream>,
    pub proxy: Arc<Proxy>,
    /// The time for the server's next byte is running. It does not run while the client is what we wait for.
    pub is_waiting: bool,
    pub _view: Arc<View>,
}

impl Download {
    fn poll_data(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<Bytes>, Trouble>> {
        while let Some(exchange) = &mut self.exchange {
            self.is_waiting &= !exchange.push(context)?;
            let data = self.framing.take(&mut exchange.link.input).map_err(Trouble::Garbled)?;
            if let Some(exchange) = self.exchange.take_if(|_| self.framing.is_done()) {
                exchange.finish(&self.upstream.servers);
            }
            let (None, Some(Exchange { link, .. })) = (&data, &mut self.exchange) else { return Poll::Ready(Ok(data)) };
            match link.poll_fill(context, STREAM_BUFFER_BYTES) {
                Poll::Ready(Ok(0)) if self.framing == Framing::UntilClose => break,
                Poll::Ready(Ok(0) | Err(_)) => return Poll::Ready(Err(Trouble::Closed)),
                Poll::Ready(Ok(_)) => self.is_waiting = false,
                Poll::Pending => {
                    if !std::mem::replace(&mut self.is_waiting, true) {
                        link.deadline
                            .as_mut()
                            .reset(tokio::time::Instant::now() + self.proxy.settings.upstream_timeout);
                    }
                    return link.deadline.as_mut().poll(context).map(|()| Err(Trouble::Silence));
                }
            }
        }
        Poll::Ready(Ok(None))
    }
}

impl HttpBody for Download {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let this = self.get_mut();
        let data = ready!(this.poll_data(context)).map_err(|trouble| {
            if !matches!(trouble, Trouble::Client) {
                this.proxy
                    .failures
                    .request_failed(&this.upstream.pnode.name, &format!("in the middle of an answer, {trouble}"));
            }
            io::Error::other(trouble)
        });
        Poll::Ready(data.transpose().map(|data| data.map(Frame::data)))
    }
}
