//! Moves that must end although something is slow, far or large. Vnode 1 starts on shard b.

use std::{
    sync::{
        Arc, Barrier,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
};

use serde_json::{Value, json};

use crate::support::*;

/// The move ends at its first attempt, and no request fails.
#[track_caller]
fn assert_moves_under_traffic(cluster: &Cluster, topology: &Value) {
    let traffic = Traffic::start(cluster);
    cluster.wait(cluster.begin(topology, ""), "done");
    traffic.stop().flawless();
    assert_eq!(cluster.rollbacks(), 0);
    assert!(cluster.vnodes("pnode").iter().all(|pnode| pnode == "a"));
}

/// Puts a relay in front of shard b, and gives the topology that drains it.
fn relay_to_source(cluster: &Cluster) -> (Relay, Value) {
    let relay = Relay::new(&cluster.address(7300), &cluster.shards[1].address);
    let [even, drained] = [[1.0, 1.0], [1.0, 0.0]].map(|weights| {
        let mut topology = cluster.topology(&weights);
        topology["pnodes"][1]["url"] = relay.url().into();
        topology
    });
    cluster.reach(&even);
    (relay, drained)
}

fn document_of(bytes: usize) -> String {
    format!("\"{}\"", std::iter::repeat_with(fastrand::alphanumeric).take(bytes - 2).collect::<String>())
}

#[test]
fn the_source_answers_550_ms_late() {
    let cluster = Cluster::start(Options { vnodes: 8, ..Options::default() });
    cluster.load(4000);
    let (relay, drained) = relay_to_source(&cluster);
    relay.set(Link::Late(550));
    assert_moves_under_traffic(&cluster, &drained);
    relay.set(Link::Open);
    assert_eq!(cluster.dump().matches("\"bulk\"").count(), 4000);
}

#[test]
fn one_proxy_learns_each_version_late() {
    let mut cluster = Cluster::start(Options { vnodes: 16, ..Options::default() });
    let relay = Relay::new(&cluster.address(7300), &cluster.controls[0].address);
    cluster.add_proxy(&["--control", &relay.url()]).start();
    relay.set(Link::Late(2200));
    assert_moves_under_traffic(&cluster, &cluster.topology(&[1.0, 0.0]));
    assert_eq!(cluster.events("proxy_skipped")[0]["proxy"], *cluster.proxies[1].address);
}

/// Adds a proxy whose `/status` takes 2.2 s to reach control.
fn add_proxy_with_slow_status(cluster: &mut Cluster) -> Relay {
    let relay = Relay::new(&cluster.address(7300), &cluster.address(7200 + cluster.proxies.len()));
    cluster.add_proxy(&["--advertise", &relay.url()]).start();
    relay.set(Link::Late(2200));
    relay
}

#[test]
fn the_status_of_one_proxy_is_slow() {
    let mut cluster = Cluster::start(Options::default());
    let _relay = add_proxy_with_slow_status(&mut cluster);
    assert_moves_under_traffic(&cluster, &cluster.topology(&[1.0, 0.0]));
    assert_eq!(cluster.events("proxy_skipped").len(), 1);
}

#[test]
fn the_database_of_control_is_150_ms_away() {
    let mut cluster = Cluster::start(Options::default());
    let relay = Relay::new(&cluster.address(7300), &cluster.servers[0].process.address);
    cluster.controls[0].arguments[2] = format!("postgres://postgres@{}/control", relay.address);
    cluster.controls[0].restart_with(&[]);
    relay.set(Link::Late(150));
    assert_moves_under_traffic(&cluster, &cluster.topology(&[1.0, 0.0]));
}

#[test]
fn documents_of_500_kb_cross_a_link_of_5_6_megabits() {
    let cluster = Cluster::start(Options::default());
    let (paths, doc) = (cluster.paths_in::<24>(1), document_of(500_000));
    paths.iter().for_each(|path| _ = cluster.data().put(path, &doc).is(201));
    let (relay, drained) = relay_to_source(&cluster);
    relay.set(Link::Narrow(700_000));
    assert_moves_under_traffic(&cluster, &drained);
    assert!(paths.iter().all(|path| cluster.data().get(path).text() == doc));
}

/// `LOG_ENTRIES=5000000` is worth trying on a release build.
#[test]
fn a_long_log_is_drained_and_a_point_has_one_entry_however_often_it_is_written() {
    let cluster = Cluster::start(Options::default());
    cluster.load(200);
    let ([path], id) = (cluster.paths_in(1), cluster.stop_at(&[1.0, 0.0], "copying"));
    (0..50).for_each(|number| _ = cluster.data().put(&path, number.to_string()));
    assert_eq!(cluster.servers[0].count("b", "changes"), 1);

    let entries: u32 = setting("LOG_ENTRIES", 200_000);
    cluster.sql(
        "b",
        &format!("INSERT INTO changes (point) SELECT (random() * 9e18)::bigint FROM generate_series(1, {entries})"),
    );
    let traffic = Traffic::start(&cluster);
    cluster.order(id, "resume");
    // Patience starts afresh with each part of the log.
    for point in (1..9).map(|part| part * 10_i64.pow(18)) {
        let behind =
            format!("(SELECT FROM changes WHERE point BETWEEN {point} AND {point} + 10000000000000000 LIMIT 10) c");
        until("the log is drained so far", || cluster.servers[0].count("b", &behind) < 10);
    }
    cluster.wait(id, "done");
    traffic.stop().flawless();
    assert_eq!((cluster.data().get(&path).text(), cluster.rollbacks()), ("49".into(), 0));
}

#[test]
fn documents_of_a_megabyte_are_written_all_through_the_move() {
    let cluster = Cluster::start(Options::default());
    let (paths, over) = (cluster.paths_in::<3>(1), AtomicBool::new(false));
    let keep_writing = |path: &String| {
        let filling = document_of(999_000);
        let docs = (0..).map(|number| format!("[{number}, {filling}]"));
        let written = docs.inspect(|doc| assert!(cluster.data().put(path, doc).status < 300));
        written.into_iter().find(|_| over.load(Relaxed)).unwrap()
    };
    thread::scope(|scope| {
        let writers = paths.each_ref().map(|path| scope.spawn(move || keep_writing(path)));
        let ended = cluster.settle(cluster.begin(&cluster.topology(&[1.0, 0.0]), ""));
        over.store(true, Relaxed);
        assert_eq!(ended["state"], "done");
        for (path, writer) in paths.iter().zip(writers) {
            assert!(writer.join().unwrap() == cluster.data().get(path).text());
        }
    });
    assert_eq!(cluster.rollbacks(), 0);
}

/// Two servers and a webhook that agree to everything. A request for a name waits at `gate` twice.
fn own_servers(cluster: &Cluster, gate: &Arc<Barrier>) -> ([StandIn; 2], [Value; 2]) {
    let servers = [7101, 7102].map(|port| {
        let gate = Arc::clone(gate);
        StandIn::new(&cluster.address(port), move |asked| {
            (0..if asked.target.ends_with("?slow") { 2 } else { 0 }).for_each(|_| _ = gate.wait());
            (200, port.to_string())
        })
    });
    let settings = json!({"vnodes": 2, "webhook": servers[0].url(), "read_only_budget": "1m"});
    let urls = servers.each_ref().map(StandIn::url);
    (servers, [[1.0, 1.0], [1.0, 0.0]].map(|weights| Cluster::own_servers(&urls, &weights, settings.clone())))
}

#[test]
fn on_an_http_ring_a_move_waits_only_for_requests_to_its_own_vnodes() {
    let mut cluster = Cluster::control_only();
    let gate = Arc::new(Barrier::new(2));
    let (_servers, [even, drained]) = own_servers(&cluster, &gate);
    cluster.reach(&even);
    cluster.add_proxy(&["--upstream-timeout", "1h"]).start();
    let ([staying], [moving]) = (cluster.paths_in(0), cluster.paths_in(1));
    let while_out = |method: &str, path: &str, work: &dyn Fn()| {
        thread::scope(|scope| {
            let slow = scope.spawn(|| cluster.data().send(method, &format!("{path}?slow"), ""));
            gate.wait();
            let worked = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
            gate.wait();
            slow.join().unwrap().is(200);
            worked.unwrap();
        })
    };
    while_out("GET", &staying, &|| _ = cluster.reach(&drained));
    while_out("PUT", &staying, &|| _ = cluster.reach(&even));

    // A read of the vnode itself holds up the purge of its source, and no write.
    while_out("GET", &moving, &|| {
        let id = cluster.begin(&drained, "");
        cluster.wait_detail(id, "it has a request out under version");
        assert_eq!(cluster.operation(id)["progress"]["phase"], "writable");
        assert_eq!(cluster.data().put(&moving, "").is(200).text(), "7101");
    });
    assert_eq!(cluster.rollbacks(), 0);
}

#[test]
fn on_an_http_ring_a_proxy_with_a_slow_status_is_waited_for() {
    let mut cluster = Cluster::control_only();
    let (_servers, [even, drained]) = own_servers(&cluster, &Arc::new(Barrier::new(2)));
    cluster.reach(&even);
    let _relay = add_proxy_with_slow_status(&mut cluster);
    cluster.reach(&drained);
    assert!(cluster.events("proxy_skipped").is_empty() && cluster.rollbacks() == 0);
}
