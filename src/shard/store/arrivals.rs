//! Ranges that have moved here, for as long as a standby lacks them. Their sources keep the rows meanwhile.

use crate::{
    placement::PointRange,
    postgres::{Connection, DbError},
};

pub async fn add(transaction: &Connection, ranges: &[PointRange]) -> Result<(), DbError> {
    let (starts, ends): (Vec<_>, Vec<_>) =
        ranges.iter().map(|range| (range.start.to_bigint(), range.end.to_bigint())).unzip();
    let sql = "INSERT INTO arrivals SELECT * FROM unnest($1::bigint[], $2::bigint[]) ON CONFLICT DO NOTHING";
    transaction.execute(sql, &[&starts, &ends]).await.map(drop)
}

pub async fn unreplicated(db: &Connection) -> Result<Vec<PointRange>, DbError> {
    let rows =
        db.query("SELECT first_point, last_point FROM arrivals WHERE lsn > (SELECT slowest_standby())", &[]).await?;
    Ok(rows.iter().map(|row| PointRange::from_bigints(row.get(0), row.get(1))).collect())
}

/// A position beyond the end of the WAL came from another server, in a dump.
pub async fn sweep(db: &Connection) -> Result<(), DbError> {
    let sql = "DELETE FROM arrivals WHERE (lsn > (SELECT slowest_standby())) IS NOT TRUE OR lsn > pg_current_wal_insert_lsn()";
    db.execute(sql, &[]).await.map(drop)
}

/// How much WAL the slowest standby lacks, or 0 if this role sees none.
pub async fn standby_lag(db: &Connection) -> Result<u64, DbError> {
    let sql = "SELECT greatest(pg_current_wal_insert_lsn() - slowest_standby(), 0)::bigint";
    Ok(db.one(sql, &[]).await?.get::<_, i64>(0) as u64)
}
