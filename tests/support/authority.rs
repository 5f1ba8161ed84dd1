//! Certificates, and a PostgreSQL that shows one.

use std::fs;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use super::{Cluster, Postgres};

pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    pub file: String,
}

impl Authority {
    pub fn new(cluster: &Cluster, file: &str) -> Self {
        let mut parameters = CertificateParams::default();
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        parameters.distinguished_name.push(DnType::CommonName, "test authority");
        let issuer = CertifiedIssuer::self_signed(parameters, KeyPair::generate().unwrap()).unwrap();
        Self { file: cluster.file(file, issuer.pem()), issuer }
    }

    /// One file with a certificate for `host` and its key.
    pub fn issue(&self, cluster: &Cluster, file: &str, host: &str) -> String {
        let key = KeyPair::generate().unwrap();
        let mut parameters = CertificateParams::new([host.into()]).unwrap();
        // Before version 15, psql looks for an address only here.
        parameters.distinguished_name.push(DnType::CommonName, host);
        let certificate = parameters.signed_by(&key, &self.issuer).unwrap();
        fs::rename(cluster.file("draft.pem", certificate.pem() + &key.serialize_pem()), cluster.dir().join(file))
            .unwrap();
        cluster.dir().join(file).to_str().unwrap().into()
    }
}

pub fn require_tls_of_postgres(cluster: &mut Cluster, authority: &Authority) {
    let pem = authority.issue(cluster, "postgres.pem", &cluster.host);
    restart_postgres_with(cluster, &pem);
}

/// `pem` has the certificates and the key. Only the database `postgres` is open to plain text.
pub fn restart_postgres_with(cluster: &mut Cluster, pem: &str) {
    fs::set_permissions(pem, std::os::unix::fs::PermissionsExt::from_mode(0o600)).unwrap();
    Postgres::give(pem.as_ref());
    let server = &mut cluster.servers[0];
    server.process.arguments.extend(
        ["ssl=on".into(), format!("ssl_cert_file={pem}"), format!("ssl_key_file={pem}")]
            .into_iter()
            .flat_map(|setting| ["-c".into(), setting]),
    );
    fs::write(
        server.data.join("pg_hba.conf"),
        "host postgres all 127.0.0.0/8 trust\nhostssl all all 127.0.0.0/8 trust\n",
    )
    .unwrap();
    server.crash();
    server.start();
}
