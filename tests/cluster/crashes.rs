//! Each process and each database is killed at every phase of a move, before and after that phase's
//! commands. The move then ends by itself.

use crate::support::*;

fn at_every_phase(kill: fn(&mut Cluster, usize, usize), revive: fn(&mut Cluster)) {
    let mut cluster = Cluster::start(Options { separate_servers: true, ..Options::default() });
    cluster.load(400);
    let (before, traffic) = (cluster.dump(), Traffic::start(&cluster));
    for phase in ["copying", "read_only", "moving", "committed", "writable", "rolling_back"] {
        for moment in ["before", "after"] {
            let (source, target, weights) =
                if cluster.vnodes("pnode")[1] == "b" { (1, 0, [1.0, 0.0]) } else { (0, 1, [1.0, 1.0]) };
            let failpoint = cluster.arm("control", &format!("{phase}.{moment}"));
            let id = if phase == "rolling_back" {
                cluster.stop_at(&weights, "moving")
            } else {
                cluster.begin(&cluster.topology(&weights), "")
            };
            (phase == "rolling_back").then(|| cluster.order(id, "cancel"));
            failpoint.wait();
            kill(&mut cluster, source, target);
            drop(failpoint);
            revive(&mut cluster);
            cluster.wait(id, if phase == "rolling_back" { "cancelled" } else { "done" });
            traffic.flow();
            cluster.verify();
            if phase == "rolling_back" {
                cluster.reach(&cluster.topology(&weights));
            }
        }
    }
    traffic.stop().correct();
    assert_eq!(
        cluster.dump().lines().filter(|line| line.contains("\"bulk\"")).collect::<Vec<_>>(),
        before.lines().collect::<Vec<_>>()
    );
}

fn restart_processes(cluster: &mut Cluster) {
    cluster
        .controls
        .iter_mut()
        .chain(&mut cluster.shards)
        .filter(|process| !process.is_running())
        .for_each(Process::start);
}

fn restart_databases(cluster: &mut Cluster) {
    cluster.servers.iter_mut().filter(|server| !server.process.is_running()).for_each(Postgres::start);
}

#[test]
fn control() {
    at_every_phase(|cluster, _, _| cluster.controls[0].kill(), restart_processes);
}

#[test]
fn the_source() {
    at_every_phase(|cluster, source, _| cluster.shards[source].kill(), restart_processes);
}

#[test]
fn the_target() {
    at_every_phase(|cluster, _, target| cluster.shards[target].kill(), restart_processes);
}

#[test]
fn controls_database() {
    at_every_phase(|cluster, _, _| cluster.servers[0].crash(), restart_databases);
}

#[test]
fn the_sources_database() {
    at_every_phase(|cluster, source, _| cluster.servers[source + 1].crash(), restart_databases);
}

#[test]
fn the_targets_database() {
    at_every_phase(|cluster, _, target| cluster.servers[target + 1].crash(), restart_databases);
}
