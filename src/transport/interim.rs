//! Sends 1xx answers, which hyper's server has no way to. A handler queues one, and it is written
//! when hyper next flushes, which is when none of hyper's own bytes are waiting.

use std::{
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker, ready},
};

use bytes::{Buf, BytesMut};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

#[derive(Default)]
struct Queue {
    bytes: BytesMut,
    /// Part of it has been written, so nothing else may be until the rest has.
    is_begun: bool,
    sender: Option<Waker>,
}

/// One for each connection.
#[derive(Clone, Default)]
pub(crate) struct InterimAnswers(Arc<Mutex<Queue>>);

impl InterimAnswers {
    pub fn push(&self, head: &[u8]) {
        self.0.lock().bytes.extend_from_slice(head);
    }

    /// The final answer must wait for this.
    pub fn poll_sent(&self, context: &Context<'_>) -> Poll<()> {
        let mut queue = self.0.lock();
        if queue.bytes.is_empty() {
            return Poll::Ready(());
        }
        queue.sender = Some(context.waker().clone());
        Poll::Pending
    }
}

pub(super) struct WithInterimAnswers<S> {
    pub stream: S,
    pub answers: InterimAnswers,
}

impl<S: AsyncWrite + Unpin> WithInterimAnswers<S> {
    fn poll_queue(&mut self, context: &mut Context<'_>, may_begin: bool) -> Poll<io::Result<()>> {
        let mut queue = self.answers.0.lock();
        while !queue.bytes.is_empty() && (may_begin || queue.is_begun) {
            let count = ready!(Pin::new(&mut self.stream).poll_write(context, &queue.bytes))?;
            if count == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            queue.bytes.advance(count);
            queue.is_begun = !queue.bytes.is_empty();
            if !queue.is_begun {
                queue.sender.take().into_iter().for_each(Waker::wake);
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for WithInterimAnswers<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for WithInterimAnswers<S> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        ready!(self.poll_queue(context, false))?;
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_queue(context, true))?;
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
