//! One seeded run: a storm of operations, requests and faults, and then a calm in which all must end.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use itertools::Itertools;
use tokio::time::{Instant, sleep};
use xxhash_rust::xxh3::xxh3_64;

use super::{
    weather::{STORMY, mishap, sleep_up_to},
    world::{Scale, Violation, World, simulate},
};
use crate::{
    control::{rules::operation::Work, store::operations::Record, submit::instructions::Instruction},
    placement::{PointRange, reshape},
    protocol::operation::{HoldCode, OperationState, Phase, Tuning},
};

const CALM_AT_MOST: Duration = Duration::from_secs(600);

#[derive(Debug, Default)]
pub struct Tally {
    /// Commits, rollbacks, copies made again, recoveries, writes, and late commands refused.
    pub counts: [u64; 6],
    /// A digest of all that happened.
    pub trace: u64,
}

struct Storm {
    world: Arc<World>,
    /// Some database has lost commits.
    has_failed_over: bool,
}

fn pick<T>(items: Vec<T>) -> Option<T> {
    fastrand::choice(items)
}

async fn clients(world: Arc<World>) {
    // In a quiet run a database goes for long without a write, so a failover can take it far back.
    let pause = [20, 60, 600][fastrand::usize(..3)];
    while STORMY.get() {
        let write = [None, Some(false), Some(true), Some(true)][fastrand::usize(..4)];
        tokio::spawn(Arc::clone(&world).request(fastrand::usize(..world.keys.len()), write));
        sleep_up_to(pause).await;
    }
}

impl Storm {
    fn unfinished(&self) -> Vec<Record> {
        self.world
            .ledger
            .look(|book| book.operations.values().filter(|record| !record.shown.state.is_finished()).cloned().collect())
    }

    async fn start_an_operation(&self) {
        let world = &self.world;
        let ring = world.ring();
        let vnode = ring.vnode_at(world.keys[fastrand::usize(..world.keys.len())].point());
        match (fastrand::u8(..10), reshape::middle(vnode.range), vnode.range.end.next()) {
            (0, Some(at), _) => world.start(Work::Split { vnode: vnode.entry.id, at, halve: true }).await,
            (1, _, Some(end)) => world.start(Work::Merge { range: PointRange { end, ..vnode.range } }).await,
            _ => {
                let mut weights = (0..world.scale.pnodes).map(|_| f64::from(fastrand::u8(..2))).collect_vec();
                weights[fastrand::usize(..world.scale.pnodes)] = 1.0;
                let pause_at = mishap(6)
                    .then(|| [Phase::Copying, Phase::ReadOnly, Phase::Moving, Phase::Committed][fastrand::usize(..4)]);
                let max_parallel_moves = Some(fastrand::u32(1..=world.scale.vnodes.div_ceil(2)));
                world.reweigh(&weights, Tuning { pause_at, max_parallel_moves, ..Tuning::default() }).await;
            }
        }
    }

    /// Only lost commits may need a person: after a commit, or by spoiling one copy after another.
    async fn attend(&self, record: &Record) {
        let id = record.shown.id;
        let Some(held) = &record.shown.held else { return self.world.instruct(id, Instruction::Resume).await };
        let is_past_commit = matches!(record.work, Work::Recover { .. })
            || record.checkpoint.wave.as_ref().is_some_and(|wave| wave.phase == Phase::Committed);
        match held.next_command.split_whitespace().collect_vec()[..] {
            [_, "pnode", "recover", pnode, ..] if self.has_failed_over && is_past_commit => {
                self.world.recover(pnode).await
            }
            _ if self.has_failed_over && held.code == HoldCode::ComparisonFailed => {
                self.world.instruct(id, Instruction::Resume).await
            }
            _ => self.world.truth.lock().report(Violation::NeedsAPerson(record.shown.detail.clone())),
        }
    }

    async fn tick(&mut self) {
        let world = Arc::clone(&self.world);
        let unfinished = self.unfinished();
        let is_recovering = unfinished.iter().any(|record| matches!(record.work, Work::Recover { .. }));
        if unfinished.len() < world.scale.operations && !is_recovering && mishap(4) {
            self.start_an_operation().await;
        }
        if let Some(record) = pick(unfinished) {
            let id = record.shown.id;
            if matches!(record.shown.state, OperationState::Paused | OperationState::Held)
                && (!STORMY.get() || mishap(5))
            {
                self.attend(&record).await;
            } else if mishap(100) {
                world.instruct(id, [Instruction::Pause, Instruction::Cancel][fastrand::usize(..2)]).await;
            } else if mishap(60) {
                // Another manager gets it, and the last one does not know.
                world.ledger.change(|book| book.operations.get_mut(&id).map(|record| record.shown.epoch += 1)).await;
            }
        }
        if mishap(100) {
            pick(world.jobs.lock().values().collect()).into_iter().for_each(|job| job.abort());
        }
        if mishap(15) {
            let database = world.database(fastrand::usize(..world.scale.pnodes));
            self.has_failed_over |= database.lag() > 0;
            database.fail_over(fastrand::usize(..=database.lag()));
        }
        if mishap(world.scale.pnodes as u32) {
            world.check_nothing_is_lost(false);
        }
        world.poll_proxies();
        world.staff();
    }

    async fn run(mut self) -> Result<Tally, Violation> {
        let world = Arc::clone(&self.world);
        let calm_at = Instant::now() + world.scale.storm;
        STORMY.set(true);
        tokio::spawn(clients(Arc::clone(&world)));
        while STORMY.get() || !self.unfinished().is_empty() {
            STORMY.set(Instant::now() < calm_at);
            self.tick().await;
            world.truth.lock().violation.clone().map_or(Ok(()), Err)?;
            if Instant::now() > calm_at + CALM_AT_MOST {
                return Err(Violation::NeverEnded(format!("{:?}", self.unfinished())));
            }
            sleep(Duration::from_millis(15)).await;
        }
        // Messages that were delayed may still do harm.
        sleep(Duration::from_secs(6)).await;
        world.check_nothing_is_lost(true);

        let truth = world.truth.lock();
        let history = world.ledger.history.lock();
        let count = |words: &str| history.iter().filter(|(_, summary)| summary.contains(words)).count() as u64;
        let late = world.fleet.late_refusals.load(Relaxed);
        let counts = [
            count("committed:"),
            count("rolling_back:"),
            count("copied again"),
            count("recovering"),
            truth.writes,
            late,
        ];
        let told = history.iter().map(|(ring, summary)| format!("{} {summary}", ring.updated_at())).join("\n");
        truth
            .violation
            .clone()
            .map_or(Ok(Tally { counts, trace: xxh3_64(format!("{told} {counts:?}").as_bytes()) }), Err)
    }
}

pub fn run(seed: u64, scale: Scale) -> Result<Tally, Violation> {
    simulate(seed, async {
        Storm { world: World::new(scale, &vec![1.0; scale.pnodes]).await, has_failed_over: false }.run().await
    })
}
