//! Which database each pnode is, and the last change that it confirmed.

use std::collections::BTreeMap;

use super::Stored;
use crate::{
    postgres::Connection,
    protocol::{Code, shard::Expected},
};

pub(in crate::control) type Members = BTreeMap<String, Expected>;

pub(in crate::control) async fn of(db: &Connection, ring_id: &str) -> Stored<Members> {
    let rows = db.query("SELECT pnode, database_id, serial FROM members WHERE ring_id = $1", &[&ring_id]).await?;
    Ok(rows
        .iter()
        .map(|row| (row.get(0), Expected { database_id: row.get(1), serial: row.get::<_, i64>(2) as u64 }))
        .collect())
}

/// For each of these databases that is spoken for, its ring and pnode.
pub(in crate::control) async fn holders(
    db: &Connection,
    database_ids: &[&str],
) -> Stored<BTreeMap<String, (String, String)>> {
    let rows = db
        .query(
            "SELECT database_id, name, pnode FROM members JOIN rings ON id = ring_id WHERE database_id = ANY($1)",
            &[&database_ids],
        )
        .await?;
    Ok(rows.iter().map(|row| (row.get(0), (row.get(1), row.get(2)))).collect())
}

/// A pnode that keeps its database keeps its serial.
pub(in crate::control) async fn put(
    transaction: &Connection,
    ring_id: &str,
    databases: &BTreeMap<String, String>,
) -> Stored<()> {
    let (pnodes, ids): (Vec<_>, Vec<_>) = databases.iter().unzip();
    transaction
        .execute(
            "DELETE FROM members m USING unnest($2::text[], $3::text[]) AS n (pnode, id) WHERE ring_id = $1 AND \
             m.pnode = n.pnode AND database_id <> n.id",
            &[&ring_id, &pnodes, &ids],
        )
        .await?;
    transaction
        .execute(
            "INSERT INTO members SELECT $1, * FROM unnest($2::text[], $3::text[]) ON CONFLICT DO NOTHING",
            &[&ring_id, &pnodes, &ids],
        )
        .await?;
    let stored = of(transaction, ring_id).await?;
    let taken = pnodes.into_iter().find(|pnode| !stored.contains_key(*pnode));
    taken.map_or(Ok(()), |pnode| {
        Err(Code::PreflightFailed.because(format!("pnode {pnode}: its database is already another pnode's")))
    })
}

pub(in crate::control) async fn keep_only(transaction: &Connection, ring_id: &str, pnodes: &[&str]) -> Stored<()> {
    transaction.execute("DELETE FROM members WHERE ring_id = $1 AND pnode <> ALL($2)", &[&ring_id, &pnodes]).await?;
    Ok(())
}

pub(in crate::control) async fn confirm(db: &Connection, database_id: &str, serial: u64) -> Stored<()> {
    db.execute(
        "UPDATE members SET serial = $2 WHERE database_id = $1 AND serial < $2",
        &[&database_id, &(serial as i64)],
    )
    .await?;
    Ok(())
}
