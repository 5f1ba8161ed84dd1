//! One open connection to one address, from its first packet to its first answer.

use std::{
    collections::HashMap,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use tokio::{
    net::{TcpStream, UnixStream},
    sync::Notify,
};
use tokio_postgres::{
    AsyncMessage, Client, Config, Statement,
    config::{SslMode, SslNegotiation},
    error::SqlState,
    tls::MakeTlsConnect,
};
use tokio_util::{either::Either, task::AbortOnDropHandle};

use super::target::{Host, Target};
use crate::protocol::explain;

type Socket = Either<TcpStream, UnixStream>;

/// Why one address gave no connection.
pub(super) struct Refused {
    pub why: String,
    pub state: Option<SqlState>,
    /// The URL has to change first.
    pub is_lasting: bool,
}

impl Refused {
    pub fn because(why: impl ToString) -> Self {
        Self { why: why.to_string(), state: None, is_lasting: false }
    }
}

impl From<tokio_postgres::Error> for Refused {
    fn from(error: tokio_postgres::Error) -> Self {
        let why = error.as_db_error().map_or_else(|| explain(&error), |db| db.message().into());
        Self { state: error.code().cloned(), ..Self::because(why) }
    }
}

/// What the server has said, apart from its answers.
#[derive(Default)]
pub(super) struct Signals {
    /// A commit returned before a synchronous standby had it, so a failover may still lose it.
    pub wait_was_cancelled: AtomicBool,
    /// A notification has come, or the connection has ended.
    pub notified: Notify,
}

pub(crate) struct Backend {
    pub client: Client,
    pub(super) signals: Arc<Signals>,
    statements: Mutex<HashMap<String, Statement>>,
    _reader: AbortOnDropHandle<()>,
}

async fn socket(target: &Target, host: &Host, address: Option<SocketAddr>) -> std::io::Result<Socket> {
    let Some(address) = address else {
        return UnixStream::connect(format!("{}/.s.PGSQL.{}", host.name, host.port)).await.map(Either::Right);
    };
    let stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    let options = socket2::SockRef::from(&stream);
    #[cfg(target_os = "linux")]
    options.set_tcp_user_timeout(Some(target.tcp_user_timeout))?;
    target.keepalive.as_ref().map(|keepalive| options.set_tcp_keepalive(keepalive)).transpose()?;
    Ok(Either::Left(stream))
}

impl Backend {
    /// `address` is `None` for a Unix socket, to which sslmode does not apply.
    pub(super) async fn open(target: &Target, host: &Host, address: Option<SocketAddr>) -> Result<Self, Refused> {
        let (mut config, lacks_password) = target.config_for(host);
        let connect = async || socket(target, host, address).await.map_err(Refused::because);
        let mut failures: Vec<Refused> = vec![];
        for mode in if address.is_some() { target.protection.attempts } else { &[SslMode::Disable] } {
            let is_direct = target.protection.is_direct && address.is_some();
            config.ssl_mode(*mode).ssl_negotiation(if is_direct {
                SslNegotiation::Direct
            } else {
                SslNegotiation::Postgres
            });
            let mut failure = match Self::start(target, host, &config, connect().await?).await {
                Ok(backend) => return Ok(backend),
                Err(failure) => failure,
            };
            if is_direct && failure.state.is_none() {
                config.ssl_negotiation(SslNegotiation::Postgres);
                if Self::start(target, host, &config, connect().await?).await.is_ok() {
                    let why = "it does not take sslnegotiation=direct, which needs PostgreSQL 17; leave that out";
                    return Err(Refused { is_lasting: true, ..Refused::because(why) });
                }
            }
            if let Some(lack) = lacks_password.as_ref().filter(|_| failure.why.contains("password missing")) {
                failure.why = format!("it asks for a password, and {lack}");
            }
            // As in libpq, the other mode is for a failed handshake or a refused login.
            let may_differ = failure.state.as_ref().is_none_or(|state| state.code().starts_with("28"));
            failures.push(failure);
            if !may_differ {
                break;
            }
        }
        let why = itertools::Itertools::dedup(failures.iter().map(|failure| &*failure.why))
            .collect::<Vec<_>>()
            .join(", and then ");
        Err(Refused { state: failures.pop().and_then(|last| last.state), ..Refused::because(why) })
    }

    async fn start(target: &Target, host: &Host, config: &Config, socket: Socket) -> Result<Self, Refused> {
        let tls = MakeTlsConnect::<Socket>::make_tls_connect(&mut target.protection.connector(), &host.name)
            .map_err(Refused::because)?;
        let (client, mut connection) = config.connect_raw(socket, tls).await?;
        let signals = Arc::<Signals>::default();
        let heard = Arc::clone(&signals);
        let reader = tokio::spawn(async move {
            while let Some(Ok(message)) = std::future::poll_fn(|context| connection.poll_message(context)).await {
                match message {
                    // The text depends on the server's language, and the code says only "warning".
                    AsyncMessage::Notice(notice) if notice.routine() == Some("SyncRepWaitForLSN") => {
                        heard.wait_was_cancelled.store(true, Relaxed)
                    }
                    AsyncMessage::Notification(_) => heard.notified.notify_one(),
                    _ => {}
                }
            }
            drop(connection);
            heard.notified.notify_one();
        });
        Ok(Self { client, signals, statements: Mutex::default(), _reader: AbortOnDropHandle::new(reader) })
    }

    pub(super) async fn prepared(&self, sql: &str) -> Result<Statement, tokio_postgres::Error> {
        if let Some(statement) = self.statements.lock().get(sql) {
            return Ok(statement.clone());
        }
        let statement = self.client.prepare(sql).await?;
        self.statements.lock().insert(sql.into(), statement.clone());
        Ok(statement)
    }
}
