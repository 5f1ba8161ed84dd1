//! Pools and migrations. A pool never holds a connection to a standby, and of several hosts it uses
//! only one that takes writes. So after a failover it finds the new primary by itself.

mod connection;
mod conninfo;
pub(crate) mod locks;
mod migrate;
mod target;
mod tls;

use std::time::Duration;

pub(crate) use connection::{Connection, DbError};
use deadpool_postgres::{Hook, HookError, Manager, ManagerConfig, Pool, PoolError, Runtime};
pub(crate) use migrate::Schema;
pub(crate) use target::Target;
use tokio_postgres::config::TargetSessionAttrs;

use crate::transport::metrics::{declare, gauge};

declare! {
    POOL: GaugeVec = gauge(
        "ringway_database_connections", "Connections to PostgreSQL, and requests waiting for one.", &["state"]
    );
}

#[derive(Clone)]
pub(crate) struct Database {
    pool: Pool,
    target: Target,
    schema: &'static Schema,
}

impl Database {
    pub fn new(mut target: Target, schema: &'static Schema, pool_size: usize) -> Self {
        let has_one_host = target.config.get_hosts().len().max(target.config.get_hostaddrs().len()) == 1;
        let takes_read_only = schema.serves_read_only && has_one_host;
        target.config.target_session_attrs(if takes_read_only {
            TargetSessionAttrs::Any
        } else {
            TargetSessionAttrs::ReadWrite
        });
        Self::pooled(target, schema, pool_size, false)
    }

    /// The same database through any host that answers, a standby included.
    pub fn any_host(&self) -> Self {
        let mut target = self.target.clone();
        target.config.target_session_attrs(TargetSessionAttrs::Any);
        Self::pooled(target, self.schema, 2, true)
    }

    /// The same database, through one connection that nothing else uses.
    pub fn reserved(&self) -> Self {
        Self::pooled(self.target.clone(), self.schema, 1, false)
    }

    fn pooled(target: Target, schema: &'static Schema, size: usize, takes_standby: bool) -> Self {
        // Settings go in a statement, because PgBouncer refuses them as start-up options.
        let configure = Hook::async_fn(move |client, _| {
            Box::pin(async move {
                let settings = format!(
                    "SET search_path = {}; SET default_transaction_isolation = 'read committed'; SET jit = off; {}",
                    schema.name, schema.settings
                );
                let configure = async {
                    client.batch_execute(&settings).await?;
                    client.query_typed_one("SELECT pg_is_in_recovery()", &[]).await
                };
                let configured = tokio::time::timeout(Duration::from_secs(5), configure).await;
                let is_standby: bool = configured
                    .map_err(|_| HookError::message("it did not answer"))?
                    .map_err(HookError::Backend)?
                    .get(0);
                if is_standby && !takes_standby { Err(HookError::message("it is a standby")) } else { Ok(()) }
            })
        });
        let pool =
            Pool::builder(Manager::from_config(target.config.clone(), target.tls.clone(), ManagerConfig::default()))
                .max_size(size)
                .runtime(Runtime::Tokio1)
                .wait_timeout(Some(Duration::from_secs(2)))
                .create_timeout(Some(Duration::from_secs(6)))
                .post_create(configure)
                .build()
                .expect("the pool has a runtime");
        Self { pool, target, schema }
    }

    pub async fn connect(&self) -> Result<Connection, DbError> {
        match self.pool.get().await {
            Ok(client) => Ok(Connection::new(client, self.schema.patience)),
            Err(PoolError::Backend(error)) => Err(DbError::unreachable(crate::protocol::explain(&error))),
            Err(PoolError::PostCreateHook(HookError::Message(why))) => Err(DbError::unreachable(why.into())),
            Err(error) => Err(DbError::unreachable(error.to_string())),
        }
    }

    pub async fn begin(&self) -> Result<Connection, DbError> {
        let connection = self.connect().await?;
        connection.begin("BEGIN").await?;
        Ok(connection)
    }

    /// A transaction in which every statement sees the same data.
    pub async fn snapshot(&self) -> Result<Connection, DbError> {
        let connection = self.connect().await?;
        connection.begin("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY").await?;
        Ok(connection)
    }

    /// Calls `heard` once it is listening and for each notification, until the connection fails.
    pub async fn listen(&self, channel: &str, heard: impl Fn()) -> Result<(), DbError> {
        let (client, mut link) = self.target.config.connect(self.target.tls.clone()).await?;
        let hear = async {
            while let Some(message) = std::future::poll_fn(|context| link.poll_message(context)).await {
                message?;
                heard();
            }
            Ok(())
        };
        tokio::try_join!(hear, async { client.batch_execute(&format!("LISTEN {channel}")).await.map(|()| heard()) })?;
        Ok(())
    }

    pub fn update_metrics(&self) {
        let status = self.pool.status();
        for (state, count) in [
            ("idle", status.available),
            ("busy", status.size.saturating_sub(status.available)),
            ("waiting", status.waiting),
            ("limit", status.max_size),
        ] {
            POOL.with_label_values(&[state]).set(count as f64);
        }
    }
}
