//! Hash-ring placement and routing.
//!
//! The `ringway` program spreads object metadata over many PostgreSQL databases, and rebalances
//! them while clients read and write. This library lets a Rust program do a proxy's job itself:
//! [`client`] follows a ring, and [`placement`] says where a key lives.
//!
//! With `default-features = false` it builds without the servers, PostgreSQL or the commands.

#![warn(missing_docs, missing_debug_implementations)]
#![cfg_attr(not(feature = "cli"), allow(dead_code, unused_imports))]

pub mod client;
pub mod placement;

mod clock;
mod durable;
mod protocol;
mod sabotage;
mod transport;

#[cfg(feature = "cli")]
mod cli;
#[cfg(feature = "cli")]
mod control;
#[cfg(feature = "cli")]
mod postgres;
#[cfg(feature = "cli")]
mod proxy;
#[cfg(feature = "cli")]
mod shard;
#[cfg(test)]
#[cfg(feature = "cli")]
mod simulation;

#[cfg(feature = "cli")]
#[doc(hidden)]
pub use cli::main;

#[cfg(all(feature = "cli", any(test, fuzzing)))]
#[doc(hidden)]
pub mod fuzzing;
