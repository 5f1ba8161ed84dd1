//! Connections to shards and to users' servers.

pub mod framing;
pub mod head;
pub mod pnode;
pub mod servers;
