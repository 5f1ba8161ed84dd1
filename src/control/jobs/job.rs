//! One manager's ownership of one operation. Everything that it writes is conditional on the epoch and
//! the turn that it last saw, so once it has been replaced it can record nothing.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;

use super::{meter::Meter, pace::Pace};
use crate::{
    control::{
        context::Control,
        fleet::shards::Shards,
        ledger::Transaction,
        rules::{
            claims::{Claim, Wants, blocker},
            fault::Stop,
            operation::{Checkpoint, StopRequest},
        },
        store::{
            operations::Record,
            rings::{Note, RingRow},
        },
    },
    placement::{Backend, Edit, PointRange, Ring},
    protocol::{
        ApiError,
        operation::{OperationId, Tuning},
    },
};

pub struct Job {
    pub control: Arc<Control>,
    pub id: OperationId,
    pub ring_name: String,
    pub ring_id: String,
    pub backend: Backend,
    pub stop_request: Option<StopRequest>,
    pub tuning: Tuning,
    pub pace: Pace,
    pub meter: Meter,
    /// Those that a barrier has gone on without. The next does not wait for them.
    pub late_proxies: Mutex<BTreeSet<String>>,
    /// How long to give the `/status` of each that has needed more than the usual.
    pub slow_proxies: Mutex<BTreeMap<String, Duration>>,
    record: Mutex<Record>,
}

/// A transaction that holds the ring still, in order to issue its next version.
pub struct RingChange {
    pub transaction: Transaction,
    pub row: RingRow,
    pub ring: Arc<Ring>,
}

impl Job {
    pub async fn new(control: &Arc<Control>, record: Record) -> Result<Self, ApiError> {
        let shown = &record.shown;
        let (_, ring) = control.ring(&record.shown.ring).await?;
        Ok(Self {
            control: Arc::clone(control),
            id: shown.id,
            ring_name: shown.ring.clone(),
            ring_id: record.ring_id.clone(),
            backend: ring.backend(),
            stop_request: record.stop_request,
            tuning: shown.tuning,
            pace: Pace::new(shown.tuning.max_rows_per_second),
            meter: Meter::new(shown.progress.clone(), shown.detail.clone()),
            late_proxies: Mutex::default(),
            slow_proxies: Mutex::default(),
            record: Mutex::new(record),
        })
    }

    pub fn record(&self) -> Record {
        self.record.lock().clone()
    }

    pub fn checkpoint(&self) -> Checkpoint {
        self.record.lock().checkpoint.clone()
    }

    /// Changes the checkpoint that is stored when the job stops.
    pub fn remember(&self, checkpoint: Checkpoint) {
        self.record.lock().checkpoint = checkpoint;
    }

    /// Returns early if an operator has paused or cancelled the operation. A job calls this wherever stopping is safe.
    pub fn check_stop_requested(&self) -> Result<(), Stop> {
        match self.stop_request {
            Some(StopRequest::Pause) => Err(Stop::Paused("paused".into())),
            Some(StopRequest::Cancel) => Err(Stop::Cancelled),
            None => Ok(()),
        }
    }

    pub async fn ring(&self) -> Result<Arc<Ring>, ApiError> {
        Ok(self.control.ring(&self.ring_name).await?.1)
    }

    pub async fn ring_row(&self) -> Result<RingRow, ApiError> {
        self.control.ledger.ring_row(&self.ring_name).await
    }

    pub async fn shards(&self) -> Result<Shards, ApiError> {
        Shards::of(&self.control, self.ring().await?).await
    }

    async fn lock_row(&self, transaction: &Transaction) -> Result<(), Stop> {
        transaction.still_owned(&self.record()).await?.then_some(()).ok_or(Stop::Replaced)
    }

    pub async fn begin(&self) -> Result<Transaction, Stop> {
        let transaction = self.control.ledger.begin().await?;
        self.lock_row(&transaction).await.map(|()| transaction)
    }

    pub async fn begin_on_ring(&self) -> Result<RingChange, Stop> {
        let transaction = self.control.ledger.begin().await?;
        let (row, ring) = transaction.lock_ring(&self.ring_name).await?.ok_or(Stop::Replaced)?;
        self.lock_row(&transaction).await.map(|()| RingChange { transaction, row, ring })
    }

    async fn save_checkpoint(&self, transaction: &Transaction, checkpoint: &Checkpoint) -> Result<(), Stop> {
        let taken = transaction
            .save_checkpoint(&self.record(), checkpoint, &self.meter.progress(), &self.meter.detail())
            .await?;
        taken.then_some(()).ok_or(Stop::Replaced)
    }

    fn saved_checkpoint(&self, checkpoint: Checkpoint) {
        let mut record = self.record.lock();
        (record.turn, record.checkpoint) = (record.turn + 1, checkpoint);
    }

    pub async fn commit(&self, transaction: Transaction, checkpoint: Checkpoint) -> Result<(), Stop> {
        self.save_checkpoint(&transaction, &checkpoint).await?;
        transaction.commit().await?;
        self.saved_checkpoint(checkpoint);
        Ok(())
    }

    pub async fn save(&self, checkpoint: Checkpoint) -> Result<(), Stop> {
        self.commit(self.control.ledger.begin().await?, checkpoint).await
    }

    pub async fn commit_version(
        &self,
        change: RingChange,
        edit: Edit,
        summary: &str,
        checkpoint: Checkpoint,
    ) -> Result<Arc<Ring>, Stop> {
        let RingChange { transaction, row, ring } = change;
        self.save_checkpoint(&transaction, &checkpoint).await?;
        let next = transaction
            .advance(&row, &ring, edit, Note { summary, operation: Some(self.id), author: &self.record().author() })
            .await?;
        transaction.commit().await?;
        self.saved_checkpoint(checkpoint);
        Ok(self.control.rings.put(next))
    }

    /// Waits until the operation holds these ranges, in place of any that it held before.
    pub async fn claim(&self, ranges: &[PointRange]) -> Result<(), Stop> {
        self.claim_all(Wants::from([(self.ring_id.clone(), ranges.to_vec())])).await
    }

    pub async fn claim_all(&self, wants: Wants) -> Result<(), Stop> {
        let mut wakes = self.control.wake_loops.subscribe();
        let mut queued = false;
        loop {
            // While it must wait, it only looks, and takes no lock.
            let mut waits_for =
                if queued { blocker(&self.control.ledger.claims().await?, self.id, &wants) } else { None };
            if waits_for.is_none() {
                let transaction = self.begin().await?;
                let queue = transaction.lock_claims().await?;
                if queue.contains(&Claim { operation: self.id, wants: wants.clone(), granted: true }) {
                    return Ok(());
                }
                waits_for = blocker(&queue, self.id, &wants);
                transaction.put_claim(self.id, &wants, waits_for.is_none()).await?;
                transaction.commit().await?;
                queued = true;
            }
            let Some(other) = waits_for else { return Ok(()) };
            self.meter
                .say_waiting(format!("waiting for operation {other}, which has claimed some of the same vnodes"), true);
            _ = tokio::time::timeout(Duration::from_millis(500), wakes.changed()).await;
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    /// Claims what `need` asks of the ring, again if that has changed by the time it is granted.
    pub async fn claim_for(&self, need: impl Fn(&Ring) -> Vec<PointRange>) -> Result<Arc<Ring>, Stop> {
        let mut wanted = need(&*self.ring().await?);
        loop {
            self.claim(&wanted).await?;
            let ring = self.ring().await?;
            if std::mem::replace(&mut wanted, need(&ring)) == wanted {
                return Ok(ring);
            }
        }
    }
}
