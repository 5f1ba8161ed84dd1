//! Processes of the last release and of this one, together. `make upgrade` builds that release, and runs these.

use serde_json::json;

use crate::support::*;

/// Two controls, two shards and a proxy, all of the last release.
fn released_cluster() -> Cluster {
    let released = std::env::var("RELEASED").expect("RELEASED is the program of the last release");
    let mut cluster = Cluster::bare(Options::default());
    cluster.create_database("control");
    (0..2).for_each(|_| cluster.add_control(&[]).use_program(&released).start());
    (0..2).for_each(|_| cluster.add_shard(&[]).use_program(&released).start());
    cluster.reach(&cluster.topology_with(&[1.0, 1.0], json!({"vnodes": 4})));
    cluster.add_proxy(&[]).use_program(&released).start();
    cluster.load(500);
    cluster
}

fn upgrade(process: &mut Process) {
    process.stop();
    process.use_program(&RINGWAY).start();
}

#[test]
#[ignore = "`make upgrade` runs it"]
fn a_cluster_upgrades_one_process_at_a_time_in_any_order_in_the_middle_of_moves() {
    for order in [[0, 1, 2, 3, 4], [4, 3, 2, 1, 0], [2, 0, 4, 3, 1], [1, 3, 0, 4, 2]] {
        let mut cluster = released_cluster();
        let traffic = Traffic::start(&cluster);
        for (step, next) in order.into_iter().enumerate() {
            let weights = [[1.0, 0.0], [0.0, 1.0]][step % 2];
            let id = cluster.stop_at(&weights, ["copying", "moving", "committed"][(step + order[0]) % 3]);
            let processes = cluster.controls.iter_mut().chain(&mut cluster.shards).chain(&mut cluster.proxies);
            upgrade(processes.into_iter().nth(next).unwrap());
            cluster.resume(id);
            traffic.flow();
        }
        traffic.stop().correct();
        assert_eq!(cluster.dump().matches("\"bulk\"").count(), 500, "{order:?}");
        cluster.verify();
        cluster.pulses("a", 2);
        assert!(cluster.run(&["status", "--check"]).ok().contains("all is well"), "{order:?}");
    }
}

#[test]
#[ignore = "`make upgrade` runs it"]
fn an_upgrade_that_is_rehearsed_on_a_clone_of_control_leaves_the_live_cluster_alone() {
    let cluster = released_cluster();
    let copy = cluster.outsider("control", 7300, &cluster.servers[0].clone_database("control", "staging"));
    let drained = cluster.topology(&[1.0, 0.0]);
    let refusal = copy.http.put("/v1/rings/default/topology", drained.to_string()).fails(409, "control_restored");
    assert!(refusal.contains("another control is alive"), "{refusal}");
    cluster.reach(&drained);
    cluster.verify();
}
