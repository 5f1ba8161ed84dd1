//! Moves and recoveries as text. Each file in `scenarios/` has commands, and under each its output.
//! `REWRITE=1 cargo test --lib scenarios` writes the output anew, to be read in the diff.
//!
//! | Command | What it does |
//! |---|---|
//! | `write` | Overwrites every key. |
//! | `weights W W W [PHASE]` | Applies a topology, which pauses at that phase. |
//! | `run [WORD]` | Runs until nothing is active, or kills the manager at a version whose summary starts so. |
//! | `pause`, `resume`, `cancel`, `pause_at PHASE` | Instructs the last operation. |
//! | `cut N`, `fail_over N` | A pnode's standby gets nothing more; it is promoted. |
//! | `late_seal N` | The seal of the copy that it is receiving reaches it again. |
//! | `recover N` | Recovers that pnode. |
//! | `fences` | Shows the state and the rows of each. |

use std::{fs, path::Path, sync::Arc, time::Duration};

use itertools::Itertools;

use super::world::{Scale, World, simulate};
use crate::{
    control::submit::instructions::Instruction,
    protocol::operation::{Retune, Tuning},
    sabotage::{REMOVED, Safeguard},
};

const SCALE: Scale = Scale { pnodes: 3, proxies: 1, vnodes: 1, keys: 8, operations: 1, storm: Duration::ZERO };

struct Scenario {
    world: Arc<World>,
    /// How many versions have been shown.
    shown: usize,
    /// The lag of the last pnode to be cut, at that moment.
    lag_at_cut: usize,
}

impl Scenario {
    async fn run_until(&mut self, word: Option<&str>) -> Vec<String> {
        let world = &self.world;
        let is_active =
            || world.ledger.look(|book| book.operations.values().any(|record| record.shown.state.is_active()));
        let has_reached = || {
            word.is_some_and(|word| {
                world.ledger.history.lock()[self.shown..].iter().any(|(_, summary)| summary.starts_with(word))
            })
        };
        for _ in 0..60_000 {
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
            ["write"] => {
                world.poll_proxies();
                for key in 0..SCALE.keys {
                    Arc::clone(&world).request(key, Some(true)).await;
                }
                return vec![format!("{} writes so far", world.truth.lock().writes)];
            }
            ["weights", a, b, c, ref phase @ ..] => {
                let pause_at = phase.first().map(|phase| phase.parse().unwrap());
                world
                    .reweigh(&[a, b, c].map(|weight| weight.parse().unwrap()), Tuning { pause_at, ..Tuning::default() })
                    .await;
            }
            ["run", ref word @ ..] => return self.run_until(word.first().copied()).await,
            ["pause"] => world.instruct(last.unwrap(), Instruction::Pause).await,
            ["pause_at", phase] => {
                let change = Retune { pause_at: Some(phase.parse().ok()), ..Retune::default() };
                world.instruct(last.unwrap(), Instruction::Tune(change)).await;
            }
            ["resume"] => world.instruct(last.unwrap(), Instruction::Resume).await,
            ["cancel"] => world.instruct(last.unwrap(), Instruction::Cancel).await,
            ["cut", pnode] => self.lag_at_cut = database(pnode).lag(),
            ["fail_over", pnode] => database(pnode).fail_over(database(pnode).lag() - self.lag_at_cut),
            ["late_seal", pnode] => world.seal_again(pnode.parse().unwrap()).await,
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

/// Seeds seldom bring a target back to the seal of an earlier copy, so a scenario does.
#[test]
fn an_adoption_that_names_no_copy_serves_stale_rows() {
    REMOVED.set(Some(Safeguard::CopyNamed));
    let played = simulate(0, play(include_str!("scenarios/target_goes_back_after_the_commit.txt")));
    assert!(played.contains("WrongData"), "{played}");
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
