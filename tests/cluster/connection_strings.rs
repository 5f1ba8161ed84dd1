//! Tables of connection strings, given to both psql and ringway. They must agree on each.

use std::{fs, net::TcpListener, os::unix::fs::PermissionsExt, process::Command};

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

fn variables(text: &str, fill: impl Fn(&str) -> String) -> Vec<(String, String)> {
    let pairs = text.split_whitespace().map(|pair| pair.split_once('=').unwrap());
    pairs.map(|(name, value)| (name.into(), fill(value))).collect()
}

fn psql(url: &str, variables: &[(String, String)]) -> Outcome {
    let mut command = with_only(Command::new(Postgres::bin("psql")), variables);
    let ran = Ran::of(
        command.args(["-XAtw", "-c", "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()", "-d", url]),
        b"",
    );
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
        ("", "HOME=$MISLED", [Plain, Plain]),
        ("?sslmode=allow", "", [Plain, Plain]),
        ("", "PGCHANNELBINDING=require", [Refused, Refused]),
        ("", "PGGSSENCMODE=require", [Refused, Refused]),
        ("?sslrootcert=system", "", [Refused, Refused]),
        ("?sslrootcert=system", "SSL_CERT_FILE=$CA", [Encrypted, Refused]),
        ("", "PGSSLROOTCERT=system", [Refused, Refused]),
        ("?sslrootcert=system&sslmode=require", "SSL_CERT_FILE=$CA", [Refused, Refused]),
    ];
    let major = Postgres::major_version();
    for (options, environment, expected) in cases {
        let variables = variables(&format!("HOME=$EMPTY {environment}"), fill);
        for (server, expected) in cluster.servers.iter().zip(expected) {
            let url = match options.starts_with(' ') {
                true => format!("host={} port={} user=postgres dbname=postgres{options}", server.host, server.port),
                false => server.url("postgres") + &fill(options),
            };
            let (outcome, log) = ringway(&cluster, server, &url, &variables);
            assert_eq!(outcome, expected, "ringway, with {url} and {environment:?}: {log}");
            // Before version 16, psql takes `system` for the name of a file.
            // Before 15, it does not look for its files under HOME.
            let asked = options.to_owned() + environment;
            if (major >= 16 || !asked.contains("system")) && (major >= 15 || !asked.contains("HOME")) {
                assert_eq!(psql(&url, &variables), expected, "psql, with {url} and {environment:?}");
            }
        }
    }
}

