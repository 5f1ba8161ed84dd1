//! The network, the proxies, the clients and the checks.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::{
    managers::Managers,
    shards::{Request, Shard},
};
use crate::{
    client::retry,
    placement::{Point, Ring, RingVersion, fixtures},
    protocol::batch::Refusal,
};

#[derive(Clone, Copy)]
pub struct Scale {
    pub pnodes: usize,
    pub proxies: usize,
    pub vnodes: u32,
    pub keys: usize,
    pub operations: usize,
    pub stormy_steps: usize,
}

#[derive(Debug)]
#[expect(dead_code, reason = "the words are for whoever reads a failure")]
pub enum Violation {
    WrongData(String),
    NeedsAPerson(String),
    NeverEnded(String),
}

#[derive(Debug, Default)]
pub struct Tally {
    pub commits: u64,
    pub rollbacks: u64,
    pub writes: u64,
    pub late_refusals: u64,
    /// A digest of all that happened.
    pub trace: u64,
}

/// From a manager to a shard. `call` says who waits for the answer.
#[derive(Clone)]
pub struct Message {
    pub shard: usize,
    pub call: u64,
    pub request: Request,
}

struct ClientRequest {
    proxy: usize,
    key: Point,
    /// `Some(None)` deletes.
    write: Option<Option<u64>>,
    /// Where it is on its way to, and under which version.
    sent: Option<(usize, RingVersion)>,
}

pub struct World {
    pub random: Rng,
    pub scale: Scale,
    /// Faults happen only while this is set.
    pub stormy: bool,
    /// Every version, oldest first.
    pub rings: Vec<Ring>,
    pub shards: Vec<Shard>,
    pub managers: Managers,
    pub network: Vec<Message>,
    /// Messages that may arrive at any later time, again or at last.
    pub strays: Vec<Message>,
    /// The position in `rings` that each has reached.
    pub proxies: Vec<usize>,
    pub keys: Vec<Point>,
    pub tally: Tally,
    /// What the last applied write left.
    truth: BTreeMap<Point, u64>,
    requests: Vec<ClientRequest>,
}

impl World {
    pub fn new(seed: u64, scale: Scale) -> Self {
        let mut random = Rng::with_seed(seed);
        let ring = fixtures::ring(scale.vnodes, &vec![1.0; scale.pnodes]);
        let mut keys: Vec<_> = (0..scale.keys).map(|_| Point(random.u64(..))).collect();
        keys.sort();
        let shards = ring.pnodes().iter().map(|pnode| Shard::owning(&ring, pnode.slot)).collect();
        let network = vec![];
        let strays = vec![];
        let requests = vec![];
        let proxies = vec![0; scale.proxies];
        Self {
            random,
            scale,
            stormy: true,
            rings: vec![ring],
            shards,
            managers: Managers::default(),
            network,
            strays,
            proxies,
            keys,
            tally: Tally::default(),
            truth: BTreeMap::new(),
            requests,
        }
    }

    pub fn ring(&self) -> &Ring {
        &self.rings[self.rings.len() - 1]
    }

    /// True once in `times`, during the storm.
    pub fn mishap(&mut self, times: u32) -> bool {
        self.stormy && self.random.u32(..times) == 0
    }

    pub fn pick(&mut self, count: usize) -> Option<usize> {
        (count > 0).then(|| self.random.usize(..count))
    }

    pub fn run(mut self) -> Result<Tally, Violation> {
        for _ in 0..self.scale.stormy_steps {
            self.step()?;
        }
        self.stormy = false;
        for _ in 0..self.scale.stormy_steps * 50 {
            if self.managers.are_idle() && self.requests.is_empty() {
                (0..self.shards.len()).try_for_each(|shard| self.check_shard(shard))?;
                return self.check_owners().map(|()| self.tally);
            }
            self.step()?;
        }
        Err(Violation::NeverEnded(format!("{} requests, and {:?}", self.requests.len(), self.managers)))
    }

    fn step(&mut self) -> Result<(), Violation> {
        let choice = self.random.u8(..100);
        let version = self.ring().version();
        match choice {
            0..30 => self.drive()?,
            30..55 => self.deliver()?,
            55..68 => self.commit_chunk()?,
            68..84 => self.serve_a_client()?,
            84..88 => self.poll(),
            88..91 => self.purge()?,
            91..95 => self.administer(),
            _ => self.deliver_a_stray()?,
        }
        self.tally.trace = xxhash_rust::xxh3::xxh3_64_with_seed(
            &[choice, self.network.len() as u8, version.0 as u8],
            self.tally.trace,
        );
        if self.ring().version() == version { Ok(()) } else { self.check_owners() }
    }

