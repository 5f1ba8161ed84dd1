//! What went wrong with PostgreSQL, and whether the transaction may have committed.

use tokio_postgres::error::{Severity, SqlState};

use crate::protocol::{ApiError, Code, explain};

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub(crate) struct DbError {
    pub(super) message: String,
    pub(super) state: Option<SqlState>,
    /// The transaction certainly did not commit.
    pub aborted: bool,
}

impl DbError {
    pub(super) fn not_started(message: impl Into<String>) -> Self {
        Self { message: message.into(), state: None, aborted: true }
    }

    pub(super) fn outcome_unknown(message: impl Into<String>) -> Self {
        Self { message: message.into(), state: None, aborted: false }
    }

    pub(super) fn is(&self, state: &SqlState) -> bool {
        self.state.as_ref() == Some(state)
    }

    /// The tables are gone: the database was wiped or replaced.
    pub(super) fn lacks_schema(&self) -> bool {
        [SqlState::UNDEFINED_TABLE, SqlState::UNDEFINED_FUNCTION, SqlState::INVALID_SCHEMA_NAME]
            .iter()
            .any(|state| self.is(state))
    }

    /// A lock that was not free, or a rejection that may concern one row of many. A full disk still takes deletes.
    pub fn may_be_one_row(&self) -> bool {
        [SqlState::LOCK_NOT_AVAILABLE, SqlState::T_R_DEADLOCK_DETECTED, SqlState::DISK_FULL]
            .iter()
            .any(|state| self.is(state))
            || ApiError::from(self.clone()).code == Code::Internal
    }
}

impl From<tokio_postgres::Error> for DbError {
    fn from(error: tokio_postgres::Error) -> Self {
        let Some(db) = error.as_db_error() else {
            return Self::outcome_unknown(format!("PostgreSQL: {}", explain(&error)));
        };
        let cause = if *db.code() == SqlState::DISK_FULL { "its database's disk is full: " } else { "" };
        Self {
            // Only the message: the detail may quote a row.
            message: format!("{cause}PostgreSQL: {}", db.message()),
            state: Some(db.code().clone()),
            // A pooler that has lost its server reports class 08, and cannot know what the server did.
            aborted: db.parsed_severity() == Some(Severity::Error)
                && !db.code().code().starts_with("08")
                && *db.code() != SqlState::T_R_STATEMENT_COMPLETION_UNKNOWN,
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
