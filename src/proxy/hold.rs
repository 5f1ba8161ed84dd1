//! Keeps a refused request waiting, within limits of time and room, until it is worth sending again.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use super::{context::Proxy, upstream::pnode::Upstream};
use crate::{
    client::retry,
    placement::RingVersion,
    protocol::{ApiError, batch::Refusal},
    transport::Backoff,
};

const MIN_QUEUE_TIME: Duration = Duration::from_secs(2);
/// The last attempt comes as the time runs out, and must still learn the real cause.
const LAST_ATTEMPT: Duration = Duration::from_millis(250);

const LONGEST_PAUSE: Duration = Duration::from_millis(100);

struct Counted<'a>(&'a AtomicU64);

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

pub struct Refused {
    pub refusal: Refusal,
    pub routed: RingVersion,
    pub upstream: Arc<Upstream>,
    /// The ring itself said no, so only a new version can change the answer.
    pub by_ring: bool,
}

pub struct HeldRequest<'a> {
    proxy: &'a Proxy,
    since: Instant,
    writes: bool,
    bytes: usize,
    waiting: Option<Box<(Backoff, Counted<'a>)>>,
}

impl<'a> HeldRequest<'a> {
    pub fn new(proxy: &'a Proxy, since: Instant, writes: bool, bytes: usize) -> Self {
        Self { proxy, since, writes, bytes, waiting: None }
    }

    /// When to stop waiting for a place in a batch.
    pub fn queue_deadline(&self) -> Instant {
        self.since + (self.proxy.settings.hold_timeout + LAST_ATTEMPT).max(MIN_QUEUE_TIME)
    }

    /// Waits for a version past the one that was refused, so it cannot miss one that came early.
    pub async fn wait(&mut self, Refused { refusal, routed, upstream, by_ring }: Refused) -> Result<(), ApiError> {
        let (failures, pnode) = (&self.proxy.failures, &upstream.pnode.name);
        if matches!(refusal, Refusal::Unavailable(_) | Refusal::Overloaded) {
            failures.attempt_failed(pnode, self.writes, self.since, &refusal.to_string());
        }
        let give_up = |refusal: &Refusal| {
            // Control knows of the other refusals, since they come from a ring or a fence.
            if !matches!(refusal, Refusal::ReadOnly(_) | Refusal::Disabled(_) | Refusal::Quarantined) {
                failures.request_failed(pnode, &refusal.to_string());
            }
            retry::give_up(refusal, routed, pnode)
        };
        let left = self.proxy.settings.hold_timeout.saturating_sub(self.since.elapsed());
        if left.is_zero() || !retry::is_transient(&refusal, routed) {
            return Err(give_up(&refusal));
        }
        let _reservation = upstream.held.reserve(self.bytes).ok_or_else(|| give_up(&Refusal::Overloaded))?;
        let held = if self.writes { &self.proxy.held_writes } else { &self.proxy.held_reads };
        let waiting = self.waiting.get_or_insert_with(|| {
            held.fetch_add(1, Relaxed);
            Box::new((Backoff::new(Duration::from_millis(1), LONGEST_PAUSE), Counted(held)))
        });
        let pause = match refusal {
            _ if by_ring => left,
            // A handoff ends in milliseconds, and no new version says when.
            Refusal::Moving | Refusal::NotOwner | Refusal::Moved(_) => (self.since.elapsed() / 16).min(LONGEST_PAUSE),
            _ => waiting.0.pause(),
        };
        let pause = pause.max(Duration::from_micros(100)).min(left);
        _ = Box::pin(tokio::time::timeout(pause, self.proxy.feed.reach(routed.next()))).await;
        Ok(())
    }
}
