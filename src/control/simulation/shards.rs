//! Shards in memory, under the real fence. As in PostgreSQL, a step of a copy reads the source at
//! one moment and commits at a later one.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::world::{Message, Violation, World};
use crate::{
    placement::{Mode, Point, PointRange, Ring, RingVersion, Slot},
    protocol::{
        ApiError, Code,
        batch::Refusal,
        fence::{Command, Fence, RangeCommand, RangeState},
        shard::{Goal, Stage},
    },
};

const NOW: Timestamp = Timestamp::UNIX_EPOCH;

#[derive(Clone, Copy)]
pub struct Copying {
    pub source: usize,
    pub range: PointRange,
    pub copy: RingVersion,
}

#[derive(Clone)]
pub enum Request {
    Fence(RingVersion, Vec<RangeCommand>),
    Step(Copying, Goal),
    Taken(Copying, Vec<u64>),
}

pub enum Answer {
    Done,
    Again,
    Mismatch,
}

/// A step's transaction, not yet committed.
struct Chunk {
    message: Message,
    copying: Copying,
    rows: Vec<(Point, Option<u64>)>,
    taken: Vec<u64>,
    next: Stage,
    stalled: bool,
}

#[derive(Default)]
pub struct Shard {
    pub fence: Fence,
    pub rows: BTreeMap<Point, u64>,
    changes: Vec<(u64, Point)>,
    last_change: u64,
    stages: BTreeMap<(Point, RingVersion), Stage>,
    open: Vec<Chunk>,
}

impl Shard {
    pub fn owning(ring: &Ring, slot: Slot) -> Self {
        let orders: Vec<_> = ring
            .runs()
            .filter(|run| run.entry.slot == slot)
            .map(|run| RangeCommand { range: run.range, command: Command::Own(Mode::Writable) })
            .collect();
        Self { fence: Fence::default().apply(ring.version(), &orders, NOW).unwrap(), ..Self::default() }
    }

    /// Gives what the key held.
    pub fn serve(&mut self, key: Point, write: Option<Option<u64>>) -> Result<Option<u64>, Refusal> {
        let status = self.fence.at(key);
        let Some(value) = write else { return status.admit_read().map(|()| self.rows.get(&key).copied()) };
        status.admit_write(None)?;
        if status.logs_writes() {
            self.last_change += 1;
            self.changes.push((self.last_change, key));
        }
        let old = self.rows.remove(&key);
        self.rows.extend(value.map(|value| (key, value)));
        Ok(old)
    }

    fn within(&self, range: PointRange) -> impl Iterator<Item = (&Point, &u64)> {
        self.rows.range(range.start..=range.end)
    }
}

impl World {
    pub fn receive(&mut self, message: Message) -> Result<(), Violation> {
        let shard = &mut self.shards[message.shard];
        let answer = match &message.request {
            Request::Fence(version, orders) => {
                shard.fence.apply(*version, orders, NOW).map(|fence| shard.fence = fence).map(|()| Some(Answer::Done))
            }
            Request::Taken(Copying { range, copy, .. }, ids) => {
                let admitted = shard.fence.admit_copy(*range, *copy, &[RangeState::Logging, RangeState::Frozen]);
                admitted.map(|()| shard.changes.retain(|(id, _)| !ids.contains(id))).map(|()| Some(Answer::Again))
            }
            Request::Step(copying, goal) => self.begin_step(&message, *copying, *goal),
        };
        self.tally.late_refusals += u64::from(answer.as_ref().is_err_and(|error| error.code == Code::StaleCommand));
        answer.transpose().into_iter().for_each(|answer| self.answer(message.call, answer));
        self.check_shard(message.shard)
    }

