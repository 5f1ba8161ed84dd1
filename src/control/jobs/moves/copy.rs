//! Drives the steps of a wave's copies on their targets, at the operation's pace.

use std::{collections::BTreeMap, time::Duration};

use futures_util::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use tokio::time::Instant;

use crate::{
    client::stride::Stride,
    control::{
        fleet::shards::Shards,
        jobs::job::Job,
        rules::{
            fault::Fault,
            step::CopyTask,
            wave::{Leg, Wave},
        },
    },
    placement::{Point, PointRange},
    protocol::{
        fence::{Command, RangeCommand},
        operation::Phase,
        shard::{Goal, Stage, Step, Stepped},
    },
};

/// A log this short is left to the handoff, however slow its rounds are.
const FEW_CHANGES: u64 = 16;
const MAX_BRAKE_MS: u16 = 1000;
const STEP_TIMEOUT: Duration = Duration::from_secs(30);

pub async fn perform(job: &Job, shards: &Shards, task: CopyTask, wave: &Wave) -> Result<(), Fault> {
    let targets = wave.legs.iter().map(|leg| &leg.to).unique().count();
    let at_once = if wave.phase == Phase::Copying { (2 * targets).min(64) } else { (4 * targets).min(256) };
    let copies = wave
        .pieces()
        .enumerate()
        .map(|(at, (leg, range))| LegCopy { job, shards, wave, at, leg, range }.perform(task))
        .collect_vec();
    stream::iter(copies).buffer_unordered(at_once).try_collect().await
}

/// Slows a range's writers, more and more, for as long as its log does not shrink. The log is never
/// counted: its length is what one pass over it has taken.
#[derive(Default)]
struct Brake {
    ms: u16,
    last_pass: Option<u64>,
    futile_passes: u32,
}

impl Brake {
    fn tighten(&mut self, pass: u64) -> Option<u16> {
        let is_shrinking = self.last_pass.replace(pass).is_none_or(|last| 4 * pass < 3 * last);
        self.futile_passes = if is_shrinking { 0 } else { self.futile_passes + 1 };
        (self.futile_passes >= 2).then(|| {
            (self.ms, self.futile_passes) = ((self.ms * 2).clamp(8, MAX_BRAKE_MS), 0);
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
            CopyTask::Recompare => {
                let (mut next, mut stride) = (Some(self.range.start), Stride::default());
                while let Some(from) = next {
                    next = self.step(Goal::Recompare(from), from, &mut stride).await?.0.next;
                }
                Ok(())
            }
        }
    }

    /// Also gives the time that it took. A catch-up reads the log from `cursor` on.
    async fn step(&self, goal: Goal, cursor: Point, stride: &mut Stride) -> Result<(Stepped, Duration), Fault> {
        let Leg { from, to, .. } = self.leg;
        let target = self.shards.client(to)?;
        let (source, source_urls) = self.shards.address(from)?;
        let step = Step {
            to: target.address.clone(),
            source,
            source_urls,
            range: self.range,
            copy: self.wave.copy,
            max_rows: stride.rows,
            max_bytes: stride.bytes,
            from: Some(cursor),
            goal,
        };
        let since = Instant::now();
        let stepped: Stepped = match target.ask("/v1/step", &step, STEP_TIMEOUT).await {
            Ok(stepped) => stepped,
            Err(error) => return Err(self.shards.trace_to_pnode(error.into(), &[to, from]).await),
        };
        let took = since.elapsed();
        stride.note(took);
        if stepped.lost {
            return Err(Fault::lost_commits(from, to, self.range));
        }
        if stepped.rows > 0 && (stepped.stage == Stage::Clear || matches!(goal, Goal::Recompare(_))) {
            self.job.meter.add_step();
        }
        stepped.mismatch.map_or(Ok((stepped, took)), |range| Err(Fault::rows_differ(from, to, range)))
    }

    fn reached(&self, next: Option<Point>) -> f64 {
        next.map_or(1.0, |next| self.range.before(next).map_or(0.0, |behind| behind.share() / self.range.share()))
    }

    fn show_reached(&self, fraction: f64) {
        let vnodes = f64::from(self.leg.vnodes) * self.range.share() / self.leg.range.share();
        self.job.meter.leg_reached(self.at, fraction * vnodes);
    }

    async fn transfer(&self) -> Result<(), Fault> {
        let Job { meter, pace, .. } = self.job;
        let mut stride = Stride::default();
        loop {
            stride.rows = stride.rows.min(pace.rows_for(stride.round_trip()));
            let (stepped, took) = self.step(Goal::Advance, self.range.start, &mut stride).await?;
            match stepped.stage {
                Stage::Clear => pace.spend(stepped.rows / 4).await,
                Stage::Copy => {
                    self.show_reached(0.8 * self.reached(stepped.next));
                    meter.add_rows(stepped.rows.into());
                    pace.spend(stepped.rows).await;
                }
                Stage::Compare => {
                    self.show_reached(0.8 + 0.2 * self.reached(stepped.next));
                    pace.spend(stepped.rows / 4).await;
                }
                Stage::CatchUp => return self.catch_up(stepped, took, stride).await,
            }
        }
    }

    /// Passes over the log until one quick round takes all of it. This is never paced: it has to outrun the writers.
    async fn catch_up(&self, mut round: Stepped, mut took: Duration, mut stride: Stride) -> Result<(), Fault> {
        let mut brake = Brake::default();
        let (mut changes, mut rounds) = (0, 0);
        loop {
            (changes, rounds) = (changes + u64::from(round.rows), rounds + 1);
            if brake.futile_passes == 0 && round.rows > 0 {
                self.job.meter.add_step();
            }
            if round.next.is_none() {
                if changes <= FEW_CHANGES || (rounds == 1 && took <= stride.limit() / 2) {
                    return Ok(());
                }
                if let Some(brake_ms) = brake.tighten(changes).filter(|_| !self.wave.freezes) {
                    self.slow_writers(brake_ms).await?;
                }
                (changes, rounds) = (0, 0);
            }
            (round, took) = self.step(Goal::Advance, round.next.unwrap_or(self.range.start), &mut stride).await?;
            if round.stage != Stage::CatchUp {
                return Err(Fault::transient(format!(
                    "pnode {} has gone back to an earlier stage of its copy",
                    self.leg.to
                )));
            }
        }
    }

    async fn slow_writers(&self, brake_ms: u16) -> Result<(), Fault> {
        let Self { job, shards, wave, leg, range, .. } = self;
        job.meter.say(format!(
            "{}: {wave}; slowing its writers by {brake_ms} ms, so that the copy can catch up",
            wave.phase
        ));
        let order = RangeCommand { range: *range, command: Command::Log { brake_ms } };
        shards.fence(wave.copy, BTreeMap::from([(leg.from.clone(), vec![order])])).await
    }
}
