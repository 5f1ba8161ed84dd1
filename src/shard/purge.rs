//! Deletes, in small batches, the rows of ranges that have left. A batch commits only if its range
//! is still under the same purge, so it never touches a row of a range that has come back.

use tokio::time::Instant;

use super::{
    metrics::{PURGED_ROWS, PURGING},
    state::ShardState,
    store::{
        Store,
        session::{Session, Storage},
    },
};
use crate::{
    clock,
    placement::PointRange,
    protocol::{
        ApiError,
        fence::{Fence, Interval, RangeState},
    },
    sabotage::failpoint,
    transport::metrics::NO_LABELS,
};

const BATCH_ROWS: u32 = 200;

pub async fn tidy_up<D: Storage>(store: &Store<D>) -> Result<(), ApiError> {
    let shard_state = store.shard_state(&store.database.connect().await?).await?;
    if !shard_state.may_purge() {
        return Ok(());
    }
    // Control says when kept rows may go, since a restored database cannot know that it has the only
    // copy. But control no longer looks at a pnode that has left.
    let expire = |old: &ShardState| match old.identity.current() {
        Some(_) => old.fence.clone(),
        None => old.fence.expired(&[PointRange::ALL], clock::now()),
    };
    if expire(&shard_state) != shard_state.fence {
        change_fence(store, expire).await?;
    }
    let purging: Vec<_> = store
        .last_seen()
        .fence
        .intervals()
        .iter()
        .copied()
        .filter(|interval| interval.status.state == RangeState::Purging)
        .collect();
    PURGING.with_label_values(NO_LABELS).set(purging.len() as f64);
    for interval in purging {
        purge(store, interval).await?;
    }
    store.database.connect().await?.sweep().await
}

async fn change_fence<D: Storage>(store: &Store<D>, decide: impl FnOnce(&ShardState) -> Fence) -> Result<(), ApiError> {
    let changed = store.change(|old, _| {
        let mut new = old.clone();
        new.fence = decide(old);
        Ok(new)
    });
    changed.await.map(drop)
}

async fn purge<D: Storage>(store: &Store<D>, interval: Interval) -> Result<(), ApiError> {
    let mut left = interval.range;
    loop {
        failpoint("purge").await;
        let started = Instant::now();
        let transaction = store.database.begin().await?;
        if !transaction.try_lock_purge().await? {
            return Ok(());
        }
        let (count, next) = transaction.delete_some(left, BATCH_ROWS).await?;
        let shard_state = store.pin(&transaction).await?;
        if !shard_state.may_purge() || shard_state.fence.within(interval.range).any(|now| now.status != interval.status)
        {
            return Ok(());
        }
        transaction.commit().await?;
        PURGED_ROWS.with_label_values(NO_LABELS).inc_by(count.into());
        // Deleting nothing proves nothing: another process may have been purging the same rows.
        if next.is_none() && store.database.connect().await?.rows_in(interval.range, 1, 0).await?.rows.is_empty() {
            return change_fence(store, |old| old.fence.purged(interval)).await;
        }
        left = PointRange { start: next.unwrap_or(interval.range.start), ..left };
        // Clients get most of the database's time.
        tokio::time::sleep(started.elapsed() * 3).await;
    }
}
