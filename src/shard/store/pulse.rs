//! The pulse, and the probes that show whether two addresses lead to one database.

use tokio_postgres::{Row, types::Json};

use crate::{
    postgres::Connection,
    protocol::{
        ApiError, Code,
        pulse::{Probe, Pulse, ShownPulse},
    },
};

fn unreadable(error: tokio_postgres::Error) -> ApiError {
    Code::Internal.because(format!("the pulse is unreadable: {error}"))
}

pub fn column(row: &Row, name: &str) -> Result<Pulse, ApiError> {
    Ok(row.try_get::<_, Option<Json<Pulse>>>(name).map_err(unreadable)?.map(|pulse| pulse.0).unwrap_or_default())
}

pub async fn read(db: &Connection) -> Result<ShownPulse, ApiError> {
    let row = db.one("SELECT latest, previous, lineage() FROM pulse", &[]).await?;
    Ok(ShownPulse {
        latest: column(&row, "latest")?,
        previous: column(&row, "previous")?,
        lineage: row.try_get::<_, Json<_>>("lineage").map_err(unreadable)?.0,
        error: None,
    })
}

/// Does nothing unless the pulse is still `old`.
pub async fn replace(db: &Connection, old: &Pulse, new: &Pulse) -> Result<(), ApiError> {
    let sql = "UPDATE pulse SET previous = latest, latest = $2
               WHERE (coalesce(latest->'number', '0'), coalesce(latest->'nonce', '0')) = ($1::jsonb->'number', $1->'nonce')";
    db.execute(sql, &[&Json(old), &Json(new)]).await?;
    Ok(())
}

/// Brings a database that a recovery has accepted up to what control expects.
pub async fn raise(db: &Connection, to: &Pulse) -> Result<(), ApiError> {
    let sql = "UPDATE pulse SET previous = latest, latest = $1 WHERE coalesce((latest->>'number')::bigint, 0) < $2";
    db.execute(sql, &[&Json(to), &to.number.cast_signed()]).await?;
    Ok(())
}

pub async fn probe(db: &Connection, probe: &Probe) -> Result<Vec<i64>, ApiError> {
    if let Some(value) = probe.write {
        let sql = "WITH old AS (DELETE FROM probes WHERE value IN (
                       SELECT value FROM probes WHERE at < now() - interval '1 hour' FOR UPDATE SKIP LOCKED
                   )) INSERT INTO probes VALUES ($1) ON CONFLICT DO NOTHING";
        db.execute(sql, &[&value]).await?;
    }
    Ok(db
        .query("SELECT value FROM probes WHERE value = ANY($1)", &[&probe.read])
        .await?
        .iter()
        .map(|row| row.get(0))
        .collect())
}
