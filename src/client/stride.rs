//! Sizes the steps of a copy by how long they take, so that no link is too slow and no document too large.

use std::time::Duration;

use crate::protocol::shard::MAX_CHUNK_BYTES;

const MAX_ROWS: u32 = 10_000;
const FEWEST_BYTES: u32 = 16 << 10;
const SHORT_LIMIT: Duration = Duration::from_millis(600);
/// A fifth of what a call may take.
const LONG_LIMIT: Duration = Duration::from_secs(5);

/// The size of the next step. It starts small.
pub(crate) struct Stride {
    pub rows: u32,
    pub bytes: u32,
    quickest: Option<Duration>,
}

impl Default for Stride {
    fn default() -> Self {
        Self { rows: 250, bytes: 256 << 10, quickest: None }
    }
}

impl Stride {
    /// The least that a step has taken, which is mostly the way there and back.
    pub fn round_trip(&self) -> Duration {
        self.quickest.unwrap_or_default()
    }

    /// How long a step should take at most. On a far link, small steps would be nearly all waiting.
    pub fn limit(&self) -> Duration {
        (3 * self.round_trip()).clamp(SHORT_LIMIT, LONG_LIMIT)
    }

    pub fn note(&mut self, took: Duration) {
        self.quickest = Some(self.quickest.map_or(took, |quickest| quickest.min(took)));
        let factor = (0.8 * self.limit().div_duration_f64(took.max(Duration::from_micros(1)))).clamp(0.1, 2.0);
        let scaled = |size: u32| (f64::from(size) * factor).ceil() as u32;
        self.rows = scaled(self.rows).clamp(1, MAX_ROWS);
        self.bytes = scaled(self.bytes).clamp(FEWEST_BYTES, MAX_CHUNK_BYTES);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The bytes of a step and its seconds, once a link has been tried for a while.
    fn settled(latency: f64, bytes_per_second: f64) -> (u32, f64) {
        let mut stride = Stride::default();
        let time = |stride: &Stride| latency + f64::from(stride.bytes) / bytes_per_second;
        (0..50).for_each(|_| stride.note(Duration::from_secs_f64(time(&stride))));
        (stride.bytes, time(&stride))
    }

    #[test]
    fn steps_are_large_on_a_far_link_and_short_on_a_narrow_one() {
        assert_eq!(settled(0.001, 1e9).0, MAX_CHUNK_BYTES);
        assert_eq!(settled(1.1, 1e9).0, MAX_CHUNK_BYTES);
        assert!(settled(0.001, 7e5).1 < 1.0);
        assert!(settled(0.5, 2e4).1 < 5.0);
    }
}
