//! Addresses that a recovery has left behind, with what their databases would have to show to serve.

use super::Stored;
use crate::{postgres::Connection, protocol::shard::Expected};

pub async fn of(db: &Connection, ring_id: &str) -> Stored<Vec<(String, Expected)>> {
    let rows =
        db.query("SELECT url, database_id, serial FROM abandoned_addresses WHERE ring_id = $1", &[&ring_id]).await?;
    let expected = |row: &tokio_postgres::Row| Expected {
        database_id: row.get(1),
        serial: row.get::<_, i64>(2) as u64,
        ..Expected::default()
    };
    Ok(rows.iter().map(|row| (row.get(0), expected(row))).collect())
}

pub async fn add(transaction: &Connection, ring_id: &str, url: &str, expected: &Expected) -> Stored<()> {
    let sql = "INSERT INTO abandoned_addresses VALUES ($1, $2, $3, $4)
               ON CONFLICT (url, database_id) DO UPDATE SET serial = $4, since = now()";
    transaction.execute(sql, &[&ring_id, &url, &expected.database_id, &expected.serial.cast_signed()]).await?;
    Ok(())
}

pub async fn remove(db: &Connection, url: &str, database_id: &str) -> Stored<()> {
    db.execute("DELETE FROM abandoned_addresses WHERE (url, database_id) = ($1, $2)", &[&url, &database_id]).await?;
    Ok(())
}

/// For addresses that a later recovery takes up again.
pub async fn reclaim(transaction: &Connection, ring_id: &str, urls: &[&String]) -> Stored<()> {
    transaction
        .execute("DELETE FROM abandoned_addresses WHERE ring_id = $1 AND url = ANY($2)", &[&ring_id, &urls])
        .await?;
    Ok(())
}
