//! Checks a server's certificate as libpq does. The web's rules, which rustls applies, refuse those
//! that PostgreSQL's manual makes: self-signed authorities, version 1, and names only in the subject.

use std::net::IpAddr;

use itertools::Itertools;
use rustls::{
    DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::WebPkiSupportedAlgorithms,
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::ParsedCertificate,
};
use x509_parser::{
    oid_registry::OID_PKCS1_SHA1WITHRSA,
    prelude::{ASN1Time, FromDer, GeneralName, ParsedExtension, X509Certificate, X509Version},
};

use crate::transport::tls::provider;

const MAX_INTERMEDIATES: usize = 4;

#[derive(Debug)]
struct Roots {
    certificates: Vec<CertificateDer<'static>>,
    /// Where they came from, for errors.
    origin: String,
}

#[derive(Debug)]
pub(super) struct Verifier {
    /// Without any, the server's certificate is not checked.
    roots: Option<Roots>,
    checks_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

fn parse<'a>(der: &'a CertificateDer<'_>) -> Result<X509Certificate<'a>, Error> {
    Ok(X509Certificate::from_der(der).map_err(|_| rustls::CertificateError::BadEncoding)?.1)
}

/// The whole SubjectPublicKeyInfo.
pub(super) fn public_key<'a>(der: &'a CertificateDer<'_>) -> Result<&'a [u8], Error> {
    Ok(parse(der)?.tbs_certificate.subject_pki.raw)
}

/// Whether it is valid now, for a server, with no limit that this file does not apply.
fn is_usable(certificate: &X509Certificate<'_>, now: ASN1Time) -> bool {
    let is_harmless = |extension: &x509_parser::prelude::X509Extension<'_>| match extension.parsed_extension() {
        ParsedExtension::ExtendedKeyUsage(usage) => usage.server_auth,
        ParsedExtension::BasicConstraints(_)
        | ParsedExtension::KeyUsage(_)
        | ParsedExtension::SubjectAlternativeName(_) => true,
        ParsedExtension::NameConstraints(_) | ParsedExtension::ParseError { .. } => false,
        _ => !extension.critical,
    };
    certificate.validity().is_valid_at(now) && certificate.iter_extensions().all(is_harmless)
}

/// Whether it may sign a certificate that has so many other authorities between it and the server's.
fn is_authority(certificate: &X509Certificate<'_>, below: usize) -> bool {
    let constraints = certificate.basic_constraints().ok().flatten().map(|found| found.value);
    constraints.is_some_and(|it| it.ca && it.path_len_constraint.is_none_or(|most| below <= most as usize))
        && certificate.key_usage().is_ok_and(|usage| usage.is_none_or(|usage| usage.value.key_cert_sign()))
}

fn is_self_issued(certificate: &X509Certificate<'_>) -> bool {
    certificate.subject() == certificate.issuer()
}

/// A root of version 1 has no way to say that it is an authority.
fn may_sign(root: &X509Certificate<'_>, below: usize) -> bool {
    is_authority(root, below) || (root.version() == X509Version::V1 && is_self_issued(root))
}

fn has_signed(issuer: &X509Certificate<'_>, certificate: &X509Certificate<'_>) -> bool {
    issuer.subject() == certificate.issuer()
        && certificate.signature_algorithm.algorithm != OID_PKCS1_SHA1WITHRSA
        && certificate.verify_signature(Some(issuer.public_key())).is_ok()
}

/// The server must send its intermediates in order, as PostgreSQL's manual says.
fn leads_to_root(path: &[X509Certificate<'_>], roots: &[X509Certificate<'_>], now: ASN1Time) -> bool {
    for (below, certificate) in path.iter().enumerate().take(MAX_INTERMEDIATES + 1) {
        if !is_usable(certificate, now) {
            return false;
        }
        let vouches = |root: &X509Certificate<'_>| {
            let is_itself = root.as_raw() == certificate.as_raw() && is_self_issued(root);
            is_itself || (may_sign(root, below) && is_usable(root, now) && has_signed(root, certificate))
        };
        if roots.iter().any(vouches) {
            return true;
        }
        if !path.get(below + 1).is_some_and(|next| is_authority(next, below) && has_signed(next, certificate)) {
            return false;
        }
    }
    false
}

