//! Validation, preflight, plans and history.

use std::{
    io::{BufRead, BufReader, Write},
    process::{Child, Stdio},
};

use serde_json::json;

use crate::support::*;

#[test]
fn the_preflight_names_every_bad_pnode_at_once_and_changes_nothing() {
    let mut cluster = Cluster::start(Options { shards: 4, ..Options::default() });
    let other = cluster.put_topology("other", &cluster.topology(&[-1.0, -1.0, 1.0]), "").is(202).json();
    cluster.wait(other["id"].as_u64().unwrap(), "done");
    cluster.add_shard(&[]).arguments[2] = cluster.shards[3].arguments[2].clone();
    cluster.shards[4].start();

    let mut topology = cluster.topology(&[1.0; 5]);
    let strangers = [
        json!({"name": "down", "url": format!("http://{}", cluster.address(7399))}),
        json!({"name": "odd", "url": cluster.controls[0].url()}),
    ];
    topology["pnodes"].as_array_mut().unwrap().extend(strangers);
    let refusal = cluster.put_topology("default", &topology, "");
    let message = refusal.fails(422, "preflight_failed");
    for words in [
        "pnode c: its database is pnode c of another ring, other",
        "pnodes d and e are the same database",
        "pnode down: cannot connect",
        "is not a ringway shard",
    ] {
        assert!(message.contains(words), "{words:?} in {message}");
    }
    assert_eq!(refusal.json()["problems"].as_array().unwrap().len(), 4);
    let planned = cluster.feed(&["plan", "-"], topology.to_string()).fails_with("there are 4 problems");
    assert!(planned.err.contains("warning: pnode a: fsync is off"));

    for (change, words) in [
        (json!({"vnode": 8}), "did you mean \"vnodes\""),
        (json!({"backend": "http"}), "backend cannot change"),
        (json!({"webhook": "http://h/"}), "does not apply"),
    ] {
        assert!(
            cluster
                .put_topology("default", &cluster.topology_with(&[1.0, 1.0], change), "")
                .fails(422, "invalid_topology")
                .contains(words)
        );
    }
    cluster.put_topology("default", &cluster.topology(&[1.0]), "pause_at=done").fails(400, "bad_request");
    cluster.put_topology("bad%20name", &cluster.topology(&[1.0]), "").fails(422, "invalid_topology");
    assert_eq!(cluster.ring()["version"], 1);
}

#[test]
fn a_protocol_one_away_works_and_a_wider_gap_is_named() {
    let cluster = Cluster::start(Options { shards: 3, ..Options::default() });
    for (protocol, works) in [(1, true), (3, true), (4, false)] {
        let mut inspection = cluster.shards[2].http.post("/v1/inspect", json!({})).is(200).json();
        let mut status = cluster.data().get("/status").json();
        (inspection["protocol"], inspection["from_a_later_release"], status["id"]) =
            (json!(protocol), json!(1), json!("later"));
        let later = StandIn::new(&cluster.address(7300 + protocol), move |asked| {
            (200, if asked.method == "GET" { &status } else { &inspection }.to_string())
        });
        let mut topology = cluster.topology(&[1.0; 3]);
        topology["pnodes"][2]["url"] = later.url().into();
        cluster
            .api()
            .post("/v1/rings/default/poll", json!({"proxy": {"id": "later", "url": later.url(), "protocol": protocol}}))
            .is(200);

        let (plan, status) = (cluster.feed(&["plan", "-"], topology.to_string()), cluster.run(&["status", "--check"]));
        assert_eq!([plan.code == Some(0), status.code == Some(0)], [works; 2]);
        assert_eq!(
            [plan.err.contains("pnode c: it speaks protocol 4"), status.out.contains("proxy later speaks protocol 4")],
            [!works; 2]
        );
    }
}

