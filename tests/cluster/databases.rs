//! Databases that are slow, full or half dead: what can be served is, and `status` names the rest.

use std::{
    fs,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

use serde_json::{Value, json};

use crate::support::*;

/// Each database has its own server, and the proxy gives up soon. The object is on pnode b.
fn with_an_object() -> (Cluster, String) {
    let mut cluster = Cluster::start(Options { separate_servers: true, proxies: 0, ..Options::default() });
    cluster.add_proxy(&["--hold-timeout", "1s"]).start();
    let [path] = cluster.paths_in(1);
    cluster.data().put(&path, "1").is(201);
    (cluster, path)
}

#[track_caller]
fn costs(finding: &Value, unreadable: f64, unwritable: f64) {
    let percent = |field: &str| (finding[field].as_f64().unwrap() * 100.0).round();
    assert_eq!((percent("unreadable_share"), percent("unwritable_share")), (unreadable, unwritable), "{finding}");
}

#[track_caller]
fn writes_again(cluster: &Cluster, path: &str) {
    eventually("a write succeeds", || cluster.data().put(path, "9"), |reply| reply.status == 200);
}

#[test]
fn without_its_synchronous_standby_a_shard_reads_on_and_leaks_no_backend() {
    let (mut cluster, path) = with_an_object();
    let [other] = cluster.paths_in(0);
    cluster.servers[2].set("synchronous_standby_names", "gone");
    costs(&cluster.finding("critical", "commits_blocked", "b"), 0.0, 50.0);
    let waiting =
        |cluster: &Cluster| cluster.servers[2].count("postgres", "pg_stat_activity WHERE wait_event = 'SyncRep'");
    let before = waiting(&cluster);
    for restarts in [false, true] {
        if restarts {
            cluster.shards[1].restart_with(&[]);
            cluster.finding("critical", "commits_blocked", "b");
        }
        for path in cluster.paths_in::<3>(1) {
            assert!(cluster.data().put(&path, "2").fails(503, "pnode_unavailable").contains("synchronous standby"));
        }
        assert_eq!(cluster.data().get(&path).is(200).text(), "1");
        assert!(waiting(&cluster) <= before + 2 * i64::from(restarts));
    }
    cluster.data().put(&other, "1").is(201);
    cluster.servers[2].set("synchronous_standby_names", "");
    writes_again(&cluster, &path);
    cluster.findings_clear();
}

#[test]
fn a_commit_whose_wait_for_the_standby_is_cancelled_is_not_acknowledged() {
    let (cluster, path) = with_an_object();
    let server = &cluster.servers[2];
    server.set("synchronous_standby_names", "gone");
    until("commits wait", || server.count("postgres", "pg_stat_activity WHERE wait_event = 'SyncRep'") > 0);
    let (mut killer, over) = (server.client("postgres"), AtomicBool::new(false));
    let reply = thread::scope(|scope| {
        scope.spawn(|| {
            until("the write has its answer", || {
                killer
                    .batch_execute("SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'")
                    .unwrap();
                over.load(Relaxed)
            })
        });
        let reply = eventually("a write is tried", || cluster.data().put(&path, "2"), |reply| reply.status != 503);
        over.store(true, Relaxed);
        reply
    });
    assert!(reply.fails(502, "outcome_unknown").contains("was cancelled"));
}

#[test]
fn a_read_only_database_is_read_until_another_host_takes_writes() {
    let (mut cluster, path) = with_an_object();
    let standby = cluster.add_standby("b");
    cluster.servers[2].set("default_transaction_read_only", "on");
    costs(&cluster.finding("critical", "database_read_only", "b"), 0.0, 50.0);
    cluster.shards[1].restart_with(&[]);
    assert!(cluster.data().put(&path, "2").fails(503, "pnode_unavailable").contains("read-only"));
    assert_eq!(cluster.data().get(&path).is(200).text(), "1");
    cluster.data().get("/t/buckets/v/objects").is(200);

    cluster.servers[2].wait_for_standby();
    standby.promote();
    writes_again(&cluster, &path);
    assert_eq!(standby.count("b", "objects WHERE doc = '9'"), 1);
    cluster.findings_clear();
}

#[test]
fn a_primary_whose_synchronous_standby_is_promoted_is_left() {
    let (mut cluster, path) = with_an_object();
    let standby = cluster.add_standby("b");
    cluster.servers[2].set("synchronous_standby_names", "*");
    cluster.sql("b", "CHECKPOINT");
    cluster.data().put(&path, "2").is(200);
    standby.promote();
    writes_again(&cluster, &path);
    assert_eq!(standby.count("b", "objects WHERE doc = '9'"), 1);
}

#[test]
fn a_standby_serves_no_read_and_a_host_that_hangs_is_left() {
    let (mut cluster, path) = with_an_object();
    let standby = cluster.servers[2].standby(5602);
    let relay = Relay::new(&cluster.address(7300), &cluster.servers[2].process.address);
    cluster.shards[1].arguments[2] = format!("postgres://postgres@{},{}/b", relay.address, standby.process.address);
    cluster.shards[1].restart_with(&[]);

    relay.set(Link::Stalled);
    let lost = cluster.finding("critical", "database_unreachable", "b");
    costs(&lost, 50.0, 50.0);
    cluster.trouble(&format!("at {}: it is a standby", standby.process.address));
    assert!(cluster.data().get(&path).fails(503, "pnode_unavailable").contains("pnode b"));
    cluster.servers[2].wait_for_standby();
    standby.promote();
    writes_again(&cluster, &path);
    cluster.findings_clear();
}

#[test]
fn a_full_disk_is_named_to_client_and_operator() {
    let (cluster, path) = with_an_object();
    cluster.servers[2].set_full("b", true);
    assert!(cluster.data().put(&path, "2").fails(503, "pnode_unavailable").contains("disk is full"));
    costs(&cluster.finding("critical", "disk_full", "b"), 0.0, 50.0);
    cluster.data().get(&path).is(200);
    cluster.data().delete(&path).is(204);
    cluster.servers[2].set_full("b", false);
    cluster.findings_clear();
}

#[test]
fn a_fault_that_only_requests_meet_is_named_too() {
    let (mut cluster, path) = with_an_object();
    cluster.proxies[0].arguments.retain(|argument| !["--hold-timeout", "1s"].contains(&&**argument));
    cluster.proxies[0].restart_with(&[]);
    let mut locker = cluster.servers[2].client("b");
    locker.batch_execute("BEGIN; LOCK objects").unwrap();
    thread::scope(|scope| {
        scope.spawn(|| eventually("a read succeeds", || cluster.data().get(&path), |reply| reply.status == 200));
        let found = cluster.finding("critical", "requests_failing", "b");
        locker.batch_execute("ROLLBACK").unwrap();
        assert!(found["message"].as_str().unwrap().contains("lock timeout"), "{found}");
    });
    cluster.findings_clear();
}

#[test]
fn the_room_of_purged_rows_is_used_again() {
    let cluster = Cluster::start(Options { weights: &[1.0, 0.0], ..Options::default() });
    cluster.sql("a", "ALTER TABLE objects SET (autovacuum_enabled = false)");
    cluster.load(6000);
    let heap = || {
        cluster.servers[0].client("a").query_one("SELECT pg_relation_size('objects')", &[]).unwrap().get::<_, i64>(0)
    };
    let disk = || cluster.api().get("/v1/rings/default/sizes").json()["pnodes"][0].clone();
    let full = heap();
    assert!(disk()["disk_bytes"].as_i64().unwrap() > full);

    // A vacuum now would free nothing, and it must not be taken for done.
    let mut backup = cluster.servers[0].client("a");
    backup.batch_execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1").unwrap();
    cluster.reach(&cluster.topology(&[1.0, 1.0]));
    until("the purge has ended", || cluster.servers[0].count("a", "vacuum_due WHERE after IS NOT NULL") == 1);
    eventually("dead bytes show", disk, |disk| disk["dead_bytes"].as_i64() > Some(full / 4));
    assert!(cluster.run(&["ring", "show"]).ok().contains("DEAD"));
    let delayed = cluster.finding("warning", "task_failing", "a");
    assert!(delayed["message"].as_str().unwrap().contains("the transaction of backend"), "{delayed}");
    drop(backup);
    until("the vacuum has ended", || cluster.servers[0].count("a", "vacuum_due WHERE after IS NULL") == 1);
    cluster.sql(
        "a",
        "INSERT INTO objects SELECT point, modified, 'more', bucket, name, etag, doc FROM objects LIMIT 2500",
    );
    assert!(heap() <= full);
}

#[test]
fn roles_with_three_connections_still_move_and_say_so() {
    let mut cluster = Cluster::bare(Options::default());
    cluster.create_database("control");
    cluster.add_control(&[]);
    (0..2).for_each(|_| _ = cluster.add_shard(&[]));
    for (process, name) in cluster.controls.iter_mut().chain(&mut cluster.shards).zip(["control", "a", "b"]) {
        let sql = format!("CREATE ROLE {name} LOGIN CONNECTION LIMIT 3; ALTER DATABASE {name} OWNER TO {name}");
        cluster.servers[0].sql("postgres", &sql);
        process.arguments[2] = process.arguments[2].replace("//postgres@", &format!("//{name}@"));
        process.start();
    }
    cluster.reach(&cluster.topology_with(&[1.0, 0.0], json!({"vnodes": 16})));
    cluster.add_proxy(&[]).start();
    cluster.load(4000);
    let before = cluster.dump().lines().count();
    let over = AtomicBool::new(false);
    thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(|| {
                until("the move is over", || {
                    cluster.data().get("/bulk/buckets/b/objects").is(200);
                    over.load(Relaxed)
                })
            });
        }
        let found = cluster.finding("warning", "connection_limit", "a");
        assert!(found["remedy"].as_str().unwrap().contains("CONNECTION LIMIT"));
        cluster.reach(&cluster.topology(&[1.0, 1.0]));
        over.store(true, Relaxed);
    });
    cluster.verify();
    assert_eq!(cluster.dump().lines().count(), before);
}

