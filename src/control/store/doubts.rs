//! Whether this database is each ring's one live control, or may be a copy.

use serde::Deserialize;
use serde_json::json;
use tokio_postgres::Row;

use super::{Stored, events, json};
use crate::{control::rules::watch::Difference, postgres::Connection, protocol::pulse::Lineage};

/// A manager that the database listed when a doubt began.
#[derive(Deserialize)]
pub struct Listed {
    pub url: String,
    pub incarnation: String,
    pub protocol: u32,
}

pub struct Doubt {
    pub id: String,
    pub ring: String,
    pub ring_id: String,
    pub difference: Difference,
    /// The `seq` of the event that began it.
    pub event: i64,
    pub managers: Vec<Listed>,
    /// Those of the managers that are listed now.
    pub incarnations: Vec<String>,
    /// The URLs of the proxies that polled last.
    pub proxies: Vec<String>,
    /// A proxy that holds the ring has polled since the doubt began.
    pub is_polled: bool,
    /// What it waits for, or why it has stopped.
    pub detail: String,
    pub is_stopped: bool,
}

pub async fn begin(db: &Connection, ring_id: &str, why: &str) -> Stored<()> {
    db.execute("SELECT begin_doubt($1, $2)", &[&ring_id, &why]).await?;
    Ok(())
}

/// A manager does this before each beat, while a copy still lists the managers of the original.
pub async fn begin_where_lineage_changed(db: &Connection) -> Stored<()> {
    let sql = "SELECT begin_doubt(id, CASE WHEN lineage IS NULL THEN 'no manager of this release has acted on it yet'
                   ELSE 'its database has been promoted, restored or copied' END)
               FROM rings LEFT JOIN ring_lineages ON ring_id = id
               WHERE doubt IS NULL AND lineage IS DISTINCT FROM (SELECT lineage())";
    db.execute(sql, &[]).await?;
    Ok(())
}

pub async fn all(db: &Connection) -> Stored<Vec<Doubt>> {
    let sql = "SELECT name, ring_id, doubt, event, managers, detail, stopped, coalesce(lineage, 'null') AS recorded,
                   lineage() AS present, ARRAY(SELECT incarnation FROM managers) AS incarnations,
                   ARRAY(SELECT url FROM proxies p WHERE p.ring_id = l.ring_id ORDER BY last_poll_at DESC LIMIT 3) AS proxies,
                   EXISTS (SELECT FROM proxies p WHERE p.ring_id = l.ring_id AND last_poll_at > since AND ring_version > 0) AS is_polled
               FROM ring_lineages l JOIN rings ON id = ring_id WHERE doubt IS NOT NULL";
    let doubt = |row: &Row| {
        let present: Lineage = json(row, "present")?;
        let difference = match json::<Option<Lineage>>(row, "recorded")? {
            None => Difference::Unrecorded,
            Some(recorded) if recorded != present && recorded.same_but_for_timeline(&present) => Difference::Timeline,
            Some(_) => Difference::Other,
        };
        Ok(Doubt {
            id: row.get("doubt"),
            ring: row.get("name"),
            ring_id: row.get("ring_id"),
            difference,
            event: row.get("event"),
            managers: json(row, "managers")?,
            incarnations: row.get("incarnations"),
            proxies: row.get("proxies"),
            is_polled: row.get("is_polled"),
            detail: row.get("detail"),
            is_stopped: row.get("stopped"),
        })
    };
    db.query(sql, &[]).await?.iter().map(doubt).collect()
}

pub async fn describe(db: &Connection, doubt: &Doubt, detail: &str) -> Stored<()> {
    db.execute("UPDATE ring_lineages SET detail = $2 WHERE doubt = $1 AND NOT stopped", &[&doubt.id, &detail]).await?;
    Ok(())
}

/// Also halts the ring, which stops a manager of protocol 1 too.
pub async fn stop(db: &Connection, doubt: &Doubt, why: &str) -> Stored<()> {
    let sql = "WITH stopped AS (
                   UPDATE ring_lineages SET stopped = true, detail = $2 WHERE doubt = $1 AND NOT stopped RETURNING ring_id
               ), halted AS (UPDATE rings SET halted = $2 FROM stopped WHERE id = ring_id RETURNING name)
               SELECT append_event('ring_halted', jsonb_build_object('ring', name, 'message', $2::text)) FROM halted";
    db.execute(sql, &[&doubt.id, &format!("another control is alive: {why}")]).await?;
    Ok(())
}

/// Says whether the doubt was still open. If so, `announce_end` must follow.
pub async fn end(transaction: &Connection, doubt: &Doubt) -> Stored<bool> {
    let sql = "UPDATE ring_lineages SET lineage = lineage(), doubt = NULL, since = NULL, event = NULL, managers = NULL, detail = NULL
               WHERE doubt = $1 AND NOT stopped";
    Ok(transaction.execute(sql, &[&doubt.id]).await? == 1)
}

pub async fn announce_end(transaction: &Connection, doubt: &Doubt) -> Stored<()> {
    events::append(
        transaction,
        "control_confirmed",
        json!({"ring": doubt.ring, "message": "no other control is alive"}),
    )
    .await
}

/// Makes this database the ring's control, for a new ring or by a recovery.
pub async fn assume_control(transaction: &Connection, ring_id: &str) -> Stored<()> {
    transaction.execute("DELETE FROM ring_lineages WHERE ring_id = $1", &[&ring_id]).await?;
    transaction.execute("INSERT INTO ring_lineages VALUES ($1, lineage())", &[&ring_id]).await?;
    Ok(())
}
