//! Tests of the whole product, from outside: real processes on real PostgreSQL.

#![allow(clippy::unwrap_used, reason = "a test's helpers should stop it too")]

#[path = "../support/mod.rs"]
mod support;

mod chaos;
mod commands;
mod crashes;
mod data;
mod holds;
mod listing;
mod managers;
mod moves;
mod ranges;
mod recovery;
mod stale;
mod topology;
