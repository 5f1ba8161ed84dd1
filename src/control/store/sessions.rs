//! Managers and proxies, whose leases run by the database's clock, and who runs which operation.

use super::Stored;
use crate::{
    placement::RingVersion,
    postgres::Connection,
    protocol::{
        cluster::{HeldRing, Manager, ProxySession, Registration},
        operation::OperationId,
    },
};

/// Says whether the session still exists.
pub async fn beat(db: &Connection, incarnation: &str) -> Stored<bool> {
    Ok(db.one("SELECT beat($1, '3s')", &[&incarnation]).await?.get(0))
}

pub async fn join(db: &Connection, me: &Registration, incarnation: &str, group: &str, oust: bool) -> Stored<bool> {
    Ok(db
        .one(
            "SELECT join_managers($1, $2, $3, $4, $5, '3s', $6)",
            &[&me.id, &incarnation, &me.url, &group, &(me.protocol as i32), &oust],
        )
        .await?
        .get(0))
}

pub async fn leave(db: &Connection, incarnation: &str) -> Stored<()> {
    db.execute("SELECT leave_managers($1)", &[&incarnation]).await?;
    Ok(())
}

/// Ends expired sessions and holds an election. Says whether the caller is primary.
pub async fn expire_and_elect(db: &Connection, incarnation: &str) -> Stored<bool> {
    Ok(db.one("SELECT keep_house($1, '3s', '10s')", &[&incarnation]).await?.get(0))
}

pub async fn managers(db: &Connection) -> Stored<Vec<Manager>> {
    let sql = "SELECT id, url, grp, is_primary, protocol, ARRAY(SELECT id FROM operations WHERE owner = m.id AND \
               finished_at IS NULL ORDER BY id) FROM managers m ORDER BY grp, id";
    let manager = |row: &tokio_postgres::Row| Manager {
        id: row.get(0),
        url: row.get(1),
        group: row.get(2),
        primary: row.get(3),
        protocol: row.get::<_, i32>(4) as u32,
        assigned: row.get::<_, Vec<i64>>(5).into_iter().map(OperationId).collect(),
    };
    Ok(db.query(sql, &[]).await?.iter().map(manager).collect())
}

pub async fn owners(db: &Connection, group: &str) -> Stored<Vec<(OperationId, Option<String>)>> {
    let rows = db
        .query("SELECT id, owner FROM operations WHERE finished_at IS NULL AND grp = $1 ORDER BY id", &[&group])
        .await?;
    Ok(rows.iter().map(|row| (OperationId(row.get(0)), row.get(1))).collect())
}

/// Does nothing unless the caller is still the primary.
pub async fn assign(db: &Connection, incarnation: &str, operation: OperationId, owner: &str) -> Stored<()> {
    let sql = "WITH me AS (SELECT id, grp FROM managers WHERE incarnation = $1 AND is_primary FOR KEY SHARE),
        given AS (
            UPDATE operations o SET owner = $3, epoch = epoch + 1 FROM me
            WHERE o.id = $2 AND o.grp = me.grp AND finished_at IS NULL
            RETURNING jsonb_build_object(
                'operation', o.id, 'ring', ring, 'manager', owner, 'epoch', epoch, 'primary', me.id
            ) AS details
        ) SELECT append_event('operation_assigned', details) FROM given";
    db.execute(sql, &[&incarnation, &operation.0, &owner]).await?;
    Ok(())
}

/// The operations that this process should be running, with their epochs.
pub async fn duties(db: &Connection, incarnation: &str) -> Stored<Vec<(OperationId, i64)>> {
    let sql = "SELECT o.id, epoch FROM operations o JOIN managers m ON (m.id, m.grp) = (owner, o.grp)
        WHERE incarnation = $1 AND finished_at IS NULL AND state IN ('running', 'cancelling')";
    Ok(db.query(sql, &[&incarnation]).await?.iter().map(|row| (OperationId(row.get(0)), row.get(1))).collect())
}

pub async fn renew_proxy(db: &Connection, ring_id: &str, proxy: &Registration, version: RingVersion) -> Stored<()> {
    let sql = "WITH before AS (SELECT FROM proxies WHERE (ring_id, id) = ($1, $2) AND live), renewed AS (
            INSERT INTO proxies VALUES ($1, $2, $3, $4, $5)
            ON CONFLICT (ring_id, id)
            DO UPDATE SET url = $3, protocol = $4, ring_version = $5, last_poll_at = now(), live = true RETURNING 1
        ) SELECT append_event('proxy_joined', jsonb_build_object('ring', name, 'proxy', $2::text))
        FROM renewed, rings WHERE rings.id = $1 AND NOT EXISTS (SELECT FROM before)";
    db.execute(sql, &[&ring_id, &proxy.id, &proxy.url, &proxy.protocol.cast_signed(), &version.to_bigint()]).await?;
    Ok(())
}

pub async fn proxies(db: &Connection, ring_id: &str) -> Stored<Vec<ProxySession>> {
    let session = |row: &tokio_postgres::Row| ProxySession {
        id: row.get("id"),
        url: row.get("url"),
        ring_version: RingVersion::from_bigint(row.get("ring_version")),
        live: row.get("live"),
        protocol: row.get::<_, i32>("protocol").cast_unsigned(),
        last_poll_at: row.get("last_poll_at"),
    };
    Ok(db
        .query("SELECT * FROM proxies WHERE ring_id = $1 ORDER BY id", &[&ring_id])
        .await?
        .iter()
        .map(session)
        .collect())
}

pub async fn has_had_proxy(db: &Connection, ring_id: &str) -> Stored<bool> {
    Ok(db.first("SELECT FROM proxied_rings WHERE ring_id = $1", &[&ring_id]).await?.is_some())
}

pub async fn evict(db: &Connection, ring_id: &str, proxy: &str) -> Stored<bool> {
    let sql = "WITH gone AS (DELETE FROM proxies WHERE (ring_id, id) = ($1, $2) RETURNING 1)
        SELECT append_event('proxy_evicted', jsonb_build_object('ring', name, 'proxy', $2::text))
        FROM gone, rings WHERE rings.id = $1";
    Ok(db.execute(sql, &[&ring_id, &proxy]).await? > 0)
}

/// A proxy that holds a version which this database does not know.
pub struct Sighting {
    pub ring: String,
    pub url: String,
    pub ring_id: String,
    pub version: RingVersion,
    pub is_recent: bool,
}

pub async fn sight(db: &Connection, ring: &str, proxy: &Registration, held: &HeldRing) -> Stored<()> {
    let sql = "INSERT INTO sightings VALUES ($1, $2, $3, $4) ON CONFLICT (ring, url) DO UPDATE SET ring_id = $3, \
               version = $4, seen_at = now()";
    db.execute(sql, &[&ring, &proxy.url, &held.id, &held.version.to_bigint()]).await?;
    Ok(())
}

/// The newest version first.
pub async fn sightings(db: &Connection) -> Stored<Vec<Sighting>> {
    let rows = db
        .query(
            "SELECT ring, url, ring_id, version, seen_at > now() - interval '10s' FROM sightings ORDER BY version DESC",
            &[],
        )
        .await?;
    Ok(rows
        .iter()
        .map(|row| Sighting {
            ring: row.get(0),
            url: row.get(1),
            ring_id: row.get(2),
            version: RingVersion::from_bigint(row.get(3)),
            is_recent: row.get(4),
        })
        .collect())
}
