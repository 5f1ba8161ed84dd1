//! Limits on the number and the bytes of requests that may wait or be under way.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

pub struct Quota {
    limits: (usize, usize),
    count: AtomicUsize,
    bytes: AtomicUsize,
}

impl Quota {
    pub fn new(count: usize, bytes: usize) -> Self {
        Self { limits: (count, bytes), count: AtomicUsize::new(0), bytes: AtomicUsize::new(0) }
    }

    pub fn reserve(&self, bytes: usize) -> Option<Reservation<'_>> {
        let reservation = Reservation(self, bytes);
        let before = (self.count.fetch_add(1, Relaxed), self.bytes.fetch_add(bytes, Relaxed));
        (before.0 < self.limits.0 && before.1 + bytes <= self.limits.1).then_some(reservation)
    }
}

pub struct Reservation<'a>(&'a Quota, usize);

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.0.count.fetch_sub(1, Relaxed);
        self.0.bytes.fetch_sub(self.1, Relaxed);
    }
}
