//! A shard's two parts in a handoff, which needs no manager once both shards are armed.

mod parking;
pub(crate) mod source;
pub(crate) mod target;
