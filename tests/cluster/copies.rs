//! Copies of a shard's database and of control's, which have every id that the originals have.

use serde_json::{Value, json};

use crate::support::*;

fn with_urls(cluster: &Cluster, urls: Value) -> Value {
    let mut topology = cluster.topology(&[1.0, 1.0]);
    topology["pnodes"][1]["url"] = urls;
    topology
}

#[test]
fn a_clone_of_a_shard_is_refused_as_a_second_url_and_as_the_new_one() {
    let mut cluster = Cluster::start(Options::default());
    // With control stopped, the clone has the latest pulse too.
    cluster.controls[0].freeze();
    let clone = cluster.outsider("shard", 7300, &cluster.servers[0].clone_database("b", "clone"));
    cluster.controls[0].thaw();
    let own = cluster.shards[1].url();
    for urls in [json!([own, clone.url()]), json!([clone.url(), own]), json!(clone.url())] {
        let refusal = cluster.put_topology("default", &with_urls(&cluster, urls), "").fails(422, "preflight_failed");
        assert!(refusal.contains("pnode b") && refusal.contains("copy"), "{refusal}");
    }
    cluster.run(&["pnode", "set-url", "b", &clone.url()]).fails_with("copy");

    let report = |cluster: &Cluster| cluster.run(&["pnode", "recover", "b", "--url", &clone.url()]).out;
    assert!(report(&cluster).contains("its present database is well and taking writes"));

    // With the old address silent, only another shard on the same database will do.
    cluster.shards[1].kill();
    assert!(report(&cluster).contains("copy") && !report(&cluster).contains("is well"));
    cluster.run(&["pnode", "set-url", "b", &clone.url()]).fails_with("ringway pnode recover b --url");
    let successor = cluster.outsider("shard", 7301, &cluster.servers[0].url("b"));
    cluster.run(&["pnode", "set-url", "b", &successor.url()]).ok();
    Traffic::start(&cluster).stop().flawless();
}

#[test]
fn a_new_pnode_cannot_join_as_two_copies_of_an_empty_database() {
    let cluster = Cluster::start(Options { weights: &[1.0], ..Options::default() });
    let clone = cluster.outsider("shard", 7300, &cluster.servers[0].clone_database("b", "clone"));
    let topology = with_urls(&cluster, json!([cluster.shards[1].url(), clone.url()]));
    assert!(
        cluster.put_topology("default", &topology, "").fails(422, "preflight_failed").contains("different databases")
    );
}

#[test]
fn one_of_a_pnodes_shards_that_is_pointed_at_a_clone_is_quarantined_and_named() {
    let cluster = Cluster::start(Options::default());
    let mut second = cluster.outsider("shard", 7300, &cluster.servers[0].url("b"));
    cluster.reach(&with_urls(&cluster, json!([second.url(), cluster.shards[1].url()])));
    second.kill();
    second.arguments[2] = cluster.servers[0].clone_database("b", "clone");
    cluster.pulses("b", 1);
    second.start();

    cluster.trouble(&format!("{} leads to a copy of its database", second.url()));
    assert_eq!(
        [&second, &cluster.shards[1]].map(|shard| shard.http.get("/status").json()["quarantined"].clone()),
        [true, false]
    );
    cluster.run(&["pnode", "set-url", "b", &cluster.shards[1].url()]).ok();
    cluster.verify();
}

#[test]
fn a_restore_with_no_change_of_fence_since_is_quarantined_even_if_it_cannot_store_that() {
    let cluster = Cluster::start(Options::default());
    cluster.reach(&cluster.topology_with(&[1.0, 1.0], json!({"max_rewind": "2s"})));
    let [path] = cluster.paths_in(1);
    cluster.data().put(&path, "\"backed up\"").is(201);
    let backup = cluster.servers[0].back_up("b");
    cluster.data().put(&path, "\"later\"").is(200);
    cluster.pulses("b", 4);
    cluster.controls[0].freeze();
    cluster.servers[0].replace("b", Some(&backup));
    let refuse_updates =
        "CREATE FUNCTION public.refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE disk_full; END $$;
                          CREATE TRIGGER refuse BEFORE UPDATE ON identity EXECUTE FUNCTION public.refuse()";
    cluster.sql("b", refuse_updates);
    cluster.controls[0].thaw();

    cluster.trouble("pnode b: its database was restored");
    cluster.data().get(&path).is(503);
    assert_eq!(cluster.servers[0].count("b", "identity WHERE quarantined"), 0);
    cluster.sql("b", "DROP FUNCTION public.refuse CASCADE");
    assert!(cluster.run(&["pnode", "recover", "b", "--accept-data-loss"]).ok().contains("writes since about"));
    cluster.pulses("b", 2);
    assert_eq!(cluster.data().get(&path).json(), "backed up");
    cluster.verify();
}

/// What a copy of control must leave as it is.
fn fences(cluster: &Cluster) -> [Value; 2] {
    [0, 1].map(|shard| {
        let found = cluster.shards[shard].http.post("/v1/inspect", json!({})).is(200).json();
        json!([found["identity"], found["fence"]])
    })
}

#[track_caller]
fn assert_stops(cluster: &Cluster, copy: &Process) {
    let drained = cluster.topology(&[1.0, 0.0]).to_string();
    let refusal = copy.http.put("/v1/rings/default/topology", &drained).fails(409, "control_restored");
    assert!(refusal.contains("is a copy") && refusal.contains("another control is alive"), "{refusal}");
    assert!(
        cluster.run(&["status", "--check", "--control", &copy.url()]).fails_with("trouble").out.contains("is a copy")
    );
}

