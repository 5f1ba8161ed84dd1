//! One pooled connection. Every call has a time limit, and a connection goes back to its pool only
//! if it is known to be idle, outside a transaction and on a server that takes writes.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use deadpool_postgres::Object;
use tokio_postgres::{
    Row,
    binary_copy::BinaryCopyInWriter,
    error::{Severity, SqlState},
    types::{ToSql, Type},
};

use crate::protocol::{ApiError, Code, explain};

type Parameters<'a> = &'a [&'a (dyn ToSql + Sync)];

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub(crate) struct DbError {
    message: String,
    state: Option<SqlState>,
    /// The transaction certainly did not commit.
    pub aborted: bool,
}

impl DbError {
    pub(super) fn unreachable(why: String) -> Self {
        Self { message: format!("cannot reach PostgreSQL: {why}"), state: None, aborted: true }
    }

    /// The tables are gone: the database was wiped or replaced.
    fn lacks_schema(&self) -> bool {
        [SqlState::UNDEFINED_TABLE, SqlState::UNDEFINED_FUNCTION, SqlState::INVALID_SCHEMA_NAME]
            .iter()
            .any(|state| self.state.as_ref() == Some(state))
    }

    /// A lock that was not free, or a rejection that may concern one row of many.
    pub fn may_be_one_row(&self) -> bool {
        [SqlState::LOCK_NOT_AVAILABLE, SqlState::T_R_DEADLOCK_DETECTED]
            .iter()
            .any(|state| self.state.as_ref() == Some(state))
            || ApiError::from(self.clone()).code == Code::Internal
    }
}

impl From<tokio_postgres::Error> for DbError {
    fn from(error: tokio_postgres::Error) -> Self {
        match error.as_db_error() {
            // Only the message: the detail may quote a row.
            Some(db) => Self {
                message: format!("PostgreSQL: {}", db.message()),
                state: Some(db.code().clone()),
                // A pooler that has lost its server reports class 08, and cannot know what the server did.
                aborted: db.parsed_severity() == Some(Severity::Error)
                    && !db.code().code().starts_with("08")
                    && *db.code() != SqlState::T_R_STATEMENT_COMPLETION_UNKNOWN,
            },
            None => Self { message: format!("PostgreSQL: {}", explain(&error)), state: None, aborted: false },
        }
    }
}

impl From<DbError> for ApiError {
    fn from(error: DbError) -> Self {
        let code = match error.state.as_ref().map(SqlState::code) {
            Some("53100") => Code::DiskFull,
            Some(state)
                if !error.lacks_schema()
                    && !["08", "25", "40", "53", "55", "57", "58"].iter().any(|class| state.starts_with(class)) =>
            {
                Code::Internal
            }
            _ => Code::Unavailable,
        };
        code.because(error.message)
    }
}

pub(crate) struct Connection {
    client: Option<Object>,
    patience: Duration,
    in_transaction: AtomicBool,
    /// Set for the length of each call, and left set by one that is dropped or goes wrong.
    spoiled: AtomicBool,
}

impl Connection {
    pub(super) fn new(client: Object, patience: Duration) -> Self {
        Self { client: Some(client), patience, in_transaction: false.into(), spoiled: false.into() }
    }

    fn client(&self) -> &Object {
        self.client.as_ref().expect("only drop takes the client")
    }

    async fn call<T>(&self, call: impl Future<Output = Result<T, tokio_postgres::Error>>) -> Result<T, DbError> {
        let was_spoiled = self.spoiled.swap(true, Relaxed);
        let late = |_| DbError { message: "PostgreSQL did not answer in time".into(), state: None, aborted: false };
        let result = tokio::time::timeout(self.patience, call).await.map_err(late)?.map_err(DbError::from);
        let spoils = |error: &DbError| {
            !error.aborted || error.state == Some(SqlState::READ_ONLY_SQL_TRANSACTION) || error.lacks_schema()
        };
        self.spoiled.store(was_spoiled || result.as_ref().is_err_and(spoils), Relaxed);
        result
    }

    pub async fn query(&self, sql: &str, parameters: Parameters<'_>) -> Result<Vec<Row>, DbError> {
        self.call(async { self.client().query(&self.client().prepare_cached(sql).await?, parameters).await }).await
    }

    pub async fn first(&self, sql: &str, parameters: Parameters<'_>) -> Result<Option<Row>, DbError> {
        Ok(self.query(sql, parameters).await?.into_iter().next())
    }

    pub async fn one(&self, sql: &str, parameters: Parameters<'_>) -> Result<Row, DbError> {
        self.call(async { self.client().query_one(&self.client().prepare_cached(sql).await?, parameters).await }).await
    }

    pub async fn execute(&self, sql: &str, parameters: Parameters<'_>) -> Result<u64, DbError> {
        self.call(async { self.client().execute(&self.client().prepare_cached(sql).await?, parameters).await }).await
    }

    /// Statements with no parameters.
    pub async fn script(&self, sql: &str) -> Result<(), DbError> {
        self.call(self.client().batch_execute(sql)).await
    }

    pub async fn copy_in<'a, const N: usize>(
        &self,
        sql: &str,
        types: &[Type; N],
        rows: impl Iterator<Item = [&'a (dyn ToSql + Sync); N]>,
    ) -> Result<u64, DbError> {
        self.call(async {
            let sink = self.client().copy_in(&self.client().prepare_cached(sql).await?).await?;
            let mut writer = std::pin::pin!(BinaryCopyInWriter::new(sink, types));
            for row in rows {
                writer.as_mut().write(&row).await?;
            }
            writer.finish().await
        })
        .await
    }

    pub(super) async fn begin(&self, sql: &str) -> Result<(), DbError> {
        self.in_transaction.store(true, Relaxed);
        self.script(sql).await.map_err(|error| DbError { aborted: true, ..error })
    }

    pub async fn commit(self) -> Result<(), ApiError> {
        match self.script("COMMIT").await {
            Err(error) if !error.aborted => {
                Err(Code::OutcomeUnknown.because(format!("the change may or may not have been made: {error}")))
            }
            result => {
                self.in_transaction.store(false, Relaxed);
                Ok(result?)
            }
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let Some(client) = self.client.take() else { return };
        if *self.spoiled.get_mut() {
            drop(Object::take(client));
        } else if let (true, Ok(runtime)) = (*self.in_transaction.get_mut(), tokio::runtime::Handle::try_current()) {
            let abandoned = Self {
                client: Some(client),
                patience: self.patience,
                in_transaction: false.into(),
                spoiled: true.into(),
            };
            runtime.spawn(async move {
                let clean = abandoned.script("ROLLBACK").await.is_ok();
                abandoned.spoiled.store(!clean, Relaxed);
            });
        }
    }
}
