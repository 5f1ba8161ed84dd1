//! The tokens by which the two sides of a copy notice that one of them has lost commits.

use crate::{
    placement::{PointRange, RingVersion},
    postgres::{Connection, DbError},
    protocol::shard::{Token, TokenSwap},
};

/// One copy of one range.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct CopyId(pub i64, pub i64);

impl CopyId {
    pub fn new(range: PointRange, copy: RingVersion) -> Self {
        Self(range.start.to_bigint(), copy.to_bigint())
    }
}

pub async fn of_source(db: &Connection, CopyId(start, copy): CopyId) -> Result<Token, DbError> {
    let sql = "SELECT hashtextextended(lineage()::text, 0),
                   coalesce((SELECT round FROM source_tokens WHERE (first_point, copy) = ($1, $2)), 0)";
    db.one(sql, &[&start, &copy]).await.map(|row| Token { lineage: row.get(0), round: row.get(1) })
}

pub async fn swap(transaction: &Connection, id: CopyId, swap: TokenSwap) -> Result<bool, DbError> {
    if of_source(transaction, id).await? != swap.shown {
        return Ok(false);
    }
    let sql = "INSERT INTO source_tokens VALUES ($1, $2, $3)
               ON CONFLICT (first_point, copy) DO UPDATE SET round = $3 WHERE source_tokens.round = $4";
    Ok(transaction.execute(sql, &[&id.0, &id.1, &swap.next_round, &swap.shown.round]).await? == 1)
}

pub async fn of_target(db: &Connection, CopyId(start, copy): CopyId) -> Result<Vec<Token>, DbError> {
    let sql = "SELECT lineage, round FROM target_tokens WHERE (first_point, copy) = ($1, $2)";
    Ok(db
        .query(sql, &[&start, &copy])
        .await?
        .iter()
        .map(|row| Token { lineage: row.get(0), round: row.get(1) })
        .collect())
}

pub async fn remember(
    transaction: &Connection,
    CopyId(start, copy): CopyId,
    shown: Token,
    offered: Option<i64>,
) -> Result<(), DbError> {
    let sql = "WITH passed AS (
                   DELETE FROM target_tokens WHERE (first_point, copy) = ($1, $2) AND round <> $4 AND parent IS DISTINCT FROM $4
               ) INSERT INTO target_tokens SELECT $1, $2, round, $3, parent
               FROM (VALUES ($4::bigint, NULL), ($5, $4)) AS new (round, parent) WHERE round IS NOT NULL
               ON CONFLICT DO NOTHING";
    transaction.execute(sql, &[&start, &copy, &shown.lineage, &shown.round, &offered]).await.map(drop)
}
