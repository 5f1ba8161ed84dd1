//! One thread's way to one pnode: batches for a shard, or connections to a user's server.

use std::sync::{Arc, OnceLock};

use http::HeaderValue;

use super::servers::Servers;
use crate::{
    client::shard::ShardClient,
    placement::{Pnode, Ring},
    protocol::batch::{Outcome, Read, Write},
    proxy::{limits::Quota, metrics::Meters},
    transport::{
        batcher::{Batcher, Runner},
        endpoints::Clients,
    },
};

/// Few lanes make large batches. The second keeps requests flowing past one that is slow.
const WRITE_LANES: usize = 2;

const READ_LANES: usize = 3;

const MAX_HELD: usize = 8192;

const MAX_HELD_BYTES: usize = 32 << 20;

pub struct Reads(ShardClient);

impl Runner for Reads {
    type Item = Read;
    const SPREADS: bool = true;

    fn bytes(read: &Read) -> usize {
        read.key.joined().len()
    }

    async fn run(&self, reads: Vec<Read>) -> Vec<Outcome> {
        self.0.read(reads).await
    }
}

pub struct Writes(ShardClient);

impl Runner for Writes {
    type Item = Write;

    fn bytes(write: &Write) -> usize {
        write.bytes()
    }

    async fn run(&self, writes: Vec<Write>) -> Vec<Outcome> {
        self.0.write(writes, None).await
    }
}

/// Nothing here connects until it is used, so each has the parts for both backends.
pub struct Upstream {
    pub pnode: Pnode,
    pub shard: ShardClient,
    pub reads: Arc<Batcher<Reads>>,
    pub writes: Arc<Batcher<Writes>>,
    pub servers: Servers,
    /// Each pnode has its own, so that one that is down leaves room for the others.
    pub held: Quota,
    pub name: HeaderValue,
    pub meters: OnceLock<Meters>,
}

impl Upstream {
    pub fn new(ring: &Ring, pnode: &Pnode, clients: &Clients) -> Self {
        let shard = ShardClient::of(clients, ring, pnode).following_moves();
        Self {
            pnode: pnode.clone(),
            reads: Batcher::new(Reads(shard.clone()), READ_LANES),
            writes: Batcher::new(Writes(shard.clone()), WRITE_LANES),
            shard,
            servers: Servers::new(&pnode.urls),
            held: Quota::new(MAX_HELD, MAX_HELD_BYTES),
            name: HeaderValue::from_str(&pnode.name).unwrap_or(HeaderValue::from_static("")),
            meters: OnceLock::new(),
        }
    }

    pub fn meters(&self) -> &Meters {
        self.meters.get_or_init(|| Meters::new(&self.pnode.name))
    }
}
