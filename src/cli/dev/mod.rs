//! A cluster of real processes on this machine. All that it stores is in one directory.

mod children;
mod postgres;

use std::{
    fs,
    io::Write,
    net::{Ipv4Addr, TcpListener},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context, Error, Result, bail, ensure};
use http::Method;
use tokio::signal::unix::{SignalKind, signal};

use self::{
    children::Children,
    postgres::{Installation, tethered},
};
use super::{
    operation,
    output::{self, line, note},
    session::{Common, Session},
};
use crate::{
    postgres::{Target, connect_once},
    protocol::{
        operation::{Operation, OperationState},
        ring::RingList,
    },
    transport::endpoints::Call,
};

const HOST: Ipv4Addr = Ipv4Addr::LOCALHOST;
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Where to keep the data, logs and topology
    #[arg(long, default_value = "ringway-dev")]
    dir: PathBuf,
    /// Shards in the first topology
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..=32))]
    shards: u16,
    /// Shards that run outside the ring, ready to be added
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(..=32))]
    spares: u16,
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = clap::value_parser!(u16).range(1..=32))]
    proxies: u16,
    /// Make the databases on this server, and start no PostgreSQL
    #[arg(long, value_name = "URL")]
    database_url: Option<String>,
    /// Control's port. Proxies take those from one above it, and shards those from 101 above
    #[arg(long, default_value_t = 7000, value_parser = clap::value_parser!(u16).range(1..=65_000))]
    port: u16,
    /// The directory of initdb and postgres [default: found on PATH or in the usual places]
    #[arg(long, value_name = "DIR")]
    pg_bin: Option<PathBuf>,
}

fn shard_name(number: u16) -> String {
    if number < 26 { char::from(b'a' + number as u8).into() } else { format!("s{number}") }
}

async fn until<T>(children: &mut Children, what: &str, mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let since = Instant::now();
    loop {
        children.check()?;
        match attempt().await {
            Err(_) if since.elapsed() < PATIENCE => tokio::time::sleep(Duration::from_millis(50)).await,
            result => return result.with_context(|| format!("{what} did not start")),
        }
    }
}

/// Starts a private PostgreSQL, and gives its URL.
fn start_postgres(dir: &Path, bin: Option<PathBuf>, children: &mut Children) -> Result<String> {
    let installation = Installation::find(bin)?;
    let home = dir.join("postgres");
    let home = home.canonicalize().unwrap_or(home);
    if !installation.make_dir(&home)? {
        let elsewhere = tempfile::Builder::new().prefix("ringway-dev-").tempdir_in("/var/tmp")?.keep();
        note(format_args!(
            "PostgreSQL won't run as root, and its own user cannot get into {}, so its files are in {}",
            dir.display(),
            elsewhere.display()
        ));
        fs::remove_dir(&home)
            .with_context(|| format!("PostgreSQL's user can no longer get into {}", home.display()))?;
        std::os::unix::fs::symlink(&elsewhere, &home)?;
        installation.make_dir(&elsewhere)?;
    }
    let home = home.canonicalize()?;
    let (data, draft, secret) = (home.join("data"), home.join("data.new"), home.join("password"));
    if !data.exists() {
        _ = fs::remove_dir_all(&draft);
        fs::OpenOptions::new()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(&secret)?
            .write_all(uuid::Uuid::new_v4().to_string().as_bytes())?;
        installation.give(&secret)?;
        let options = ["-U", "ringway", "-A", "scram-sha-256", "-E", "UTF8", "--no-locale", "--pwfile"].map(Path::new);
        installation.run("initdb", options.into_iter().chain([&*secret, &*draft]))?;
        fs::rename(&draft, &data)?;
    }
    let port = TcpListener::bind((HOST, 0))?.local_addr()?.port();
    let mut server = installation.server(&data, &HOST.to_string(), port);
    server.args(["-c", "max_connections=1000"]);
    children.start("postgres", 0, server)?;
    Ok(format!("postgres://ringway:{}@{HOST}:{port}/postgres?sslmode=disable", fs::read_to_string(secret)?.trim()))
}

