//! How far each incoming copy has come.

use crate::{
    placement::{Point, PointRange, RingVersion},
    postgres::{Connection, DbError},
    protocol::{
        ApiError, Code,
        shard::{Stage, Step},
    },
};

pub async fn lock_progress(
    transaction: &Connection,
    range: PointRange,
    copy: RingVersion,
) -> Result<(Stage, PointRange), ApiError> {
    // The transaction stays open while the source is asked. Its pages are written back as it goes, since
    // a kernel that flushes a whole copy at once stalls every commit on that disk.
    let settings = "SET LOCAL lock_timeout = '2s'; SET LOCAL idle_in_transaction_session_timeout = '28s';
        SET LOCAL backend_flush_after = '256kB'";
    transaction.script(settings).await?;
    let key: [&(dyn tokio_postgres::types::ToSql + Sync); 2] = [&range.start.to_bigint(), &copy.to_bigint()];
    transaction.execute("INSERT INTO transfers VALUES ($1, $2, 'clear', $1) ON CONFLICT DO NOTHING", &key).await?;
    let row = transaction
        .one("SELECT stage, next_point FROM transfers WHERE (first_point, copy) = ($1, $2) FOR UPDATE", &key)
        .await?;
    let left = PointRange::new(Point::from_bigint(row.get(1)), range.end);
    row.get::<_, &str>(0)
        .parse()
        .ok()
        .zip(left)
        .ok_or_else(|| Code::Internal.because("the record of the copy is unreadable"))
}

pub async fn record(transaction: &Connection, step: &Step, stage: Stage, next: Point) -> Result<(), DbError> {
    let sql = "UPDATE transfers SET stage = $3, next_point = $4 WHERE (first_point, copy) = ($1, $2)";
    transaction
        .execute(sql, &[&step.range.start.to_bigint(), &step.copy.to_bigint(), &<&str>::from(stage), &next.to_bigint()])
        .await
        .map(drop)
}

/// Forgets the copies that have ended, and their tokens.
pub async fn sweep(db: &Connection) -> Result<(), DbError> {
    for table in ["transfers", "source_tokens", "target_tokens"] {
        let sql = format!(
            "DELETE FROM {table} t WHERE NOT EXISTS (
             SELECT FROM fences f WHERE t.first_point BETWEEN f.first_point AND f.last_point AND f.copy = t.copy)"
        );
        db.execute(&sql, &[]).await?;
    }
    Ok(())
}

/// Once a copy has caught up, `next_point` says how far it is confirmed. One that has no tokens had a
/// shard of protocol 1 at one end, which may not have recorded that, so all of it counts.
pub async fn confirmed(db: &Connection) -> Result<Vec<(RingVersion, PointRange)>, DbError> {
    let sql = "SELECT copy, first_point, CASE
                WHEN (first_point, copy) IN (SELECT first_point, copy FROM target_tokens) THEN next_point ELSE $1 END
            FROM transfers WHERE stage = $2";
    let rows = db.query(sql, &[&i64::MAX, &<&str>::from(Stage::CatchUp)]).await?;
    Ok(rows
        .iter()
        .map(|row| (RingVersion::from_bigint(row.get(0)), PointRange::from_bigints(row.get(1), row.get(2))))
        .collect())
}
