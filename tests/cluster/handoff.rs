//! The cutover of a `store` ring, which the two shards make by themselves. Vnode 1 starts on shard b.

use serde_json::json;

use crate::support::*;

/// The source, the target, and the weights that send vnode 1 from one to the other.
fn next_move(cluster: &Cluster) -> (&'static str, &'static str, [f64; 2]) {
    if cluster.vnodes("pnode")[1] == "b" { ("b", "a", [1.0, 0.0]) } else { ("a", "b", [1.0, 1.0]) }
}

#[test]
fn every_key_is_served_with_the_manager_and_its_database_killed_at_any_moment() {
    let mut cluster = Cluster::start(Options { separate_servers: true, ..Options::default() });
    let ([path], traffic) = (cluster.paths_in(1), Traffic::start(&cluster));
    let in_control = ["read_only.before", "moving.before", "arm_sources", "arm_targets", "handoff", "armed.after"];
    for moment in in_control.into_iter().chain(["tail", "grant", "opening", "committed.before", "writable.before"]) {
        let (source, target, weights) = next_move(&cluster);
        let process = match moment {
            "grant" => source,
            "tail" | "opening" => target,
            _ => "control",
        };
        let failpoint = cluster.arm(process, moment);
        let id = cluster.begin(&cluster.topology(&weights), "");
        failpoint.wait();
        cluster.controls[0].kill();
        cluster.servers[0].crash();
        drop(failpoint);

        let is_armed = !in_control[..4].contains(&moment);
        let owner = || cluster.data().put(&path, format!("{moment:?}")).header("ringway-pnode").unwrap();
        until("the shards have done their part", || owner() == if is_armed { target } else { source });
        assert_eq!(cluster.data().get(&path).is(200).json(), moment);
        assert_eq!(cluster.data().get("/t/buckets/v/objects").is(200).json()["objects"].as_array().unwrap().len(), 1);
        traffic.flow();
        cluster.servers[0].start();
        cluster.controls[0].start();
        cluster.wait(id, "done");
    }
    traffic.stop().flawless();
    assert_eq!(cluster.rollbacks(), 0);
    cluster.verify();
}

#[test]
fn a_target_that_is_killed_with_the_grant_in_hand_opens_after_a_restart_with_no_manager() {
    let mut cluster = Cluster::start(Options::default());
    let ([path], opening) = (cluster.paths_in(1), cluster.arm("a", "opening"));
    cluster.data().put(&path, "1").is(201);
    cluster.begin(&cluster.topology(&[1.0, 0.0]), "");
    opening.wait();
    cluster.controls[0].kill();
    cluster.shards.iter_mut().for_each(Process::kill);
    drop(opening);
    cluster.shards.iter_mut().for_each(Process::start);
    assert_eq!(cluster.data().put(&path, "2").is(200).header("ringway-pnode").unwrap(), "a");
}

#[test]
fn a_range_that_is_released_to_a_dead_target_is_named_with_its_cost() {
    let mut cluster = Cluster::start(Options { weights: &[0.0, 1.0], ..Options::default() });
    let opening = cluster.arm("a", "opening");
    let id = cluster.begin(&cluster.topology(&[1.0, 1.0]), "");
    opening.wait();
    cluster.shards[0].kill();
    drop(opening);
    assert_eq!(cluster.finding("critical", "operation_stalled", &id.to_string())["unwritable_share"], 0.5);
    cluster.shards[0].start();
    cluster.wait(id, "done");
    cluster.findings_clear();
}

#[test]
fn parking_ends_by_itself_when_the_target_dies_and_the_copy_is_kept() {
    let mut cluster = Cluster::start(Options { vnodes: 1, weights: &[1.0, 0.0], ..Options::default() });
    // Each round takes long enough for more writes to arrive, so the log is never empty unless they are parked.
    cluster.sql(
        "b",
        "CREATE FUNCTION public.dawdle() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM pg_sleep(0.3); RETURN NULL; END $$;
        CREATE TRIGGER dawdle AFTER INSERT ON objects EXECUTE FUNCTION public.dawdle()",
    );
    let (armed, parked) = (cluster.arm("b", "tail"), cluster.arm("b", "parked"));
    let id = cluster.begin(&cluster.topology(&[0.0, 1.0]), "");
    armed.wait();
    let traffic = Traffic::through(std::slice::from_ref(cluster.data()), 4, false);
    traffic.flow();
    drop(armed);
    parked.wait();
    cluster.controls[0].kill();
    cluster.shards[1].kill();
    assert_eq!(cluster.data().put("/t/buckets/v/objects/k", "1").is(201).header("ringway-pnode").unwrap(), "a");
    traffic.flow();

    drop(parked);
    cluster.sql("b", "DROP TRIGGER dawdle ON objects");
    cluster.shards[1].start();
    cluster.controls[0].start();
    cluster.wait(id, "done");
    traffic.stop().flawless();
    assert_eq!(cluster.rollbacks(), 0);
}