#[test]
fn no_request_reads_the_whole_table_whatever_its_statistics() {
    let mut cluster = Cluster::start(Options { shards: 1, weights: &[1.0], ..Options::default() });
    cluster.sql("a", "ALTER TABLE objects SET (autovacuum_enabled = false); ANALYZE");
    let requests = |cluster: &Cluster| {
        let (data, path) = (cluster.data(), "/bulk/buckets/b/objects/dir5/new");
        data.get(path).is(404);
        data.put(path, "1").is(201);
        data.with("if-match", "*").put(path, "2").is(200);
        data.get(path).is(200);
        data.delete(path).is(204);
        for listing in ["/b/objects?limit=5&prefix=dir7", "/b/objects?delimiter=/", ""] {
            data.get(&format!("/bulk/buckets{listing}")).is(200);
        }
    };
    // The plans are made now, and kept.
    requests(&cluster);
    cluster.load(5000);
    requests(&cluster);

    // A backend reports what it has read as it ends.
    cluster.shards[0].kill();
    let server = &cluster.servers[0];
    until("its writes are counted", || {
        server.count("postgres", "pg_stat_activity WHERE datname = 'a'") == 0
            && server.count("a", "pg_stat_user_tables WHERE relname = 'objects' AND n_tup_del = 2") == 1
    });
    let sql = "SELECT (sum(idx_tup_read) + max(seq_tup_read))::bigint
        FROM pg_stat_user_indexes i JOIN pg_stat_user_tables USING (relid) WHERE i.relname = 'objects'";
    let read: i64 = server.client("a").query_one(sql, &[]).unwrap().get(0);
    assert!((1..1000).contains(&read), "{read} rows were read");
}

