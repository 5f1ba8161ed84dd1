//! Control's database in memory, and drivers that run on as zombies after they have been replaced.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::{
    shards::{Answer, Copying, Request},
    world::{Message, Violation, World},
};
use crate::{
    control::rules::{
        assignment::spread,
        claims::{Claim, Wants, blocker},
        fault::Fault,
        operation::StopRequest,
        step::{Action, CopyTask, Effect, Mover, Seen, Task, step},
        transitions::widened,
        wave::Wave,
    },
    placement::{Edit, PointRange, VnodeId, planner::Move, reshape},
    protocol::{
        ApiError,
        operation::{HoldCode, OperationId, Phase},
        shard::Goal,
    },
};

#[derive(Clone, Copy, Debug)]
enum Kind {
    Move(usize),
    Split,
    Merge,
}

#[derive(Clone, Debug)]
struct Record {
    kind: Kind,
    range: PointRange,
    wave: Option<Wave>,
    stop_request: Option<StopRequest>,
    paused: bool,
    owner: Option<String>,
    epoch: u64,
    turn: u64,
}

struct Driver {
    id: OperationId,
    /// As it last read or wrote it.
    record: Record,
    seen: Seen,
    task: Option<Task>,
    /// Sent, and not yet done.
    calls: Vec<Message>,
}

#[derive(Default)]
pub struct Managers {
    operations: BTreeMap<OperationId, Record>,
    claims: Vec<Claim>,
    drivers: Vec<Driver>,
    /// For operations, calls and vnodes.
    last_number: u32,
}

impl std::fmt::Debug for Managers {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let drivers: Vec<_> = self.drivers.iter().map(|driver| (driver.id, driver.task, &driver.seen)).collect();
        write!(f, "{:?}, claimed as {:?}, driven as {drivers:?}", self.operations, self.claims)
    }
}

impl Managers {
    pub fn are_idle(&self) -> bool {
        self.operations.is_empty()
    }

    fn number(&mut self) -> u32 {
        self.last_number += 1;
        self.last_number + (1 << 20)
    }

    fn is_current(&self, driver: &Driver) -> bool {
        self.operations
            .get(&driver.id)
            .is_some_and(|record| (record.epoch, record.turn) == (driver.record.epoch, driver.record.turn))
    }
}

impl World {
    /// What people and the primary do.
    pub fn administer(&mut self) {
        if self.stormy && self.managers.operations.len() < self.scale.operations {
            let at = self.random.usize(..self.keys.len());
            let range = PointRange {
                start: self.keys[at],
                end: self.keys[(at + self.random.usize(..2)).min(self.keys.len() - 1)],
            };
            let kind = match self.random.u8(..10) {
                0 => Kind::Split,
                1 => Kind::Merge,
                _ => Kind::Move(self.random.usize(..self.shards.len())),
            };
            let id = OperationId(self.managers.number().into());
            self.managers.operations.insert(
                id,
                Record { kind, range, wave: None, stop_request: None, paused: false, owner: None, epoch: 0, turn: 0 },
            );
        }
        let order = [StopRequest::Cancel, StopRequest::Pause][self.random.usize(..2)];
        let gives_order = self.mishap(8);
        let resumes = !self.stormy || self.mishap(2);
        if let Some(record) =
            self.pick(self.managers.operations.len()).and_then(|at| self.managers.operations.values_mut().nth(at))
            && record.stop_request != Some(StopRequest::Cancel)
            && (gives_order || (record.paused && resumes))
        {
            (record.stop_request, record.paused, record.epoch) =
                (gives_order.then_some(order), false, record.epoch + 1);
        }

        let rarity = 4 * self.scale.operations as u32;
        let live: Vec<_> = ["m0", "m1", "m2"].into_iter().filter(|_| !self.mishap(rarity)).collect();
        let owners: Vec<_> = self.managers.operations.iter().map(|(id, record)| (*id, record.owner.clone())).collect();
        for (id, owner) in spread(&owners, &live) {
            self.managers
                .operations
                .entry(id)
                .and_modify(|record| (record.owner, record.epoch) = (Some(owner.into()), record.epoch + 1));
        }
        let Managers { operations, drivers, .. } = &mut self.managers;
        for (id, record) in operations.iter().filter(|(_, record)| record.owner.is_some() && !record.paused) {
            if drivers.iter().all(|driver| (driver.id, driver.record.epoch) != (*id, record.epoch)) {
                let seen = Seen {
                    mover: Mover::Shards,
                    done: 0,
                    fault: None,
                    stop_request: record.stop_request,
                    pause_at: None,
                    overdue: true,
                };
                drivers.push(Driver { id: *id, record: record.clone(), seen, task: None, calls: vec![] });
            }
        }
    }

