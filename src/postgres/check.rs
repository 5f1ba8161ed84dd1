//! Looks at a database again and again, and keeps what it finds in its `Condition`.

use std::{
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use super::{Database, DbError};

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
    async fn look(&self) -> Result<bool, DbError> {
        let db = self.connect().await?;
        let row = db.one(SQL, &[]).await?;
        let is_read_only = row.get(0) && !db.pooled().refuses_writes;
        db.pooled().is_read_only.store(is_read_only, Relaxed);
        drop(db);
        let mut condition = self.pool.condition.lock();
        condition.is_read_only = is_read_only;
        condition.saw_waiting(row.get(1), Instant::now());
        drop(condition);
        self.close_idle(if row.get::<_, Option<bool>>(2) == Some(true) { IDLE_LIFE_AT_LIMIT } else { IDLE_LIFE });
        Ok(is_read_only)
    }

    /// Each role calls this about twice a second.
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
        if looked? {
            _ = tokio::time::timeout(TIMEOUT, dialer.look_for_writable()).await;
        }
        Ok(())
    }
}
