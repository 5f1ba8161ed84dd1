//! When each finding was first seen, so that every manager gives the same time.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::Stored;
use crate::postgres::Connection;

/// By `Finding::key`.
pub type FirstSeen = BTreeMap<String, Timestamp>;

pub async fn all(db: &Connection) -> Stored<FirstSeen> {
    Ok(db.query("SELECT key, since FROM findings", &[]).await?.iter().map(|row| (row.get(0), row.get(1))).collect())
}

pub async fn replace(db: &Connection, present: &FirstSeen) -> Stored<()> {
    let (keys, times): (Vec<&String>, Vec<&Timestamp>) = present.iter().unzip();
    let sql = "WITH cleared AS (DELETE FROM findings WHERE key <> ALL($1))
        INSERT INTO findings SELECT * FROM unnest($1::text[], $2::timestamptz[]) ON CONFLICT DO NOTHING";
    db.execute(sql, &[&keys, &times]).await?;
    Ok(())
}
