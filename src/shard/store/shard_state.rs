//! A process's copy of its database's identity and fence, and the one way to change them.

use std::sync::Arc;

use arc_swap::{ArcSwap, ArcSwapOption};

use super::session::{Session, Storage};
use crate::{
    postgres::Database,
    protocol::{ApiError, Code, pulse::Pulse},
    shard::state::{Contents, ShardState},
};

/// How often a statement is tried again because the fence that it went by was out of date.
pub const STALE_ATTEMPTS: usize = 4;

pub fn fence_keeps_changing() -> ApiError {
    Code::Unavailable.because("its fence keeps changing")
}

pub struct Store<D = Database> {
    pub database: D,
    last_seen: ArcSwap<ShardState>,
    /// The stamp and the pulse of a database that is quarantined, and has not stored that yet.
    unstored_quarantine: ArcSwapOption<(i64, Pulse)>,
}

impl<D: Storage> Store<D> {
    pub fn new(database: D) -> Self {
        Self { database, last_seen: ArcSwap::default(), unstored_quarantine: ArcSwapOption::empty() }
    }

    /// The state that this process last read. It may be out of date, so each statement checks its stamp.
    pub fn last_seen(&self) -> Arc<ShardState> {
        self.with_quarantine(self.last_seen.load_full())
    }

    /// Stops this process from serving the database as `shard_state` shows it, at once and with no write.
    pub fn quarantine_in_memory(&self, shard_state: &ShardState, pulse: Pulse) {
        self.unstored_quarantine.store(Some(Arc::new((shard_state.stamp, pulse))));
    }

    /// A copy shares its stamp with the original, which must serve when this process reaches it again.
    pub fn lift_quarantine_in_memory(&self, unless_at: Option<Pulse>) {
        if self.unstored_quarantine.load().as_ref().is_some_and(|held| Some(held.1) != unless_at) {
            self.unstored_quarantine.store(None);
        }
    }

    fn with_quarantine(&self, mut shard_state: Arc<ShardState>) -> Arc<ShardState> {
        if self.unstored_quarantine.load().as_ref().is_some_and(|held| held.0 == shard_state.stamp) {
            Arc::make_mut(&mut shard_state).identity.quarantined = true;
        }
        shard_state
    }

    /// As of the connection's next snapshot.
    pub async fn shard_state(&self, db: &D::Session) -> Result<Arc<ShardState>, ApiError> {
        self.stored_state(db).await.map(|stored| self.with_quarantine(stored))
    }

    pub async fn stored_state(&self, db: &D::Session) -> Result<Arc<ShardState>, ApiError> {
        let seen = self.last_seen.load_full();
        let Some(shard_state) = db.state_unless(seen.stamp).await?.map(Arc::new) else { return Ok(seen) };
        self.last_seen.store(Arc::clone(&shard_state));
        Ok(shard_state)
    }

    /// Holds the fence still until the transaction ends.
    pub async fn pin(&self, transaction: &D::Session) -> Result<Arc<ShardState>, ApiError> {
        transaction.share_fence().await?;
        self.shard_state(transaction).await
    }

    /// Stores what `decide` makes of the present state.
    pub async fn change(
        &self,
        decide: impl FnOnce(&ShardState, &Contents) -> Result<ShardState, ApiError>,
    ) -> Result<Arc<ShardState>, ApiError> {
        let transaction = self.database.begin().await?;
        let contents = transaction.lock_fence().await?;
        let old = self.stored_state(&transaction).await?;
        let new = decide(&self.with_quarantine(Arc::clone(&old)), &contents)?;
        if new == *old { Ok(old) } else { self.commit_state(transaction, &old, new).await }
    }

    /// Ends a transaction that has locked the fence, and then read `old`.
    pub async fn commit_state(
        &self,
        transaction: D::Session,
        old: &ShardState,
        mut new: ShardState,
    ) -> Result<Arc<ShardState>, ApiError> {
        new.stamp = fastrand::i64(1..);
        transaction.save_state(old, &new).await?;
        transaction.commit().await?;
        let new = Arc::new(new);
        self.last_seen.store(Arc::clone(&new));
        Ok(new)
    }
}
