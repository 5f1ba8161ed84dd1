//! The requests that one thread has out on an `http` ring. A barrier waits only for those that the
//! ring would no longer send where they went.

use std::sync::Arc;

use parking_lot::Mutex;
use slab::Slab;

use crate::{
    client::retry,
    placement::{Point, Ring, RingVersion, Slot, Transit},
};

pub struct Routed {
    pub point: Point,
    pub owner: Slot,
    pub version: RingVersion,
    pub writes: bool,
}

impl Routed {
    /// A read may go on at the source until the target takes writes, so that none waits for it.
    fn is_outdated(&self, ring: &Ring) -> bool {
        let entry = ring.locate_point(self.point).entry;
        retry::gate(ring, &entry, self.writes).is_err()
            || (entry.slot != self.owner && entry.transit == Transit::Settled)
    }
}

#[derive(Default)]
pub struct InFlight(Mutex<Slab<Routed>>);

/// The request is out until this is dropped.
pub struct Flight(Arc<InFlight>, usize);

impl Drop for Flight {
    fn drop(&mut self) {
        self.0.0.lock().remove(self.1);
    }
}

impl InFlight {
    /// The caller still holds the ring that routed it, so a barrier cannot miss both.
    pub fn add(self: &Arc<Self>, routed: Routed) -> Flight {
        Flight(Arc::clone(self), self.0.lock().insert(routed))
    }

    pub fn oldest_outdated(&self, ring: &Ring) -> Option<RingVersion> {
        let requests = self.0.lock();
        let older = requests.iter().map(|(_, routed)| routed).filter(|routed| routed.version < ring.version());
        older.filter(|routed| routed.is_outdated(ring)).map(|routed| routed.version).min()
    }
}
