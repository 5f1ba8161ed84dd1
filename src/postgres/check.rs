//! Looks at a database again and again, and keeps what it finds in its `Condition`.

use std::{
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use super::{
    Database, DbError,
    dial::{TIMELINE, Wanted},
};

const TIMEOUT: Duration = Duration::from_secs(3);
const IDLE_LIFE: Duration = Duration::from_secs(60);
/// Another process may be waiting for the connection.
const IDLE_LIFE_AT_LIMIT: Duration = Duration::from_secs(1);

/// A backend that waits for a standby stays when its client leaves, so all processes see the same here.
const SQL: &str = "WITH sessions AS (SELECT * FROM pg_stat_get_activity(NULL))
    SELECT current_setting('transaction_read_only') = 'on',
        coalesce(array_agg(backend_xid::text), '{}'),
        (SELECT rolconnlimit BETWEEN 0 AND (SELECT count(*) FROM sessions WHERE usesysid = pg_roles.oid)
            FROM pg_roles WHERE rolname = session_user)
    FROM sessions WHERE wait_event = 'SyncRep' AND backend_xid IS NOT NULL
        AND application_name = current_setting('application_name')
        AND datid = (SELECT oid FROM pg_database WHERE datname = current_database())";

impl Database {
    /// Says what kind of server would be better than this one.
    async fn look(&self) -> Result<Option<Wanted>, DbError> {
        // `ALTER DATABASE` makes only new sessions read-only.
        if std::mem::take(&mut self.pool.condition.lock().has_refused_write) {
            self.pool.close_idle(Duration::ZERO);
        }
        let db = self.connect().await?;
        let row = db.one(SQL, &[]).await?;
        let is_read_only = row.get(0) && !db.pooled().refuses_writes;
        db.pooled().is_read_only.store(is_read_only, Relaxed);
        let is_blocked = {
            let mut condition = self.pool.condition.lock();
            condition.is_read_only = is_read_only;
            condition.saw_waiting(row.get(1), Instant::now());
            condition.commits_are_blocked
        };
        let wanted = match is_blocked {
            // Its standby may be gone because it has been promoted.
            true => db.one(&format!("SELECT {TIMELINE}"), &[]).await?.get::<_, Option<i32>>(0).map(Wanted::Successor),
            false => is_read_only.then_some(Wanted::Writable),
        };
        drop(db);
        self.close_idle(if row.get::<_, Option<bool>>(2) == Some(true) { IDLE_LIFE_AT_LIMIT } else { IDLE_LIFE });
        Ok(wanted)
    }

    /// Each role calls this about twice a second, on a connection that it has reserved.
    pub async fn check(&self) -> Result<(), DbError> {
        let dialer = &self.pool.dialer;
        let looked = tokio::time::timeout(TIMEOUT, self.look()).await.unwrap_or_else(|_| {
            // The others are as likely to hang, and only a new connection can find another host.
            self.close_idle(Duration::ZERO);
            Err(DbError::not_started(format!("PostgreSQL at {} did not answer in time", dialer.describe_primary())))
        });
        let is_usable = dialer.target.protection.refresh();
        {
            let mut condition = self.pool.condition.lock();
            condition.unreachable = looked.as_ref().err().map(ToString::to_string);
            condition.has_unusable_certificates = !is_usable;
        }
        if let Some(wanted) = looked? {
            _ = tokio::time::timeout(TIMEOUT, dialer.look_for(wanted)).await;
        }
        Ok(())
    }
}
