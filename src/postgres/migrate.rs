//! Brings a database's schema up to date. Migrations only add, so a schema that a later release has
//! extended is accepted as it is.

use std::time::Duration;

use refinery::{Migration, Runner};
use tokio_postgres::Client;
use tokio_util::task::AbortOnDropHandle;

use super::{Database, DbError, locks::MIGRATION};
use crate::{
    protocol::explain,
    transport::{Backoff, FailureLog},
};

pub(crate) struct Schema {
    pub name: &'static str,
    /// Each file's stem and text.
    pub migrations: &'static [(&'static str, &'static str)],
    /// `SET` statements for each connection.
    pub settings: &'static str,
    /// How long to wait for any one statement.
    pub patience: Duration,
    /// A primary that has been made read-only is still used, if it is the only host.
    pub serves_read_only: bool,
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
    async fn direct(&self) -> Result<(Client, AbortOnDropHandle<Result<(), tokio_postgres::Error>>), MigrateError> {
        let connect =
            tokio::time::timeout(Duration::from_secs(10), self.target.config.connect(self.target.tls.clone()));
        let (client, link) =
            connect.await.map_err(|_| MigrateError::Transient("PostgreSQL did not answer".into()))??;
        Ok((client, AbortOnDropHandle::new(tokio::spawn(link))))
    }

    /// Behind a pooler in transaction mode, two clients share a server, or one gets several.
    async fn check_sessions(&self, client: &Client) -> Result<(), MigrateError> {
        let (other, _link) = self.direct().await?;
        let mut servers = vec![];
        for client in [client, &other, client, &other] {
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
        let (mut client, _link) = self.direct().await?;
        self.check_sessions(&client).await?;
        let encoding: String = client.query_one("SHOW server_encoding", &[]).await?.get(0);
        if !matches!(&*encoding, "UTF8" | "SQL_ASCII") {
            return Err(MigrateError::Unusable(format!(
                "the database's encoding is {encoding}, which cannot hold every name; create it with ENCODING 'UTF8'"
            )));
        }
        let name = self.schema.name;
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

        let migrations: Result<Vec<_>, _> =
            self.schema.migrations.iter().map(|(name, sql)| Migration::unapplied(name, sql)).collect();
        let mut runner = Runner::new(&migrations.map_err(|error| MigrateError::Unusable(explain(&error)))?)
            .set_abort_missing(false)
            .set_grouped(true);
        let report = runner
            .set_migration_table_name(format!("{name}_migrations"))
            .run_async(&mut client)
            .await
            .map_err(|error| MigrateError::Transient(explain(&error)))?;
        for migration in report.applied_migrations() {
            tracing::info!("applied migration {migration}");
        }
        Ok(client.batch_execute("SELECT pg_advisory_unlock_all()").await?)
    }

    /// Starts afresh in a database that was wiped or replaced under a running process.
    pub async fn migrate_if_wiped(&self) -> Result<(), String> {
        let Ok(db) = self.connect().await else { return Ok(()) };
        let found = db.one("SELECT to_regclass($1) IS NULL", &[&format!("{}_migrations", self.schema.name)]).await;
        if found.is_ok_and(|row| row.get(0)) {
            tracing::warn!("the database has lost its tables");
            self.pool.retain(|_, _| false);
            self.migrate_when_up().await?;
        }
        Ok(())
    }

    /// Waits for the database for as long as it takes.
    pub async fn migrate_when_up(&self) -> Result<(), String> {
        let mut backoff = Backoff::default();
        let mut failures = FailureLog::default();
        loop {
            let result = self.migrate().await;
            match result {
                Ok(()) => return Ok(()),
                Err(MigrateError::Unusable(why)) => return Err(why),
                Err(MigrateError::Transient(_)) => failures.note("use the database yet", &result),
            }
            backoff.wait().await;
        }
    }
}
