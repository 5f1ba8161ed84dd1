//! `ringway::client`, as a program of someone else's would use it.

use std::process::Command;

use ringway::{
    client::{Error, Follower},
    placement::{Key, RingVersion, State},
};
use serde_json::json;

use crate::support::*;

#[test]
fn a_follower_finds_keys_awaits_versions_and_holds_barriers_with_its_lease() {
    let (cluster, runtime) = (Cluster::control_only(), tokio::runtime::Runtime::new().unwrap());
    let servers = [7101, 7102, 7400].map(|port| StandIn::new(&cluster.address(port), |_| (200, String::new())));
    let topology = |weights: &[f64]| {
        Cluster::own_servers(
            &servers.each_ref().map(StandIn::url),
            weights,
            json!({"vnodes": 1, "webhook": servers[2].url()}),
        )
    };
    cluster.reach(&topology(&[1.0]));
    assert!(matches!(runtime.block_on(Follower::builder(["nowhere"]).start()), Err(Error::Settings(_))));
    let follower = runtime
        .block_on(
            Follower::builder([cluster.control_urls()])
                .id("app")
                .serve_status(cluster.address(7300).parse().unwrap())
                .start(),
        )
        .unwrap();

    let (key, lease) = (Key::new("alice", "photos", "x").unwrap(), follower.ring());
    assert_eq!(
        (lease.locate(&key).pnode().urls(), lease.locate(&key).state()),
        (&[servers[0].url()][..], State::Writable)
    );
    let id = cluster.begin(&topology(&[0.0, 1.0]), "");
    cluster.wait_detail(id, "proxy app to show ring version 3: it has a request out under version 1");
    drop(lease);
    cluster.wait(id, "done");
    let ring = runtime.block_on(follower.wait_for(RingVersion(cluster.ring()["version"].as_u64().unwrap())));
    assert_eq!(ring.locate(&key).pnode().name(), "b");

    runtime.block_on(follower.close());
    assert_eq!(cluster.api().get("/v1/rings/default/proxies").json(), json!({"proxies": []}));
    let placed = Ran::of(Command::new(example("place")).arg(cluster.control_urls()), b"alice/photos/x\n").ok();
    assert_eq!(placed, format!("\"alice/photos/x\" is writable on b at {}\n", servers[1].url()));
}

#[test]
fn locate_path_picks_what_a_proxy_picks_for_each_kind_of_key() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let mut cluster = Cluster::control_only();
    let server = StandIn::new(&cluster.address(7101), |_| (200, String::new()));
    let paths = [
        "/",
        "/alice",
        "/alice/stor",
        "/alice/stor/dir/",
        "/alice/stor/dir/a%20b?x=/y",
        "/a/../%41//b",
        "/a/%zz",
        "/a/%ff",
        "/alice/buckets/photos",
        "/alice/buckets/photos/objects",
        "/alice/buckets/photos/objects/a%2Fb/c",
    ];
    let rules = [
        json!(null),
        json!("path"),
        json!("parent"),
        json!("manta_parent"),
        json!("{bucket}:{md5(name)}"),
        json!("header:x-key"),
    ];
    for (number, key) in rules.into_iter().enumerate() {
        let name = format!("r{number}");
        let topology = Cluster::own_servers(&[server.url()], &[1.0], json!({"vnodes": 5000, "key": key}));
        cluster.put_topology(&name, &topology, "").is(202);
        cluster.add_proxy(&["--ring", &name]).start();
        let follower = runtime.block_on(Follower::builder([cluster.control_urls()]).ring(name).start()).unwrap();
        for path in paths {
            let reply = cluster.proxies[number].http.get(path);
            let by_proxy = reply.header("ringway-vnode").ok_or_else(|| reply.fails(400, "invalid_key"));
            let by_library = follower.ring().locate_path(path).map(|place| place.vnode().to_string());
            assert_eq!(by_library.map_err(|error| error.to_string()), by_proxy, "{path} by {key}");
        }
    }
}

#[test]
fn a_caller_can_tell_a_moves_read_only_from_an_operators() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let cluster = Cluster::start(Options { proxies: 0, ..Options::default() });
    cluster.finish(json!({"kind": "set_state", "vnodes": [0], "state": "read_only"}));
    cluster.stop_at(&[1.0, 0.0], "read_only");
    let builder = Follower::builder([cluster.control_urls()]).token("hunter2");
    assert!(!format!("{builder:?}").contains("hunter2"));
    let ring = runtime.block_on(builder.start()).unwrap().ring();
    let states = [0, 1].map(|vnode| {
        let [path] = cluster.paths_in(vnode);
        let place = ring.locate_path(&path).unwrap();
        (place.state(), place.configured_state())
    });
    assert_eq!(states, [(State::ReadOnly, State::ReadOnly), (State::ReadOnly, State::Writable)]);
}
