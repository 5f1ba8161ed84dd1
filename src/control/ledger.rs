//! All that a job and the patrol ask of control's database. PostgreSQL provides it here, and the
//! simulation provides it in memory. One contract suite runs against both.

use std::sync::Arc;

use async_trait::async_trait;
use serde_json::Value;

use super::{
    ring_cache::RingCache,
    rules::{
        claims::{Claim, Wants},
        operation::{Checkpoint, Work},
    },
    store::{
        Stored, abandoned, claims, events,
        members::{self, Members},
        moves,
        operations::{self, Record},
        rings::{self, Head, Note, RingRow},
        sessions,
    },
};
use crate::{
    placement::{Edit, Ring, VnodeId, planner::Move},
    postgres::{Connection, Database},
    protocol::{
        cluster::ProxySession,
        operation::{Held, OperationId, OperationState, Progress},
        shard::Expected,
    },
};

#[async_trait]
pub trait Ledger: Send + Sync {
    async fn ring(&self, name: &str) -> Stored<(Head, Arc<Ring>)>;
    async fn ring_row(&self, name: &str) -> Stored<RingRow>;
    /// In one snapshot, so a claim that is not listed can only lead to later versions.
    async fn ring_with_claims(&self, name: &str) -> Stored<(Head, Arc<Ring>, Vec<Claim>)>;
    /// Oldest first.
    async fn claims(&self) -> Stored<Vec<Claim>>;
    async fn members(&self, ring_id: &str) -> Stored<Members>;
    async fn confirm_serial(&self, database_id: &str, serial: u64) -> Stored<()>;
    async fn abandoned(&self, ring_id: &str) -> Stored<Vec<(String, Expected)>>;
    async fn proxies(&self, ring_id: &str) -> Stored<Vec<ProxySession>>;
    async fn operation(&self, id: OperationId) -> Stored<Record>;
    /// Shows progress, if the caller still runs the operation.
    async fn report(&self, record: &Record, progress: &Progress, detail: &str, advanced: bool) -> Stored<()>;
    async fn append_event(&self, kind: &str, details: Value) -> Stored<()>;
    async fn begin(&self) -> Stored<Transaction>;
}

pub type Transaction = Box<dyn LedgerTransaction>;

/// Dropping it rolls it back.
#[async_trait]
pub trait LedgerTransaction: Send + Sync {
    /// Keeps the ring as it is until the transaction ends.
    async fn lock_ring(&self, name: &str) -> Stored<Option<(RingRow, Arc<Ring>)>>;
    /// Issues the next version of a ring that is locked.
    async fn advance(&self, row: &RingRow, ring: &Ring, edit: Edit, note: Note<'_>) -> Stored<Ring>;
    async fn keep_members(&self, ring_id: &str, pnodes: &[&str]) -> Stored<()>;
    /// Says whether the caller still runs the operation, and keeps it so until the transaction ends.
    async fn still_owned(&self, record: &Record) -> Stored<bool>;
    /// Does nothing, and says so, unless the caller still runs the operation.
    async fn save_checkpoint(
        &self,
        record: &Record,
        checkpoint: &Checkpoint,
        progress: &Progress,
        detail: &str,
    ) -> Stored<bool>;
    /// Leaves the operation in a state in which nobody runs it. This comes last.
    async fn stop(&self, record: &Record, state: OperationState, detail: &str, held: Option<Held>) -> Stored<()>;
    async fn lock_claims(&self) -> Stored<Vec<Claim>>;
    async fn put_claim(&self, id: OperationId, wants: &Wants, granted: bool) -> Stored<()>;
    async fn release_claim(&self, id: OperationId) -> Stored<()>;
    /// Makes these the pending moves, and gives the number that are done.
    async fn plan_moves(&self, id: OperationId, ring: &Ring, planned: &[Move]) -> Stored<u64>;
    /// The moves of these vnodes are done.
    async fn record_wave(&self, id: OperationId, vnodes: &[VnodeId]) -> Stored<()>;
    async fn commit(self: Box<Self>) -> Stored<()>;
}

pub struct PostgresLedger {
    pub database: Database,
    pub rings: Arc<RingCache>,
}

struct PostgresTransaction {
    db: Connection,
    rings: Arc<RingCache>,
}

#[async_trait]
impl Ledger for PostgresLedger {
    async fn ring(&self, name: &str) -> Stored<(Head, Arc<Ring>)> {
        let db = self.database.connect().await?;
        let head = rings::head_of(&db, name).await?.ok_or_else(|| rings::not_found(name))?;
        self.rings.get(&db, &head).await.map(|ring| (head, ring))
    }

    async fn ring_row(&self, name: &str) -> Stored<RingRow> {
        rings::find(&self.database.connect().await?, name).await?.ok_or_else(|| rings::not_found(name))
    }

