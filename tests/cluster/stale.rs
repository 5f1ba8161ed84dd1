//! Proxies that have lost control, or have an old ring.

use std::{fs, thread};

use serde_json::json;

use crate::support::*;

/// Adds a proxy that reaches control only through the relay.
fn add_remote_proxy(cluster: &mut Cluster, hold_timeout: &str) -> Relay {
    let relay = Relay::new(&cluster.address(7300), &cluster.controls[0].address);
    cluster.add_proxy(&["--control", &relay.url(), "--hold-timeout", hold_timeout]).start();
    relay
}

fn cut_off(cluster: &Cluster, relay: &Relay) {
    relay.set(Link::Cut);
    cluster.api().delete(&format!("/v1/rings/default/proxies/{}", encode(&cluster.proxies[1].address))).is(200);
}

#[test]
fn a_stale_proxy_follows_a_move_and_reads_nothing_stale_even_during_the_purge() {
    let mut cluster = Cluster::start(Options::default());
    let relay = add_remote_proxy(&mut cluster, "5s");
    let ([unmoved], [moved], stale) = (cluster.paths_in(0), cluster.paths_in(1), &cluster.proxies[1].http);
    stale.put(&moved, "1").is(201);
    relay.set(Link::Cut);
    let purge = cluster.arm("b", "purge");
    let id = cluster.begin(&cluster.topology(&[1.0, 0.0]), "");
    cluster.wait_detail(id, &format!("waiting for proxy {}", cluster.proxies[1].address));
    assert_eq!(cluster.vnodes("state"), ["writable"; 2]);
    cluster.wait(id, "done");
    assert_eq!(cluster.events("proxy_skipped").len(), 1);
    purge.wait();

    cluster.data().put(&moved, "2").is(200);
    assert_eq!(cluster.rows_on("b"), 1);
    assert_eq!(stale.get(&moved).is(200).text(), "2");
    stale.delete(&moved).is(204);
    assert_eq!(stale.get("/t/buckets").is(200).json()["buckets"], json!([]));
    assert_eq!(stale.put(&moved, "3").is(201).header("ringway-pnode").unwrap(), "a");
    drop(purge);
    until("the purge is over", || cluster.rows_on("b") == 0);
    stale.put(&unmoved, "1").is(201);
    assert_eq!(stale.get("/t/buckets/v/objects").is(200).json()["objects"].as_array().unwrap().len(), 2);

    cluster.reach(&cluster.topology(&[1.0, 1.0]));
    cluster.data().put(&moved, "4").is(200);
    assert_eq!(
        (stale.get(&moved).is(200).text(), stale.get("/status").json()["ring_version"].clone()),
        ("4".into(), json!(1))
    );
    relay.set(Link::Open);
    until("the proxy catches up", || stale.get("/status").json()["ring_version"] == cluster.ring()["version"]);
    cluster.verify();
}

#[test]
fn a_stale_proxy_holds_requests_until_it_hears_and_is_right_across_split_and_merge() {
    let mut cluster = Cluster::start(Options { vnodes: 4, shards: 3, ..Options::default() });
    let relay = add_remote_proxy(&mut cluster, "1h");
    let ([moved], stale) = (cluster.paths_in(3), &cluster.proxies[1].http);
    let traffic = Traffic::start(&cluster);
    cut_off(&cluster, &relay);
    cluster.finish(json!({"kind": "split", "vnode": 0}));
    cluster.finish(json!({"kind": "merge", "vnodes": [4, 1]}));
    traffic.flow();
    assert_eq!(stale.get("/status").json()["ring_version"], 1);

    // It cannot follow a move to a pnode that it has not heard of.
    cluster.reach(&cluster.topology(&[0.0, 0.0, 1.0]));
    thread::scope(|scope| {
        let write = scope.spawn(|| stale.put(&moved, "1"));
        until("the write is held", || stale.get("/status").json()["held_writes"] != 0);
        relay.set(Link::Open);
        assert_eq!(write.join().unwrap().is(201).header("ringway-pnode").unwrap(), "c");
    });
    traffic.stop().flawless();
}

#[test]
fn with_control_down_a_proxy_serves_and_restarts_from_its_cache_unless_that_is_torn() {
    let mut cluster = Cluster::start(Options::default());
    cluster.reach(&cluster.topology(&[1.0, 0.0]));
    let version = cluster.data().post("/refresh", json!({})).is(200).json()["ring_version"].clone();
    let cache = cluster.dir().join("proxy-0/default.ring");
    until("the cache is current", || {
        String::from_utf8_lossy(&fs::read(&cache).unwrap()).contains(&format!("\"version\":{version},"))
    });
    cluster.controls[0].kill();
    Traffic::start(&cluster).stop().flawless();

    cluster.proxies[0].restart_with(&[]);
    let status = cluster.data().get("/status").json();
    assert_eq!(
        (&status["ring_source"], &status["ring_version"], &status["last_poll_at"]),
        (&json!("cache"), &version, &json!(null))
    );
    Traffic::start(&cluster).stop().flawless();

    cluster.proxies[0].kill();
    let whole = fs::read(&cache).unwrap();
    fs::write(&cache, &whole[..whole.len() / 2]).unwrap();
    cluster.proxies[0].spawn().wait_listening();
    cluster.data().get("/ready").fails(503, "unavailable");
    cluster.data().get("/a/buckets/b").fails(503, "unavailable");
    assert!(cluster.proxies[0].log().contains("ignoring the ring cache"));
    cluster.controls[0].start();
    cluster.proxies[0].wait_ready();
    assert_eq!(cluster.data().get("/status").json()["ring_source"], "control");
}

#[test]
fn a_proxy_refuses_another_ring_of_the_same_name() {
    let (mut cluster, other) = (Cluster::start(Options::default()), Cluster::start(Options::default()));
    let id = cluster.ring()["id"].clone();
    until("the cache is saved", || cluster.dir().join("proxy-0/default.ring").exists());
    cluster.proxies[0].arguments[2] = other.control_urls();
    cluster.proxies[0].restart_with(&[]);
    assert!(cluster.data().post("/refresh", json!({})).fails(503, "unavailable").contains("delete its cache"));
    assert_eq!(cluster.data().get("/status").json()["ring_id"], id);
}