/// To the leases, moving every time one way is the clock stepping the other.
fn step_clock(cluster: &Cluster, seconds: i32) {
    let shift = |column: &str| format!("{column} = {column} - interval '{seconds} seconds'");
    let tables = [("managers", "expires_at"), ("proxies", "last_poll_at"), ("uptime", "beat_at"), ("uptime", "since")];
    let updates = tables.map(|(table, column)| format!("UPDATE {table} SET {};", shift(column))).concat();
    cluster.sql(
        "control",
        &format!("SELECT pg_advisory_xact_lock(8244241983542425858); SELECT FROM uptime FOR UPDATE; {updates}"),
    );
}

#[test]
fn leases_survive_a_step_of_the_clock_either_way() {
    let mut cluster = Cluster::start(Options { controls: 2, ..Options::default() });
    step_clock(&cluster, 300);
    cluster.pulses("a", 2);
    assert_eq!((cluster.events("manager_left"), cluster.events("proxy_expired")), (vec![], vec![]));

    let primary = |cluster: &Cluster| {
        let managers = cluster.api().get("/v1/managers").json();
        managers["managers"]
            .as_array()
            .unwrap()
            .iter()
            .find(|manager| manager["primary"] == true)
            .map(|it| it["id"].clone())
    };
    let old = primary(&cluster).unwrap();
    cluster.controls.iter_mut().find(|control| old == control.address).unwrap().kill();
    cluster.proxies[0].kill();
    step_clock(&cluster, -300);
    until("the other manager takes over", || primary(&cluster).is_some_and(|new| new != old));
    cluster.finding("critical", "no_proxy", "default");
}

