//! Placement without the proxy hop: follow a ring, and ask it where a key lives.
//!
//! ```no_run
//! use ringway::{client::Follower, placement::{Key, State}};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let follower = Follower::builder(["http://127.0.0.1:7000"])
//!     .ring("photos")
//!     .serve_status("127.0.0.1:7300".parse()?)
//!     .start()
//!     .await?;
//!
//! // Hold the ring until the request that it routed has ended: barriers wait for that.
//! let ring = follower.ring();
//! let place = ring.locate(&Key::new("alice", "holiday", "beach.jpg")?);
//! if place.state() == State::Writable {
//!     println!("write to {}", place.pnode().urls()[0]);
//! }
//! # Ok(())
//! # }
//! ```

mod builder;
pub(crate) mod bulk;
mod cache;
pub(crate) mod control;
pub(crate) mod detours;
pub(crate) mod feed;
mod follower;
pub(crate) mod retry;
pub(crate) mod shard;
pub(crate) mod stride;

pub use builder::{Builder, Error};
pub use follower::{Follower, Lease};
