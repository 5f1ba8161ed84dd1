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
use http::request::Parts;
use hyper::body::{Body as HttpBody, Frame, Incoming};
use tokio::io::AsyncWrite;

use crate::proxy::{
    context::Proxy,
    upstream::{
        framing::Framing,
        head::{self, Answer},
        pnode::Upstream,
        servers::{HEAD_BUFFER_BYTES, Link, Servers},
    },
    view::View,
};

const STREAM_BUFFER_BYTES: usize = 64 << 10;

pub enum Trouble {
    /// The client did not send all of its body.
    Client,
    Closed,
    Garbled(&'static str),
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

    pub async fn answer(&mut self, proxy: &Proxy, request: &mut Parts) -> Result<Answer, Trouble> {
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
    pub _view: Arc<View>,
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
