//! The target's side of a move. Each step is one transaction: it waits for its turn, only then asks
//! the source, and checks the fence last. So no step can write older data over newer, and none
//! commits after the seal.

use std::time::Duration;

use super::{
    metrics::COPIED_ROWS,
    source::covered,
    store::{
        Store,
        rows::{self, Digest},
        transfers,
    },
};
use crate::{
    client::{bulk::CHUNK_ROWS, shard::ShardClient},
    placement::{Point, PointRange},
    postgres::Connection,
    protocol::{
        ApiError, Code,
        fence::Hold,
        object::Row,
        shard::{Changes, Chunk, Goal, Pull, Stage, Step, Stepped, Summary, Taken},
    },
    sabotage::failpoint,
    transport::{endpoints::Directory, metrics::NO_LABELS},
};

struct Transfer<'a> {
    store: &'a Store,
    step: &'a Step,
    source: ShardClient,
    transaction: Connection,
}

pub(super) async fn step(store: &Store, directory: &Directory, step: &Step) -> Result<Stepped, ApiError> {
    let transaction = store.database.begin().await?;
    let authority = store.authority(&transaction).await?;
    authority.check(&step.to)?;
    let holds: &[Hold] = if step.goal == Goal::Confirm { &[Hold::Sealed] } else { &[Hold::Receiving, Hold::Sealed] };
    authority.fence.admit_copy(step.range, step.copy, holds)?;

    let (stage, left) = transfers::take_turn(&transaction, step).await?;
    let transfer = Transfer {
        store,
        step,
        source: ShardClient::new(directory, step.source.clone(), &step.source_urls),
        transaction,
    };
    match (step.goal, stage) {
        (Goal::Advance, Stage::Clear) => transfer.clear(left).await,
        (Goal::Advance, Stage::Copy) => transfer.copy(left).await,
        (Goal::Advance, Stage::Compare) => transfer.compare_next(left).await,
        (Goal::Advance, Stage::CatchUp) => transfer.catch_up().await,
        (Goal::Recompare(from), Stage::CatchUp) => {
            transfer.compare(PointRange::new(from, step.range.end).unwrap_or(step.range)).await
        }
        (Goal::Confirm, Stage::CatchUp) => transfer.confirm().await,
        _ => Err(Code::FenceMismatch.because(format!("the copy of {} has not been compared", step.range))),
    }
}

fn stepped(stage: Stage, rows: usize, next: Option<Point>) -> Stepped {
    Stepped { stage, rows: rows as u32, backlog: 0, next, mismatch: None }
}

impl Transfer<'_> {
    fn pull(&self, range: PointRange) -> Pull {
        Pull {
            to: self.step.source.clone(),
            range,
            max_rows: self.step.max_rows,
            copy: Some(self.step.copy),
            frozen: self.step.goal == Goal::Confirm,
        }
    }

    async fn commit(self, stage: Stage, next: Option<Point>) -> Result<(), ApiError> {
        transfers::record(&self.transaction, self.step, stage, next.unwrap_or(self.step.range.start)).await?;
        let authority = self.store.pin(&self.transaction).await?;
        authority.check(&self.step.to)?;
        authority.fence.admit_chunk(self.step.range, self.step.copy)?;
        self.transaction.commit().await
    }

    /// Rows from an earlier stay must not come back to life.
    async fn clear(self, left: PointRange) -> Result<Stepped, ApiError> {
        let whole = self.step.range;
        match rows::delete_some(&self.transaction, left, CHUNK_ROWS as u32).await? {
            (_, None) => self.copy(whole).await,
            (count, next) => {
                self.commit(Stage::Clear, next).await.map(|()| stepped(Stage::Clear, count as usize, next))
            }
        }
    }

    async fn insert(&self, rows: &[Row]) -> Result<(), ApiError> {
        rows::insert(&self.transaction, rows).await?;
        COPIED_ROWS.with_label_values(NO_LABELS).inc_by(rows.len() as u64);
        Ok(())
    }

    async fn copy(self, left: PointRange) -> Result<Stepped, ApiError> {
        let Chunk { rows, next } = self.source.pull("/v1/rows", &self.pull(left)).await?;
        self.insert(&rows).await?;
        self.commit(if next.is_some() { Stage::Copy } else { Stage::Compare }, next).await?;
        Ok(stepped(Stage::Copy, rows.len(), next))
    }

    /// Points with changes still to be taken are left out. `catch_up` compares those as it takes them.
    async fn compare(&self, left: PointRange) -> Result<Stepped, ApiError> {
        let pull = self.pull(left);
        let own_first = async { Ok(rows::in_range(&self.transaction, left, self.step.max_rows).await?) };
        let (theirs, mut found): (Summary, _) = tokio::try_join!(self.source.pull("/v1/summary", &pull), own_first)?;
        let range = covered(left, theirs.next);
        let mut ours = Digest::default();
        loop {
            let settled = found
                .rows
                .iter()
                .filter(|row| range.contains(row.point()) && theirs.pending.binary_search(&row.point()).is_err());
            settled.for_each(|row| ours.add_stored(row));
            let Some(rest) = found.cut_after.and_then(|last| range.after(last)) else { break };
            found = rows::in_range(&self.transaction, rest, CHUNK_ROWS as u32).await?;
        }
        Ok(Stepped {
            mismatch: (ours.sum != theirs.digest).then_some(range),
            ..stepped(Stage::Compare, theirs.rows as usize, theirs.next)
        })
    }

    async fn compare_next(self, left: PointRange) -> Result<Stepped, ApiError> {
        failpoint("compare").await;
        let compared = self.compare(left).await?;
        if compared.mismatch.is_none() {
            self.commit(if compared.next.is_some() { Stage::Compare } else { Stage::CatchUp }, compared.next).await?;
        }
        Ok(compared)
    }

    async fn catch_up(self) -> Result<Stepped, ApiError> {
        let pull = self.pull(self.step.range);
        let Changes { ids, points, rows, backlog } = self.source.pull("/v1/changes", &pull).await?;
        let done = Stepped {
            backlog,
            ..stepped(Stage::CatchUp, ids.len(), (backlog as usize > ids.len()).then_some(pull.range.start))
        };
        if ids.is_empty() {
            return Ok(done);
        }
        failpoint("catch_up").await;
        rows::delete_points(&self.transaction, &points).await?;
        self.insert(&rows).await?;

        let (mut theirs, mut ours) = (Digest::default(), Digest::default());
        rows.iter().for_each(|row| theirs.add_row(row));
        rows::at_points(&self.transaction, &points).await?.rows.iter().for_each(|row| ours.add_stored(row));
        if ours.sum != theirs.sum {
            return Ok(Stepped { mismatch: Some(pull.range), ..done });
        }
        let source = self.source.clone();
        self.commit(Stage::CatchUp, None).await?;
        source.ask::<()>("/v1/taken", &Taken { pull, points, ids }, Duration::from_secs(10)).await.map(|()| done)
    }

    async fn confirm(self) -> Result<Stepped, ApiError> {
        let changes: Changes = self.source.pull("/v1/changes", &self.pull(self.step.range)).await?;
        Ok(Stepped {
            mismatch: (!changes.ids.is_empty()).then_some(self.step.range),
            ..stepped(Stage::CatchUp, 0, None)
        })
    }
}