    fn begin_step(&mut self, message: &Message, copying: Copying, goal: Goal) -> Result<Option<Answer>, ApiError> {
        let Copying { range, copy, .. } = copying;
        let stalled = self.mishap(12);
        let source = &self.shards[copying.source];
        let target = &self.shards[message.shard];
        let confirms = goal == Goal::Confirm;
        target.fence.admit_copy(
            range,
            copy,
            if confirms { &[RangeState::Sealed] } else { &[RangeState::Receiving, RangeState::Sealed] },
        )?;
        if target.open.iter().any(|chunk| (chunk.copying.range, chunk.copying.copy) == (range, copy)) {
            return Err(Code::Unavailable.because("another step has its turn"));
        }
        source.fence.admit_copy(
            range,
            copy,
            if confirms { &[RangeState::Frozen] } else { &[RangeState::Logging, RangeState::Frozen] },
        )?;

        let pending: Vec<_> = source.changes.iter().filter(|(_, key)| range.contains(*key)).collect();
        let settled = |shard: &Shard| {
            shard
                .within(range)
                .filter(|(key, _)| pending.iter().all(|change| change.1 != **key))
                .map(|(key, value)| (*key, *value))
                .collect::<Vec<_>>()
        };
        let verdict = |equal: bool| Ok(Some(if equal { Answer::Done } else { Answer::Mismatch }));
        let (rows, taken, next) = match (goal, target.stages.get(&(range.start, copy)).copied().unwrap_or(Stage::Clear))
        {
            (Goal::Advance, Stage::Clear) => {
                (target.within(range).map(|(key, _)| (*key, None)).collect(), vec![], Stage::Copy)
            }
            (Goal::Advance, Stage::Copy) => {
                (source.within(range).map(|(key, value)| (*key, Some(*value))).collect(), vec![], Stage::Compare)
            }
            (Goal::Advance, Stage::Compare) if settled(source) != settled(target) => return verdict(false),
            (Goal::Advance, Stage::Compare) => (vec![], vec![], Stage::CatchUp),
            (Goal::Advance | Goal::Confirm, Stage::CatchUp) if confirms || pending.is_empty() => {
                return verdict(pending.is_empty());
            }
            (Goal::Advance, Stage::CatchUp) => (
                pending.iter().map(|(_, key)| (*key, source.rows.get(key).copied())).collect(),
                pending.iter().map(|(id, _)| *id).collect(),
                Stage::CatchUp,
            ),
            (Goal::Recompare(_), Stage::CatchUp) => return verdict(settled(source) == settled(target)),
            _ => return Err(Code::FenceMismatch.because("the copy has not been compared")),
        };
        self.shards[message.shard].open.push(Chunk { message: message.clone(), copying, rows, taken, next, stalled });
        Ok(None)
    }

    pub fn is_working_on(&self, call: u64) -> bool {
        self.network.iter().any(|message| message.call == call)
            || self
                .shards
                .iter()
                .flat_map(|shard| &shard.open)
                .any(|chunk| chunk.message.call == call && !chunk.stalled)
    }

    pub fn commit_chunk(&mut self) -> Result<(), Violation> {
        let open: Vec<_> = self
            .shards
            .iter()
            .enumerate()
            .flat_map(|(shard, it)| (0..it.open.len()).map(move |at| (shard, at)))
            .collect();
        let Some((number, at)) = self.pick(open.len()).map(|at| open[at]) else { return Ok(()) };
        if self.shards[number].open[at].stalled && self.stormy && !self.mishap(30) {
            return Ok(());
        }
        let shard = &mut self.shards[number];
        let Chunk { message, copying, rows, taken, next, .. } = shard.open.swap_remove(at);
        if let Err(error) = shard.fence.admit_chunk(copying.range, copying.copy) {
            self.answer(message.call, Err(error));
            return Ok(());
        }
        for (key, value) in rows {
            shard.rows.remove(&key);
            shard.rows.extend(value.map(|value| (key, value)));
        }
        shard.stages.insert((copying.range.start, copying.copy), next);
        if taken.is_empty() {
            self.answer(message.call, Ok(Answer::Again));
        } else {
            self.network.push(Message {
                shard: copying.source,
                call: message.call,
                request: Request::Taken(copying, taken),
            });
        }
        self.check_shard(number)
    }

    /// One row at a time, so that a range can come back in the middle.
    pub fn purge(&mut self) -> Result<(), Violation> {
        let number = self.random.usize(..self.shards.len());
        let shard = &mut self.shards[number];
        shard.changes.retain(|(_, key)| matches!(shard.fence.at(*key).state, RangeState::Logging | RangeState::Frozen));
        if let Some(interval) =
            shard.fence.intervals().iter().copied().find(|interval| interval.status.state == RangeState::Purging)
        {
            let first = shard.within(interval.range).next().map(|(key, _)| *key);
            match first {
                Some(key) => _ = shard.rows.remove(&key),
                None => shard.fence = shard.fence.purged(interval),
            }
        }
        self.check_shard(number)
    }
}
