//! Moves vnodes, a wave at a time. Each phase is recorded, under a new ring version, before any of
//! its commands is sent, and every command is safe to repeat.

mod copy;
mod driver;
mod handoff;
mod targets;
mod webhook;

pub use driver::{finish_wave, run};
pub(crate) use webhook::contract;