#[test]
fn a_clone_of_control_stops_touches_nothing_and_takes_over_only_by_command() {
    let mut cluster = Cluster::start(Options::default());
    cluster.load(200);
    // The clone has an operation of its own to go on with.
    let stalled = cluster.arm("control", "copying.before");
    let id = cluster.begin(&cluster.topology(&[0.0, 1.0]), "");
    stalled.wait();
    let (url, before) = (cluster.servers[0].clone_database("control", "staging"), fences(&cluster));
    let mut copy = cluster.outsider("control", 7300, &url);

    assert_stops(&cluster, &copy);
    let (topology, on_copy) = (cluster.topology(&[1.0, 1.0]).to_string(), format!("--control={}", copy.url()));
    for command in [
        &["verify"][..],
        &["dump"],
        &["pnode", "recover", "b", "--accept-data-loss", "--give-away"],
        &["ring", "recover", "-"],
    ] {
        cluster.feed(&[command, &[&on_copy]].concat(), &topology).fails_with("another control is alive");
    }
    copy.http.get("/v1/rings/default/replaced").is(409);
    assert_eq!(fences(&cluster), before);
    drop(stalled);
    cluster.wait(id, "done");
    cluster.verify();

    cluster.controls[0].kill();
    copy.restart_with(&[]);
    assert_stops(&cluster, &copy);
    cluster.feed(&["ring", "recover", "-", &on_copy], &topology).ok();
    cluster.feed(&["apply", "-", "--yes", &on_copy], &topology).ok();

    // Now the original is the stale one.
    cluster.controls[0].start();
    cluster.trouble("another control is alive");
    cluster.run(&["verify", &on_copy]).ok();
}

#[test]
fn a_promoted_standby_of_control_stops_while_the_original_lives() {
    let cluster = Cluster::start(Options { separate_servers: true, ..Options::default() });
    let (standby, before) = (cluster.servers[0].standby(5600), fences(&cluster));
    standby.promote();
    assert_stops(&cluster, &cluster.outsider("control", 7300, &standby.url("control")));
    assert_eq!(fences(&cluster), before);
    cluster.reach(&cluster.topology(&[1.0, 0.0]));
    assert_eq!(cluster.events("control_doubted"), [] as [Value; 0]);
}

#[test]
fn a_clone_of_control_does_not_take_silence_for_a_dead_original() {
    let mut cluster = Cluster::start(Options { proxies: 0, ..Options::default() });
    cluster.controls[0].stop();
    let url = cluster.servers[0].clone_database("control", "staging");
    cluster.shards.iter_mut().for_each(Process::kill);
    cluster.controls[0].start();
    let copy = cluster.outsider("control", 7300, &url);
    let refusal = copy.http.post("/v1/rings/default/operations", json!({"kind": "split", "vnode": 0}));
    assert!(refusal.fails(503, "unavailable").contains("may be a copy"));
    assert!(copy.http.get("/v1/health").text().contains("no pnode answers"));
    cluster.shards.iter_mut().for_each(Process::start);
    assert_stops(&cluster, &copy);
}

#[test]
fn a_clone_of_an_http_rings_control_stops_though_there_is_no_pulse() {
    let cluster = Cluster::control_only();
    let server = StandIn::new(&cluster.address(7101), |_| (200, String::new()));
    cluster.reach(&Cluster::own_servers(&[server.url()], &[1.0], json!({"vnodes": 2})));
    let copy = cluster.outsider("control", 7300, &cluster.servers[0].clone_database("control", "staging"));
    let refusal = copy.http.post("/v1/rings/default/operations", json!({"kind": "split", "vnode": 0}));
    assert!(refusal.fails(409, "control_restored").contains(&format!("the manager at {}", cluster.api().base)));
}

#[test]
fn control_that_is_moved_to_another_database_goes_on_by_itself() {
    let mut cluster = Cluster::start(Options::default());
    let backup = cluster.servers[0].back_up("control");
    cluster.pulses("a", 2);
    cluster.controls[0].kill();
    cluster.servers[0].replace("control", Some(&backup));
    cluster.controls[0].start();
    cluster.reach(&cluster.topology(&[1.0, 0.0]));
    assert!(cluster.run(&["status", "--check"]).ok().contains("all is well"));
}

#[test]
fn a_shard_on_a_standby_is_refused_as_a_second_url() {
    let cluster = Cluster::start(Options::default());
    let standby = cluster.servers[0].standby(5600);
    let mut shard = Process::ringway(
        cluster.dir(),
        "on-standby",
        &cluster.address(7300),
        &["shard", "--database-url", &standby.url("b")],
    );
    shard.spawn().wait_listening();
    let topology = with_urls(&cluster, json!([cluster.shards[1].url(), shard.url()]));
    assert!(cluster.put_topology("default", &topology, "").fails(422, "preflight_failed").contains("it is a standby"));
}

#[test]
fn a_database_that_joins_again_with_its_old_pulse_raises_no_doubt() {
    let cluster = Cluster::start(Options::default());
    cluster.pulses("b", 2);
    cluster.reach(&cluster.topology(&[1.0]));
    cluster.reach(&cluster.topology(&[1.0, 1.0]));
    cluster.pulses("b", 2);
    assert_eq!(cluster.events("control_doubted"), [] as [Value; 0]);
}

#[test]
fn a_clone_of_control_that_lists_no_manager_and_finds_no_pnode_is_given_away_by_the_proxies() {
    let mut cluster = Cluster::start(Options::default());
    cluster.controls[0].stop();
    let url = cluster.servers[0].clone_database("control", "staging");
    cluster.shards.iter_mut().for_each(Process::kill);
    cluster.controls[0].start();
    assert_stops(&cluster, &cluster.outsider("control", 7300, &url));
}
