//! Brings a database's schema up to date. Migrations only add, so a schema that a later release has
//! extended is accepted as it is.

use std::time::Duration;

use refinery::{Migration, Runner};
use tokio_postgres::Client;

use super::{Backend, Database, DbError, dial::Wanted, locks::MIGRATION};
use crate::{
    protocol::explain,
    transport::{Backoff, FailureLog},
};

/// Migrations are quick, so an attempt that takes longer has met a server that hangs.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) struct Schema {
    pub name: &'static str,
    /// Each file's stem and text.
    pub migrations: &'static [(&'static str, &'static str)],
    /// `SET` statements for each connection.
    pub settings: &'static str,
    /// How long to wait for any one statement.
    pub patience: Duration,
}

#[derive(Debug, thiserror::Error)]
enum MigrateError {
    #[error("{0}")]
    Transient(String),
    /// Waiting won't help.
    #[error("{0}")]
    Unusable(String),
}

impl From<tokio_postgres::Error> for MigrateError {
    fn from(error: tokio_postgres::Error) -> Self {
        Self::Transient(DbError::from(error).to_string())
    }
}

impl Database {
    async fn direct(&self) -> Result<Backend, MigrateError> {
        match self.pool.dialer.dial(Wanted::Primary).await {
            Ok(dialled) => Ok(dialled.backend),
            Err(failed) if failed.is_lasting => Err(MigrateError::Unusable(failed.error.message)),
            Err(failed) => Err(MigrateError::Transient(failed.error.message)),
        }
    }

    /// Behind a pooler in transaction mode, two clients share a server, or one gets several.
    async fn check_sessions(&self, client: &Client) -> Result<(), MigrateError> {
        let other = self.direct().await?;
        let mut servers = vec![];
        for client in [client, &other.client, client, &other.client] {
            servers.push(client.query_typed_one("SELECT pg_backend_pid()", &[]).await?.get::<_, i32>(0));
        }
        if servers[0] != servers[1] && servers[..2] == servers[2..] {
            return Ok(());
        }
        Err(MigrateError::Unusable(
            "the database is behind a pooler in transaction mode, and ringway keeps settings, locks and LISTEN on \
             each connection; set pool_mode = session, or connect directly"
                .into(),
        ))
    }

    async fn migrate(&self) -> Result<(), MigrateError> {
        let mut backend = self.direct().await?;
        let client = &mut backend.client;
        self.check_sessions(client).await?;
        let encoding: String = client.query_one("SHOW server_encoding", &[]).await?.get(0);
        if !matches!(&*encoding, "UTF8" | "SQL_ASCII") {
            return Err(MigrateError::Unusable(format!(
                "the database's encoding is {encoding}, which cannot hold every name; create it with ENCODING 'UTF8'"
            )));
        }
        let Schema { name, migrations, .. } = self.pool.schema;
        let migrations: Result<Vec<_>, _> =
            migrations.iter().map(|(name, sql)| Migration::unapplied(name, sql)).collect();
        let migrations = migrations.map_err(|error| MigrateError::Unusable(explain(&error)))?;
        // With nothing to apply this only reads, so a process can start on a database that takes no writes.
        let table = format!("{name}.{name}_migrations");
        let applied = match client.query_one("SELECT to_regclass($1) IS NULL", &[&table]).await?.get(0) {
            true => vec![],
            false => client.query(&format!("SELECT checksum FROM {table}"), &[]).await?,
        };
        if migrations.iter().all(|ours| applied.iter().any(|row| row.get::<_, &str>(0) == ours.checksum().to_string()))
        {
            return Ok(());
        }
        client
            .batch_execute(&format!(
                "SET client_min_messages = warning; SET lock_timeout = '10s'; SELECT \
                 pg_advisory_lock({MIGRATION})"
            ))
            .await?;
        if client.query_opt("SELECT FROM pg_namespace WHERE nspname = $1", &[&name]).await?.is_none() {
            client.batch_execute(&format!("CREATE SCHEMA {name}")).await?;
        }
        client.batch_execute(&format!("SET search_path = {name}")).await?;

        let mut runner = Runner::new(&migrations).set_abort_missing(false).set_grouped(true);
        let report = runner
            .set_migration_table_name(format!("{name}_migrations"))
            .run_async(client)
            .await
            .map_err(|error| MigrateError::Transient(explain(&error)))?;
        for migration in report.applied_migrations() {
            tracing::info!("applied migration {migration}");
        }
        Ok(client.batch_execute("SELECT pg_advisory_unlock_all()").await?)
    }

    /// Starts afresh in a database that was wiped or replaced under a running process.
    pub async fn migrate_if_wiped(&self) -> Result<(), String> {
        let table = format!("{}_migrations", self.pool.schema.name);
        let is_wiped = async { self.connect().await?.one("SELECT to_regclass($1) IS NULL", &[&table]).await };
        // A database that is out of reach has just been waited for, and the caller's next check must not be put off.
        if self.pool.condition.lock().unreachable.is_none() && is_wiped.await.is_ok_and(|row| row.get(0)) {
            tracing::warn!("the database has lost its tables");
            self.close_idle(Duration::ZERO);
            self.migrate_when_up().await?;
        }
        Ok(())
    }

    /// Waits for the database for as long as it takes.
    pub async fn migrate_when_up(&self) -> Result<(), String> {
        let mut backoff = Backoff::default();
        let mut failures = FailureLog::default();
        loop {
            let late = || format!("PostgreSQL at {} did not answer in time", self.pool.dialer.describe_primary());
            let result = tokio::time::timeout(ATTEMPT_TIMEOUT, self.migrate()).await;
            let result = result.unwrap_or_else(|_| Err(MigrateError::Transient(late())));
            self.pool.condition.lock().unreachable = result.as_ref().err().map(ToString::to_string);
            match result {
                Ok(()) => return Ok(()),
                Err(MigrateError::Unusable(why)) => return Err(why),
                Err(MigrateError::Transient(_)) => failures.note("use the database yet", &result),
            }
            backoff.wait().await;
        }
    }
}
