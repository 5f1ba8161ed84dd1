//! Keeps each pnode one live database, and each ring under one live control.
//!
//! The primary commits each shard's next pulse in control's database, and only then stores it on the
//! shard. So a shard that shows an older one has gone back, and one that shows a pulse which control
//! never made has another control. `record` and `watch` decide, and `advance` and `doubt` do the I/O.

mod advance;
mod doubt;
pub(super) mod record;
#[cfg(test)]
mod simulation;
pub(super) mod watch;

pub(super) use advance::{advance, advance_group};
pub(super) use doubt::{adopt, await_verdict, check_no_other_control, notice_foreign, settle_doubts};
