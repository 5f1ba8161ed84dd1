//! The log of points that were written during a copy.

use crate::{
    placement::{Point, PointRange},
    postgres::{Connection, DbError},
};

pub async fn first(db: &Connection, range: PointRange, limit: u32) -> Result<Vec<(Point, i64)>, DbError> {
    let sql = "SELECT point, id FROM changes WHERE point BETWEEN $1 AND $2 ORDER BY point LIMIT $3";
    let rows = db.query(sql, &[&range.start.to_bigint(), &range.end.to_bigint(), &i64::from(limit)]).await?;
    Ok(rows.iter().map(|row| (Point::from_bigint(row.get(0)), row.get(1))).collect())
}

pub async fn count(db: &Connection, range: PointRange) -> Result<u32, DbError> {
    let sql = "SELECT count(*) FROM changes WHERE point BETWEEN $1 AND $2";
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

pub async fn remove(db: &Connection, points: &[Point], ids: &[i64]) -> Result<(), DbError> {
    let points: Vec<_> = points.iter().map(|point| point.to_bigint()).collect();
    let sql = "DELETE FROM changes WHERE ctid = ANY(ARRAY(
        SELECT c.ctid FROM unnest($1::bigint[], $2::bigint[]) AS t (point, id),
            LATERAL (SELECT ctid FROM changes WHERE (point, id) = (t.point, t.id) OFFSET 0) c))";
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
