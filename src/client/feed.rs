//! Keeps the latest version of a ring, and knows which older ones are still in use. It never goes
//! back a version, and never takes a ring of another id.

use std::{
    convert::Infallible,
    sync::{Arc, Weak},
    time::Duration,
};

use arc_swap::ArcSwapOption;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::{cache::Cache, control::ControlClient};
use crate::{
    placement::{Backend, Ring, RingVersion},
    protocol::{
        ApiError, Code,
        cluster::{Poll, Registration},
        status::{ProxyStatus, RingSource, Status, StatusPnode, StatusWait},
    },
    transport::{
        Backoff,
        tasks::{Task, Tasks},
    },
};

/// Short, so that a control that hangs is left long before the session would expire.
const LONG_POLL: Duration = Duration::from_secs(2);

#[derive(Default)]
struct Log {
    source: Option<RingSource>,
    last_poll_at: Option<Timestamp>,
    last_error: Option<String>,
    /// The last delta did not apply.
    needs_whole: bool,
    superseded: Vec<(RingVersion, Weak<Ring>)>,
}

pub(crate) struct Feed {
    control: ControlClient,
    registration: Option<Registration>,
    ring: ArcSwapOption<Ring>,
    version: watch::Sender<RingVersion>,
    cache: Mutex<Option<Cache>>,
    log: Mutex<Log>,
    /// The loops of the process that follows the ring.
    pub tasks: Tasks,
}

impl Feed {
    pub fn new(
        control: ControlClient,
        registration: Option<Registration>,
        cache_dir: Option<&std::path::Path>,
    ) -> Arc<Self> {
        let mut cache = cache_dir.map(|dir| Cache::new(dir, &control.ring));
        let cached = cache.as_mut().and_then(|cache| {
            cache.load().unwrap_or_else(|error| {
                tracing::warn!("ignoring the ring cache {}: {error}", cache.path().display());
                None
            })
        });
        let feed = Self {
            control,
            registration,
            ring: ArcSwapOption::empty(),
            version: watch::Sender::default(),
            cache: cache.into(),
            log: Mutex::default(),
            tasks: Tasks::default(),
        };
        if let Some(ring) = cached {
            feed.publish(ring, RingSource::Cache);
        }
        Arc::new(feed)
    }

    pub fn ring_name(&self) -> &str {
        &self.control.ring
    }

    pub fn current(&self) -> Option<Arc<Ring>> {
        self.ring.load_full()
    }

    pub fn is_current(&self, ring: &Arc<Ring>) -> bool {
        self.ring.load().as_ref().is_some_and(|current| Arc::ptr_eq(current, ring))
    }

    pub fn versions(&self) -> watch::Receiver<RingVersion> {
        self.version.subscribe()
    }

    pub async fn reach(&self, version: RingVersion) {
        _ = self.versions().wait_for(|held| *held >= version).await;
    }

    /// Polls until the future is dropped.
    pub async fn follow(self: Arc<Self>) {
        match self.tasks.supervise("follow_ring", |task| Arc::clone(&self).keep_polling(task)).await {}
    }

    async fn keep_polling(self: Arc<Self>, task: Task) -> Infallible {
        let mut backoff = Backoff::default();
        let mut wait = Duration::ZERO;
        loop {
            if wait.is_zero() {
                self.control.endpoints.prefer_ready().await;
            }
            let polled = self.poll(wait).await;
            task.report(&polled);
            if polled.is_ok() {
                (backoff, wait) = (Backoff::default(), LONG_POLL);
            } else {
                wait = Duration::ZERO;
                backoff.wait().await;
            }
        }
    }

    pub async fn poll(self: &Arc<Self>, wait: Duration) -> Result<(), ApiError> {
        let result = self.fetch(wait).await;
        let mut log = self.log.lock();
        log.last_error = result.as_ref().err().map(ToString::to_string);
        if result.is_ok() {
            (log.source, log.last_poll_at) = (Some(RingSource::Control), Some(Timestamp::now()));
        }
        result
    }

