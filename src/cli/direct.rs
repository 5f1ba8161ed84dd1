//! What `load` and `dump` share, since both go straight to the shards.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::session::{Session, explain};
use crate::{
    placement::{Backend, Ring},
    transport::Backoff,
};

const PATIENCE: Duration = Duration::from_secs(15);

pub(super) async fn store_ring(session: &Session) -> Result<Ring> {
    let ring = session.control.latest(None).await.map_err(explain)?;
    ensure!(
        ring.backend() == Backend::Store,
        "ring {} is an http ring, and ringway holds none of its data",
        ring.name()
    );
    Ok(ring)
}

/// The attempts at one batch, which a move or a restart may make a shard refuse.
pub(super) struct Retry {
    since: Instant,
    backoff: Backoff,
}

impl Retry {
    pub fn start() -> Self {
        Self { since: Instant::now(), backoff: Backoff::default() }
    }

    pub fn has_time(&self) -> bool {
        self.since.elapsed() < PATIENCE
    }

    /// Waits, and brings the ring up to date if control answers.
    pub async fn wait(&mut self, session: &Session, ring: &mut Ring) {
        self.backoff.wait().await;
        if let Ok(latest) = session.control.latest(Some(ring)).await {
            *ring = latest;
        }
    }
}
