//! When a request is sent, held or failed. A write is only ever sent again after a refusal.

use crate::{
    placement::{Backend, Entry, Mode, Ring, RingVersion, Transit},
    protocol::{ApiError, Code, batch::Refusal},
};

/// What the ring alone says against sending a request. In a move on a `store` ring, the fence decides.
pub(crate) fn gate(ring: &Ring, entry: &Entry, writes: bool) -> Result<(), Refusal> {
    let version = ring.version();
    match entry.mode {
        Mode::Disabled => Err(Refusal::Disabled(version)),
        Mode::ReadOnly | Mode::Snapshot if writes => Err(Refusal::ReadOnly(version)),
        _ if writes && entry.transit != Transit::Settled && ring.backend() == Backend::Http => Err(Refusal::Moving),
        _ => Ok(()),
    }
}

/// Whether waiting may help a request that was routed under `routed`.
pub(crate) fn is_transient(refusal: &Refusal, routed: RingVersion) -> bool {
    match refusal {
        Refusal::Moving | Refusal::NotOwner | Refusal::Moved(_) | Refusal::Unavailable(_) => true,
        // If our ring is the newer, the order has been lifted and the fence is about to follow.
        Refusal::ReadOnly(ordered) | Refusal::Disabled(ordered) => *ordered < routed,
        Refusal::Quarantined | Refusal::Overloaded => false,
    }
}

/// The 503 for a request that is not going to be sent again.
pub(crate) fn give_up(refusal: &Refusal, routed: RingVersion, pnode: &str) -> ApiError {
    let code = match refusal {
        Refusal::Moving | Refusal::ReadOnly(_) => Code::VnodeReadOnly,
        Refusal::Disabled(_) => Code::VnodeDisabled,
        Refusal::Overloaded => Code::Overloaded,
        Refusal::NotOwner | Refusal::Moved(_) | Refusal::Quarantined | Refusal::Unavailable(_) => {
            Code::PnodeUnavailable
        }
    };
    let error = code.because(format!("nothing was applied on pnode {pnode}: {refusal}"));
    if is_transient(refusal, routed) || code == Code::Overloaded { error } else { error.lasting() }
}
