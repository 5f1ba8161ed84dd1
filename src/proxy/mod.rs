//! Routes each request to the owner of its key. Each thread has its own runtime, connections and
//! batches, so a request never leaves the thread that accepted it.

mod admin;
pub(crate) mod forward;
mod hold;
mod listing;
mod metrics;
mod objects;
mod reference;
mod route;
mod traffic;
mod view;
mod worker;

use std::{
    path::PathBuf,
    sync::{Arc, atomic::AtomicU64},
    time::Duration,
};

pub(crate) use admin::openapi;
use tokio::{net::TcpListener, sync::watch};

use self::{hold::Room, traffic::Recent, worker::Worker};
use crate::{
    client::{control::ControlClient, feed::Feed},
    placement::RingVersion,
    transport::{
        server::Server,
        web::{self, Site},
    },
};

const MAX_BODIES_BYTES: usize = 256 << 20;
const COLLECT_AT_MOST_EVERY: Duration = Duration::from_secs(1);

pub(crate) struct Settings {
    pub controls: Vec<String>,
    pub ring: String,
    pub cache_dir: Option<PathBuf>,
    pub threads: usize,
    pub hold_timeout: Duration,
    pub upstream_timeout: Duration,
}

struct Proxy {
    settings: Settings,
    server: Server,
    feed: Arc<Feed>,
    access_log: bool,
    held_reads: AtomicU64,
    held_writes: AtomicU64,
    /// For the large documents of all requests under way.
    bodies: Room,
    /// One for each thread.
    traffic: Vec<Recent>,
}

/// The allocator would otherwise keep the space of a whole ring's download for as long as the proxy is quiet.
async fn return_memory(mut versions: watch::Receiver<RingVersion>) {
    while versions.wait_for(|version| *version >= RingVersion::FIRST).await.is_ok() {
        mimalloc::collect(true);
        tokio::time::sleep(COLLECT_AT_MOST_EVERY).await;
        _ = versions.changed().await;
    }
}

pub(crate) async fn run(site: Site, admin_listener: Option<TcpListener>, settings: Settings) -> Result<(), String> {
    let control = ControlClient::new(&settings.controls, &settings.ring, &site.server.credentials);
    let proxy = Arc::new(Proxy {
        server: site.server.clone(),
        feed: Feed::new(control, Some(site.registration.clone()), settings.cache_dir.as_deref()),
        access_log: site.access_log,
        held_reads: AtomicU64::default(),
        held_writes: AtomicU64::default(),
        bodies: Room::new(usize::MAX, MAX_BODIES_BYTES),
        traffic: (0..settings.threads).map(|_| Recent::default()).collect(),
        settings,
    });
    let following = tokio::spawn(Arc::clone(&proxy.feed).follow());
    tokio::spawn(return_memory(proxy.feed.versions()));
    let admin = site.guard(admin::router(Arc::clone(&proxy)), admin::access);

    let on_data_port = admin_listener.is_none().then(|| admin.clone());
    let workers =
        (0..proxy.settings.threads).map(|number| Worker::start(Arc::clone(&proxy), number, on_data_port.clone()));
    let workers = workers.collect::<Result<Vec<_>, _>>().map_err(|error| format!("cannot start a thread: {error}"))?;
    if let Some(listener) = admin_listener {
        // Barriers must be answered until the last request has ended.
        let mut server = site.server.clone();
        server.shutdown.draining = Default::default();
        tokio::spawn(web::serve(server, listener, admin));
    }
    let mut turns = workers.iter().cycle();
    site.server.accept(site.listener, |accepted| _ = turns.next().map(|worker| worker.send(accepted))).await;

    following.abort();
    proxy.feed.leave().await;
    Ok(())
}