#[test]
fn a_cancel_commits_the_pairs_that_have_released_and_undoes_the_rest() {
    let cluster = Cluster::start(Options { shards: 3, vnodes: 3, weights: &[1.0, 0.0, 0.0], ..Options::default() });
    cluster.load(300);
    let traffic = Traffic::start(&cluster);
    let stalled = cluster.arm("c", "tail");
    let id = cluster.begin(&cluster.topology(&[1.0, 1.0, 1.0]), "");
    stalled.wait();
    until("the other target has opened", || cluster.servers[0].count("b", "fences WHERE hold = 'owned'") > 0);
    cluster.order(id, "cancel");
    let moves = cluster.wait(id, "cancelled")["moves"].clone();
    let phase_to = |pnode| moves.as_array().unwrap().iter().find(|step| step["to"] == pnode).unwrap()["phase"].clone();
    assert_eq!([phase_to("b"), phase_to("c")], ["done", "cancelled"]);
    drop(stalled);
    traffic.flow();
    assert_eq!(cluster.vnodes("pnode").iter().filter(|pnode| *pnode == "a").count(), 2);
    assert_eq!(cluster.vnodes("state"), ["writable"; 3]);
    until("the unused copy is gone", || cluster.rows_on("c") == 0);
    traffic.stop().flawless();
    cluster.verify();
}

#[test]
fn a_recovery_of_another_pnode_keeps_the_writes_of_a_handoff_that_the_ring_does_not_show() {
    let cluster = Cluster::start(Options { shards: 3, weights: &[1.0, 1.0, 0.0], ..Options::default() });
    let ([path], opened) = (cluster.paths_in(1), cluster.arm("control", "armed.after"));
    cluster.begin(&cluster.topology(&[1.0, 0.0, 0.0]), "");
    opened.wait();
    assert_eq!(cluster.data().put(&path, "1").is(201).header("ringway-pnode").unwrap(), "a");
    assert_eq!(cluster.vnodes("pnode"), ["a", "b"]);
    cluster.run(&["pnode", "recover", "c", "--accept-data-loss"]).ok();
    assert_eq!((cluster.vnodes("pnode"), cluster.data().get(&path).text()), (vec![json!("a"); 2], "1".into()));
    cluster.verify();
}

#[test]
fn writes_through_a_second_process_of_the_source_are_not_lost() {
    let mut cluster = Cluster::start(Options { proxies: 0, ..Options::default() });
    let seconds =
        [("a", 7300), ("b", 7301)].map(|(name, port)| cluster.outsider("shard", port, &cluster.servers[0].url(name)));
    let with_both = |cluster: &Cluster, weights: &[f64]| {
        let mut topology = cluster.topology(weights);
        (0..2).for_each(|at| topology["pnodes"][at]["url"] = json!([cluster.shards[at].url(), seconds[at].url()]));
        topology
    };
    cluster.reach(&with_both(&cluster, &[1.0, 1.0]));
    // A proxy stays with the address that answered last, while control and the targets begin with the first.
    cluster.shards.iter_mut().for_each(Process::stop);
    cluster.add_proxy(&[]).start();
    let traffic = Traffic::start(&cluster);
    traffic.flow();
    cluster.shards.iter_mut().for_each(Process::start);
    for _ in 0..10 {
        cluster.reach(&with_both(&cluster, &next_move(&cluster).2));
    }
    traffic.stop().flawless();
    assert!(seconds[1].metric("ringway_shard_batch_size_count{kind=\"write\"}") > 0.0);
}

#[test]
fn only_a_control_that_knows_of_handoffs_can_change_an_armed_operation() {
    let cluster = Cluster::start(Options::default());
    let armed = cluster.arm("a", "tail");
    let id = cluster.begin(&cluster.topology(&[1.0, 0.0]), "");
    armed.wait();
    let overwrite = || cluster.servers[0].client("control").batch_execute("UPDATE operations SET memo = memo");
    assert!(format!("{:?}", overwrite()).contains("is in a handoff"));
    drop(armed);
    cluster.wait(id, "done");
    overwrite().unwrap();
}
