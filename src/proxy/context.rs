//! What all threads of a proxy share.

use std::{
    path::PathBuf,
    sync::{Arc, atomic::AtomicU64},
    time::Duration,
};

use super::{failures::Failures, limits::Quota, traffic::Recent};
use crate::{client::feed::Feed, transport::server::Server};

pub(crate) struct Settings {
    pub controls: Vec<String>,
    pub ring: String,
    pub cache_dir: Option<PathBuf>,
    pub threads: usize,
    pub hold_timeout: Duration,
    pub upstream_timeout: Duration,
    pub fresh_write_connections: bool,
    pub trust_forwarded_proto: bool,
}

pub struct Proxy {
    pub settings: Settings,
    pub server: Server,
    pub feed: Arc<Feed>,
    pub access_log: bool,
    pub failures: Failures,
    pub held_reads: AtomicU64,
    pub held_writes: AtomicU64,
    /// For the large documents of all requests under way.
    pub bodies: Quota,
    /// One for each thread.
    pub traffic: Vec<Recent>,
}