    async fn ring_with_claims(&self, name: &str) -> Stored<(Head, Arc<Ring>, Vec<Claim>)> {
        let snapshot = self.database.snapshot().await?;
        let head = rings::head_of(&snapshot, name).await?.ok_or_else(|| rings::not_found(name))?;
        let ring = match self.rings.find(&(&head).into()) {
            Some(ring) => ring,
            None => {
                let older = self.rings.last_seen(&head.id).filter(|seen| seen.version() < head.version);
                Arc::new(rings::load(&snapshot, &head, older.as_deref(), head.version).await?)
            }
        };
        Ok((head, ring, claims::all(&snapshot).await?))
    }

    async fn claims(&self) -> Stored<Vec<Claim>> {
        claims::all(&self.database.connect().await?).await
    }

    async fn members(&self, ring_id: &str) -> Stored<Members> {
        members::of(&self.database.connect().await?, ring_id).await
    }

    async fn confirm_serial(&self, database_id: &str, serial: u64) -> Stored<()> {
        members::confirm(&self.database.connect().await?, database_id, serial).await
    }

    async fn abandoned(&self, ring_id: &str) -> Stored<Vec<(String, Expected)>> {
        abandoned::of(&self.database.connect().await?, ring_id).await
    }

    async fn proxies(&self, ring_id: &str) -> Stored<Vec<ProxySession>> {
        sessions::proxies(&self.database.connect().await?, ring_id).await
    }

    async fn operation(&self, id: OperationId) -> Stored<Record> {
        operations::get(&self.database.connect().await?, id).await
    }

    async fn report(&self, record: &Record, progress: &Progress, detail: &str, advanced: bool) -> Stored<()> {
        operations::report(&self.database.connect().await?, record, progress, detail, advanced).await
    }

    async fn append_event(&self, kind: &str, details: Value) -> Stored<()> {
        events::append(&self.database.connect().await?, kind, details).await
    }

    async fn begin(&self) -> Stored<Transaction> {
        Ok(Box::new(PostgresTransaction { db: self.database.begin().await?, rings: Arc::clone(&self.rings) }))
    }
}

#[async_trait]
impl LedgerTransaction for PostgresTransaction {
    async fn lock_ring(&self, name: &str) -> Stored<Option<(RingRow, Arc<Ring>)>> {
        self.rings.lock(&self.db, name).await
    }

    async fn advance(&self, row: &RingRow, ring: &Ring, edit: Edit, note: Note<'_>) -> Stored<Ring> {
        rings::advance(&self.db, row, ring, edit, note).await
    }

    async fn keep_members(&self, ring_id: &str, pnodes: &[&str]) -> Stored<()> {
        members::keep_only(&self.db, ring_id, pnodes).await
    }

    async fn still_owned(&self, record: &Record) -> Stored<bool> {
        operations::still_owned(&self.db, record).await
    }

    async fn save_checkpoint(
        &self,
        record: &Record,
        checkpoint: &Checkpoint,
        progress: &Progress,
        detail: &str,
    ) -> Stored<bool> {
        operations::save_checkpoint(&self.db, record, checkpoint, progress, detail).await
    }

    async fn stop(&self, record: &Record, state: OperationState, detail: &str, held: Option<Held>) -> Stored<()> {
        operations::stop(&self.db, record.shown.id, state, detail, held).await?;
        match (state, &record.work) {
            (OperationState::Done, Work::Topology { .. } | Work::Clone { .. }) => {
                rings::settle(&self.db, &record.ring_id).await?
            }
            (OperationState::Done, Work::Delete) => rings::delete(&self.db, &record.ring_id).await?,
            _ => {}
        }
        operations::announce(&self.db, record.shown.id, &format!("operation_{state}")).await
    }

    async fn lock_claims(&self) -> Stored<Vec<Claim>> {
        claims::lock(&self.db).await
    }

    async fn put_claim(&self, id: OperationId, wants: &Wants, granted: bool) -> Stored<()> {
        claims::put(&self.db, id, wants, granted).await
    }

    async fn release_claim(&self, id: OperationId) -> Stored<()> {
        claims::release(&self.db, id).await
    }

    async fn plan_moves(&self, id: OperationId, ring: &Ring, planned: &[Move]) -> Stored<u64> {
        moves::plan(&self.db, id, ring, planned).await
    }

    async fn record_wave(&self, id: OperationId, vnodes: &[VnodeId]) -> Stored<()> {
        moves::record_wave(&self.db, id, &vnodes.iter().map(|vnode| vnode.0.into()).collect::<Vec<_>>()).await
    }

    async fn commit(self: Box<Self>) -> Stored<()> {
        self.db.commit().await
    }
}
