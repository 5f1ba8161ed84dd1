//! Builds rustls settings from PEM files.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, LazyLock},
};

use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
};

#[derive(Clone, Debug, Default)]
pub(crate) struct TlsFiles {
    /// The certificate and its key, shown both as a server and as a client.
    pub identity: Option<(PathBuf, PathBuf)>,
    /// Whom to trust. The default is the system's roots.
    pub authority: Option<PathBuf>,
    pub require_client_certificate: bool,
}

#[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds anywhere with only a C compiler")]
pub(crate) fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    match CertificateDer::pem_file_iter(file).and_then(Iterator::collect::<Result<Vec<_>, _>>) {
        Ok(chain) if chain.is_empty() => Err(format!("{} holds no PEM certificate", file.display())),
        chain => chain.map_err(|error| format!("cannot read the certificates in {}: {error}", file.display())),
    }
}

fn bad_pair(error: rustls::Error) -> String {
    format!("the TLS certificate and key cannot be used: {error}")
}

impl TlsFiles {
    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.identity.iter().flat_map(|(certificate, key)| [certificate, key]).chain(&self.authority)
    }

    pub fn roots(&self) -> Result<Arc<RootCertStore>, String> {
        static SYSTEM: LazyLock<Arc<RootCertStore>> = LazyLock::new(|| {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            Arc::new(roots)
        });
        let Some(file) = &self.authority else { return Ok(Arc::clone(&SYSTEM)) };
        let mut roots = RootCertStore::empty();
        for certificate in certificates(file)? {
            roots.add(certificate).map_err(|error| format!("{} holds a bad certificate: {error}", file.display()))?;
        }
        Ok(Arc::new(roots))
    }

    fn pair(&self) -> Result<Option<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)>, String> {
        let Some((certificate, key)) = &self.identity else { return Ok(None) };
        // The parser's own message may quote the file.
        let secret = PrivateKeyDer::from_pem_file(key)
            .map_err(|_| format!("cannot read a PEM private key from {}", key.display()))?;
        Ok(Some((certificates(certificate)?, secret)))
    }

    pub fn client(&self) -> Result<ClientConfig, String> {
        let builder =
            ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions().map_err(bad_pair)?;
        let builder = builder.with_root_certificates(self.roots()?);
        match self.pair()? {
            Some((chain, key)) => builder.with_client_auth_cert(chain, key).map_err(bad_pair),
            None => Ok(builder.with_no_client_auth()),
        }
    }

    pub fn server(&self) -> Result<Option<ServerConfig>, String> {
        let Some((chain, key)) = self.pair()? else { return Ok(None) };
        let verifier = match self.require_client_certificate {
            true => WebPkiClientVerifier::builder_with_provider(self.roots()?, provider())
                .build()
                .map_err(|error| error.to_string())?,
            false => WebPkiClientVerifier::no_client_auth(),
        };
        let builder =
            ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions().map_err(bad_pair)?;
        builder.with_client_cert_verifier(verifier).with_single_cert(chain, key).map(Some).map_err(bad_pair)
    }
}
