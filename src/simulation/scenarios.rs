//! Moves and recoveries as text. Each file in `scenarios/` has commands, and under each its output.
//! `REWRITE=1 cargo test --lib scenarios` writes the output anew, to be read in the diff.
//!
//! | Command | What it does |
//! |---|---|
//! | `write [stale]` | Overwrites every key, through a proxy that has just polled, or has not. |
//! | `weights W W W [PHASE]` | Applies a topology, which pauses at that phase. |
//! | `run [WORD]` | Runs until nothing is active, or kills the manager at a version whose summary starts so. |
//! | `pause`, `resume`, `cancel`, `pause_at PHASE` | Instructs the last operation. |
//! | `cut N`, `fail_over N` | A pnode's standby gets nothing more; it is promoted. |
//! | `tails N`, `tails all` | So many more of the targets' calls for a tail get through. |
//! | `kill_after N` | Runs for so many milliseconds, and kills the manager. |
//! | `fail_over_at_the_grant N` | Lets the tails through, and promotes the standby as the source commits. |
//! | `recover N` | Recovers that pnode. |
//! | `fences` | Shows the state and the rows of each. |

use std::{
    fs,
    path::Path,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use itertools::Itertools;

use super::world::{Scale, World, simulate};
use crate::{
    control::submit::instructions::Instruction,
    placement::Point,
    protocol::{
        fence::RangeState,
        operation::{Retune, Tuning},
    },
};

const SCALE: Scale =
    Scale { pnodes: 3, proxies: 1, vnodes: 1, keys: 8, operations: 1, storm: Duration::ZERO, aims_at_handoffs: false };

struct Scenario {
    world: Arc<World>,
    /// How many versions have been shown.
    shown: usize,
    /// The lag of the last pnode to be cut, at that moment.
    lag_at_cut: usize,
}

impl Scenario {
    async fn run_until(&mut self, word: Option<&str>, millis: u32) -> Vec<String> {
        let world = &self.world;
        let is_active =
            || world.ledger.look(|book| book.operations.values().any(|record| record.shown.state.is_active()));
        let has_reached = || {
            word.is_some_and(|word| {
                world.ledger.history.lock()[self.shown..].iter().any(|(_, summary)| summary.starts_with(word))
            })
        };
        for _ in 0..millis {
            if has_reached() || !is_active() {
                break;
            }
            world.poll_proxies();
            world.staff();
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        std::mem::take(&mut *world.jobs.lock()).values().for_each(|job| job.abort());
        let history = world.ledger.history.lock();
        let mut lines =
            history[self.shown..].iter().map(|(ring, summary)| format!("v{} {summary}", ring.version())).collect_vec();
        self.shown = history.len();
        let last = world.ledger.look(|book| book.operations.values().next_back().unwrap().shown.clone());
        lines.push(match last.held {
            Some(held) => format!("operation {} is held ({}); next, {}", last.id, held.code, held.next_command),
            None => format!("operation {} is {}", last.id, last.state),
        });
        lines
    }

    async fn perform(&mut self, command: &str) -> Vec<String> {
        let world = Arc::clone(&self.world);
        let last = world.ledger.look(|book| book.operations.keys().next_back().copied());
        let database = |number: &str| world.database(number.parse().unwrap());
        match command.split(' ').collect_vec()[..] {
            ["write", ref stale @ ..] => {
                if stale.is_empty() {
                    world.poll_proxies();
                }
                for key in 0..SCALE.keys {
                    Arc::clone(&world).request(0, key, Some(true)).await;
                }
                return vec![format!("{} writes so far", world.truth.lock().writes)];
            }
            ["weights", a, b, c, ref phase @ ..] => {
                let pause_at = phase.first().map(|phase| phase.parse().unwrap());
                world
                    .reweigh(&[a, b, c].map(|weight| weight.parse().unwrap()), Tuning { pause_at, ..Tuning::default() })
                    .await;
            }
            ["run", ref word @ ..] => return self.run_until(word.first().copied(), 60_000).await,
            ["pause"] => world.instruct(last.unwrap(), Instruction::Pause).await,
            ["pause_at", phase] => {
                let change = Retune { pause_at: Some(phase.parse().ok()), ..Retune::default() };
                world.instruct(last.unwrap(), Instruction::Tune(change)).await;
            }
            ["resume"] => world.instruct(last.unwrap(), Instruction::Resume).await,
            ["cancel"] => world.instruct(last.unwrap(), Instruction::Cancel).await,
            ["cut", pnode] => self.lag_at_cut = database(pnode).lag(),
            ["fail_over", pnode] => database(pnode).fail_over(database(pnode).lag() - self.lag_at_cut),
            ["tails", count] => world.fleet.tails_allowed.store(count.parse().unwrap_or(u64::MAX), Relaxed),
            ["kill_after", millis] => return self.run_until(None, millis.parse().unwrap()).await,
            ["fail_over_at_the_grant", pnode] => {
                world.fleet.tails_allowed.store(u64::MAX, Relaxed);
                let is_released =
                    |shard| world.database(shard).tables().state.fence.at(Point(0)).state == RangeState::Released;
                while !(0..SCALE.pnodes).any(is_released) {
                    tokio::time::sleep(Duration::from_millis(1)).await;
                }
                database(pnode).fail_over(database(pnode).lag() - self.lag_at_cut);
            }
            ["recover", pnode] => world.recover(world.ring().pnodes()[pnode.parse::<usize>().unwrap()].name()).await,
            ["fences"] => {
                // The purge and the patrol get their turn first.
                tokio::time::sleep(Duration::from_secs(10)).await;
                let describe = |shard| {
                    let tables = world.database(shard).tables();
                    let states =
                        tables.state.fence.intervals().iter().map(|interval| interval.status.state).dedup().join(", ");
                    format!("{} is {states}, with {} rows", tables.state.identity.database_id, tables.rows.len())
                };
                return (0..SCALE.pnodes).map(describe).collect();
            }
            _ => panic!("unknown command {command:?}"),
        }
        vec![]
    }
}

/// Comments and commands stay as they are, and output is indented.
async fn play(script: &str) -> String {
    let mut scenario = Scenario { world: World::new(SCALE, &[1.0, 0.0, 0.0]).await, shown: 1, lag_at_cut: 0 };
    let mut played = String::new();
    for line in script.lines().filter(|line| !line.starts_with(' ')) {
        played += &format!("{line}\n");
        if !line.is_empty() && !line.starts_with('#') {
            played.extend(scenario.perform(line).await.iter().map(|output| format!("    {output}\n")));
            scenario.world.check_nothing_is_lost(false);
            played.extend(scenario.world.truth.lock().violation.take().map(|violation| format!("    {violation:?}\n")));
        }
    }
    played
}

#[test]
fn each_scenario_gives_its_reviewed_output() {
    let files = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("src/simulation/scenarios")).unwrap();
    for file in files.map(|entry| entry.unwrap().path()) {
        let script = fs::read_to_string(&file).unwrap();
        let played = simulate(0, play(&script));
        if std::env::var_os("REWRITE").is_some() {
            fs::write(&file, &played).unwrap();
        } else {
            assert!(played == script, "{} now gives:\n{played}", file.display());
        }
    }
}
