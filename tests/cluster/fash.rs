//! Rings that fash made.

use std::fs;

use serde_json::{Value, json};

use crate::support::*;

/// Imports a ring, checks that it comes back the same and is settled, and gives its proxy. Each
/// server answers with its name in the file.
fn import(cluster: &mut Cluster, name: &str, file: &str, rules: &[&str]) -> (Http, Vec<StandIn>) {
    let mut original: Value = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
    original.as_object_mut().unwrap().remove("vnodeToPnodeMap");
    let pnodes =
        original["pnodeToVnodeMap"].as_object().unwrap().keys().cloned().zip(7500 + 10 * cluster.proxies.len()..);
    let (flags, servers): (Vec<_>, Vec<_>) = pnodes
        .map(|(pnode, port)| {
            (
                format!("--pnode={pnode}=http://{}", cluster.address(port)),
                StandIn::new(&cluster.address(port), move |_| (200, pnode.clone())),
            )
        })
        .unzip();
    cluster
        .run(
            &[
                &["ring", "import", "--ring", name, "--fash", file],
                rules,
                &flags.iter().map(String::as_str).collect::<Vec<_>>(),
            ]
            .concat(),
        )
        .ok();

    assert!(cluster.run(&["ring", "export", "--fash", "--ring", name]).json() == original);
    let own = cluster.run(&["ring", "topology", "--ring", name]).ok();
    assert_eq!(
        cluster.feed(&["apply", "-", "--yes", "--json", "--ring", name], own).json(),
        json!({"unchanged": true})
    );
    cluster.add_proxy(&["--ring", name]).start();
    (cluster.proxies.last().unwrap().http.clone(), servers)
}

#[track_caller]
fn assert_routed(reply: Reply, case: &Value) {
    assert_eq!(
        (reply.text(), reply.header("ringway-vnode")),
        (case["pnode"].as_str().unwrap().into(), Some(case["vnode"].to_string())),
        "{case}"
    );
}

#[test]
fn a_small_ring_keeps_its_numbers_owners_and_read_only_marks() {
    let mut cluster = Cluster::control_only();
    let algorithm = json!({"NAME": "md5", "MAX": "F".repeat(32), "VNODE_HASH_INTERVAL": "5".repeat(32)});
    let ring = json!({
        "vnodes": 3, "pnodeToVnodeMap": {"tcp://one:2020": {"0": "ro", "2": 1}, "two": {"1": 1}, "idle one": {}},
        "algorithm": algorithm, "version": "2.1.0"
    });
    let file = cluster.file("ring.json", ring.to_string());
    let (proxy, _servers) = import(&mut cluster, "default", &file, &["--key", "header:key"]);
    // The MD5 digests of these start with 0c, 92 and e1.
    for (key, case) in [
        ("a", json!({"vnode": 0, "pnode": "tcp://one:2020"})),
        ("b", json!({"vnode": 1, "pnode": "two"})),
        ("e", json!({"vnode": 2, "pnode": "tcp://one:2020"})),
    ] {
        assert_routed(proxy.with("key", key).get("/"), &case);
        assert_eq!(proxy.with("key", key).put("/", "").status, if key == "a" { 503 } else { 200 });
    }
    assert_eq!(cluster.run(&["lookup", "--key", "a", "--json"]).json()["pnode"], "tcp://one:2020");
    cluster.feed(&["lookup", "--ring-file", &file, "--keys", "-"], "a\rb").fails_with("line 1 holds a carriage return");
    assert_eq!(
        cluster.feed(&["lookup", "--ring-file", &file, "--keys", "-"], "\u{feff}a\r\n\r\nb").ok(),
        "a\t0\ttcp://one:2020\nb\t1\ttwo\n"
    );
}

#[test]
fn every_reference_lookup_agrees_offline_and_through_a_proxy() {
    let Some(dir) = shared("fash") else { return };
    let (mut cluster, path) = (Cluster::control_only(), |name: &str| dir.join(name).to_str().unwrap().to_owned());
    for name in ["sha256-1024", "sha256-1000-remapped", "md5-97", "buckets-sha256-1024"] {
        let (file, cases) = (
            path(&format!("{name}.ring.json")),
            json_lines(&fs::read_to_string(path(&format!("{name}.lookups.jsonl"))).unwrap()),
        );
        let keys: String = cases.iter().map(|case| format!("{}\n", case["key"].as_str().unwrap())).collect();
        assert_eq!(
            json_lines(&cluster.feed(&["lookup", "--json", "--ring-file", &file, "--keys", "-"], keys).ok()),
            cases
        );
        let (proxy, _servers) = import(&mut cluster, name, &file, &["--key", "header:key"]);
        cases.iter().for_each(|case| assert_routed(proxy.with("key", case["key"].as_str().unwrap()).get("/"), case));
    }

    let manta = ["--key", "{account}:{bucket}:{md5(name)}", "--bucket-key", "{account}:{bucket}"];
    let (proxy, _servers) = import(&mut cluster, "manta", &path("buckets-sha256-1024.ring.json"), &manta);
    for case in json_lines(&fs::read_to_string(path("buckets-sha256-1024.objects.jsonl")).unwrap()) {
        let [account, bucket, name] = ["account", "bucket", "name"].map(|part| encode(case[part].as_str().unwrap()));
        assert_routed(proxy.get(&format!("/{account}/buckets/{bucket}/objects/{name}")), &case);
    }
    cluster
        .run(&["ring", "import", "--fash", &path("missing-vnodes.bad.json")])
        .fails_with("vnodes 5, 18, 40 have no pnode");
}