async fn create_databases(url: &str, names: &[String], children: &mut Children, is_ours: bool) -> Result<()> {
    let parse = if is_ours { Target::parse_alone } else { Target::parse };
    let connect = async || Ok(connect_once(parse(url).map_err(Error::msg)?).await?);
    let backend = if is_ours {
        until(children, "PostgreSQL", connect).await
    } else {
        connect().await.context("cannot use --database-url")
    }?;
    let client = &backend.client;
    for name in names {
        if client.query_opt("SELECT FROM pg_database WHERE datname = $1", &[name]).await?.is_none() {
            client
                .batch_execute(&format!("CREATE DATABASE {name} TEMPLATE template0 ENCODING 'UTF8'"))
                .await
                .with_context(|| format!("cannot create the database {name}"))?;
        }
    }
    Ok(())
}

/// The user's PG variables are meant for their own server, so they are kept only with `--database-url`.
fn role(role: &str, port: u16, database: Option<(&str, &str)>, keeps_pg_variables: bool) -> Result<Command> {
    let mut command = tethered(std::env::current_exe()?, "TERM");
    for (name, _) in std::env::vars_os() {
        let text = name.to_string_lossy();
        if (text.starts_with("RINGWAY_") && !text.starts_with("RINGWAY_LOG_"))
            || (text.starts_with("PG") && !keeps_pg_variables)
        {
            command.env_remove(name);
        }
    }
    command.args([role, "--listen", &format!("{HOST}:{port}"), "--drain-delay", "0s"]);
    if let Some((url, name)) = database {
        let joint = if !url.contains("://") {
            ' '
        } else if url.contains('?') {
            '&'
        } else {
            '?'
        };
        command.env("RINGWAY_DATABASE_URL", format!("{url}{joint}dbname={name}"));
    }
    Ok(command)
}

impl Arguments {
    fn shard_port(&self, number: u16) -> u16 {
        self.port + 101 + number
    }

    fn topology(&self, shards: u16) -> String {
        let pnode = |number| {
            format!(
                r#"    {{ "name": "{}", "url": "http://{HOST}:{}", "weight": 1 }}"#,
                shard_name(number),
                self.shard_port(number)
            )
        };
        format!("{{\n  \"pnodes\": [\n{}\n  ]\n}}\n", (0..shards).map(pnode).collect::<Vec<_>>().join(",\n"))
    }

    async fn start(&self, dir: &Path, common: &Common, children: &mut Children) -> Result<()> {
        // Every shard that has ever run here starts again, since the ring may have grown onto it.
        let earlier = (0..64)
            .take_while(|number| dir.join(format!("logs/shard-{}.log", shard_name(*number))).exists())
            .count() as u16;
        let shards = earlier.max(self.shards + self.spares);
        let ports: Vec<_> =
            (self.port..=self.port + self.proxies).chain((0..shards).map(|number| self.shard_port(number))).collect();
        for port in &ports {
            TcpListener::bind((HOST, *port)).with_context(|| {
                format!("port {port} is taken; stop what has it, or choose other ports with --port")
            })?;
        }
        let url = self.database_url.clone().map_or_else(|| start_postgres(dir, self.pg_bin.clone(), children), Ok)?;
        let databases: Vec<_> =
            (0..shards).map(shard_name).chain(["control".into()]).map(|name| format!("ringway_dev_{name}")).collect();
        create_databases(&url, &databases, children, self.database_url.is_none()).await?;

        let control_url = format!("http://{HOST}:{}", self.port);
        let mut control = role("control", self.port, Some((&url, "ringway_dev_control")), self.database_url.is_some())?;
        control.arg("--export-dir").arg(dir.join("exports"));
        children.start("control", 1, control)?;
        for (number, database) in (0..shards).zip(&databases) {
            children.start(
                &format!("shard-{}", shard_name(number)),
                1,
                role("shard", self.shard_port(number), Some((&url, database)), self.database_url.is_some())?,
            )?;
        }
        let session =
            Session::open(&Common { control: vec![control_url.clone()], json: false, ..common.clone() }).await?;
        let ready = async |children: &mut Children, port: u16| {
            let process = session.clients.at(&[format!("http://{HOST}:{port}")]);
            until(children, &format!("the process on port {port}"), async || {
                Ok(process.send(&Call::get("/ready")).await?)
            })
            .await
        };
        for port in ports.iter().filter(|port| **port == self.port || **port > self.port + self.proxies) {
            ready(children, *port).await?;
        }

        self.make_ring(&session, dir, shards).await?;
        for number in 1..=self.proxies {
            let mut proxy = role("proxy", self.port + number, None, false)?;
            proxy
                .args(["--control", &control_url, "--ring", &common.ring, "--cache-dir"])
                .arg(dir.join(format!("proxy-{number}")));
            children.start(&format!("proxy-{number}"), 2, proxy)?;
        }
        for number in 1..=self.proxies {
            ready(children, self.port + number).await?;
        }
        self.print_advice(shards, &common.ring)
    }

