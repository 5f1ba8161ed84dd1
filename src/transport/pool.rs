//! Connections to one server. A failure says whether the request could have reached it.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use hyper::{body::Body, client::conn::http1};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;

use super::{credentials::Credentials, stream::Origin};
use crate::protocol::explain;

/// A write sent just as the server closes an idle connection has an unknown outcome. So we reuse a
/// connection only for this long, and our own servers keep one open for longer.
pub(crate) const REUSE_WITHIN: Duration = Duration::from_secs(1);

pub(crate) struct Pool<B> {
    pub origin: Origin,
    credentials: Arc<Credentials>,
    /// The most recently used is last.
    idle: Mutex<Vec<(http1::SendRequest<B>, Instant)>>,
}

impl<B> Pool<B>
where
    B: Body<Data: Send, Error: Into<Box<dyn std::error::Error + Send + Sync>>> + Send + 'static,
{
    pub fn new(url: &str, credentials: Arc<Credentials>) -> Self {
        Self { origin: Origin::new(url), credentials, idle: Mutex::default() }
    }

    fn take_idle(&self, now: Instant) -> Option<http1::SendRequest<B>> {
        let mut idle = self.idle.lock();
        if idle.first().is_some_and(|(_, since)| now - *since >= REUSE_WITHIN) {
            idle.retain(|(_, since)| now - *since < REUSE_WITHIN);
        }
        idle.pop().map(|(sender, _)| sender)
    }

    /// A connection that is ready for a request. On failure nothing has been sent.
    pub async fn connection(&self) -> Result<http1::SendRequest<B>, String> {
        while let Some(mut sender) = self.take_idle(Instant::now()) {
            if sender.is_ready()
                || tokio::time::timeout(REUSE_WITHIN / 10, sender.ready()).await.is_ok_and(|ready| ready.is_ok())
            {
                return Ok(sender);
            }
        }
        Box::pin(self.connect()).await
    }

    async fn connect(&self) -> Result<http1::SendRequest<B>, String> {
        let stream = self.origin.dial(&self.credentials).await?;
        let (sender, connection) = http1::handshake(TokioIo::new(stream)).await.map_err(|error| explain(&error))?;
        tokio::spawn(connection);
        Ok(sender)
    }

    /// Takes back a connection whose answer has been read to its end.
    pub fn put_back(&self, sender: http1::SendRequest<B>) {
        self.idle.lock().push((sender, Instant::now()));
    }
}
