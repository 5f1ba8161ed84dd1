//! A connection, with or without TLS.

use std::time::Duration;

use http::{HeaderValue, Uri};
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};
use tokio_util::either::Either;

use super::{credentials::Credentials, tls::with_advice};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) type Stream = Either<TcpStream, Box<TlsStream<TcpStream>>>;

/// No connection was made, so nothing was sent and the caller may try again.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct DialError(pub String);

/// The server that a URL names.
pub(crate) struct Origin {
    pub url: String,
    pub authority: HeaderValue,
    host: String,
    port: u16,
    tls: bool,
}

impl Origin {
    /// A URL that is not one fails when it is dialled.
    pub fn new(url: &str) -> Self {
        let uri = url.parse::<Uri>().unwrap_or_default();
        let tls = uri.scheme_str() == Some("https");
        Self {
            url: url.to_owned(),
            authority: uri
                .authority()
                .and_then(|authority| authority.as_str().parse().ok())
                .unwrap_or(HeaderValue::from_static("")),
            host: uri.host().unwrap_or_default().trim_matches(['[', ']']).to_owned(),
            port: uri.port_u16().unwrap_or(if tls { 443 } else { 80 }),
            tls,
        }
    }

    pub async fn connect(&self) -> std::io::Result<TcpStream> {
        TcpStream::connect((&*self.host, self.port)).await
    }

    pub async fn dial(&self, credentials: &Credentials) -> Result<Stream, DialError> {
        let connect = async {
            let socket = self.connect().await?;
            socket.set_nodelay(true)?;
            if !self.tls {
                return Ok(Either::Left(socket));
            }
            let name = ServerName::try_from(self.host.clone()).map_err(std::io::Error::other)?;
            let connector = TlsConnector::from(credentials.client_tls().map_err(std::io::Error::other)?);
            Ok(Either::Right(Box::new(connector.connect(name, socket).await?.into())))
        };
        let connected: std::io::Result<_> =
            tokio::time::timeout(CONNECT_TIMEOUT, connect).await.unwrap_or_else(|elapsed| Err(elapsed.into()));
        connected.map_err(|error| {
            DialError(match error.kind() {
                std::io::ErrorKind::InvalidData => with_advice(format!("TLS with {} failed: {error}", self.url)),
                _ => format!("cannot connect to {}: {error}", self.url),
            })
        })
    }
}

pub(crate) async fn accept(socket: std::net::TcpStream, credentials: &Credentials) -> std::io::Result<Stream> {
    let socket = TcpStream::from_std(socket)?;
    socket.set_nodelay(true)?;
    let Some(config) = credentials.server_tls() else { return Ok(Either::Left(socket)) };
    let secured = tokio::time::timeout(HANDSHAKE_TIMEOUT, TlsAcceptor::from(config).accept(socket)).await??;
    Ok(Either::Right(Box::new(secured.into())))
}
