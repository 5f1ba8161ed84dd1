//! The log of points that were written during a copy.

use crate::{
    placement::{Point, PointRange},
    postgres::{Connection, DbError},
};

/// The ranges are in order, and so are the entries.
pub async fn first(db: &Connection, ranges: &[PointRange], limit: u32) -> Result<Vec<(Point, i64)>, DbError> {
    let (starts, ends): (Vec<_>, Vec<_>) =
        ranges.iter().map(|range| (range.start.to_bigint(), range.end.to_bigint())).unzip();
    let sql = "SELECT c.point, c.id FROM unnest($1::bigint[], $2::bigint[]) AS r (first, last),
            LATERAL (SELECT point, id FROM changes WHERE point BETWEEN r.first AND r.last ORDER BY point LIMIT $3) c
        LIMIT $3";
    let rows = db.query(sql, &[&starts, &ends, &i64::from(limit)]).await?;
    Ok(rows.iter().map(|row| (Point::from_bigint(row.get(0)), row.get(1))).collect())
}

/// For a control of protocol 1. It stops at a length that is plainly too long for a cutover.
pub async fn count(db: &Connection, range: PointRange) -> Result<u32, DbError> {
    let sql = "SELECT count(*) FROM (SELECT FROM changes WHERE point BETWEEN $1 AND $2 LIMIT 100000) c";
    Ok(u32::try_from(db.one(sql, &[&range.start.to_bigint(), &range.end.to_bigint()]).await?.get::<_, i64>(0))
        .unwrap_or(u32::MAX))
}

pub async fn points(db: &Connection, range: PointRange) -> Result<Vec<Point>, DbError> {
    let sql = "SELECT DISTINCT point FROM changes WHERE point BETWEEN $1 AND $2 ORDER BY point";
    Ok(db
        .query(sql, &[&range.start.to_bigint(), &range.end.to_bigint()])
        .await?
        .iter()
        .map(|row| Point::from_bigint(row.get(0)))
        .collect())
}

/// An entry that is locked is being replaced by a write, or removed by another round.
pub async fn remove(db: &Connection, points: &[Point], ids: &[i64]) -> Result<(), DbError> {
    let points: Vec<_> = points.iter().map(|point| point.to_bigint()).collect();
    let sql = "DELETE FROM changes WHERE ctid = ANY(ARRAY(
        SELECT c.ctid FROM unnest($1::bigint[], $2::bigint[]) AS t (point, id),
            LATERAL (SELECT ctid FROM changes WHERE (point, id) = (t.point, t.id) FOR UPDATE SKIP LOCKED) c))";
    db.execute(sql, &[&points, &ids]).await.map(drop)
}

/// Removes some entries that no copy will take. The fence is read in the same snapshot, so an
/// entry for a copy that starts meanwhile is not seen.
pub async fn sweep(db: &Connection) -> Result<u64, DbError> {
    let sql = "DELETE FROM changes WHERE ctid = ANY(ARRAY(
        SELECT c.ctid FROM (SELECT * FROM fences WHERE hold NOT IN ('logging', 'frozen') OFFSET 0) f,
            LATERAL (SELECT ctid FROM changes WHERE point BETWEEN f.first_point AND f.last_point OFFSET 0) c
        LIMIT 10000))";
    db.execute(sql, &[]).await
}
