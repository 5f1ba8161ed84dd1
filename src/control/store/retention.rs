//! Forgets what is older than the retention. A ring keeps its latest version, and every version
//! since the oldest of its operations that is not finished.

use std::time::Duration;

use super::{Stored, rings};
use crate::{placement::RingVersion, postgres::Database};

pub async fn truncate(database: &Database, retention: Duration) -> Stored<()> {
    let db = database.connect().await?;
    let cutoff: jiff::Timestamp =
        db.one("SELECT now() - make_interval(secs => $1)", &[&retention.as_secs_f64()]).await?.get(0);
    let sql = "WITH gone AS (
            DELETE FROM events WHERE seq < coalesce(
                (SELECT seq FROM events WHERE at >= $1 ORDER BY seq LIMIT 1), (SELECT last + 1 FROM event_counter)
            ) RETURNING seq
        ) UPDATE event_counter SET truncated = (SELECT max(seq) FROM gone)
        WHERE truncated < (SELECT max(seq) FROM gone)";
    db.execute(sql, &[&cutoff]).await?;
    db.execute("DELETE FROM operations WHERE finished_at < $1", &[&cutoff]).await?;
    // In time an address may become a stranger's, and each call carries our token.
    db.execute("DELETE FROM abandoned_addresses WHERE since < now() - interval '1 day'", &[]).await?;
    db.execute("DELETE FROM sightings WHERE seen_at < $1", &[&cutoff]).await?;
    // A silent proxy of an `http` ring stays until it is evicted.
    db.execute(
        "DELETE FROM proxies WHERE NOT live AND last_poll_at < $1 AND ring_id IN (SELECT ring_id FROM members)",
        &[&cutoff],
    )
    .await?;

    for head in rings::heads(&db).await? {
        let sql = "SELECT max(version) FROM ring_versions WHERE ring_id = $1
            AND at < least($2, (SELECT min(created_at) FROM operations WHERE ring_id = $1 AND finished_at IS NULL))
            HAVING count(*) > 1";
        let Some(row) = db.first(sql, &[&head.id, &cutoff]).await? else { continue };
        let oldest: i64 = row.get(0);
        let whole = rings::load(&db, &head, None, RingVersion::from_bigint(oldest)).await?.encode();
        let sql = "WITH base AS (
                UPDATE ring_versions SET delta = $3, is_whole = true WHERE (ring_id, version) = ($1, $2) RETURNING 1
            ) DELETE FROM ring_versions USING base WHERE ring_id = $1 AND version < $2";
        db.execute(sql, &[&head.id, &oldest, &whole]).await?;
    }
    Ok(())
}