#[test]
fn every_keyword_is_honoured_or_refused_by_name() {
    let mut cluster = Cluster::bare(Options::default());
    ["secure", "plain", "locked"].iter().for_each(|database| _ = cluster.create_database(database));
    let authority = Authority::new(&cluster, "ca.pem");
    let sockets = cluster.servers[0].data.to_str().unwrap().to_owned();
    cluster.servers[0].process.arguments.extend(["-k".into(), sockets.clone()]);
    require_tls_of_postgres(&mut cluster, &authority);
    let server = &cluster.servers[0];
    server.sql("postgres", "CREATE ROLE keeper SUPERUSER LOGIN PASSWORD 'hunter2:@'");
    let rules = "local all all trust\nhost locked all all md5\nhostnossl plain,postgres all all trust\nhostssl secure all all trust\n";
    fs::write(server.data.join("pg_hba.conf"), rules).unwrap();
    cluster.servers[0].crash();
    cluster.servers[0].start();

    let (server, host) = (&cluster.servers[0], &cluster.host);
    let dead_host = host.strip_suffix('1').unwrap().to_owned() + "2";
    // These take connections, and say nothing.
    let _silent =
        [cluster.address(7400), format!("{dead_host}:{}", server.port)].map(|at| TcpListener::bind(at).unwrap());
    let file = |name: &str, text: &str, mode| {
        let path = cluster.file(name, text);
        fs::set_permissions(&path, fs::Permissions::from_mode(mode)).unwrap();
        path
    };
    let passwords = format!("other:*:*:*:wrong\r\n{host}:{}:locked:keeper:hunter2\\:@\r\n", server.port);
    let names = file("hosts", &format!("{dead_host} db.test\n{host} db.test\n"), 0o644);
    let words = [
        ("$SILENT", cluster.address(7400)),
        ("$CLOSED", cluster.address(7401)),
        ("$AT", server.process.address.clone()),
        ("$HOST", host.clone()),
        ("$PORT", server.port.to_string()),
        ("$SOCKET", sockets),
        ("$PASSWORDS", file("passwords", &passwords, 0o600)),
        ("$EXPOSED", file("exposed", &passwords, 0o644)),
        ("$NAMES", names),
        ("$EMPTY", cluster.dir().to_str().unwrap().into()),
    ];
    let fill = |text: &str| words.iter().fold(text.to_owned(), |text, (word, value)| text.replace(word, value));
    let names = "LD_PRELOAD=libnss_wrapper.so NSS_WRAPPER_HOSTS=$NAMES";

    // The string, the environment, the outcome, what a refusal must say, and the first psql that agrees.
    let (any, none) = (0, u32::MAX);
    let direct = if Postgres::major_version() >= 17 { Encrypted } else { Refused };
    let cases = [
        ("postgres://postgres@$SILENT,$CLOSED,$AT/secure?connect_timeout=2", "", Encrypted, "", any),
        ("postgres://postgres@$SILENT,$AT/secure", "", Encrypted, "", none),
        ("postgres://postgres@db.test:$PORT/secure?connect_timeout=2", names, Encrypted, "", any),
        ("postgres://postgres@$SILENT/secure?connect_timeout=2", "", Refused, "at $SILENT: it did not answer", any),
        ("postgres://postgres@$HOST/secure?port=$PORT", "", Encrypted, "", any),
        ("postgres://postgres@$CLOSED/secure?port=$PORT", "", Encrypted, "", any),
        ("postgres://postgres@unknown.test:$PORT/secure?hostaddr=$HOST", "", Encrypted, "", any),
        ("hostaddr=$HOST port=$PORT user=postgres dbname=secure sslmode=require", "", Encrypted, "", any),
        ("postgres://", "PGHOST=$HOST PGPORT=$PORT PGUSER=postgres PGDATABASE=secure", Encrypted, "", any),
        ("host=$SOCKET port=$PORT user=postgres sslmode=require", "", Plain, "", any),
        ("postgres://postgres@$AT/plain", "", Plain, "", any),
        ("postgres://postgres@$AT/secure?sslmode=allow", "", Encrypted, "", any),
        ("postgres://postgres@$AT/plain?sslmode=require", "", Refused, "at $AT: no pg_hba.conf entry", any),
        ("postgres://keeper:hunter2%3A%40@$AT/locked", "", Encrypted, "", any),
        ("postgres://keeper:hunter2@$AT/locked", "", Refused, "at $AT: password authentication failed", any),
        ("postgres://keeper@$AT/locked", "PGPASSWORD=hunter2:@", Encrypted, "", any),
        ("postgres://keeper@$AT/locked", "PGPASSFILE=$PASSWORDS", Encrypted, "", any),
        ("postgres://keeper@$AT/locked?passfile=$EXPOSED", "", Refused, "chmod it to 600", any),
        ("postgres://keeper:hunter2@x@$AT/locked", "", Refused, "write @ as %40", none),
        ("postgres://postgres@$AT/secure?gssencmode=disable&client_encoding=utf8", "", Encrypted, "", any),
        ("postgres://postgres@$AT/secure?target_session_attrs=primary", "", Encrypted, "", 14),
        ("postgres://postgres@$AT/secure?target_session_attrs=standby", "", Refused, "target_session_attrs", any),
        (
            "postgres://postgres@$AT/secure?keepalives_idle=9&keepalives_count=3&tcp_user_timeout=900",
            "",
            Encrypted,
            "",
            any,
        ),
        ("postgres://postgres@$AT/secure?options=-c%20no_such_setting%3D1", "", Refused, "no_such_setting", any),
        ("postgres://postgres@$AT/secure?ssl_max_protocol_version=TLSv1.2", "", Encrypted, "", any),
        (
            "postgres://postgres@$AT/secure?sslmode=require&sslnegotiation=direct",
            "",
            direct,
            "ringway: cannot reach",
            any,
        ),
        ("postgres://postgres@$AT/secure?sslnegotiation=direct", "", Refused, "sslnegotiation=direct", any),
        ("postgres://postgres@$AT/secure?gssencmode=require", "", Refused, "gssencmode", any),
        ("postgres://postgres@$AT/secure?sslmod=require", "", Refused, "option sslmod,", any),
        ("postgres://postgres@$AT/secure?port=x", "", Refused, "port must be", any),
        ("postgres://postgres@$AT/secure", "PGSERVICE=missing", Refused, "PGSERVICE", any),
        ("postgres://postgres@$AT/secure", "PGCLIENTENCODING=LATIN1", Refused, "PGCLIENTENCODING", none),
    ];
    for (url, environment, expected, says, first_psql) in cases {
        let (url, variables) = (fill(url), variables(&format!("HOME=$EMPTY {environment}"), fill));
        let (outcome, log) = ringway(&cluster, server, &url, &variables);
        assert_eq!(outcome, expected, "ringway, with {url} and {environment:?}: {log}");
        assert!((outcome != Refused || log.contains(&fill(says))) && !log.contains("hunter2"), "{url}: {log}");
        if Postgres::major_version() >= first_psql {
            assert_eq!(psql(&url, &variables), expected, "psql, with {url} and {environment:?}");
        }
    }
}

