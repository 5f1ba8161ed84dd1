//! Turns what control has seen into findings. Each names a part, its cause, its cost and the next step.

pub mod operations;
pub mod pnodes;
pub mod processes;
pub mod proxies;

use crate::protocol::topology::DEFAULT_RING;

/// What a command needs at its end, to be about this ring.
pub fn ring_flag(ring: &str) -> String {
    if ring == DEFAULT_RING { String::new() } else { format!(" --ring {ring}") }
}
