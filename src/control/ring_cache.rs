//! The latest versions of each ring, in memory. The database's head always says which is current.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::sync::watch;

use super::store::rings::{self, Head, RingRow};
use crate::{
    placement::{Ring, RingVersion},
    postgres::Connection,
    protocol::{ApiError, cluster::HeldRing},
};

const RECENT_VERSIONS: usize = 16;

#[derive(Default)]
struct Slot {
    /// Oldest first.
    recent: watch::Sender<VecDeque<Arc<Ring>>>,
    loading: tokio::sync::Mutex<()>,
}

#[derive(Default)]
pub struct RingCache(Mutex<HashMap<String, Arc<Slot>>>);

impl RingCache {
    fn slot(&self, id: &str) -> Arc<Slot> {
        Arc::clone(self.0.lock().entry(id.to_owned()).or_default())
    }

    pub fn last_seen(&self, id: &str) -> Option<Arc<Ring>> {
        self.slot(id).recent.borrow().back().cloned()
    }

    pub fn all_last_seen(&self) -> Vec<Arc<Ring>> {
        self.0.lock().values().filter_map(|slot| slot.recent.borrow().back().cloned()).collect()
    }

    /// Takes a version that has been committed.
    pub fn put(&self, ring: Ring) -> Arc<Ring> {
        let ring = Arc::new(ring);
        self.slot(ring.id()).recent.send_if_modified(|recent| {
            let is_news = recent.back().is_none_or(|last| last.version() < ring.version());
            recent.extend(is_news.then(|| Arc::clone(&ring)));
            recent.drain(..recent.len().saturating_sub(RECENT_VERSIONS));
            is_news
        });
        ring
    }

    /// The ring at `head`, or later.
    pub async fn get(&self, db: &Connection, head: &Head) -> Result<Arc<Ring>, ApiError> {
        let is_head = |ring: &Arc<Ring>| (ring.version(), ring.digest()) == (head.version, head.digest);
        if let Some(ring) = self.last_seen(&head.id).filter(is_head) {
            return Ok(ring);
        }
        let slot = self.slot(&head.id);
        let _turn = slot.loading.lock().await;
        match self.last_seen(&head.id) {
            Some(seen) if is_head(&seen) => return Ok(seen),
            Some(seen) if seen.version() < head.version => {
                if let Ok(ring) = rings::load(db, head, Some(&seen), head.version).await {
                    return Ok(self.put(ring));
                }
            }
            Some(seen) if seen.version() > head.version => {
                let now = rings::head_of(db, &head.name).await?;
                let is_standby = db.one("SELECT pg_is_in_recovery()", &[]).await?.get(0);
                if is_standby || now.is_none_or(|now| now.version >= seen.version()) {
                    return Ok(seen);
                }
                rings::halt(
                    db,
                    &head.id,
                    Some(seen.version()),
                    &format!("a manager has seen version {}, and the database has {}", seen.version(), head.version),
                )
                .await?;
            }
            _ => {}
        }
        let ring = rings::load(db, head, None, head.version).await?;
        slot.recent.send_modify(VecDeque::clear);
        Ok(self.put(ring))
    }

    /// Keeps the ring as it is, or absent, until the transaction ends.
    pub async fn lock(&self, transaction: &Connection, name: &str) -> Result<Option<(RingRow, Arc<Ring>)>, ApiError> {
        let Some(row) = rings::lock(transaction, name).await? else { return Ok(None) };
        let size = self.last_seen(&row.head.id).map_or(usize::MAX, |ring| ring.vnode_count());
        rings::allow_time_for(transaction, size.max(row.topology.vnodes.unwrap_or(0) as usize)).await?;
        self.get(transaction, &row.head).await.map(|ring| Some((row, ring)))
    }

    pub async fn wait_past(&self, id: &str, version: RingVersion) -> Option<Arc<Ring>> {
        let mut recent = self.slot(id).recent.subscribe();
        recent.wait_for(|recent| recent.back().is_some_and(|ring| ring.version() > version)).await.ok()?.back().cloned()
    }

    pub fn find(&self, held: &HeldRing) -> Option<Arc<Ring>> {
        self.slot(&held.id)
            .recent
            .borrow()
            .iter()
            .find(|ring| (ring.version(), ring.digest()) == (held.version, held.digest))
            .cloned()
    }

    /// Catches up with every ring, and forgets those that are gone.
    pub async fn refresh(&self, db: &Connection) -> Result<(), ApiError> {
        let known: Vec<_> = self.0.lock().keys().cloned().collect();
        let heads = rings::heads(db).await?;
        for id in known.iter().filter(|id| heads.iter().all(|head| head.id != **id)) {
            self.0.lock().remove(id);
        }
        for head in &heads {
            self.get(db, head).await?;
        }
        Ok(())
    }
}
