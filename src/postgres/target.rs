//! What a database URL asks for, as libpq reads it. No error quotes a value: it may hold a password.

use std::{
    net::IpAddr,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use socket2::TcpKeepalive;
use tokio_postgres::{Config, config::ChannelBinding};

use super::{
    conninfo::{self, Options},
    keywords, passfile,
    tls::Protection,
};
use crate::transport::resolve::HostName;

/// Where Debian's and PostgreSQL's own builds keep their sockets.
const SOCKET_DIRECTORIES: [&str; 2] = ["/var/run/postgresql", "/tmp"];
/// Stands for `connect_timeout=0`, so that attempts on a silent host cannot pile up.
const LONGEST_CONNECT: Duration = Duration::from_secs(60);

pub(super) struct Host {
    /// As it was written. Certificates and password files go by this.
    pub name: String,
    pub port: u16,
    /// `None` if `name` is the directory of a Unix socket.
    pub network: Option<Arc<HostName>>,
}

impl std::fmt::Display for Host {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}:{}", self.name.escape_debug(), self.port)
    }
}

pub(crate) struct Target {
    pub(super) hosts: Vec<Host>,
    /// What goes into the start-up message.
    config: Config,
    passfile: Option<PathBuf>,
    pub(super) protection: Protection,
    /// For each address, from its first packet to its first answer.
    pub(super) connect_timeout: Option<Duration>,
    pub(super) keepalive: Option<TcpKeepalive>,
    pub(super) tcp_user_timeout: Duration,
    /// `target_session_attrs=read-write`: a read-only primary is of no use.
    pub(super) needs_writable: bool,
}

fn number(options: &Options, name: &str) -> Result<Option<u32>, String> {
    let parse = |text: &String| text.trim().parse::<i32>().map(|number| number.max(0).cast_unsigned());
    options.get(name).map(parse).transpose().map_err(|_| format!("{name} must be a whole number"))
}

fn hosts(options: &Options) -> Result<Vec<Host>, String> {
    let list = |name| options.get(name).map_or(vec![], |list| list.split(',').collect());
    let [names, addresses, ports] = ["host", "hostaddr", "port"].map(list);
    let count = names.len().max(addresses.len()).max(1);
    if !names.is_empty() && !addresses.is_empty() && names.len() != addresses.len() {
        return Err(format!("there are {} of host, and {} of hostaddr", names.len(), addresses.len()));
    }
    if ports.len() > 1 && ports.len() != count {
        return Err(format!("there are {count} of host, and {} of port", ports.len()));
    }
    let mut hosts = vec![];
    for at in 0..count {
        let port = match ports.get(at).or(ports.first()).map(|port| port.trim()) {
            None | Some("") => 5432,
            Some(port) => port.parse().ok().filter(|port| *port > 0).ok_or("port must be a number from 1 to 65535")?,
        };
        let socket = |directory: &str| Host { name: directory.into(), port, network: None };
        let tcp = |name: &str, dialled| Host { name: name.into(), port, network: Some(HostName::of(dialled)) };
        match [&names, &addresses].map(|list| list.get(at).copied().unwrap_or_default()) {
            ["", ""] => hosts.extend(SOCKET_DIRECTORIES.map(socket)),
            [name, ""] if name.starts_with('/') => hosts.push(socket(name)),
            [name, ""] if name.starts_with('@') => return Err("ringway cannot use an abstract socket as host".into()),
            [name, ""] => hosts.push(tcp(name, name)),
            [_, address] if address.parse::<IpAddr>().is_err() => return Err("hostaddr must be an IP address".into()),
            ["", _] if options.get("sslmode").is_some_and(|mode| mode == "verify-full") => {
                return Err("sslmode=verify-full needs a host to check, besides hostaddr".into());
            }
            [name, address] => hosts.push(tcp(if name.is_empty() { address } else { name }, address)),
        }
    }
    if options.get("load_balance_hosts").is_some_and(|order| order == "random") {
        fastrand::shuffle(&mut hosts);
    }
    Ok(hosts)
}

fn start_up(options: &Options) -> Result<Config, String> {
    let get = |name| options.get(name).map(String::as_str);
    let own_name = || nix::unistd::User::from_uid(nix::unistd::geteuid()).ok().flatten().map(|user| user.name);
    let user = options.get("user").cloned().or_else(own_name).ok_or("the database URL needs a user")?;
    let mut config = Config::new();
    config
        .dbname(get("dbname").unwrap_or(&user))
        .user(&user)
        .application_name(get("application_name").or(get("fallback_application_name")).unwrap_or("ringway"))
        .channel_binding(match get("channel_binding") {
            Some("disable") => ChannelBinding::Disable,
            Some("require") => ChannelBinding::Require,
            _ => ChannelBinding::Prefer,
        });
    if let Some(password) = get("password") {
        config.password(password);
    }
    if let Some(settings) = get("options") {
        config.options(settings);
    }
    Ok(config)
}