    async fn make_ring(&self, session: &Session, dir: &Path, shards: u16) -> Result<()> {
        fs::write(dir.join("grown.json"), self.topology(shards))?;
        let file = dir.join("topology.json");
        let rings = session.call::<RingList>(Call::get("/v1/rings")).await?.rings;
        if let Some(ring) = rings.iter().find(|ring| ring.name == session.control.ring) {
            let first_port = format!(":{}", self.shard_port(0));
            ensure!(
                ring.pnodes
                    .iter()
                    .all(|pnode| pnode.name != "a" || pnode.url.list().iter().any(|url| url.ends_with(&first_port))),
                "{} was made with another --port",
                dir.display()
            );
            return Ok(());
        }
        fs::write(&file, self.topology(self.shards))?;
        let call = Call::new(Method::PUT, session.path("/topology")).body(self.topology(self.shards).into());
        let started: Operation = session.call(operation::signed(call, Some(&"ringway dev".into()))).await?;
        let ended = operation::settled(session, started.id).await?;
        ensure!(ended.state == OperationState::Done, "cannot make the ring: {}", ended.detail);
        Ok(())
    }

    fn print_advice(&self, shards: u16, ring: &str) -> Result<()> {
        let dir = self.dir.display();
        let control = format!("http://{HOST}:{}", self.port);
        let proxy = format!("http://{HOST}:{}", self.port + 1);
        let program = std::env::args().next().unwrap_or_default();
        let flags = [
            (self.port != 7000).then(|| format!(" --control {control}")),
            (ring != crate::protocol::topology::DEFAULT_RING).then(|| format!(" --ring {ring}")),
        ]
        .into_iter()
        .flatten()
        .collect::<String>();
        let advice = format!(
            "ringway is ready. The console is at {control}/ and the logs are in {dir}/logs.\n\nStore an object, and \
             read it back:\n  curl -X PUT {proxy}/alice/buckets/photos/objects/beach.jpg -d '{{\"size\": 1234}}'\n  \
             curl {proxy}/alice/buckets/photos/objects/beach.jpg\n  curl {proxy}/alice/buckets/photos/objects\n\nEdit \
             {dir}/topology.json and apply it, or grow onto all {shards} running shards:\n  {program} apply \
             {dir}/grown.json{flags}\n  {program} status{flags}\n\nCtrl-C stops everything, and keeps the data."
        );
        advice.lines().try_for_each(line)
    }
}

pub(super) async fn run(arguments: Arguments, common: &Common) -> Result<()> {
    let mut signals = [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()]
        .into_iter()
        .map(signal)
        .collect::<Result<Vec<_>, _>>()?;
    fs::create_dir_all(&arguments.dir).with_context(|| format!("cannot make {}", arguments.dir.display()))?;
    let dir = arguments.dir.canonicalize()?;
    let lock = fs::File::create(dir.join("lock"))?;
    if lock.try_lock().is_err() {
        bail!("another `ringway dev` is using {}", dir.display());
    }
    let mut children = Children::new(dir.join("logs"))?;
    let serve = async {
        arguments.start(&dir, common, &mut children).await?;
        loop {
            tokio::time::sleep(Duration::from_millis(500)).await;
            children.check().unwrap_or_else(output::note);
        }
    };
    let signalled = futures_util::future::select_all(signals.iter_mut().map(|signal| Box::pin(signal.recv())));
    let result = tokio::select! { failed = serve => failed, _ = signalled => Ok(()) };
    children.stop().await;
    result
}
