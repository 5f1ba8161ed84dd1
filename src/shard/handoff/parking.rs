//! When a target asks its source to park writes, and for how long. This is pure.

use std::time::Duration;

/// A tail that is worth making writes wait for.
const SMALL_POINTS: usize = 32;
const SMALL_BYTES: usize = 256 << 10;
/// After so many rounds, the tail is taken to be as small as it will get.
const PATIENT_ROUNDS: u32 = 4;
const SHORTEST: Duration = Duration::from_millis(10);
const USUAL_LIMIT: Duration = Duration::from_secs(1);
/// For links on which one round takes most of a second. It is well inside a proxy's hold timeout.
const HARD_LIMIT: Duration = Duration::from_secs(4);

/// What the last round was like.
pub struct Pulled {
    pub points: usize,
    pub bytes: usize,
    /// It took all of the log.
    pub is_whole: bool,
    pub was_parked: bool,
    pub took: Duration,
}

#[derive(Default)]
pub struct ParkingPlan {
    unparked_rounds: u32,
    /// Parkings that have ended without a commit.
    failures: u32,
    was_parked: bool,
    length: Duration,
}

impl ParkingPlan {
    pub fn note(&mut self, round: &Pulled) {
        self.failures += u32::from(self.was_parked && !round.was_parked);
        self.was_parked = round.was_parked;
        self.unparked_rounds += u32::from(!round.was_parked);
        let is_small = round.is_whole && round.points <= SMALL_POINTS && round.bytes <= SMALL_BYTES;
        // A long log that is being drained needs no parking. One that keeps its length does.
        let patience = if round.is_whole { PATIENT_ROUNDS } else { 8 * PATIENT_ROUNDS };
        let limit = (round.took * 3 / 2).clamp(USUAL_LIMIT, HARD_LIMIT);
        self.length = match is_small || self.unparked_rounds >= patience {
            true => ((round.took * 2).max(SHORTEST) * (1 << self.failures.min(8))).min(limit),
            false => Duration::ZERO,
        };
    }

    pub fn park_ms(&self) -> u16 {
        self.length.as_millis() as u16
    }

    /// Writers that outlast the longest parking are slowed as well.
    pub fn brake_ms(&self) -> u16 {
        if self.length >= USUAL_LIMIT && self.failures >= 2 { 2 << self.failures.min(9) } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn round(points: usize, millis: u64, was_parked: bool) -> Pulled {
        Pulled { points, bytes: 0, is_whole: true, was_parked, took: Duration::from_millis(millis) }
    }

    fn asked(rounds: impl IntoIterator<Item = Pulled>) -> Vec<u16> {
        let mut plan = ParkingPlan::default();
        let ask = |round| {
            plan.note(&round);
            plan.park_ms()
        };
        rounds.into_iter().map(ask).collect()
    }

    #[test]
    fn parking_waits_for_a_small_tail_and_follows_the_round_trip() {
        assert_eq!(asked([round(500, 20, false), round(5, 2, false)]), [0, 10]);
        assert_eq!(asked([round(5, 300, false), round(5, 600, false), round(5, 2000, false)]), [600, 1000, 3000]);
        assert_eq!(asked([500; 4].map(|points| round(points, 20, false))), [0, 0, 0, 40]);
    }

    #[test]
    fn parking_that_was_too_short_doubles_up_to_a_second() {
        let lengths = asked((0..20).map(|at| round(5, 2, at % 2 == 1)));
        assert_eq!(
            lengths.into_iter().step_by(2).collect::<Vec<_>>(),
            [10, 20, 40, 80, 160, 320, 640, 1000, 1000, 1000]
        );
    }
}
