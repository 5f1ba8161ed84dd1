//! The ring itself: lookups, memory, and how soon a change reaches a proxy.

use std::process::Command;

use serde_json::json;

use crate::{measure::*, support::*};

const LARGE: u32 = 1 << 20;

pub fn beside_fash() {
    let mut cluster = Cluster::control_only();
    let fash = |arguments: &[&str]| {
        Ran::of(
            Command::new("node")
                .args(["--expose-gc", concat!(env!("CARGO_MANIFEST_DIR"), "/benches/peers/fash.cjs")])
                .args(arguments),
            b"",
        )
    };
    let keys = |count: usize| {
        cluster.file(
            &format!("keys-{count}"),
            (0..count).map(|number| format!("account:bucket:{number:032x}\n")).collect::<String>(),
        )
    };
    let ([small, large], [none, some, many]) = (
        [1024, LARGE]
            .map(|vnodes| cluster.file(&format!("ring-{vnodes}"), fash(&["create", &vnodes.to_string()]).ok())),
        [0, 100_000, 2_000_000].map(keys),
    );

    let ours = |keys: &str| cluster.command(&["lookup", "--json", "--ring-file", &small, "--keys", keys]);
    assert!(Ran::of(&mut ours(&some), b"").ok() == fash(&["lookup", &small, &some]).ok(), "the two disagree");
    let [ours, theirs] = rounds(5, || {
        let start_up = seconds(|| fash(&["lookup", &small, &none]).ok());
        [
            2e6 / seconds(|| assert!(ours(&many).stdout(std::process::Stdio::null()).status().unwrap().success())),
            1e5 / (seconds(|| fash(&["lookup", &small, &some]).ok()) - start_up),
        ]
    });
    ratio("offline lookups per second, to fash", &ours, &theirs);

    let servers = [7101, 7102, 7103, 7104].map(|port| StandIn::new(&cluster.address(port), |_| (200, String::new())));
    let pnodes: Vec<_> = SHARD_NAMES
        .iter()
        .zip(&servers)
        .map(|(name, server)| format!("--pnode=tcp://{name}:1={}", server.url()))
        .collect();
    cluster
        .run(
            &[&["ring", "import", "--fash", &large], &pnodes.iter().map(String::as_str).collect::<Vec<_>>()[..]]
                .concat(),
        )
        .ok();
    let [ours, theirs] = rounds(3, || {
        cluster.add_proxy(&[]).start();
        let proxy = cluster.proxies.last().unwrap();
        (0..3000).for_each(|number| _ = proxy.http.get(&object(number)).is(200));
        [
            proxy.memory("VmRSS") as f64 / 1024.0,
            fash(&["lookup", &large, &none]).err.trim().parse::<f64>().unwrap() / 1024.0,
        ]
    });
    ratio("MiB with 1,048,576 vnodes, to fash", &ours, &theirs);
}

pub fn propagation() {
    let clusters = [LARGE, 1024].map(|vnodes| Cluster::start(Options { vnodes, durable: true, ..Options::default() }));
    let mut vnode = 0;
    let [large, small] = rounds(21, || {
        vnode += 37;
        clusters.each_ref().map(|cluster| {
            let next = cluster.data().get("/status").json()["ring_version"].as_u64().unwrap() + 1;
            let id = cluster.operate(json!({"kind": "split", "vnode": vnode}));
            let status = eventually(
                "the proxy has it",
                || cluster.data().get(&format!("/status?wait_version={next}")).json(),
                |status| status["ring_version"] == next,
            );
            let took =
                jiff::Timestamp::now().duration_since(status["ring_updated_at"].as_str().unwrap().parse().unwrap());
            cluster.wait(id, "done");
            took.as_secs_f64() * 1e3
        })
    });
    ratio("ms from a change's transaction to the proxy, 1,048,576 vnodes to 1,024", &large, &small);
}
