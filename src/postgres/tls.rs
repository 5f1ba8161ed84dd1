//! How well a connection to PostgreSQL is protected. Options, variables and files under
//! `~/.postgresql` mean what they do to libpq. Protection that we cannot give is refused by name.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use rustls::{
    ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::WebPkiSupportedAlgorithms,
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::ParsedCertificate,
};
use tokio_postgres::config::SslMode;

use crate::transport::tls::{TlsFiles, provider};

/// Each option that asks for protection which we lack, its variable, and the values that ask for none.
const UNSUPPORTED: [(&str, &str, &[&str]); 8] = [
    ("sslcrl", "PGSSLCRL", &[]),
    ("sslcrldir", "PGSSLCRLDIR", &[]),
    ("sslcertmode", "PGSSLCERTMODE", &["allow"]),
    ("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION", &["TLSv1", "TLSv1.1", "TLSv1.2"]),
    ("gssencmode", "PGGSSENCMODE", &["disable", "prefer"]),
    ("require_auth", "PGREQUIREAUTH", &[]),
    ("requirepeer", "PGREQUIREPEER", &[]),
    // A service file may set any of the others.
    ("service", "PGSERVICE", &[]),
];

pub(super) struct Protection {
    pub mode: SslMode,
    pub client: ClientConfig,
}

/// Takes the options that it reads out of `options`. No error quotes a value, which may be part of a password.
pub(super) fn protection(
    options: &mut BTreeMap<String, String>,
    variable: &dyn Fn(&str) -> Option<String>,
    home: Option<&Path>,
) -> Result<Protection, String> {
    let mut take = |option: &str, name: &str| options.remove(option).or_else(|| variable(name));
    for (option, name, harmless) in UNSUPPORTED {
        if take(option, name).is_some_and(|value| !value.is_empty() && !harmless.contains(&&*value)) {
            return Err(format!("ringway cannot do what {option} (or {name}) asks for, and won't connect without it"));
        }
    }
    let mut file = |option, name| take(option, name).filter(|file| !file.is_empty()).map(PathBuf::from);
    let root = file("sslrootcert", "PGSSLROOTCERT");
    let certificate = file("sslcert", "PGSSLCERT");
    let key = file("sslkey", "PGSSLKEY");
    let trusts_system = root.as_deref() == Some(Path::new("system"));
    let mode = take("sslmode", "PGSSLMODE")
        .or_else(|| variable("PGREQUIRESSL").filter(|flag| flag.starts_with('1')).map(|_| "require".into()))
        .unwrap_or_else(|| if trusts_system { "verify-full" } else { "prefer" }.into());
    let negotiation = match &*mode {
        "disable" => SslMode::Disable,
        "allow" | "prefer" => SslMode::Prefer,
        "require" | "verify-ca" | "verify-full" => SslMode::Require,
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

    // Where TLS is optional, libpq goes on without it if these files don't fit the server.
    let usual = |name: &str| {
        Some(home?.join(".postgresql").join(name)).filter(|file| negotiation == SslMode::Require && file.exists())
    };
    let authority = root.or_else(|| usual("root.crt")).filter(|_| !trusts_system && negotiation != SslMode::Disable);
    if mode.starts_with("verify") && authority.is_none() && !trusts_system {
        return Err(format!(
            "sslmode={mode} needs a root certificate, and there is no ~/.postgresql/root.crt; give sslrootcert=FILE, or \
             sslrootcert=system with verify-full"
        ));
    }
    if let Some(list) = usual("root.crl").filter(|_| authority.is_some() || trusts_system) {
        return Err(format!(
            "ringway cannot check the revocations in {}, and won't connect without that",
            list.display()
        ));
    }
    let identity = match certificate.or_else(|| usual("postgresql.crt")).filter(|_| negotiation != SslMode::Disable) {
        Some(certificate) => {
            Some((certificate, key.or_else(|| usual("postgresql.key")).ok_or("sslcert needs sslkey")?))
        }
        None => None,
    };

    let files = TlsFiles { identity, authority, require_client_certificate: false };
    let mut client = files.client()?;
    if mode != "verify-full" {
        let roots = files.authority.is_some().then(|| files.roots()).transpose()?;
        let algorithms = provider().signature_verification_algorithms;
        client.dangerous().set_certificate_verifier(Arc::new(AnyName { roots, algorithms }));
    }
    Ok(Protection { mode: negotiation, client })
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
