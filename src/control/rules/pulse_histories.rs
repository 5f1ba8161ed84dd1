//! Runs the pulse's rules on seeded histories of one shard and its control. Looks are lost, repeated
//! and delayed, and control crashes between its steps. A false alarm is a fault, as a missed one is.

use std::{collections::BTreeMap, time::Duration};

use fastrand::Rng;
use jiff::Timestamp;

use super::{
    pulse::PulseRecord,
    watch::{Difference, Look, Proxies, Reading, Verdict, Watch},
};
use crate::protocol::pulse::{ExpectedPulse, Pulse, ShownPulse};

const MAX_REWIND: Duration = Duration::from_secs(20);
const SEEDS: u64 = 2000;

#[derive(Clone, Default)]
struct Shard {
    shown: ShownPulse,
    quarantined: bool,
}

impl Shard {
    fn look(&mut self, expected: &ExpectedPulse, next: Option<Pulse>) -> ShownPulse {
        self.quarantined |= expected.rules_out(&self.shown.latest);
        if let Some(next) = next.filter(|_| !self.quarantined && expected.may_replace(&self.shown.latest)) {
            self.shown.previous = std::mem::replace(&mut self.shown.latest, next);
        }
        self.shown.clone()
    }
}

struct World {
    random: Rng,
    second: u64,
    shard: Shard,
    record: PulseRecord,
    /// Looks that may reach the shard at any later time.
    strays: Vec<(ExpectedPulse, Option<Pulse>)>,
}

impl World {
    fn new(seed: u64) -> Self {
        Self {
            random: Rng::with_seed(seed),
            second: 0,
            shard: Shard::default(),
            record: PulseRecord::default(),
            strays: vec![],
        }
    }

    fn round(&mut self, stormy: bool) {
        self.second += 1;
        let now = Timestamp::UNIX_EPOCH + Duration::from_secs(1_000_000 + self.second);
        self.record = self.record.prepared(now, self.random.u64(..));
        let expected = self.record.expected(MAX_REWIND);
        let mishap = if stormy { self.random.u8(..12) } else { u8::MAX };
        if mishap < 3 {
            self.strays.push((expected.clone(), self.record.next));
        }
        match mishap {
            0 => {}
            1 => _ = self.shard.look(&expected, self.record.next),
            _ => {
                let shown = self.shard.look(&expected, self.record.next);
                assert!(!self.record.is_foreign(&shown.latest), "control took its own pulse for another's");
                self.record = self.record.after(&shown, now);
            }
        }
        if stormy && !self.strays.is_empty() && self.random.bool() {
            let (expected, next) = self.strays[self.random.usize(..self.strays.len())].clone();
            self.shard.look(&expected, next);
        }
    }

    fn storm(&mut self) {
        for _ in 0..self.random.u8(1..60) {
            if self.random.u8(..10) == 0 {
                self.second += self.random.u64(..5000);
            }
            self.round(true);
        }
    }

    fn calm(&mut self, rounds: u64) {
        (0..rounds).for_each(|_| self.round(false));
    }
}

#[test]
fn outages_and_lost_looks_raise_no_alarm() {
    for seed in 0..SEEDS {
        let mut world = World::new(seed);
        world.storm();
        world.calm(2);
        assert!(!world.shard.quarantined && world.record.rewind.is_none(), "seed {seed}");
        assert_eq!(world.record.acknowledged, world.shard.shown.latest, "seed {seed}");
    }
}

#[test]
fn every_rewind_is_named_or_quarantined_by_its_length_and_the_old_database_never_serves_again() {
    for seed in 0..SEEDS {
        let mut world = World::new(seed);
        world.storm();
        world.calm(2);
        let standby = world.shard.clone();
        let lost = world.random.u64(1..40);
        // An outage in the lost span does not make it longer.
        world.second += world.random.u64(..2) * 3600;
        world.calm(lost);
        let mut old_primary = std::mem::replace(&mut world.shard, standby);
        world.storm();
        world.calm(2);

        let is_too_far = lost > MAX_REWIND.as_secs();
        assert_eq!(world.shard.quarantined, is_too_far, "seed {seed}");
        assert_eq!(
            world.record.rewind.as_ref().map(|rewind| rewind.span_ms),
            (!is_too_far).then_some(lost * 1000),
            "seed {seed}"
        );
        old_primary.look(&world.record.expected(MAX_REWIND), None);
        assert_eq!(old_primary.quarantined, !is_too_far, "seed {seed}");
    }
}

#[test]
fn a_copy_of_control_stops_beside_a_live_original_and_takes_over_from_a_dead_one() {
    for seed in 0..SEEDS {
        let mut world = World::new(seed);
        world.storm();
        let copy = world.record.clone();
        world.storm();
        let is_alive = world.random.bool();
        let mut watch = Watch::default();
        let verdict = (0..60).find_map(|second| {
            match world.strays.pop() {
                _ if is_alive => world.round(false),
                Some((expected, next)) => _ = world.shard.look(&expected, next),
                None => {}
            }
            let answers = second > 10 || world.random.u8(..4) > 0;
            let pulses = BTreeMap::from([(
                "a".to_owned(),
                if answers { Reading::Pulse(world.shard.shown.latest) } else { Reading::Silent },
            )]);
            let at = Duration::from_secs(second);
            let is_behind = copy.is_foreign(&world.shard.shown.latest);
            let verdict = watch.verdict(&Look {
                at,
                difference: Difference::Other,
                pulses,
                is_behind,
                peers: vec![],
                proxies: Proxies::Unknown,
            });
            Some(verdict).filter(|verdict| !matches!(verdict, Verdict::Wait(_)))
        });
        assert_eq!(verdict.map(|verdict| verdict == Verdict::TakeOver), Some(!is_alive), "seed {seed}");

        if !is_alive {
            let original =
                std::mem::replace(&mut world.record, copy.taken_over(Reading::Pulse(world.shard.shown.latest)));
            world.strays.clear();
            world.calm(3);
            assert!(!world.shard.quarantined && world.record.rewind.is_none(), "seed {seed}");
            assert!(original.is_foreign(&world.shard.shown.latest), "seed {seed}: the original would go on");
        }
    }
}
