//! The faults of a chaos run. They come one at a time, and each is over before the next.

use std::{sync::Mutex, thread, time::Duration};

use fastrand::Rng;
use serde_json::json;

use super::long_faults;
use crate::support::*;

pub const SHARDS: usize = 3;
/// The pnode that is made a target and failed over. No other may ever be found to have gone back.
pub const LAGGING: &str = "c";

pub struct Faults<'a> {
    /// To the shards first, and then to the controls and to some databases.
    pub relays: &'a [Relay],
    /// Held by whoever may change the topology.
    pub operator: &'a Mutex<()>,
    pub random: Rng,
    /// Each long fault so far, and how long it took to be named and to clear.
    pub long: Vec<(&'static str, Duration, Duration)>,
}

/// A database's primary and its standby take turns on two ports.
pub fn other_port(port: u16) -> u16 {
    if port < 5600 { port + 100 } else { port - 100 }
}

impl Faults<'_> {
    /// The first faults are one of each kind, so that a short run has them all.
    pub fn apply(&mut self, cluster: &mut Cluster, number: usize) -> (&'static str, String) {
        let random = &mut self.random;
        let kind = [20, 22, 24, 0, 6, 10, 12, 25].get(number).copied().unwrap_or_else(|| random.u8(..27));
        let lasts = Duration::from_millis(random.u64(50..800) * [1, 1, 1, 6][random.usize(..4)]);
        let mut processes: Vec<_> =
            cluster.controls.iter_mut().chain(&mut cluster.shards).chain(&mut cluster.proxies).collect();
        let process = processes.swap_remove(random.usize(..processes.len()));
        match kind {
            0..6 => {
                process.kill();
                thread::sleep(lasts);
                process.spawn().wait_listening();
                ("kill", format!("{} for {lasts:?}", process.address))
            }
            6..10 => {
                process.freeze();
                thread::sleep(lasts);
                process.thaw();
                ("freeze", format!("{} for {lasts:?}", process.address))
            }
            10..12 => {
                let server = &mut cluster.servers[random.usize(..=SHARDS)];
                server.crash();
                server.start();
                ("database crash", server.port.to_string())
            }
            12..20 => {
                let link = [Link::Cut, Link::Stalled, Link::OneWay, Link::Slow][random.usize(..4)];
                ("bad link", disturb(&self.relays[random.usize(..self.relays.len())], link, lasts))
            }
            20..22 => ("relay that answers", disturb(&self.relays[random.usize(..SHARDS)], Link::Impostor, lasts)),
            22..24 => {
                let server = &mut cluster.servers[random.usize(..=SHARDS)];
                let standby = server.synchronous_standby(other_port(server.port));
                server.fail_over(standby);
                ("synchronous failover", format!("to {}", server.port))
            }
            24 => ("failover of a target", self.fail_over_a_target(cluster)),
            _ => {
                let kinds = long_faults::KINDS;
                let last = self.long.last().and_then(|(last, ..)| kinds.iter().position(|kind| kind == last));
                let kind = kinds[last.map_or_else(|| random.usize(..kinds.len()), |last| (last + 1) % kinds.len())];
                let (subject, named, cleared) = long_faults::apply(cluster, self.relays, kind, random);
                self.long.push((kind, named, cleared));
                ("long fault", format!("{kind}, of {subject}: named in {named:?}, and cleared in {cleared:?}"))
            }
        }
    }

    /// Empties a pnode, starts a move to it, and before the commit fails it over to a standby that lags.
    fn fail_over_a_target(&mut self, cluster: &mut Cluster) -> String {
        let _turn = self.operator.lock().unwrap();
        let begin = |cluster: &Cluster, weight: u8, query: &str| {
            let pnodes = self.relays.iter().zip(SHARD_NAMES).take(SHARDS);
            let pnodes = pnodes.map(|(relay, name)| json!({"name": name, "url": relay.url(), "weight": if name == LAGGING { weight } else { 1 }}));
            let topology = json!({"pnodes": pnodes.collect::<Vec<_>>()});
            let taken = eventually(
                "a topology is taken",
                || cluster.put_topology("default", &topology, query),
                |reply| matches!(reply.status, 200 | 202),
            );
            taken.json()["id"].as_u64()
        };
        // A new topology can start only once the last has ended.
        begin(cluster, 0, "max_parallel_moves=8").into_iter().for_each(|id| _ = cluster.settle(id));
        until("the pnode owns nothing", || begin(cluster, 0, "max_parallel_moves=8").is_none());

        let standby = cluster.server_of(LAGGING).standby(other_port(cluster.server_of(LAGGING).port));
        let lags_from_start = self.random.u8(..3) == 0;
        let cut_off = |cluster: &Cluster| cluster.server_of(LAGGING).cut_off(&standby);
        lags_from_start.then(|| cut_off(cluster));
        let id = begin(cluster, 1, "pause_at=copying&max_parallel_moves=8").unwrap();
        cluster.wait(id, "paused");
        (!lags_from_start).then(|| cut_off(cluster));
        thread::sleep(Duration::from_millis(self.random.u64(100..600)));

        let moment = ["barrier", "copying.after", "moving.after", "arm_sources", "arm_targets"][self.random.usize(..5)];
        let failpoint = cluster.arm("control", moment);
        cluster.order(id, "resume");
        failpoint.wait();
        cluster.servers[SHARDS].fail_over(standby);
        format!("at {moment}, lagging from the start: {lags_from_start}")
    }
}

fn disturb(relay: &Relay, link: Link, lasts: Duration) -> String {
    relay.set(link);
    thread::sleep(lasts);
    relay.set(Link::Open);
    format!("{} {link:?} for {lasts:?}", relay.address)
}
