//! Gives out rows by point: to the target of a move, to a dump, and to an audit. Each answer comes
//! from one snapshot, in which the fence was checked.

use itertools::Itertools;

use super::store::{
    Store,
    rows::{self, Digest},
    session::{Session, Storage},
    tokens::CopyId,
};
use crate::{
    placement::{Point, PointRange},
    protocol::{
        ApiError, Code,
        batch::Refusal,
        fence::RangeState,
        shard::{Audited, Changes, Chunk, Pull, Round, Summary, Taken},
    },
};

const FAULTS_A_CHUNK: usize = 10;

async fn check<D: Storage>(store: &Store<D>, db: &D::Session, pull: &Pull) -> Result<(), ApiError> {
    let shard_state = store.shard_state(db).await?;
    shard_state.check(&pull.to)?;
    if let Some(copy) = pull.copy {
        return shard_state.fence.admit_copy(
            pull.range,
            copy,
            if pull.frozen { &[RangeState::Frozen] } else { &[RangeState::Logging, RangeState::Frozen] },
        );
    }
    let readable = shard_state.fence.within(pull.range).try_for_each(|interval| interval.status.admit_read());
    readable.map_err(|refusal| {
        if matches!(refusal, Refusal::Disabled(_)) { Code::VnodeDisabled } else { Code::PnodeUnavailable }
            .because(refusal.to_string())
    })
}

async fn snapshot<D: Storage>(store: &Store<D>, pull: &Pull) -> Result<D::Session, ApiError> {
    let snapshot = store.database.snapshot().await?;
    check(store, &snapshot, pull).await?;
    Ok(snapshot)
}

/// The part of `range` before `next`.
pub fn covered(range: PointRange, next: Option<Point>) -> PointRange {
    next.and_then(|next| range.before(next)).unwrap_or(range)
}

pub async fn chunk<D: Storage>(store: &Store<D>, pull: &Pull) -> Result<Chunk, ApiError> {
    let found = snapshot(store, pull).await?.rows_in(pull.range, pull.max_rows).await?;
    Ok(Chunk { next: found.next(pull.range), rows: found.valid_rows()? })
}

pub async fn summary<D: Storage>(store: &Store<D>, pull: &Pull) -> Result<Summary, ApiError> {
    let snapshot = snapshot(store, pull).await?;
    let found = snapshot.rows_in(pull.range, pull.max_rows).await?;
    let next = found.next(pull.range);
    let pending = snapshot.changed_points(covered(pull.range, next)).await?;
    let mut digest = Digest::default();
    found.rows.iter().filter(|row| pending.binary_search(&row.point).is_err()).for_each(|row| digest.add_stored(row));
    Ok(Summary { rows: found.rows.len() as u32, digest: digest.sum, pending, next })
}

fn copy_id(pull: &Pull) -> CopyId {
    CopyId::new(pull.range, pull.copy.unwrap_or_default())
}

pub async fn round<D: Storage>(store: &Store<D>, pull: &Pull) -> Result<Round, ApiError> {
    let snapshot = snapshot(store, pull).await?;
    Ok(Round { token: snapshot.source_token(copy_id(pull)).await?, changes: first_changes(&snapshot, pull).await? })
}

async fn first_changes(snapshot: &impl Session, pull: &Pull) -> Result<Changes, ApiError> {
    let limit = pull.max_rows.clamp(1, 10_000);
    let mut entries = snapshot.first_changes(pull.range, limit).await?;
    if entries.is_empty() {
        return Ok(Changes::default());
    }
    let found = snapshot.rows_at(&entries.iter().map(|(point, _)| *point).dedup().collect_vec()).await?;
    let backlog =
        if entries.len() < limit as usize { entries.len() as u32 } else { snapshot.count_changes(pull.range).await? };
    entries.retain(|(point, _)| found.cut_after.is_none_or(|last| *point <= last));
    let (points, ids) = entries.into_iter().unzip();
    Ok(Changes { ids, points, rows: found.valid_rows()?, backlog })
}

/// Forgets changes that the target has committed, unless another round's were forgotten since it
/// pulled them. Says which, to a target that offers a token.
pub async fn forget<D: Storage>(store: &Store<D>, taken: &Taken) -> Result<Option<bool>, ApiError> {
    let transaction = store.database.begin().await?;
    check(store, &transaction, &taken.pull).await?;
    if let Some(swap) = taken.swap
        && !transaction.swap_token(copy_id(&taken.pull), swap).await?
    {
        return Ok(Some(false));
    }
    transaction.remove_changes(&taken.points, &taken.ids).await?;
    transaction.commit().await.map(|()| taken.swap.map(|_| true))
}

pub async fn audit<D: Storage>(store: &Store<D>, pull: &Pull) -> Result<Audited, ApiError> {
    let snapshot = store.database.snapshot().await?;
    let shard_state = store.shard_state(&snapshot).await?;
    shard_state.check(&pull.to)?;
    let found = snapshot.rows_in(pull.range, pull.max_rows).await?;
    let fault = |row: &rows::Stored| match row.key() {
        Err(error) => Some(error.message),
        Ok(key) if key.point() != row.point => {
            Some(format!("{key:?} is stored at point {}, and belongs at {}", row.point, key.point()))
        }
        Ok(key) if shard_state.fence.at(row.point).state == RangeState::Absent => {
            Some(format!("{key:?} is left over, in a range that this pnode neither holds nor is purging"))
        }
        Ok(_) => None,
    };
    Ok(Audited {
        rows: found.rows.len() as u32,
        faults: found.rows.iter().filter_map(fault).take(FAULTS_A_CHUNK).collect(),
        next: found.next(pull.range),
    })
}
