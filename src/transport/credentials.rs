//! A process's tokens and certificates. They are replaced together when their files change, and
//! kept as they were if the new ones are unusable. Nothing here can be printed.

use std::{
    path::PathBuf,
    sync::{Arc, OnceLock},
    time::Duration,
};

use arc_swap::ArcSwap;
use http::HeaderValue;
use rustls::{ClientConfig, ServerConfig};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::{Complaint, guard::Access, tls::TlsFiles};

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

struct Loaded {
    /// Hashed, so that comparing takes the same time whatever the lengths.
    tokens: Vec<(Access, [u8; 32])>,
    bearer: Option<HeaderValue>,
    server: Option<Arc<ServerConfig>>,
    /// Built when first needed, because reading the system's roots is slow.
    client: OnceLock<Result<Arc<ClientConfig>, String>>,
}

pub(crate) struct Credentials {
    sources: Sources,
    loaded: ArcSwap<Loaded>,
}

impl TokenSource {
    fn read(&self) -> Result<Vec<String>, String> {
        let tokens: Vec<String> = match self {
            Self::Given(token) => vec![token.clone()],
            Self::File(file) => {
                let text = std::fs::read_to_string(file)
                    .map_err(|error| format!("cannot read the token file {}: {error}", file.display()))?;
                text.trim_start_matches('\u{feff}')
                    .lines()
                    .map(str::trim)
                    .filter(|line| !line.is_empty())
                    .map(Into::into)
                    .collect()
            }
        };
        let plain = |token: &String| !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic());
        if tokens.is_empty() || !tokens.iter().all(plain) {
            return Err("a token must be one or more visible ASCII characters, with no space; a token file holds one \
                        a line"
                .into());
        }
        Ok(tokens)
    }
}

impl Sources {
    fn load(&self) -> Result<Loaded, String> {
        let mut loaded =
            Loaded { tokens: vec![], bearer: None, server: self.tls.server()?.map(Arc::new), client: OnceLock::new() };
        for (access, source) in &self.tokens {
            for token in source.read()? {
                loaded.tokens.push((*access, Sha256::digest(&token).into()));
                if *access == Access::Full && loaded.bearer.is_none() {
                    loaded.bearer = HeaderValue::try_from(format!("Bearer {token}")).ok();
                }
            }
        }
        loaded.bearer.iter_mut().for_each(|bearer| bearer.set_sensitive(true));
        if self.tls.authority.is_some() {
            loaded.client = OnceLock::from(Ok(Arc::new(self.tls.client()?)));
        }
        Ok(loaded)
    }

    fn contents(&self) -> Vec<Option<Vec<u8>>> {
        let token_files = self
            .tokens
            .iter()
            .filter_map(|(_, source)| if let TokenSource::File(file) = source { Some(file) } else { None });
        token_files.chain(self.tls.paths()).map(|file| std::fs::read(file).ok()).collect()
    }
}

impl Credentials {
    /// Reads the files now, and again whenever they change.
    pub fn load(sources: Sources) -> Result<Arc<Self>, String> {
        let mut seen = sources.contents();
        let credentials = Arc::new(Self { loaded: ArcSwap::from_pointee(sources.load()?), sources });
        if seen.is_empty() {
            return Ok(credentials);
        }
        let watched = Arc::downgrade(&credentials);
        tokio::spawn(async move {
            let mut complaint = Complaint::default();
            loop {
                tokio::time::sleep(Duration::from_secs(1)).await;
                let Some(credentials) = watched.upgrade() else { return };
                let now = credentials.sources.contents();
                if now != seen {
                    let loaded = credentials.sources.load();
                    complaint.note("reload tokens and certificates", &loaded);
                    if let Ok(loaded) = loaded {
                        credentials.loaded.store(Arc::new(loaded));
                        tracing::info!("reloaded tokens and certificates");
                    }
                    seen = now;
                }
            }
        });
        Ok(credentials)
    }

    pub fn has_tokens(&self) -> bool {
        !self.sources.tokens.is_empty()
    }

    pub fn serves_tls(&self) -> bool {
        self.sources.tls.identity.is_some()
    }

    /// Whether the token is enough for `needed`, or `None` if it is not one of ours.
    pub fn grants(&self, token: &[u8], needed: Access) -> Option<bool> {
        let digest = Sha256::digest(token);
        let loaded = self.loaded.load();
        let matching = loaded.tokens.iter().filter(|(_, known)| known.ct_eq(&digest[..]).into());
        matching.map(|(access, _)| *access == needed || *access == Access::Full).max()
    }

    pub fn bearer(&self) -> Option<HeaderValue> {
        self.loaded.load().bearer.clone()
    }

    pub fn server_tls(&self) -> Option<Arc<ServerConfig>> {
        self.loaded.load().server.clone()
    }

    pub fn client_tls(&self) -> Result<Arc<ClientConfig>, String> {
        self.loaded.load().client.get_or_init(|| self.sources.tls.client().map(Arc::new)).clone()
    }
}
