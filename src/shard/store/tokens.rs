//! The tokens by which the two sides of a copy notice that one of them has lost commits.

use crate::{
    placement::{PointRange, RingVersion},
    postgres::{Connection, DbError},
    protocol::{
        handoff::Arm,
        shard::{Token, TokenSwap},
    },
};

/// One copy of one range.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct CopyId(pub i64, pub i64);

impl CopyId {
    pub fn new(range: PointRange, copy: RingVersion) -> Self {
        Self(range.start.to_bigint(), copy.to_bigint())
    }

    pub fn of_pieces(arm: &Arm) -> Vec<Self> {
        arm.pieces.iter().map(|piece| Self::new(*piece, arm.copy)).collect()
    }
}

fn columns(copies: &[CopyId]) -> (Vec<i64>, Vec<i64>) {
    copies.iter().map(|CopyId(start, copy)| (*start, *copy)).unzip()
}

pub async fn of_source(db: &Connection, copies: &[CopyId]) -> Result<Vec<Token>, DbError> {
    let sql = "SELECT (SELECT hashtextextended(lineage()::text, 0)),
                   coalesce((SELECT round FROM source_tokens WHERE (first_point, copy) = (c.start, c.version)), 0)
               FROM unnest($1::bigint[], $2::bigint[]) AS c (start, version)";
    let (starts, versions) = columns(copies);
    let rows = db.query(sql, &[&starts, &versions]).await?;
    Ok(rows.iter().map(|row| Token { lineage: row.get(0), round: row.get(1) }).collect())
}

pub async fn swap(transaction: &Connection, id: CopyId, swap: TokenSwap) -> Result<bool, DbError> {
    if of_source(transaction, &[id]).await? != [swap.shown] {
        return Ok(false);
    }
    let sql = "INSERT INTO source_tokens VALUES ($1, $2, $3)
               ON CONFLICT (first_point, copy) DO UPDATE SET round = $3 WHERE source_tokens.round = $4";
    Ok(transaction.execute(sql, &[&id.0, &id.1, &swap.next_round, &swap.shown.round]).await? == 1)
}

pub async fn of_target(db: &Connection, copies: &[CopyId]) -> Result<Vec<Vec<Token>>, DbError> {
    let sql = "SELECT c.at, t.lineage, t.round FROM unnest($1::bigint[], $2::bigint[]) WITH ORDINALITY AS c (start, version, at),
        LATERAL (SELECT lineage, round FROM target_tokens WHERE (first_point, copy) = (c.start, c.version) OFFSET 0) t";
    let (starts, versions) = columns(copies);
    let mut known = vec![vec![]; copies.len()];
    for row in db.query(sql, &[&starts, &versions]).await? {
        known[row.get::<_, i64>(0) as usize - 1].push(Token { lineage: row.get(1), round: row.get(2) });
    }
    Ok(known)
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