#[test]
fn a_plan_is_shown_bound_to_its_version_and_recorded_with_who_and_why() {
    let cluster = Cluster::start(Options { shards: 3, vnodes: 12, ..Options::default() });
    cluster.load(1200);
    let (same, grown) = (cluster.api().get("/v1/rings/default/topology").json(), cluster.topology(&[1.0; 3]));
    assert_eq!(cluster.put_topology("default", &same, "").is(200).json(), json!({"unchanged": true}));
    let plan = cluster.api().post("/v1/rings/default/plan", grown.clone()).is(200).json();
    assert_eq!(
        plan["pnodes"]
            .as_array()
            .unwrap()
            .iter()
            .map(|pnode| json!([pnode["before"], pnode["after"]]))
            .collect::<Vec<_>>(),
        [json!([6, 4]), json!([6, 4]), json!([0, 4])]
    );
    cluster
        .api()
        .with("if-match", "\"7\"")
        .put("/v1/rings/default/topology", grown.to_string())
        .fails(412, "precondition_failed");

    let file = cluster.file("grown.json", grown.to_string());
    assert!(cluster.feed(&["apply", &file], "n\n").fails_with("nothing was changed").out.contains("4 vnodes move"));
    cluster.feed(&["apply", &file, "--reason", "grow \x1b[31mnow\nplease", "--pause-at", "pending"], "y\n").ok();
    let id = cluster.begin(&grown, "");
    cluster.put_topology("default", &same, "").fails(409, "operation_running");
    let moves = |of: &serde_json::Value| {
        of["moves"]
            .as_array()
            .unwrap()
            .iter()
            .map(|step| json!([step["vnode"], step["from"], step["to"]]))
            .collect::<Vec<_>>()
    };
    let done = cluster.resume(id);
    assert_eq!(
        (moves(&done), &done["progress"]["rows_copied"], &json!(cluster.rows_on("c"))),
        (moves(&plan), &plan["rows"], &plan["pnodes"][2]["rows_after"])
    );

    let history = cluster.run(&["ring", "history"]).ok();
    assert!(
        history.contains(r"grow \u{1b}[31mnow\nplease") && history.contains('@') && history.contains("add pnode c"),
        "{history}"
    );
    assert!(
        cluster
            .run(&["ring", "diff", "1"])
            .ok()
            .contains("vnode 5 at 6aaaaaaaaaaaaaab: writable on a -> writable on c")
    );
    let first = cluster.api().get("/v1/rings/default?version=1").is(200);
    assert_eq!((first.header("etag").unwrap(), first.json()["pnodes"].as_array().unwrap().len()), ("\"1\"".into(), 2));
    cluster.api().get("/v1/rings/default?version=999").fails(404, "not_found");

    cluster.reach(&same);
    assert_eq!((cluster.rows_on("c"), cluster.ring()["pnodes"].as_array().unwrap().len()), (0, 2));
    cluster.reach(&grown);
    cluster.verify();
}

#[test]
fn a_proxy_fails_over_between_a_pnodes_urls_and_every_role_restarts_without_a_failed_request() {
    let mut cluster = Cluster::start(Options { proxies: 2, ..Options::default() });
    cluster.add_shard(&[]).arguments[2] = cluster.shards[0].arguments[2].clone();
    cluster.shards[2].start();
    let mut topology = cluster.topology(&[1.0, 1.0]);
    topology["pnodes"][0]["url"] = json!([cluster.shards[0].url(), cluster.shards[2].url()]);
    assert_eq!(cluster.reach(&topology)["progress"]["moves_total"], 0);

    let traffic = Traffic::start(&cluster);
    for number in [0, 2, 1] {
        cluster.shards[number].stop();
        (number != 1).then(|| traffic.flow());
        cluster.shards[number].start();
    }
    cluster.controls[0].stop();
    traffic.flow();
    cluster.controls[0].start();
    cluster.load(20_000);
    topology["pnodes"][0]["weight"] = 0.into();
    cluster.reach(&topology);
    until("two shard processes have purged their one database", || cluster.rows_on("a") == 0);
    traffic.stop().flawless();
    cluster.proxies[1].stop();
    assert_eq!(cluster.api().get("/v1/rings/default/proxies").json()["proxies"].as_array().unwrap().len(), 1);
}