    pub fn answer(&mut self, call: u64, answer: Result<Answer, ApiError>) {
        let lost = self.mishap(60);
        let next_call = self.managers.number().into();
        let mut waiting = self.managers.drivers.iter_mut().filter(|_| !lost);
        let Some((at, driver)) =
            waiting.find_map(|driver| Some((driver.calls.iter().position(|message| message.call == call)?, driver)))
        else {
            return;
        };
        match answer {
            Ok(Answer::Done) => _ = driver.calls.swap_remove(at),
            Ok(Answer::Again) => {
                driver.calls[at].call = next_call;
                self.network.push(driver.calls[at].clone());
            }
            Ok(Answer::Mismatch) => {
                driver.seen.fault = Some(Fault::permanent(HoldCode::ComparisonFailed, "they differ"))
            }
            Err(error) => driver.seen.fault = Some(error.into()),
        }
    }

    pub fn drive(&mut self) -> Result<(), Violation> {
        let Some(mut driver) = self.pick(self.managers.drivers.len()).map(|at| self.managers.drivers.swap_remove(at))
        else {
            return Ok(());
        };
        let crashed = self.mishap(300);
        if !crashed && self.advance(&mut driver)? {
            self.managers.drivers.push(driver);
        }
        Ok(())
    }

    /// Says whether the driver goes on. One that does not is started again from the record.
    fn advance(&mut self, driver: &mut Driver) -> Result<bool, Violation> {
        if let Some(task) = driver.task {
            if driver.seen.fault.is_none() && !driver.calls.is_empty() {
                if driver.calls.iter().all(|message| self.is_working_on(message.call)) && !self.mishap(100) {
                    return Ok(true);
                }
                driver.seen.fault = Some(Fault::transient("no answer"));
            }
            driver.seen.fault.take_if(|_| task == Task::Discard);
            (driver.task, driver.calls, driver.seen.done) =
                (None, vec![], driver.seen.done + usize::from(driver.seen.fault.is_none()));
        }
        let is_current = self.managers.is_current(driver);
        if let Some(fault) = driver
            .seen
            .fault
            .as_ref()
            .filter(|fault| fault.hold.is_some() && is_current && crate::sabotage::REMOVED.get().is_none())
        {
            return Err(Violation::NeedsAPerson(fault.message.clone()));
        }
        let Some(wave) = driver.record.wave.clone() else { return Ok(is_current && self.begin(driver)) };
        driver.seen.overdue |= self.mishap(50);
        match step(&wave, &driver.seen) {
            Action::Do(task) => self.perform(driver, task, &wave),
            _ if !is_current => return Ok(false),
            Action::Report(_) => return Ok(false),
            Action::Pause => return Ok(self.save(driver, Some(Wave { paused_at: Some(wave.phase), ..wave }), true)),
            Action::Enter(Phase::Done) if matches!(driver.record.kind, Kind::Move(_)) => {
                self.managers.claims.retain(|claim| claim.operation != driver.id);
                return Ok(self.managers.operations.remove(&driver.id).is_none());
            }
            Action::Enter(Phase::Done | Phase::Pending) => {
                self.managers
                    .claims
                    .retain(|claim| claim.operation != driver.id || matches!(driver.record.kind, Kind::Merge));
                self.save(driver, None, false);
            }
            Action::Enter(phase) => self.enter(driver, &wave, phase),
        }
        Ok(true)
    }

    fn save(&mut self, driver: &mut Driver, wave: Option<Wave>, paused: bool) -> bool {
        (driver.record.wave, driver.record.paused, driver.record.turn) = (wave, paused, driver.record.turn + 1);
        self.managers.operations.insert(driver.id, driver.record.clone());
        !paused
    }

