//! The points of a thread's latest requests, from which control estimates each vnode's rate.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use crate::placement::Point;

const SAMPLES: usize = 2048;
const WINDOW: Duration = Duration::from_secs(60);

#[derive(Default)]
#[repr(align(128))]
pub struct Recent(Mutex<VecDeque<(Point, Instant)>>);

impl Recent {
    pub fn note(&self, point: Point, at: Instant) {
        let mut recent = self.0.lock();
        if recent.len() == SAMPLES {
            recent.pop_front();
        }
        recent.push_back((point, at));
    }

    /// Each point, with the requests a second that it stands for.
    pub fn rates(&self) -> Vec<(u64, f32)> {
        let recent = self.0.lock();
        let now = Instant::now();
        let span = recent
            .front()
            .filter(|_| recent.len() == SAMPLES)
            .map_or(WINDOW, |(_, oldest)| (now - *oldest).clamp(Duration::from_millis(1), WINDOW));
        recent
            .iter()
            .filter(|(_, at)| now - *at <= WINDOW)
            .map(|(point, _)| (point.0, span.as_secs_f32().recip()))
            .collect()
    }
}