#[test]
fn renewed_certificates_are_read_again() {
    let mut cluster = Cluster::start(Options { proxies: 0, ..Options::default() });
    let old = Authority::new(&cluster, "ca.pem");
    require_tls_of_postgres(&mut cluster, &old);
    cluster.shards[1].arguments[2] += &format!("?sslmode=verify-full&sslrootcert={}", old.file);
    cluster.shards[1].restart_with(&[]);

    fs::write(&old.file, "half a file").unwrap();
    cluster.finding("warning", "certificates_unusable", "b");
    let new = Authority::new(&cluster, "new.pem");
    require_tls_of_postgres(&mut cluster, &new);
    cluster.trouble(&format!("no valid chain to {}", old.file));
    fs::rename(&new.file, &old.file).unwrap();
    cluster.findings_clear();
}

#[test]
fn control_names_its_own_database_and_proxies_serve_on() {
    let (mut cluster, path) = with_an_object();
    let manager = cluster.controls[0].address.clone();
    for (setting, on, off, code) in [
        ("synchronous_standby_names", "gone", "", "commits_blocked"),
        ("default_transaction_read_only", "on", "off", "database_read_only"),
    ] {
        cluster.servers[0].set(setting, on);
        cluster.finding("critical", code, &manager);
        until("the metrics show it", || {
            cluster.controls[0].metric(&format!("ringway_finding{{code=\"{code}\"")) == 1.0
        });
        cluster.add_proxy(&["--no-cache"]).start();
        cluster.proxies.last().unwrap().http.put(&path, "2").is(200);
        cluster.servers[0].set(setting, off);
        cluster.findings_clear();
    }
    cluster.servers[0].crash();
    cluster.finding("critical", "database_unreachable", &manager);
    let status = cluster.run(&["status"]).fails_with(&cluster.servers[0].process.address);
    assert!(status.out.contains("promote a standby") && !status.out.contains("no ring yet"), "{status:?}");
    cluster.data().put(&path, "3").is(200);
    cluster.shards[0].kill();
    cluster.finding("critical", "pnode_unreachable", "a");
}