    async fn fetch(self: &Arc<Self>, wait: Duration) -> Result<(), ApiError> {
        // A copy, so that a long poll does not count as a request that is still out.
        let held = self.current().map(|ring| Ring::clone(&ring));
        let whole = self.log.lock().needs_whole;
        let poll = Poll {
            held: held.as_ref().map(Into::into),
            whole,
            wait_ms: wait.as_millis() as u32,
            proxy: self.registration.clone(),
        };
        let Some(deltas) = self.control.poll(&poll).await? else { return Ok(()) };
        let replayed = Ring::replay(held.as_ref(), &deltas);
        drop(deltas);
        self.log.lock().needs_whole = replayed.is_err();
        self.install(replayed.map_err(|error| Code::Other.because(error.to_string()))?).await
    }

    async fn install(self: &Arc<Self>, ring: Ring) -> Result<(), ApiError> {
        if let Some(held) = self.current().filter(|held| held.id() != ring.id()) {
            return Err(Code::Conflict.because(format!(
                "control's ring has the id {}, and ours has {}",
                ring.id(),
                held.id()
            )));
        }
        let feed = Arc::clone(self);
        let copy = ring.clone();
        let saving = tokio::task::spawn_blocking(move || {
            let saved = feed.cache.lock().as_mut().map_or(Ok(()), |cache| cache.save(&copy));
            saved.inspect_err(|error| tracing::warn!("cannot save the ring cache: {error}"))
        });
        // With no fence, a restart must never bring back a version older than one we reported.
        if ring.backend() == Backend::Http {
            let saved = saving.await.unwrap_or_else(|error| Err(error.into()));
            saved.map_err(|error| Code::Internal.because(format!("cannot save the ring cache: {error}")))?;
        }
        self.publish(ring, RingSource::Control);
        Ok(())
    }

    fn publish(&self, ring: Ring, source: RingSource) {
        let mut log = self.log.lock();
        let version = ring.version();
        if version <= *self.version.borrow() {
            return;
        }
        log.source = Some(source);
        log.superseded.retain(|(_, ring)| ring.strong_count() > 0);
        log.superseded.extend(self.ring.swap(Some(Arc::new(ring))).map(|old| (old.version(), Arc::downgrade(&old))));
        self.version.send_replace(version);
    }

    fn drained(&self) -> RingVersion {
        let log = self.log.lock();
        log.superseded
            .iter()
            .find(|(_, ring)| ring.strong_count() > 0)
            .map_or(*self.version.borrow(), |(version, _)| *version)
    }

    /// `outdated` gives the oldest version of the requests that are out without holding their ring, and still matter.
    pub async fn status(&self, wait: StatusWait, outdated: impl Fn(&Ring) -> Option<RingVersion>) -> ProxyStatus {
        let drained = || {
            let unheld = self.drained();
            self.current().and_then(|ring| outdated(&ring)).map_or(unheld, |oldest| oldest.min(unheld))
        };
        let wanted = wait.wait_version.max(wait.wait_drained);
        let reached = async {
            self.reach(RingVersion(wanted.unwrap_or(0))).await;
            while drained() < RingVersion(wait.wait_drained.unwrap_or(0)) {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        };
        _ = tokio::time::timeout(Duration::from_secs(1), reached).await;

        let drained_version = drained();
        let ring = self.current();
        let log = self.log.lock();
        let pnodes = ring.iter().filter(|_| wanted.is_none()).flat_map(|ring| ring.pnodes());
        ProxyStatus {
            process: Status::of(
                "proxy",
                self.registration.as_ref().map_or("", |registration| &registration.id),
                self.tasks.statuses(),
            ),
            ring: self.control.ring.clone(),
            ring_id: ring.as_ref().map(|ring| ring.id().to_owned()),
            ring_version: ring.as_ref().map(|ring| ring.version()).unwrap_or_default(),
            ring_updated_at: ring.as_ref().map(|ring| ring.updated_at()),
            drained_version,
            ring_source: log.source,
            last_poll_at: log.last_poll_at,
            last_poll_error: log.last_error.clone(),
            held_writes: 0,
            failures: vec![],
            pnodes: pnodes
                .map(|pnode| StatusPnode { name: pnode.name.clone(), url: pnode.urls.clone().into() })
                .collect(),
        }
    }

    /// Ends the session, after the last request. On an `http` ring the cache outlives the process and
    /// no fence would stop it, so barriers must go on waiting unless there is none.
    pub async fn leave(&self) {
        let could_return_stale =
            self.cache.lock().is_some() && self.current().is_some_and(|ring| ring.backend() == Backend::Http);
        if let Some(registration) = self.registration.as_ref().filter(|_| !could_return_stale) {
            _ = self.control.evict(&registration.id).await;
        }
    }
}