/// The names that a certificate has for a host. Its subject counts only if it has no other name of the host's kind.
fn names(certificate: &X509Certificate<'_>, is_address: bool) -> Vec<String> {
    let alternatives = certificate.subject_alternative_name().ok().flatten();
    let mut has_own_kind = false;
    let mut names = vec![];
    for name in alternatives.iter().flat_map(|found| &found.value.general_names) {
        let address = |bytes: &[u8]| {
            <[u8; 4]>::try_from(bytes).map(IpAddr::from).or(<[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
        };
        match name {
            GeneralName::DNSName(name) => names.push((*name).to_owned()),
            GeneralName::IPAddress(bytes) => names.extend(address(bytes).map(|address| address.to_string())),
            _ => continue,
        }
        has_own_kind |= matches!(name, GeneralName::IPAddress(_)) == is_address;
    }
    let common = certificate.subject().iter_common_name().next().and_then(|name| name.as_str().ok());
    names.extend(common.filter(|_| !has_own_kind).map(Into::into));
    names
}

fn is_named(host: &str, name: &str) -> bool {
    let parents = name.strip_prefix("*.").zip(host.split_once('.').map(|(_, parent)| parent));
    host.eq_ignore_ascii_case(name) || parents.is_some_and(|(wanted, parent)| wanted.eq_ignore_ascii_case(parent))
}

impl Verifier {
    pub fn new(roots: Option<(Vec<CertificateDer<'static>>, String)>, checks_name: bool) -> Self {
        let roots = roots.map(|(certificates, origin)| Roots { certificates, origin });
        Self { roots, checks_name, algorithms: provider().signature_verification_algorithms }
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        host: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Some(roots) = &self.roots else { return Ok(ServerCertVerified::assertion()) };
        let time = ASN1Time::from_timestamp(now.as_secs().cast_signed()).map_err(|_| Error::FailedToGetCurrentTime)?;
        let trusted = roots.certificates.iter().flat_map(parse).collect_vec();
        // rustls takes any root at its word, even one that has expired.
        let anchors = trusted.iter().filter(|root| may_sign(root, 0) && root.validity().is_valid_at(time));
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(anchors.map(|root| root.as_raw().into()));
        let by_the_web = ParsedCertificate::try_from(leaf).and_then(|leaf| {
            rustls::client::verify_server_cert_signed_by_trust_anchor(&leaf, &store, chain, now, self.algorithms.all)?;
            if self.checks_name { rustls::client::verify_server_name(&leaf, host) } else { Ok(()) }
        });
        if by_the_web.is_ok() {
            return Ok(ServerCertVerified::assertion());
        }

        let path: Vec<_> = std::iter::once(leaf).chain(chain).map(parse).try_collect()?;
        if !leads_to_root(&path, &trusted, time) {
            let validity = path[0].validity();
            return Err(Error::General(match validity.is_valid_at(time) {
                true => format!("its certificate has no valid chain to {}", roots.origin),
                false => {
                    format!("its certificate is valid only from {} to {}", validity.not_before, validity.not_after)
                }
            }));
        }
        let names = names(&path[0], matches!(host, ServerName::IpAddress(_)));
        if self.checks_name && !names.iter().any(|name| is_named(&host.to_str(), name)) {
            return Err(Error::General(format!("its certificate is for {names:?}, and not for {}", host.to_str())));
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let leaf = parse(leaf)?;
        let key = &leaf.public_key().subject_public_key.data;
        let schemes = self.algorithms.mapping.iter().filter(|(scheme, _)| *scheme == signed.scheme);
        schemes
            .flat_map(|(_, algorithms)| *algorithms)
            .any(|algorithm| algorithm.verify_signature(key, message, signed.signature()).is_ok())
            .then(HandshakeSignatureValid::assertion)
            .ok_or(rustls::CertificateError::BadSignature.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        rustls::crypto::verify_tls13_signature_with_raw_key(
            message,
            &public_key(leaf)?.into(),
            signed,
            &self.algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
