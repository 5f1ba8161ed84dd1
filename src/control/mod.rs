//! The ring service and the orchestrator. All of its state is in PostgreSQL: any number of these
//! may run, each serves the whole API, and any may be killed or frozen.

mod addresses;
mod api;
mod assignment;
mod barrier;
mod claims;
mod health;
mod intent;
mod job;
pub(crate) mod jobs;
mod kept;
mod manager;
mod meter;
mod metrics;
mod moves;
mod preflight;
mod pulse;
mod recovery;
mod replaced;
mod requests;
mod ring_cache;
mod runner;
mod shards;
#[cfg(test)]
mod simulation;
mod sizes;
mod store;
mod survey;
mod work;

use std::{
    path::PathBuf,
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

pub(crate) use api::openapi;
pub(crate) use moves::contract as webhook_contract;
use parking_lot::Mutex;
pub(crate) use store::SCHEMA;
use tokio::sync::watch;

use self::{
    ring_cache::RingCache,
    store::rings::{self, Head, RingRow},
};
use crate::{
    placement::Ring,
    postgres::{Connection, Database},
    protocol::{ApiError, Code, cluster::Registration},
    transport::{
        endpoints::Directory,
        shutdown::Shutdown,
        web::{self, Site},
    },
};

pub(crate) struct Settings {
    pub group: String,
    pub min_managers: usize,
    pub min_managers_wait: Duration,
    pub retention: Duration,
    pub export_dir: Option<PathBuf>,
}

struct Control {
    settings: Settings,
    me: Registration,
    /// Tells this process from an earlier one with the same id.
    incarnation: String,
    database: Database,
    /// A connection of its own, so that a busy pool cannot cost the session.
    heartbeat: Database,
    standby: Database,
    directory: Directory,
    rings: RingCache,
    /// Something may have changed in the database.
    news: watch::Sender<()>,
    is_primary: AtomicBool,
    health: Mutex<Result<(), ApiError>>,
    shutdown: Shutdown,
}

impl Control {
    async fn ring(&self, name: &str) -> Result<(Head, Arc<Ring>), ApiError> {
        let db = self.database.connect().await?;
        let head = rings::head_of(&db, name).await?.ok_or_else(|| rings::not_found(name))?;
        self.rings.get(&db, &head).await.map(|ring| (head, ring))
    }

    /// Keeps the ring as it is, or absent, until the transaction ends.
    async fn lock_ring(&self, transaction: &Connection, name: &str) -> Result<Option<(RingRow, Arc<Ring>)>, ApiError> {
        let Some(row) = rings::lock(transaction, name).await? else { return Ok(None) };
        let size = self.rings.last_seen(&row.head.id).map_or(usize::MAX, |ring| ring.vnode_count());
        rings::allow_time_for(transaction, size.max(row.topology.vnodes.unwrap_or(0) as usize)).await?;
        self.rings.get(transaction, &row.head).await.map(|ring| Some((row, ring)))
    }
}

pub(crate) async fn run(site: Site, database: Database, settings: Settings) -> Result<(), String> {
    let control = Arc::new(Control {
        settings,
        me: site.registration.clone(),
        incarnation: uuid::Uuid::new_v4().to_string(),
        heartbeat: database.reserved(),
        standby: database.any_host(),
        database,
        directory: Directory::new(Arc::clone(&site.server.credentials)),
        rings: RingCache::default(),
        news: watch::Sender::default(),
        is_primary: AtomicBool::default(),
        health: Mutex::new(Err(Code::Unavailable.because("waiting for PostgreSQL"))),
        shutdown: site.server.shutdown.clone(),
    });
    let router = site.guard(api::router(Arc::clone(&control)), api::access);
    let manage = async {
        control.shutdown.leaving.run_until_cancelled(manager::run(&control)).await.transpose()?;
        manager::hand_over(&control).await;
        Ok(())
    };
    let serve = async {
        web::serve(site.server, site.listener, router).await;
        Ok(())
    };
    tokio::try_join!(manage, serve).map(drop)
}
