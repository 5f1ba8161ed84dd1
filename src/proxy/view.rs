//! One version of the ring, with a thread's connections to each of its pnodes.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, OnceLock},
};

use http::{HeaderMap, HeaderName, HeaderValue};

use super::{forward::Servers, hold::Room, metrics::Meters};
use crate::{
    client::shard::ShardClient,
    placement::{Location, Pnode, PointRange, Ring, Slot, VnodeId},
    protocol::batch::{Outcome, Read, Write},
    transport::{
        batcher::{Batcher, Runner},
        endpoints::Directory,
    },
};

/// Few lanes make large batches. The second keeps requests flowing past one that is slow.
const WRITE_LANES: usize = 2;
const READ_LANES: usize = 3;
const MAX_HELD: usize = 8192;
const MAX_HELD_BYTES: usize = 32 << 20;

pub(super) struct Reads(ShardClient);
pub(super) struct Writes(ShardClient);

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
pub(super) struct Upstream {
    pub pnode: Pnode,
    pub shard: ShardClient,
    pub reads: Arc<Batcher<Reads>>,
    pub writes: Arc<Batcher<Writes>>,
    pub servers: Servers,
    /// Each pnode has its own, so that one that is down leaves room for the others.
    pub held: Room,
    name: HeaderValue,
    meters: OnceLock<Meters>,
}

impl Upstream {
    fn new(ring: &Ring, pnode: &Pnode, directory: &Directory) -> Self {
        let shard = ShardClient::of(directory, ring, pnode);
        Self {
            pnode: pnode.clone(),
            reads: Batcher::new(Reads(shard.clone()), READ_LANES),
            writes: Batcher::new(Writes(shard.clone()), WRITE_LANES),
            shard,
            servers: Servers::new(&pnode.urls),
            held: Room::new(MAX_HELD, MAX_HELD_BYTES),
            name: HeaderValue::from_str(&pnode.name).unwrap_or(HeaderValue::from_static("")),
            meters: OnceLock::new(),
        }
    }

    pub fn meters(&self) -> &Meters {
        self.meters.get_or_init(|| Meters::new(&self.pnode.name))
    }
}

pub(super) struct View {
    pub ring: Arc<Ring>,
    /// In the order of the ring's pnodes.
    pub upstreams: Arc<[Arc<Upstream>]>,
    version: HeaderValue,
    holdings: OnceLock<BTreeMap<Slot, Vec<PointRange>>>,
}

/// Where a request was last sent.
pub(super) struct Placed {
    pub upstream: Arc<Upstream>,
    version: HeaderValue,
    vnode: VnodeId,
}

impl View {
    pub fn new(ring: Arc<Ring>, old: Option<&Self>, directory: &Directory) -> Self {
        let upstreams = match old {
            Some(old) if Arc::ptr_eq(old.ring.header(), ring.header()) => Arc::clone(&old.upstreams),
            _ => {
                let known: HashMap<_, _> = old
                    .iter()
                    .flat_map(|old| old.upstreams.iter())
                    .map(|known| ((&known.pnode.name, &known.pnode.urls), known))
                    .collect();
                let upstream = |pnode: &Pnode| {
                    known
                        .get(&(&pnode.name, &pnode.urls))
                        .map_or_else(|| Arc::new(Upstream::new(&ring, pnode, directory)), |known| Arc::clone(known))
                };
                ring.pnodes().iter().map(upstream).collect()
            }
        };
        Self { version: ring.version().0.into(), ring, upstreams, holdings: OnceLock::new() }
    }

    pub fn holdings(&self) -> &BTreeMap<Slot, Vec<PointRange>> {
        self.holdings.get_or_init(|| self.ring.holdings())
    }

    pub fn place(&self, found: &Location<'_>) -> Placed {
        Placed {
            upstream: Arc::clone(&self.upstreams[found.index]),
            version: self.version.clone(),
            vnode: found.vnode(),
        }
    }
}

impl Placed {
    pub fn label(self, headers: &mut HeaderMap) {
        headers.insert(const { HeaderName::from_static("ringway-ring-version") }, self.version);
        headers.insert(const { HeaderName::from_static("ringway-vnode") }, self.vnode.0.into());
        headers.insert(const { HeaderName::from_static("ringway-pnode") }, self.upstream.name.clone());
    }
}
