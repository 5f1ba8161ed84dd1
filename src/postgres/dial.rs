//! Chooses among a URL's hosts and their addresses. It stays with the server that last worked, so
//! that all connections lead to one database, and an old primary that comes back is left alone.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use itertools::Itertools;
use parking_lot::Mutex;
use tokio_postgres::error::SqlState;

use super::{
    DbError,
    backend::{Backend, Refused},
    target::Target,
};

const TIMEOUT_OF_ONE: Duration = Duration::from_secs(5);
const TIMEOUT_AMONG_SEVERAL: Duration = Duration::from_secs(2);

/// The server's timeline, which rises with each promotion. It is null on a standby.
pub(super) const TIMELINE: &str =
    "CASE WHEN NOT pg_is_in_recovery() THEN ('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::int END";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Wanted {
    Writable,
    /// One that takes writes, or failing that, a primary that has been made read-only.
    Primary,
    /// One that takes writes, and was promoted since this timeline.
    Successor(i32),
    /// A standby will do.
    Any,
}

/// One address of one of the target's hosts.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Server {
    host: usize,
    /// `None` for a Unix socket.
    address: Option<SocketAddr>,
}

pub(super) struct Dialled {
    pub backend: Backend,
    pub server: Server,
    pub is_read_only: bool,
}

pub(super) struct DialError {
    pub error: DbError,
    /// Waiting won't help.
    pub is_lasting: bool,
}

pub(super) struct Dialer {
    pub target: Target,
    primary: Mutex<Option<Server>>,
}

impl Dialer {
    pub fn new(target: Target) -> Arc<Self> {
        Arc::new(Self { target, primary: Mutex::default() })
    }

    pub fn describe(&self, server: Server) -> String {
        self.target.hosts[server.host].to_string()
    }

    pub fn describe_primary(&self) -> String {
        let primary = *self.primary.lock();
        primary.map_or_else(|| self.target.hosts.iter().join(" or "), |server| self.describe(server))
    }

    /// Whether a connection to this server is still one to use.
    pub fn is_current(&self, server: Server, wanted: Wanted) -> bool {
        let network = self.target.hosts[server.host].network.as_ref().zip(server.address);
        (wanted == Wanted::Any || *self.primary.lock() == Some(server))
            && network.is_none_or(|(name, address)| name.leads_to(address, Instant::now()))
    }

    /// It goes on if its caller leaves, so that a slow search still ends at the right server.
    pub async fn dial(self: &Arc<Self>, wanted: Wanted) -> Result<Dialled, DialError> {
        let dialer = Arc::clone(self);
        let lost = |error: tokio::task::JoinError| DialError {
            error: DbError::not_started(error.to_string()),
            is_lasting: false,
        };
        tokio::spawn(async move { dialer.search(wanted).await }).await.map_err(lost)?
    }

    /// Moves to another server that is as wanted, if there is one.
    pub async fn look_for(self: &Arc<Self>, wanted: Wanted) {
        if self.servers(&mut vec![]).await.len() > 1 {
            _ = self.dial(wanted).await;
        }
    }

    async fn servers(&self, failures: &mut Vec<(usize, Refused)>) -> Vec<Server> {
        let resolved = self.target.hosts.iter().map(async |host| match &host.network {
            None => Ok(vec![None]),
            Some(name) => name.resolve(host.port).await.map(|found| found.into_iter().map(Some).collect()),
        });
        let mut servers = vec![];
        for (host, found) in futures_util::future::join_all(resolved.collect_vec()).await.into_iter().enumerate() {
            match found {
                Ok(addresses) => servers.extend(addresses.into_iter().map(|address| Server { host, address })),
                Err(error) => failures.push((host, Refused::because(error))),
            }
        }
        servers
    }

    async fn search(&self, wanted: Wanted) -> Result<Dialled, DialError> {
        let wanted = if wanted == Wanted::Primary && self.target.needs_writable { Wanted::Writable } else { wanted };
        let mut failures = vec![];
        let mut servers = self.servers(&mut failures).await;
        let known = *self.primary.lock();
        servers.sort_by_key(|server| Some(*server) != known);
        let usual = if servers.len() > 1 { TIMEOUT_AMONG_SEVERAL } else { TIMEOUT_OF_ONE };
        let timeout = self.target.connect_timeout.unwrap_or(usual);

        let mut found = None;
        for server in servers {
            let is_known = Some(server) == known;
            let attempt = tokio::time::timeout(timeout, self.open(server, wanted)).await;
            match attempt.unwrap_or_else(|_| Err(Refused::because(format!("it did not answer within {timeout:?}")))) {
                Ok(dialled) if dialled.is_read_only && wanted == Wanted::Primary && !is_known => {
                    _ = found.get_or_insert(dialled)
                }
                Ok(dialled) => {
                    found = Some(dialled);
                    break;
                }
                Err(refused) => {
                    // A primary that is only crowded must not be left for another.
                    let is_crowded = is_known && refused.state == Some(SqlState::TOO_MANY_CONNECTIONS);
                    failures.push((server.host, refused));
                    if is_crowded {
                        break;
                    }
                }
            }
        }
        let Some(dialled) = found else { return Err(self.explain(failures)) };
        let mut primary = self.primary.lock();
        if wanted == Wanted::Any || *primary == Some(dialled.server) {
            return Ok(dialled);
        }
        // Another search has found a newer answer meanwhile, and this one must not undo it.
        if *primary != known {
            return Err(DialError {
                error: DbError::not_started("the database has just moved to another host"),
                is_lasting: false,
            });
        }
        if primary.replace(dialled.server).is_some() {
            tracing::warn!("the database is now at {}", self.describe(dialled.server));
        }
        Ok(dialled)
    }

    async fn open(&self, server: Server, wanted: Wanted) -> Result<Dialled, Refused> {
        let backend = Backend::open(&self.target, &self.target.hosts[server.host], server.address).await?;
        let sql = format!("SELECT {TIMELINE}, current_setting('transaction_read_only') = 'on'");
        let row = backend.client.query_typed_one(&sql, &[]).await?;
        match (row.get::<_, Option<i32>>(0), row.get(1), wanted) {
            (None, _, wanted) if wanted != Wanted::Any => Err(Refused::because("it is a standby")),
            (_, true, Wanted::Writable | Wanted::Successor(_)) => Err(Refused::because("it is read-only")),
            (Some(own), _, Wanted::Successor(old)) if own <= old => Err(Refused::because("it was not promoted")),
            (_, is_read_only, _) => Ok(Dialled { backend, server, is_read_only }),
        }
    }

    fn explain(&self, failures: Vec<(usize, Refused)>) -> DialError {
        let each = failures.iter().map(|(host, refused)| format!("at {}: {}", self.target.hosts[*host], refused.why));
        let crowded = Some(SqlState::TOO_MANY_CONNECTIONS);
        let error = DbError {
            state: crowded.clone().filter(|_| failures.iter().any(|(_, refused)| refused.state == crowded)),
            ..DbError::not_started(format!("cannot reach PostgreSQL {}", each.dedup().join("; or ")))
        };
        DialError { error, is_lasting: failures.iter().any(|(_, refused)| refused.is_lasting) }
    }
}
