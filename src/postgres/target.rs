//! Reads a database URL as libpq does, TLS options included. No error quotes it: it may hold a password.

use std::time::Duration;

use tokio_postgres::{
    Config,
    config::{Host, SslMode},
};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::{conninfo::Conninfo, tls};

#[derive(Clone)]
pub(crate) struct Target {
    pub config: Config,
    pub tls: MakeRustlsConnect,
}

impl Target {
    pub fn parse(url: &str) -> Result<Self, String> {
        let malformed = || {
            "the database URL is not of the form \
             postgres://USER:PASSWORD@HOST:PORT[,HOST:PORT]/DATABASE[?sslmode=MODE], or has an unknown option"
                .to_owned()
        };
        let variable = |name: &str| std::env::var_os(name).map(|value| value.to_string_lossy().into_owned());
        let mut conninfo = Conninfo::parse(url.trim()).ok_or_else(malformed)?;
        let protection = tls::protection(&mut conninfo.options, &variable, std::env::home_dir().as_deref())?;
        if let Some(binding) = variable("PGCHANNELBINDING") {
            conninfo.options.entry("channel_binding".into()).or_insert(binding);
        }
        let mut config: Config = conninfo
            .join()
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
        if let (None, Some(password)) = (config.get_password(), variable("PGPASSWORD")) {
            config.password(password);
        }
        // As in libpq, sslmode does not apply to a Unix socket.
        let is_local =
            config.get_hostaddrs().is_empty() && config.get_hosts().iter().all(|host| matches!(host, Host::Unix(_)));
        config
            .ssl_mode(if is_local { SslMode::Disable } else { protection.mode })
            .tcp_user_timeout(Duration::from_secs(10))
            .keepalives_idle(Duration::from_secs(5))
            .keepalives_interval(Duration::from_secs(2));
        Ok(Self { config, tls: MakeRustlsConnect::new(protection.client) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_of_libpqs_forms_take_verify_full() {
        for url in [
            "postgres://u:p@a:1,b:2/db?sslmode=verify-full&sslrootcert=system&application_name=x",
            "host=a,b sslmode=verify-full sslrootcert=system application_name=x",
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