    fn deliver(&mut self) -> Result<(), Violation> {
        let Some(message) = self.pick(self.network.len()).map(|at| self.network.swap_remove(at)) else { return Ok(()) };
        if self.mishap(3) {
            self.strays.push(message.clone());
        }
        if self.mishap(40) { Ok(()) } else { self.receive(message) }
    }

    fn deliver_a_stray(&mut self) -> Result<(), Violation> {
        let Some(at) = self.pick(self.strays.len()) else { return Ok(()) };
        let message = if self.mishap(2) { self.strays[at].clone() } else { self.strays.swap_remove(at) };
        self.receive(message)
    }

    fn poll(&mut self) {
        for _ in 0..self.proxies.len().div_ceil(3) {
            let proxy = self.random.usize(..self.proxies.len());
            let latest = self.rings.len() - 1;
            // The first proxy hardly ever hears, and any may get a delta that is already old.
            if !self.stormy || proxy > 0 || self.mishap(20) {
                self.proxies[proxy] =
                    if self.mishap(4) { self.random.usize(self.proxies[proxy]..=latest) } else { latest };
            }
        }
    }

    fn serve_a_client(&mut self) -> Result<(), Violation> {
        if self.stormy && self.requests.len() < 6 * self.scale.operations && self.mishap(3) {
            let proxy = self.random.usize(..self.proxies.len());
            let key = self.keys[self.random.usize(..self.keys.len())];
            let value = self.random.u64(..);
            self.requests.push(ClientRequest {
                proxy,
                key,
                write: [None, Some(None), Some(Some(value)), Some(Some(value))][self.random.usize(..4)],
                sent: None,
            });
        }
        let Some(mut request) = self.pick(self.requests.len()).map(|at| self.requests.swap_remove(at)) else {
            return Ok(());
        };
        let refused = match request.sent.take() {
            Some((shard, routed)) => match self.apply(shard, &request)? {
                Ok(()) => return Ok(()),
                Err(refusal) => Some((refusal, routed)),
            },
            None => {
                let ring = &self.rings[self.proxies[request.proxy]];
                let found = ring.locate_point(request.key);
                let verdict = retry::gate(&found.entry, ring.version(), request.write.is_some());
                request.sent = verdict.is_ok().then_some((found.index, ring.version()));
                verdict.err().map(|refusal| (refusal, ring.version()))
            }
        };
        match refused {
            Some((refusal, routed)) if !retry::is_transient(&refusal, routed) => {
                return Err(Violation::NeedsAPerson(format!("a move failed a request: {refusal}")));
            }
            // The hold timeout.
            Some(_) if self.mishap(6) => {}
            _ => self.requests.push(request),
        }
        Ok(())
    }

    fn apply(&mut self, shard: usize, request: &ClientRequest) -> Result<Result<(), Refusal>, Violation> {
        let key = request.key;
        let expected = self.truth.get(&request.key).copied();
        let found = match self.shards[shard].serve(key, request.write) {
            Ok(found) => found,
            Err(refusal) => return Ok(Err(refusal)),
        };
        if found != expected {
            return Err(Violation::WrongData(format!(
                "a client found {found:?} at {key} on shard {shard}, after {expected:?} was acknowledged"
            )));
        }
        if let Some(write) = request.write {
            self.tally.writes += 1;
            self.truth.remove(&key);
            self.truth.extend(write.map(|value| (key, value)));
            (0..self.shards.len())
                .try_for_each(|other| self.check_key(other, key, other == self.ring().locate_point(key).index))?;
        }
        Ok(Ok(()))
    }

    fn check_key(&self, shard: usize, key: Point, is_owner: bool) -> Result<(), Violation> {
        let Shard { fence, rows, .. } = &self.shards[shard];
        if (is_owner || fence.at(key).state.serves()) && rows.get(&key) != self.truth.get(&key) {
            return Err(Violation::WrongData(format!(
                "shard {shard}, whose fence is {}, has {:?} at {key} and not {:?}",
                fence.at(key).state,
                rows.get(&key),
                self.truth.get(&key)
            )));
        }
        Ok(())
    }

    /// Whoever would answer for a key has its last write.
    pub fn check_shard(&self, shard: usize) -> Result<(), Violation> {
        let served = self.shards[shard].fence.intervals().iter().filter(|interval| interval.status.state.serves());
        served
            .flat_map(|interval| {
                self.keys[self.keys.partition_point(|key| *key < interval.range.start)..]
                    .iter()
                    .take_while(|key| **key <= interval.range.end)
            })
            .try_for_each(|key| self.check_key(shard, *key, false))
    }

    /// So has whoever the ring names.
    fn check_owners(&self) -> Result<(), Violation> {
        self.keys.iter().try_for_each(|key| self.check_key(self.ring().locate_point(*key).index, *key, true))
    }
}