#[test]
fn a_plan_made_during_an_operation_is_refused_once_the_topology_has_changed() {
    let mut cluster = Cluster::start(Options { vnodes: 4, ..Options::default() });
    let second = cluster.outsider("shard", 7300, &cluster.servers[0].url("a"));
    let id = cluster.stop_at(&[3.0, 1.0], "copying");
    let mut planned = cluster.topology(&[3.0, 1.0]);
    planned["pnodes"][0]["url"] = json!([cluster.shards[0].url(), second.url()]);
    let file = cluster.file("planned.json", planned.to_string());
    let ask = |cluster: &Cluster| {
        let (mut command, pipe) = (cluster.command(&["apply", &file]), Stdio::piped);
        let mut child = command.stdin(pipe()).stdout(pipe()).stderr(pipe()).spawn().unwrap();
        BufReader::new(child.stderr.as_mut().unwrap()).skip_until(b'?').unwrap();
        child
    };
    let confirm = |mut child: Child| {
        child.stdin.take().unwrap().write_all(b"y\n").unwrap();
        let ended = child.wait_with_output().unwrap();
        (ended.status.success(), String::from_utf8(ended.stdout).unwrap(), String::from_utf8(ended.stderr).unwrap())
    };

    let asking = ask(&cluster);
    cluster.resume(id);
    let elsewhere = cluster.topology_with(&[0.0, 1.0], json!({"keep_replaced": true}));
    cluster.reach(&elsewhere);
    let (applied, out, err) = confirm(asking);
    assert!(!applied && err.contains("nothing was applied"), "{err}");
    assert!(out.contains("keep_replaced is no longer set") && out.contains("3 vnodes move"), "{out}");
    assert_eq!(cluster.vnodes("pnode"), ["b"; 4]);

    // Someone who has cancelled the operation does not want it started again.
    let id = cluster.stop_at(&[3.0, 1.0], "copying");
    let asking = ask(&cluster);
    cluster.order(id, "cancel");
    cluster.wait(id, "cancelled");
    assert!(!confirm(asking).0);

    // The operation's own steps do not spoil a plan.
    let id = cluster.stop_at(&[3.0, 1.0], "copying");
    let asking = ask(&cluster);
    cluster.resume(id);
    assert!(confirm(asking).0);
    cluster.shards[0].kill();
    cluster.verify();
}

#[test]
fn a_new_field_is_refused_by_name_while_a_manager_of_protocol_1_would_drop_it() {
    let cluster = Cluster::start(Options::default());
    cluster.sql(
        "control",
        &format!("INSERT INTO managers VALUES ('old', 'x', '{}', 'other', 1, now() + '1 hour')", cluster.api().base),
    );
    let topology = cluster.topology_with(&[1.0, 1.0], json!({"max_rewind": "5s"}));
    let refusal = cluster.put_topology("default", &topology, "").fails(422, "invalid_topology");
    assert!(refusal.contains("max_rewind") && refusal.contains("manager old"), "{refusal}");
    cluster.sql("control", "DELETE FROM managers WHERE id = 'old'");
    cluster.reach(&topology);
    assert_eq!(cluster.api().get("/v1/rings/default/topology").json()["max_rewind"], "5s");
}

#[test]
fn a_plan_shows_bytes_on_disk_and_one_that_would_overfill_a_pnode_is_refused() {
    let cluster = Cluster::start(Options { vnodes: 16, ..Options::default() });
    cluster.load(20_000);
    let with_capacity = |weights: &[f64], capacity: u64| {
        let mut topology = cluster.topology(weights);
        topology["pnodes"][0]["capacity"] = format!("{}kB", capacity / 1000).into();
        topology
    };
    let plan =
        |topology: &serde_json::Value| cluster.api().post("/v1/rings/default/plan", topology.clone()).is(200).json();
    let planned = plan(&cluster.topology(&[1.0, 0.0]));
    let [before, peak] =
        ["before", "peak"].map(|when| planned["pnodes"][0][format!("disk_bytes_{when}")].as_u64().unwrap());
    assert!(planned["pnodes"][1]["disk_bytes_after"].as_u64().unwrap() < before / 3, "{planned}");

    let overfull = with_capacity(&[1.0, 0.0], peak);
    assert!(plan(&overfull)["problems"][0].as_str().unwrap().contains("pnode a: it would hold about"));
    assert!(
        cluster.put_topology("default", &overfull, "").fails(422, "preflight_failed").contains("90% of its capacity")
    );
    assert_eq!(plan(&with_capacity(&[1.0, 2.0], before / 2))["problems"], json!([]), "a full pnode may be relieved");

    let file = cluster.file("roomy.json", with_capacity(&[1.0, 0.0], 2 * peak).to_string());
    let shown = cluster.run(&["apply", &file, "--yes"]).ok();
    assert!(shown.contains("pnode a has a capacity of") && shown.contains("PEAK"), "{shown}");
    let sql = "SELECT pg_total_relation_size('objects')";
    let actual = cluster.servers[0].client("a").query_one(sql, &[]).unwrap().get::<_, i64>(0) as f64;
    assert!((0.8..1.25).contains(&(actual / peak as f64)), "{actual} against {peak}");
}
