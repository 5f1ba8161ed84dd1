//! Decides who owns what after a database was restored or lost. It takes the place of every
//! unfinished operation on the ring, and starts one that brings the fences to its decision.

pub mod pnode;
pub mod ring;
mod supersede;