#[test]
fn certificates_made_as_postgresqls_manual_says_are_judged_as_psql_does() {
    let mut cluster = Cluster::bare(Options::default());
    cluster.create_database("secure");
    let script = r#"
        key="-newkey rsa:2048 -nodes"
        printf 'basicConstraints=critical,CA:true' > authority.ext
        printf 'basicConstraints=CA:false' > plain.ext
        printf 'subjectAltName=DNS:*.other.test' > named.ext
        own() { openssl req -x509 $key -subj "/CN=$2" -keyout $1.key -out $1.crt; }
        openssl req -new $key -subj /CN=db.test -keyout leaf.key -out leaf.csr
        sign() { openssl x509 -req -in $1.csr -CA $2.crt -CAkey $3.key -CAcreateserial -out $4.crt $5; }
        own self db.test; own root root.test; own impostor root.test
        openssl req -new $key -subj /CN=middle.test -keyout middle.key -out middle.csr
        sign middle root root middle "-extfile authority.ext"
        sign middle root root powerless "-extfile plain.ext"
        sign leaf root root old; sign leaf middle middle deep; sign leaf impostor impostor forged
        sign leaf root root common "-extfile plain.ext"; sign leaf root root named "-extfile named.ext"
        sign leaf root root expired "-days -1"
        openssl x509 -req -in middle.csr -signkey middle.key -extfile authority.ext -days -1 -out lapsed.crt
        printf 'subjectAltName=DNS:db.test' > modern.ext
        sign leaf middle middle modern "-extfile modern.ext"
        cat self.crt self.key > self.pem
        for name in old forged common named expired modern; do cat $name.crt leaf.key > $name.pem; done
        cat deep.crt middle.crt leaf.key > deep.pem
        cat deep.crt powerless.crt leaf.key > powerless.pem
        chmod 600 leaf.key"#;
    Ran::of(Command::new("sh").args(["-ec", script]).current_dir(cluster.dir()), b"").ok();
    let dir = cluster.dir().to_str().unwrap().to_owned();
    let variables = [("HOME".to_owned(), dir.clone())];

    // The server's certificate, and for each connection: the name, the root, more options, and the outcome.
    let cases: [(_, &[_]); 9] = [
        (
            "self",
            &[("db.test", "self", "", Encrypted), ("db.test", "root", "", Refused), ("x.test", "self", "", Refused)],
        ),
        (
            "old",
            &[
                ("db.test", "root", "", Encrypted),
                (
                    "db.test",
                    "root",
                    "ssl_max_protocol_version=TLSv1.2 sslcert=DIR/old.crt sslkey=DIR/leaf.key",
                    Encrypted,
                ),
                ("x.test", "root", "", Refused),
                ("x.test", "root", "sslmode=verify-ca", Encrypted),
            ],
        ),
        ("common", &[("db.test", "root", "", Encrypted)]),
        (
            "named",
            &[
                ("db.test", "root", "", Refused),
                ("a.other.test", "root", "", Encrypted),
                ("a.b.other.test", "root", "", Refused),
            ],
        ),
        ("deep", &[("db.test", "root", "", Encrypted), ("db.test", "impostor", "", Refused)]),
        ("powerless", &[("db.test", "root", "", Refused)]),
        ("modern", &[("db.test", "lapsed", "", Refused), ("db.test", "powerless", "", Refused)]),
        ("forged", &[("db.test", "root", "", Refused)]),
        ("expired", &[("db.test", "root", "", Refused)]),
    ];
    cluster.servers[0].process.arguments.extend(["-c".into(), format!("ssl_ca_file={dir}/root.crt")]);
    for (certificate, connections) in cases {
        restart_postgres_with(&mut cluster, &format!("{dir}/{certificate}.pem"));
        let server = &cluster.servers[0];
        for (name, root, more, expected) in connections {
            let place =
                format!("host={name} hostaddr={} port={} user=postgres dbname=secure", server.host, server.port);
            let url = format!("{place} sslmode=verify-full sslrootcert=DIR/{root}.crt {more}").replace("DIR", &dir);
            let (outcome, log) = ringway(&cluster, server, &url, &variables);
            assert_eq!((outcome, psql(&url, &variables)), (*expected, *expected), "{certificate}, with {url}: {log}");
        }
    }
}
