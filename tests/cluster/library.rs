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
