//! How well a connection to PostgreSQL is protected. Options, variables and files under
//! `~/.postgresql` mean what they do to libpq. The files are read again when they change.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use rustls::{
    ClientConfig, SupportedProtocolVersion,
    sign::{CertifiedKey, SingleCertAndKey},
    version::{TLS12, TLS13},
};
use tokio_postgres::config::SslMode;
use tokio_postgres_rustls::MakeRustlsConnect;

use super::{
    certificates::{Verifier, public_key},
    conninfo::Options,
};
use crate::transport::{
    reload::{Reloading, Source},
    tls::{TlsFiles, certificates, provider},
};

const SYSTEM_ROOTS: &str = "/etc/ssl/certs/ca-certificates.crt";

pub(super) struct Protection {
    /// What to try on each address, in turn.
    pub attempts: &'static [SslMode],
    /// TLS starts with no request for it.
    pub is_direct: bool,
    client: Reloading<Settings>,
}

struct Settings {
    files: TlsFiles,
    /// With `sslrootcert=system`, the file whose change shows that the roots have changed.
    system_roots: Option<PathBuf>,
    checks_name: bool,
    sends_name: bool,
    versions: Vec<&'static SupportedProtocolVersion>,
}

impl Source for Settings {
    type Value = ClientConfig;
    const NAME: &str = "the database's certificates";

    fn files(&self) -> impl Iterator<Item = &PathBuf> {
        self.files.files().chain(&self.system_roots)
    }

    fn read(&self) -> Result<ClientConfig, String> {
        let roots = match (&self.files.authority, &self.system_roots) {
            (Some(file), _) => Some((certificates(file)?, file.display().to_string())),
            (None, Some(_)) => Some((rustls_native_certs::load_native_certs().certs, "the system's roots".into())),
            (None, None) => None,
        };
        let builder = ClientConfig::builder_with_provider(provider())
            .with_protocol_versions(&self.versions)
            .map_err(|_| "ssl_min_protocol_version is above ssl_max_protocol_version")?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(Verifier::new(roots, self.checks_name)));
        let mut client = match self.files.pair()? {
            None => builder.with_no_client_auth(),
            // rustls's own check of the pair refuses a certificate of version 1.
            Some((chain, key)) => {
                let key = provider().key_provider.load_private_key(key).map_err(|error| self.files.bad_pair(error))?;
                if key.public_key().as_deref() != public_key(&chain[0]).ok() {
                    return Err(self.files.bad_pair(rustls::InconsistentKeys::KeyMismatch.into()));
                }
                builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(CertifiedKey::new(chain, key))))
            }
        };
        client.enable_sni = self.sends_name;
        client.alpn_protocols = vec![b"postgresql".into()];
        // A resumed session would skip the check against roots that may have changed.
        client.resumption = rustls::client::Resumption::disabled();
        Ok(client)
    }
}

impl Protection {
    pub fn new(options: &Options, home: Option<&Path>) -> Result<Self, String> {
        let get = |name| options.get(name).map(String::as_str);
        let trusts_system = get("sslrootcert") == Some("system");
        let mode = get("sslmode").unwrap_or(if trusts_system { "verify-full" } else { "prefer" });
        let attempts: &[_] = match mode {
            "disable" => &[SslMode::Disable],
            "allow" => &[SslMode::Disable, SslMode::Require],
            "prefer" => &[SslMode::Prefer, SslMode::Disable],
            "require" | "verify-ca" | "verify-full" => &[SslMode::Require],
            _ => {
                return Err(
                    "sslmode (or PGSSLMODE) must be disable, allow, prefer, require, verify-ca or verify-full".into()
                );
            }
        };
        if trusts_system && mode != "verify-full" {
            return Err(format!(
                "sslmode={mode} is too weak for sslrootcert=system, which anyone can get a certificate from; use verify-full"
            ));
        }
        let is_required = attempts == [SslMode::Require];
        let is_direct = get("sslnegotiation") == Some("direct");
        if is_direct && !is_required {
            return Err(format!("sslmode={mode} is too weak for sslnegotiation=direct; use require or verify-full"));
        }

        let usual = |name: &str| Some(home?.join(".postgresql").join(name)).filter(|file| file.exists());
        let file = |option, name| get(option).map(PathBuf::from).or_else(|| usual(name)).filter(|_| mode != "disable");
        let authority = file("sslrootcert", "root.crt").filter(|_| !trusts_system);
        if mode.starts_with("verify") && authority.is_none() && !trusts_system {
            return Err(format!(
                "sslmode={mode} needs a root certificate, and there is no ~/.postgresql/root.crt; give sslrootcert=FILE, or \
                 sslrootcert=system with verify-full"
            ));
        }
        if let Some(list) = usual("root.crl").filter(|_| is_required && (authority.is_some() || trusts_system)) {
            return Err(format!(
                "ringway cannot check the revocations in {}, and won't connect without that",
                list.display()
            ));
        }
        let identity = match file("sslcert", "postgresql.crt").filter(|_| get("sslcertmode") != Some("disable")) {
            Some(certificate) => Some((certificate, file("sslkey", "postgresql.key").ok_or("sslcert needs sslkey")?)),
            None => None,
        };
        let versions = [
            (get("ssl_min_protocol_version") != Some("TLSv1.3")).then_some(&TLS12),
            (get("ssl_max_protocol_version") != Some("TLSv1.2")).then_some(&TLS13),
        ];
        let settings = Settings {
            files: TlsFiles { identity, authority, require_client_certificate: false },
            system_roots: trusts_system
                .then(|| std::env::var_os("SSL_CERT_FILE").unwrap_or(SYSTEM_ROOTS.into()).into()),
            checks_name: mode == "verify-full",
            sends_name: get("sslsni") != Some("0"),
            versions: versions.into_iter().flatten().collect(),
        };
        Ok(Self { attempts, is_direct, client: Reloading::new(settings)? })
    }

    /// Says whether the files are usable as they are now.
    pub fn refresh(&self) -> bool {
        self.client.refresh()
    }

    pub fn connector(&self) -> MakeRustlsConnect {
        self.refresh();
        MakeRustlsConnect::new(ClientConfig::clone(&self.client.get()))
    }
}
