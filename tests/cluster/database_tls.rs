//! One table of connection strings, given to both psql and ringway. They must agree on each.

use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Outcome {
    Refused,
    Plain,
    Encrypted,
}

use Outcome::*;

fn with_only(mut command: Command, variables: &[(String, String)]) -> Command {
    std::env::vars().filter(|(name, _)| name.starts_with("PG")).for_each(|(name, _)| _ = command.env_remove(name));
    command.envs(variables.iter().cloned());
    command
}

fn psql(url: &str, variables: &[(String, String)]) -> Outcome {
    let mut command = with_only(Command::new(Postgres::bin("psql")), variables);
    let ran =
        Ran::of(command.args(["-XAtw", "-c", "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()", url]), b"");
    match ran.out.trim() {
        "t" => Encrypted,
        "f" => Plain,
        _ => Refused,
    }
}

fn ringway(cluster: &Cluster, server: &Postgres, url: &str, variables: &[(String, String)]) -> (Outcome, String) {
    let (name, variables, address) = (format!("case-{}", fastrand::u64(..)), variables.to_vec(), cluster.address(7300));
    let mut shard =
        Process::new(cluster.dir(), &name, &address, move || with_only(tethered(&*RINGWAY, "KILL"), &variables));
    shard.arguments = ["shard", "--listen", &address, "--database-url", url].map(Into::into).into();
    shard.spawn();
    let is_refused = || ["ringway: ", "cannot use the database yet"].iter().any(|sign| shard.log().contains(sign));
    until("the shard has connected or been refused", || is_refused() || shard.http.get("/ready").status == 200);
    let sessions = |test| {
        server.count(
            "postgres",
            &format!("pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE application_name = 'ringway' AND {test}"),
        )
    };
    let outcome = if is_refused() {
        Refused
    } else if sessions("NOT ssl") > 0 {
        Plain
    } else {
        Encrypted
    };
    shard.kill();
    until("its sessions have ended", || sessions("true") == 0);
    (outcome, shard.log())
}

#[test]
fn a_connection_is_never_less_protected_than_psql_would_make_it() {
    let mut cluster = Cluster::bare(Options { separate_servers: true, ..Options::default() });
    ["secure", "bare"].iter().for_each(|database| _ = cluster.create_database(database));
    let (authority, stranger) = (Authority::new(&cluster, "ca.pem"), Authority::new(&cluster, "stranger.pem"));
    require_tls_of_postgres(&mut cluster, &authority);
    let home = |name: &str, root: Option<&str>| {
        let dir = cluster.dir().join(name);
        fs::create_dir_all(dir.join(".postgresql")).unwrap();
        fs::set_permissions(&dir, fs::Permissions::from_mode(0o755)).unwrap();
        root.into_iter().for_each(|root| _ = fs::copy(root, dir.join(".postgresql/root.crt")).unwrap());
        dir.to_str().unwrap().to_owned()
    };
    let words = [
        ("$EMPTY", home("empty", None)),
        ("$TRUSTING", home("trusting", Some(&authority.file))),
        ("$MISLED", home("misled", Some(&stranger.file))),
        ("$CA", authority.file.clone()),
        ("$STRANGER", stranger.file.clone()),
    ];
    let fill = |text: &str| words.iter().fold(text.to_owned(), |text, (word, value)| text.replace(word, value));

    // What follows the address, the environment, and the outcome on a server with TLS and on one without.
    let cases = [
        ("", "", [Encrypted, Plain]),
        ("?sslmode=require", "", [Encrypted, Refused]),
        ("", "PGSSLMODE=require", [Encrypted, Refused]),
        ("", "PGREQUIRESSL=1", [Encrypted, Refused]),
        ("?sslmode=disable", "PGSSLMODE=require", [Plain, Plain]),
        (" sslmode = require", "", [Encrypted, Refused]),
        ("?ssl%6dode=require", "", [Encrypted, Refused]),
        ("?ssl=true", "", [Encrypted, Refused]),
        ("", "PGSSLMODE=strict", [Refused, Refused]),
        ("?sslmode=verify-ca", "", [Refused, Refused]),
        ("?sslmode=verify-ca", "SSL_CERT_FILE=$CA", [Refused, Refused]),
        ("?sslmode=verify-full", "SSL_CERT_FILE=$CA", [Refused, Refused]),
        ("?sslmode=verify-ca", "HOME=$TRUSTING", [Encrypted, Refused]),
        ("?sslmode=verify-ca", "PGSSLROOTCERT=$CA", [Encrypted, Refused]),
        ("?sslmode=require", "HOME=$MISLED", [Refused, Refused]),
        ("?sslmode=require", "PGSSLROOTCERT=$STRANGER", [Refused, Refused]),
        ("?sslrootcert=$CA", "PGSSLMODE=verify-full", [Encrypted, Refused]),
        ("", "PGCHANNELBINDING=require", [Refused, Refused]),
        ("", "PGGSSENCMODE=require", [Refused, Refused]),
        ("?sslrootcert=system", "", [Refused, Refused]),
        ("?sslrootcert=system", "SSL_CERT_FILE=$CA", [Encrypted, Refused]),
        ("", "PGSSLROOTCERT=system", [Refused, Refused]),
        ("?sslrootcert=system&sslmode=require", "SSL_CERT_FILE=$CA", [Refused, Refused]),
    ];
    let version = Ran::of(Command::new(Postgres::bin("psql")).arg("-V"), b"").ok();
    let major: u32 = version.split([' ', '.']).nth(2).unwrap().parse().unwrap();
    for (options, environment, expected) in cases {
        let variables = format!("HOME=$EMPTY {environment}");
        let variables: Vec<_> = variables
            .split_whitespace()
            .map(|pair| pair.split_once('=').unwrap())
            .map(|(name, value)| (name.into(), fill(value)))
            .collect();
        for (server, expected) in cluster.servers.iter().zip(expected) {
            let url = match options.starts_with(' ') {
                true => format!("host={} port={} user=postgres dbname=postgres{options}", server.host, server.port),
                false => server.url("postgres") + &fill(options),
            };
            let (outcome, log) = ringway(&cluster, server, &url, &variables);
            assert_eq!(outcome, expected, "ringway, with {url} and {environment:?}: {log}");
            // Before version 16, psql takes `system` for the name of a file.
            if major >= 16 || !(options.to_owned() + environment).contains("system") {
                assert_eq!(psql(&url, &variables), expected, "psql, with {url} and {environment:?}");
            }
        }
    }
}
