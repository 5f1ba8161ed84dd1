//! What every part of a control process shares.

use std::{
    path::PathBuf,
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::sync::watch;

use super::{
    ring_cache::RingCache,
    store::{
        exports::Archive,
        rings::{self, Head, RingRow},
    },
};
use crate::{
    placement::Ring,
    postgres::{Connection, Database},
    protocol::{ApiError, Code, cluster::Registration},
    transport::{endpoints::Clients, shutdown::Shutdown, tasks::Tasks},
};

pub(crate) struct Settings {
    pub group: String,
    pub min_managers: usize,
    pub min_managers_wait: Duration,
    pub retention: Duration,
    pub export_dir: Option<PathBuf>,
}

pub struct Control {
    pub settings: Settings,
    pub me: Registration,
    /// Tells this process from an earlier one with the same id.
    pub incarnation: String,
    pub database: Database,
    /// A connection of its own, so that a busy pool cannot cost the session.
    pub heartbeat: Database,
    pub standby: Database,
    pub clients: Clients,
    pub rings: RingCache,
    /// Wakes the manager's loops on a NOTIFY, so that they need not wait for their next poll.
    pub wake_loops: watch::Sender<()>,
    pub tasks: Tasks,
    pub is_primary: AtomicBool,
    pub health: Mutex<Result<(), ApiError>>,
    pub shutdown: Shutdown,
}

impl Control {
    pub fn archive(&self, name: &str) -> Result<Archive, ApiError> {
        crate::protocol::check_name("export", name).map_err(|problem| Code::InvalidOperation.because(problem))?;
        let unset = || {
            Code::InvalidOperation
                .because("control has no place for exports; start every manager with --export-dir DIR")
        };
        Ok(Archive(self.settings.export_dir.as_ref().ok_or_else(unset)?.join(name)))
    }

    pub async fn ring(&self, name: &str) -> Result<(Head, Arc<Ring>), ApiError> {
        let db = self.database.connect().await?;
        let head = rings::head_of(&db, name).await?.ok_or_else(|| rings::not_found(name))?;
        self.rings.get(&db, &head).await.map(|ring| (head, ring))
    }

    /// Keeps the ring as it is, or absent, until the transaction ends.
    pub async fn lock_ring(
        &self,
        transaction: &Connection,
        name: &str,
    ) -> Result<Option<(RingRow, Arc<Ring>)>, ApiError> {
        let Some(row) = rings::lock(transaction, name).await? else { return Ok(None) };
        let size = self.rings.last_seen(&row.head.id).map_or(usize::MAX, |ring| ring.vnode_count());
        rings::allow_time_for(transaction, size.max(row.topology.vnodes.unwrap_or(0) as usize)).await?;
        self.rings.get(transaction, &row.head).await.map(|ring| Some((row, ring)))
    }
}