/// The defaults are short, where libpq leaves them to the system. 0 still asks for the system's.
fn keepalive(options: &Options) -> Result<Option<TcpKeepalive>, String> {
    let seconds = |count: u32| Duration::from_secs(count.into());
    let mut keepalive = TcpKeepalive::new();
    if let idle @ 1.. = number(options, "keepalives_idle")?.unwrap_or(5) {
        keepalive = keepalive.with_time(seconds(idle));
    }
    if let interval @ 1.. = number(options, "keepalives_interval")?.unwrap_or(2) {
        keepalive = keepalive.with_interval(seconds(interval));
    }
    if let Some(count @ 1..) = number(options, "keepalives_count")? {
        keepalive = keepalive.with_retries(count);
    }
    Ok((number(options, "keepalives")? != Some(0)).then_some(keepalive))
}

impl Target {
    pub fn parse(url: &str) -> Result<Self, String> {
        let variable = |name: &str| std::env::var_os(name).map(|value| value.to_string_lossy().into_owned());
        Self::parse_with(url, &variable, std::env::home_dir().as_deref())
    }

    /// For a server of our own, which the user's variables and files are not meant for.
    pub fn parse_alone(url: &str) -> Result<Self, String> {
        Self::parse_with(url, &|_| None, None)
    }

    fn parse_with(url: &str, variable: &dyn Fn(&str) -> Option<String>, home: Option<&Path>) -> Result<Self, String> {
        let options = keywords::complete(conninfo::parse(url.trim())?, variable)?;
        let connect_timeout = number(&options, "connect_timeout")?
            .map(|seconds| if seconds == 0 { LONGEST_CONNECT } else { Duration::from_secs(seconds.into()) });
        Ok(Self {
            hosts: hosts(&options)?,
            config: start_up(&options)?,
            passfile: options.get("passfile").map(PathBuf::from).or_else(|| Some(home?.join(".pgpass"))),
            protection: Protection::new(&options, home)?,
            connect_timeout,
            keepalive: keepalive(&options)?,
            tcp_user_timeout: Duration::from_millis(number(&options, "tcp_user_timeout")?.unwrap_or(10_000).into()),
            needs_writable: options.get("target_session_attrs").is_some_and(|wanted| wanted == "read-write"),
        })
    }

    /// The start-up for one host, and why it has no password if it has none.
    pub(super) fn config_for(&self, host: &Host) -> (Config, Option<String>) {
        let mut config = self.config.clone();
        let (None, Some(file)) = (config.get_password(), &self.passfile) else { return (config, None) };
        let name = if SOCKET_DIRECTORIES.contains(&&*host.name) { "localhost" } else { &host.name };
        let [database, user] = [self.config.get_dbname(), self.config.get_user()].map(Option::unwrap_or_default);
        let found = passfile::password(file, [name, &host.port.to_string(), database, user]);
        let lack = found.map(|password| _ = config.password(password)).err();
        (config, lack)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hosts_of(url: &str) -> Result<String, String> {
        let variable = |name: &str| (name == "PGPORT").then(|| "9".to_owned());
        let target = Target::parse_with(url, &variable, None)?;
        Ok(target.hosts.iter().map(ToString::to_string).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn hosts_and_ports_pair_up_as_in_libpq() {
        assert_eq!(hosts_of("postgres://u@a/d").unwrap(), "a:9");
        assert_eq!(hosts_of("postgres://u@a,b:2/d").unwrap(), "a:5432 b:2");
        assert_eq!(hosts_of("postgres://u@a:1,b:2/d?port=3").unwrap(), "a:3 b:3");
        assert_eq!(hosts_of("user=u host=a, hostaddr=::1,127.0.0.1").unwrap(), "a:9 127.0.0.1:9");
        assert_eq!(hosts_of("postgres://u@/d").unwrap(), "/var/run/postgresql:9 /tmp:9");
        assert!(hosts_of("host=a,b port=1,2,3").unwrap_err().contains("3 of port"));
    }

    #[test]
    fn an_error_never_shows_the_password() {
        for url in ["postgres://u:hunter2/db", "postgres://u:hunter2@h/db?sslmode=hunter2", "gssencmode=hunter2"] {
            assert!(!hosts_of(url).unwrap_err().contains("hunter2"));
        }
    }
}
