//! Reads a database URL as libpq does, TLS options included. No error quotes it: it may hold a password.

use std::{collections::HashMap, sync::Arc, time::Duration};

use itertools::Itertools;
use rustls::{
    DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::WebPkiSupportedAlgorithms,
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::ParsedCertificate,
};
use tokio_postgres::{Config, config::SslMode};
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::transport::tls::{TlsFiles, provider};

/// tokio-postgres refuses these, or some of their values.
const TLS_OPTIONS: [&str; 4] = ["sslmode", "sslrootcert", "sslcert", "sslkey"];

#[derive(Clone)]
pub(crate) struct Target {
    pub config: Config,
    pub tls: MakeRustlsConnect,
}

fn split_tls_options(url: &str) -> (String, HashMap<&str, String>) {
    let (base, options, separator) = match url.contains("://") {
        true => url.split_once('?').map_or((url, "", "&"), |(base, query)| (base, query, "&")),
        false => ("", url, " "),
    };
    let (tls, rest): (Vec<_>, Vec<_>) = options.split(separator).partition_map(|option| match option.split_once('=') {
        Some((name, value)) if TLS_OPTIONS.contains(&name) => itertools::Either::Left((
            name,
            percent_encoding::percent_decode_str(value.trim_matches('\'')).decode_utf8_lossy().into_owned(),
        )),
        _ => itertools::Either::Right(option),
    });
    let rest = rest.join(separator);
    ([base, &rest].iter().filter(|part| !part.is_empty()).join("?"), tls.into_iter().collect())
}

impl Target {
    pub fn parse(url: &str) -> Result<Self, String> {
        let (url, options) = split_tls_options(url.trim());
        let malformed = || {
            "the database URL is not of the form \
             postgres://USER:PASSWORD@HOST:PORT[,HOST:PORT]/DATABASE[?sslmode=MODE], or has an unknown option"
                .to_owned()
        };
        let mut config: Config = url
            .parse()
            .ok()
            .filter(|config: &Config| !config.get_hosts().is_empty() || !config.get_hostaddrs().is_empty())
            .ok_or_else(malformed)?;
        if config.get_connect_timeout().is_none() {
            config.connect_timeout(Duration::from_secs(2));
        }
        if config.get_application_name().is_none() {
            config.application_name("ringway");
        }
        if let (None, Ok(password)) = (config.get_password(), std::env::var("PGPASSWORD")) {
            config.password(password);
        }
        config
            .tcp_user_timeout(Duration::from_secs(10))
            .keepalives_idle(Duration::from_secs(5))
            .keepalives_interval(Duration::from_secs(2));

        let files = TlsFiles {
            identity: options.get("sslcert").map(Into::into).zip(options.get("sslkey").map(Into::into)),
            authority: options.get("sslrootcert").filter(|file| *file != "system").map(Into::into),
            require_client_certificate: false,
        };
        let mode = options.get("sslmode").map_or("prefer", String::as_str);
        config.ssl_mode(match mode {
            "disable" => SslMode::Disable,
            "allow" | "prefer" => SslMode::Prefer,
            "require" | "verify-ca" | "verify-full" => SslMode::Require,
            _ => return Err("sslmode must be disable, allow, prefer, require, verify-ca or verify-full".into()),
        });
        let mut tls = files.client()?;
        if mode != "verify-full" {
            let roots = (mode == "verify-ca" || files.authority.is_some()).then(|| files.roots()).transpose()?;
            tls.dangerous().set_certificate_verifier(Arc::new(AnyName {
                roots,
                algorithms: provider().signature_verification_algorithms,
            }));
        }
        Ok(Self { config, tls: MakeRustlsConnect::new(tls) })
    }
}

/// libpq's modes below `verify-full`: the name is not checked, and the chain only if there are roots.
#[derive(Debug)]
struct AnyName {
    roots: Option<Arc<RootCertStore>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for AnyName {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if let Some(roots) = &self.roots {
            rustls::client::verify_server_cert_signed_by_trust_anchor(
                &ParsedCertificate::try_from(leaf)?,
                roots,
                chain,
                now,
                self.algorithms.all,
            )?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        rustls::crypto::verify_tls12_signature(message, leaf, signed, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        rustls::crypto::verify_tls13_signature(message, leaf, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_of_libpqs_forms_take_verify_full() {
        for url in [
            "postgres://u:p@a:1,b:2/db?sslmode=verify-full&application_name=x",
            "host=a,b sslmode=verify-full application_name=x",
        ] {
            let config = Target::parse(url).unwrap().config;
            assert_eq!(
                (config.get_ssl_mode(), config.get_hosts().len(), config.get_application_name()),
                (SslMode::Require, 2, Some("x"))
            );
        }
    }

    #[test]
    fn an_error_never_shows_the_password() {
        for url in ["postgres://u:hunter2@h:port/db", "hunter2", "postgres://u:hunter2@h/db?sslmode=hunter2"] {
            assert!(!Target::parse(url).err().unwrap().contains("hunter2"));
        }
    }
}
