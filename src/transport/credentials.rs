//! A process's tokens and certificates. Each token file is reloaded on its own, as are the
//! certificates, so that a fault in one keeps no revoked token alive. Nothing here can be printed.

use std::{
    path::PathBuf,
    sync::{Arc, OnceLock, Weak},
    time::Duration,
};

use http::HeaderValue;
use rustls::{ClientConfig, ServerConfig};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::{
    guard::Access,
    reload::{Reloading, Source},
    tls::TlsFiles,
};

const RELOAD_EVERY: Duration = Duration::from_secs(1);
const TOKEN_RULE: &str = "a token must be one or more visible ASCII characters, with no space";

#[derive(Clone)]
pub(crate) enum TokenSource {
    Given(String),
    /// One token a line. All are accepted, and the first is sent.
    File(PathBuf),
}

#[derive(Clone, Default)]
pub(crate) struct Sources {
    pub tokens: Vec<(Access, TokenSource)>,
    pub tls: TlsFiles,
}

pub(crate) struct Tokens {
    /// Hashed, so that comparing takes the same time whatever the lengths.
    digests: Vec<[u8; 32]>,
    bearer: HeaderValue,
}

pub(crate) struct Certificates {
    server: Option<Arc<ServerConfig>>,
    /// Built when first needed, because reading the system's roots is slow.
    client: OnceLock<Result<Arc<ClientConfig>, String>>,
}

pub(crate) struct Credentials {
    tokens: Vec<(Access, Reloading<TokenSource>)>,
    tls: Reloading<TlsFiles>,
}

fn is_token(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic())
}

fn tokens_in(text: &str) -> Result<Vec<String>, String> {
    let lines = (1..).zip(text.trim_start_matches('\u{feff}').lines().map(str::trim));
    let checked = lines.filter(|(_, line)| !line.is_empty()).map(|(number, line)| {
        is_token(line).then(|| line.to_owned()).ok_or_else(|| format!("line {number}: {TOKEN_RULE}"))
    });
    let tokens = checked.collect::<Result<Vec<_>, _>>()?;
    if tokens.is_empty() { Err("it holds no token".into()) } else { Ok(tokens) }
}

impl Source for TokenSource {
    type Value = Tokens;
    const NAME: &str = "tokens";

    fn files(&self) -> impl Iterator<Item = &PathBuf> {
        if let Self::File(file) = self { Some(file) } else { None }.into_iter()
    }

    fn read(&self) -> Result<Tokens, String> {
        let tokens = match self {
            Self::Given(token) => vec![is_token(token).then(|| token.clone()).ok_or(TOKEN_RULE)?],
            Self::File(file) => std::fs::read_to_string(file)
                .map_err(|error| error.to_string())
                .and_then(|text| tokens_in(&text))
                .map_err(|why| format!("cannot read the token file {}: {why}", file.display()))?,
        };
        let mut bearer = HeaderValue::try_from(format!("Bearer {}", tokens[0])).map_err(|_| TOKEN_RULE)?;
        bearer.set_sensitive(true);
        Ok(Tokens { digests: tokens.iter().map(|token| Sha256::digest(token).into()).collect(), bearer })
    }
}

impl Source for TlsFiles {
    type Value = Certificates;
    const NAME: &str = "certificates";

    fn files(&self) -> impl Iterator<Item = &PathBuf> {
        self.identity.iter().flat_map(|(certificate, key)| [certificate, key]).chain(&self.authority)
    }

    fn read(&self) -> Result<Certificates, String> {
        let server = self.server()?.map(Arc::new);
        let client =
            if self.authority.is_some() { OnceLock::from(Ok(Arc::new(self.client()?))) } else { OnceLock::new() };
        Ok(Certificates { server, client })
    }
}

async fn keep_fresh(credentials: Weak<Credentials>) {
    while let Some(credentials) = credentials.upgrade() {
        let usable = credentials.tokens.iter().map(|(_, tokens)| tokens.refresh()).chain([credentials.tls.refresh()]);
        #[cfg_attr(not(feature = "cli"), expect(unused_variables, reason = "the library has no metrics"))]
        let unusable = usable.filter(|usable| !usable).count();
        #[cfg(feature = "cli")]
        super::metrics::FAILED_RELOADS.with_label_values(super::metrics::NO_LABELS).set(unusable as f64);
        drop(credentials);
        tokio::time::sleep(RELOAD_EVERY).await;
    }
}

impl Credentials {
    /// Reads the files now, and again whenever they change.
    pub fn load(Sources { tokens, tls }: Sources) -> Result<Arc<Self>, String> {
        let tokens = tokens.into_iter().map(|(access, source)| Ok((access, Reloading::new(source)?)));
        let credentials = Arc::new(Self { tokens: tokens.collect::<Result<_, String>>()?, tls: Reloading::new(tls)? });
        if credentials.tls.has_files() || credentials.tokens.iter().any(|(_, tokens)| tokens.has_files()) {
            tokio::spawn(keep_fresh(Arc::downgrade(&credentials)));
        }
        Ok(credentials)
    }

    pub fn has_tokens(&self) -> bool {
        !self.tokens.is_empty()
    }

    pub fn serves_tls(&self) -> bool {
        self.tls.source.identity.is_some()
    }

    /// Whether the token is enough for `needed`, or `None` if it is not one of ours.
    pub fn grants(&self, token: &[u8], needed: Access) -> Option<bool> {
        let digest = Sha256::digest(token);
        let holds = |tokens: &Tokens| tokens.digests.iter().filter(|known| known.ct_eq(&digest[..]).into()).count() > 0;
        let matching = self.tokens.iter().filter(|(_, tokens)| holds(&tokens.get()));
        matching.map(|(access, _)| *access == needed || *access == Access::Full).max()
    }

    pub fn bearer(&self) -> Option<HeaderValue> {
        self.tokens.iter().find(|(access, _)| *access == Access::Full).map(|(_, tokens)| tokens.get().bearer.clone())
    }

    pub fn server_tls(&self) -> Option<Arc<ServerConfig>> {
        self.tls.get().server.clone()
    }

    pub fn client_tls(&self) -> Result<Arc<ClientConfig>, String> {
        self.tls.get().client.get_or_init(|| self.tls.source.client().map(Arc::new)).clone()
    }
}
