//! The claims that operations hold or wait for.

use tokio_postgres::types::Json;

use super::{Stored, json};
use crate::{
    control::rules::claims::{Claim, Wants},
    postgres::{Connection, locks},
    protocol::operation::OperationId,
};

pub async fn all(db: &Connection) -> Stored<Vec<Claim>> {
    let claim = |row: &tokio_postgres::Row| {
        Ok(Claim {
            operation: OperationId(row.get("operation")),
            wants: json(row, "wants")?,
            granted: row.get("granted"),
        })
    };
    db.query("SELECT * FROM claims ORDER BY ticket", &[]).await?.iter().map(claim).collect()
}

/// Lets one transaction at a time decide on claims.
pub async fn lock(transaction: &Connection) -> Stored<Vec<Claim>> {
    transaction.execute("SELECT pg_advisory_xact_lock($1)", &[&locks::CLAIMS]).await?;
    all(transaction).await
}

/// An operation that already has a claim keeps its place in the queue.
pub async fn put(transaction: &Connection, operation: OperationId, wants: &Wants, granted: bool) -> Stored<()> {
    let sql = "INSERT INTO claims (operation, wants, granted) VALUES ($1, $2, $3) ON CONFLICT (operation) DO UPDATE \
               SET wants = $2, granted = $3";
    transaction.execute(sql, &[&operation.0, &Json(wants), &granted]).await?;
    Ok(())
}

pub async fn release(transaction: &Connection, operation: OperationId) -> Stored<()> {
    transaction
        .execute(
            "WITH gone AS (DELETE FROM claims WHERE operation = $1 RETURNING 1) SELECT pg_notify('ringway', '') FROM \
             gone",
            &[&operation.0],
        )
        .await?;
    Ok(())
}
