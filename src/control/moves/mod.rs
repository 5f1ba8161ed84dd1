//! Moves vnodes, a wave at a time. Each phase is recorded, under a new ring version, before any of
//! its commands is sent, and every command is safe to repeat.

mod copy;
mod driver;
pub(super) mod step;
mod targets;
mod wave;
mod webhook;

pub(super) use driver::{finish_wave, run};
pub(super) use wave::{Leg, Wave};
pub(crate) use webhook::contract;
