//! Drives the steps of a wave's copies on their targets, at the operation's pace.

use std::{collections::BTreeMap, time::Duration};

use futures_util::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use tokio::time::Instant;

use crate::{
    control::{
        fleet::shards::Shards,
        jobs::job::Job,
        rules::{
            fault::Fault,
            step::CopyTask,
            wave::{Leg, Wave},
        },
    },
    placement::{Point, PointRange, reshape},
    protocol::{
        fence::{Command, RangeCommand},
        operation::{HoldCode, Phase},
        shard::{Goal, Stage, Step, Stepped},
    },
};

/// What is left for the time in which writes wait.
const SMALL_BACKLOG: u32 = 128;
const FEW_ROWS: u32 = 16;
const LONG_STEP: Duration = Duration::from_millis(600);
const UNPACED_ROWS: u32 = 4000;
const MAX_BRAKE_MS: u16 = 1000;
const STEP_TIMEOUT: Duration = Duration::from_secs(30);

pub async fn perform(job: &Job, shards: &Shards, task: CopyTask, wave: &Wave) -> Result<(), Fault> {
    let targets = wave.legs.iter().map(|leg| &leg.to).unique().count();
    let at_once = if wave.phase == Phase::Copying { (2 * targets).min(64) } else { (4 * targets).min(256) };
    // With few legs, each is copied as two halves, so that one is being read while the other is written.
    let halves = |leg: &Leg| match reshape::middle(leg.range).filter(|_| wave.legs.len() < 2 * targets) {
        Some(middle) => [leg.range.before(middle), PointRange::new(middle, leg.range.end)],
        None => [Some(leg.range), None],
    };
    let pieces = wave.legs.iter().flat_map(|leg| halves(leg).into_iter().flatten().map(move |range| (leg, range)));
    let copies = pieces
        .enumerate()
        .map(|(at, (leg, range))| LegCopy { job, shards, wave, at, leg, range }.perform(task))
        .collect_vec();
    stream::iter(copies).buffer_unordered(at_once).try_collect().await
}

/// Slows a range's writers, more and more, for as long as its backlog does not shrink.
#[derive(Default)]
struct Brake {
    ms: u16,
    best: Option<u32>,
    futile_rounds: u32,
}

impl Brake {
    fn tighten(&mut self, round: &Stepped) -> Option<u16> {
        let shrinking = self.best.is_none_or(|best| round.backlog + round.rows / 4 < best);
        (self.best, self.futile_rounds) = if shrinking {
            (Some(round.backlog), 0)
        } else {
            (self.best.max(Some(round.backlog)), self.futile_rounds + 1)
        };
        (self.futile_rounds >= 2).then(|| {
            (self.ms, self.futile_rounds) = ((self.ms * 2).clamp(8, MAX_BRAKE_MS), 0);
            self.ms
        })
    }
}

struct LegCopy<'a> {
    job: &'a Job,
    shards: &'a Shards,
    wave: &'a Wave,
    at: usize,
    leg: &'a Leg,
    /// All of the leg, or half.
    range: PointRange,
}

impl LegCopy<'_> {
    async fn perform(self, task: CopyTask) -> Result<(), Fault> {
        match task {
            CopyTask::Transfer => self.transfer().await,
            CopyTask::Drain => {
                while self.step(Goal::Advance, UNPACED_ROWS).await?.next.is_some() {}
                Ok(())
            }
            CopyTask::Recompare => {
                let mut next = Some(self.range.start);
                while let Some(from) = next {
                    next = self.step(Goal::Recompare(from), UNPACED_ROWS).await?.next;
                }
                Ok(())
            }
            CopyTask::Confirm => self.step(Goal::Confirm, 1).await.map(drop),
        }
    }

    async fn step(&self, goal: Goal, max_rows: u32) -> Result<Stepped, Fault> {
        let Leg { from, to, .. } = self.leg;
        let target = self.shards.client(to)?;
        let (source, source_urls) = self.shards.address(from)?;
        let step = Step {
            to: target.address.clone(),
            source,
            source_urls,
            range: self.range,
            copy: self.wave.copy,
            max_rows,
            goal,
        };
        let stepped: Stepped = match target.ask("/v1/step", &step, STEP_TIMEOUT).await {
            Ok(stepped) => stepped,
            Err(error) => return Err(self.shards.trace_to_pnode(error.into(), &[to, from]).await),
        };
        if stepped.lost {
            return Err(Fault::lost_copy(format!(
                "the database of pnode {to} has lost commits, or that of {from} has failed over, so {} is copied again",
                self.range
            )));
        }
        if stepped.rows > 0 && (stepped.stage == Stage::Clear || matches!(goal, Goal::Recompare(_))) {
            self.job.meter.add_step();
        }
        let differ = |range| {
            Fault::permanent(
                HoldCode::ComparisonFailed,
                format!("pnodes {from} and {to} hold different rows in {range}"),
            )
            .on(to)
        };
        stepped.mismatch.map_or(Ok(stepped), |range| Err(differ(range)))
    }

    fn reached(&self, next: Option<Point>) -> f64 {
        next.map_or(1.0, |next| self.range.before(next).map_or(0.0, |behind| behind.share() / self.range.share()))
    }

    async fn transfer(&self) -> Result<(), Fault> {
        let mut brake = Brake::default();
        let mut least_backlog: Option<u32> = None;
        let mut max_rows = self.job.pace.chunk_rows().min(250);
        let meter = &self.job.meter;
        loop {
            let since = Instant::now();
            let stepped = self.step(Goal::Advance, max_rows).await?;
            let took = since.elapsed();
            // Steps are kept short, so that a slow target makes progress rather than timing out.
            let most = if stepped.stage == Stage::CatchUp { UNPACED_ROWS } else { self.job.pace.chunk_rows() };
            max_rows = if took > LONG_STEP { (max_rows / 2).max(FEW_ROWS) } else { max_rows * 2 }.min(most);
            let part = |fraction: f64| {
                meter.leg_reached(
                    self.at,
                    fraction * f64::from(self.leg.vnodes) * self.range.share() / self.leg.range.share(),
                )
            };
            match stepped.stage {
                Stage::Clear => self.job.pace.spend(stepped.rows / 4).await,
                Stage::Copy => {
                    part(0.8 * self.reached(stepped.next));
                    meter.add_rows(stepped.rows.into());
                    self.job.pace.spend(stepped.rows).await;
                }
                Stage::Compare => {
                    part(0.8 + 0.2 * self.reached(stepped.next));
                    self.job.pace.spend(stepped.rows / 4).await;
                }
                // A catch-up is never paced: it has to outrun the writers.
                Stage::CatchUp if stepped.backlog <= if took > LONG_STEP / 2 { FEW_ROWS } else { SMALL_BACKLOG } => {
                    return Ok(());
                }
                Stage::CatchUp => {
                    if least_backlog.is_some_and(|least| stepped.backlog < least) {
                        meter.add_step();
                    }
                    least_backlog = Some(least_backlog.unwrap_or(u32::MAX).min(stepped.backlog));
                    if let Some(brake_ms) = brake.tighten(&stepped) {
                        meter.say(format!(
                            "copying: {}; slowing its writers by {brake_ms} ms, so that the copy can catch up",
                            self.wave
                        ));
                        let order = RangeCommand { range: self.range, command: Command::Log { brake_ms } };
                        self.shards
                            .fence(self.wave.version, BTreeMap::from([(self.leg.from.clone(), vec![order])]))
                            .await?;
                    }
                }
            }
        }
    }
}