    fn issue(&mut self, edit: Edit) {
        self.rings.push(self.ring().next(edit, Timestamp::UNIX_EPOCH).unwrap().0);
    }

    fn enter(&mut self, driver: &mut Driver, wave: &Wave, phase: Phase) {
        let (wave, edit) = wave.entering(phase, self.ring());
        self.issue(edit);
        self.save(driver, Some(wave), false);
        (driver.seen.done, driver.seen.fault, driver.seen.overdue) =
            (0, None, driver.seen.overdue && phase != Phase::ReadOnly);
        self.tally.commits += u64::from(phase == Phase::Committed);
        self.tally.rollbacks += u64::from(phase == Phase::RollingBack);
    }

    /// Claims, then starts a wave or ends the operation.
    fn begin(&mut self, driver: &mut Driver) -> bool {
        let id = driver.id;
        let range = widened(self.ring(), &[driver.record.range])[0];
        let wants = Wants::from([(String::new(), vec![range])]);
        let claims = &mut self.managers.claims;
        if driver.record.stop_request.is_none() {
            let claim = Claim { operation: id, granted: blocker(claims, id, &wants).is_none(), wants };
            match claims.iter_mut().find(|known| known.operation == id) {
                Some(known) => *known = claim.clone(),
                None => claims.push(claim.clone()),
            }
            if !claim.granted {
                return true;
            }
            let fresh = VnodeId(self.managers.number());
            let ring = self.ring();
            let (moves, edit) = match driver.record.kind {
                Kind::Move(to) => (
                    ring.vnodes_in(range)
                        .map(|vnode| Move { vnode, to: ring.pnodes()[to].slot })
                        .filter(|step| step.to != step.vnode.entry.slot)
                        .collect(),
                    Edit::default(),
                ),
                Kind::Merge => (reshape::gather(ring, range), reshape::merge(ring, &[range])),
                Kind::Split => {
                    (vec![], reshape::split(ring, reshape::middle(ring.vnode_at(range.start).range).as_slice(), fresh))
                }
            };
            if !moves.is_empty() {
                self.enter(driver, &Wave::new(ring, &moves), Phase::Copying);
                return true;
            }
            self.issue(edit);
        }
        self.managers.claims.retain(|claim| claim.operation != id);
        if driver.record.stop_request == Some(StopRequest::Pause) {
            return self.save(driver, None, true);
        }
        self.managers.operations.remove(&id);
        false
    }

    fn perform(&mut self, driver: &mut Driver, task: Task, wave: &Wave) {
        let ring = &self.rings[0];
        let shard = |name: &str| ring.pnodes().iter().position(|pnode| pnode.name == name).unwrap();
        let purge_after = self.random.u64(..2);
        let requests: Vec<_> = match task.effect(wave, |_| purge_after) {
            Effect::Fence(orders) => orders
                .into_iter()
                .map(|(pnode, orders)| (shard(&pnode), Request::Fence(wave.version, orders)))
                .collect(),
            // Proxies' sessions may expire at any time, so a barrier promises nothing.
            Effect::Barrier
                if self.proxies.iter().any(|reached| self.rings[*reached].version() < wave.version)
                    && self.random.u8(..3) > 0 =>
            {
                return;
            }
            Effect::Barrier | Effect::BriefBarrier | Effect::Hook(_) => vec![],
            Effect::Copy(task) => {
                let goal = |range: PointRange| match task {
                    CopyTask::Confirm => Goal::Confirm,
                    CopyTask::Recompare => Goal::Recompare(range.start),
                    CopyTask::Transfer | CopyTask::Drain => Goal::Advance,
                };
                wave.legs
                    .iter()
                    .map(|leg| {
                        (
                            shard(&leg.to),
                            Request::Step(
                                Copying { source: shard(&leg.from), range: leg.range, copy: wave.copy },
                                goal(leg.range),
                            ),
                        )
                    })
                    .collect()
            }
        };
        driver.calls = requests
            .into_iter()
            .map(|(shard, request)| Message { shard, call: self.managers.number().into(), request })
            .collect();
        self.network.extend_from_slice(&driver.calls);
        driver.task = Some(task);
    }
}
