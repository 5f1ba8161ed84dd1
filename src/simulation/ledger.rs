//! Control's database in memory, with one ring. Transactions take turns, and may be slow, fail, or
//! commit without saying so.

use std::{collections::BTreeMap, sync::Arc};

use async_trait::async_trait;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::OwnedMutexGuard;

use super::weather::{latency, mishap};
use crate::{
    clock,
    control::{
        ledger::{Ledger, LedgerTransaction, Transaction},
        rules::{
            claims::{Claim, Wants},
            operation::{Checkpoint, Work},
        },
        store::{
            Stored,
            members::{Member, Members},
            operations::Record,
            rings::{Head, Note, RingRow},
        },
    },
    placement::{Edit, Ring, VnodeId, planner::Move},
    protocol::{
        Code, PROTOCOL,
        cluster::ProxySession,
        operation::{Held, Operation, OperationId, OperationState, Phase, Progress, Tuning},
        shard::Expected,
        topology::{PnodeSpec, Topology},
    },
};

#[derive(Clone)]
pub struct Book {
    pub ring: Arc<Ring>,
    pub next_vnode: VnodeId,
    /// Those that are not finished, and the last to finish.
    pub operations: BTreeMap<OperationId, Record>,
    pub claims: Vec<Claim>,
    phases: BTreeMap<(OperationId, VnodeId), Phase>,
    last_operation: i64,
    /// The versions that this transaction has issued, each with its summary.
    issued: Vec<(Arc<Ring>, String)>,
}

impl Book {
    pub fn issue(&mut self, edit: Edit, summary: &str) -> Ring {
        self.next_vnode = edit.upserts.iter().map(|entry| VnodeId(entry.id.0 + 1)).fold(self.next_vnode, VnodeId::max);
        let (ring, _) = self.ring.next(edit, clock::now()).unwrap();
        self.ring = Arc::new(ring.clone());
        self.issued.push((Arc::clone(&self.ring), summary.into()));
        ring
    }

    pub fn start(&mut self, work: Work, checkpoint: Checkpoint, tuning: Tuning) -> OperationId {
        self.operations.retain(|_, record| !record.shown.state.is_finished());
        self.last_operation += 1;
        let id = OperationId(self.last_operation);
        let shown = Operation {
            id,
            ring: self.ring.name().into(),
            kind: work.kind().into(),
            state: OperationState::Running,
            detail: String::new(),
            held: None,
            progress: Progress::default(),
            moves: vec![],
            next_moves_after: None,
            tuning,
            owner: None,
            epoch: 0,
            requested_by: String::new(),
            reason: String::new(),
            warnings: vec![],
            created_at: clock::now(),
            finished_at: None,
        };
        let ring_id = self.ring.id().into();
        let record = Record {
            shown,
            ring_id,
            work,
            checkpoint,
            stop_request: None,
            turn: 0,
            seconds_without_progress: 0.0,
            staffed: true,
            now: clock::now(),
        };
        self.operations.insert(id, record);
        id
    }

    pub fn stop(&mut self, id: OperationId, state: OperationState, detail: &str, held: Option<Held>) {
        let shown = &mut self.operations.get_mut(&id).unwrap().shown;
        (shown.state, shown.detail, shown.held, shown.epoch) = (state, detail.into(), held, shown.epoch + 1);
        if state.is_finished() {
            self.claims.retain(|claim| claim.operation != id);
            self.phases.retain(|(of, _), _| *of != id);
        }
    }

    fn head(&self) -> Head {
        let ring = &self.ring;
        Head {
            name: ring.name().into(),
            id: ring.id().into(),
            version: ring.version(),
            digest: ring.digest(),
            halted: None,
            doubt: None,
        }
    }

    fn row(&self) -> RingRow {
        let pnodes = self.ring.pnodes().iter().map(|pnode| PnodeSpec {
            name: pnode.name.clone(),
            url: pnode.urls.clone().into(),
            weight: pnode.weight,
            capacity: None,
        });
        let topology = Topology { pnodes: pnodes.collect(), ..Topology::default() };
        RingRow {
            head: self.head(),
            next_vnode: self.next_vnode,
            topology,
            settled: false,
            aliases: BTreeMap::new(),
            now: clock::now(),
        }
    }

    fn owned(&mut self, record: &Record) -> Option<&mut Record> {
        self.operations
            .get_mut(&record.shown.id)
            .filter(|now| (now.shown.epoch, now.turn) == (record.shown.epoch, record.turn))
    }
}

type History = Vec<(Arc<Ring>, String)>;

#[derive(Clone)]
pub struct MemoryLedger {
    book: Arc<Mutex<Book>>,
    turn: Arc<tokio::sync::Mutex<()>>,
    /// Every version with its summary, oldest first.
    pub history: Arc<Mutex<History>>,
    serials: Arc<Mutex<BTreeMap<String, u64>>>,
    proxies: usize,
}

async fn statement() -> Stored<()> {
    latency().await;
    if mishap(2000) { Err(Code::Unavailable.because("the connection is lost")) } else { Ok(()) }
}

impl MemoryLedger {
    /// Each pnode's database has the pnode's name for its id.
    pub fn new(ring: Ring, proxies: usize) -> Self {
        let ring = Arc::new(ring);
        let book = Book {
            next_vnode: VnodeId(ring.vnode_count() as u32),
            ring: Arc::clone(&ring),
            operations: BTreeMap::new(),
            claims: vec![],
            phases: BTreeMap::new(),
            last_operation: 0,
            issued: vec![],
        };
        let serials = ring.pnodes().iter().map(|pnode| (pnode.name.clone(), 0)).collect();
        Self {
            book: Arc::new(Mutex::new(book)),
            turn: Arc::default(),
            history: Arc::new(Mutex::new(vec![(ring, String::new())])),
            serials: Arc::new(Mutex::new(serials)),
            proxies,
        }
    }

    pub fn look<T>(&self, query: impl FnOnce(&Book) -> T) -> T {
        query(&self.book.lock())
    }

    /// A transaction of the API or of the primary.
    pub async fn change<T>(&self, edit: impl FnOnce(&mut Book) -> T) -> T {
        let _turn = self.turn.lock().await;
        let mut book = self.book.lock();
        let result = edit(&mut book);
        self.history.lock().append(&mut book.issued);
        result
    }

    async fn read<T>(&self, query: impl FnOnce(&Book) -> T) -> Stored<T> {
        statement().await.map(|()| self.look(query))
    }
}

#[async_trait]
impl Ledger for MemoryLedger {
    async fn ring(&self, _: &str) -> Stored<(Head, Arc<Ring>)> {
        self.read(|book| (book.head(), Arc::clone(&book.ring))).await
    }

    async fn ring_row(&self, _: &str) -> Stored<RingRow> {
        self.read(Book::row).await
    }

    async fn ring_with_claims(&self, _: &str) -> Stored<(Head, Arc<Ring>, Vec<Claim>)> {
        self.read(|book| (book.head(), Arc::clone(&book.ring), book.claims.clone())).await
    }

    async fn claims(&self) -> Stored<Vec<Claim>> {
        self.read(|book| book.claims.clone()).await
    }

    async fn members(&self, _: &str) -> Stored<Members> {
        let member = |(pnode, serial): (&String, &u64)| {
            let mut member = Member::default();
            member.expected = Expected { database_id: pnode.clone(), serial: *serial, ..Expected::default() };
            member.takes_commands = true;
            (pnode.clone(), member)
        };
        statement().await.map(|()| self.serials.lock().iter().map(member).collect())
    }

    async fn confirm_serial(&self, database_id: &str, serial: u64) -> Stored<()> {
        statement()
            .await
            .map(|()| _ = self.serials.lock().entry(database_id.into()).and_modify(|known| *known = serial.max(*known)))
    }

    async fn abandoned(&self, _: &str) -> Stored<Vec<(String, Expected)>> {
        Ok(vec![])
    }

    /// A session may expire at any time, so a barrier promises nothing.
    async fn proxies(&self, _: &str) -> Stored<Vec<ProxySession>> {
        let session = |number| ProxySession {
            id: format!("{number}"),
            url: format!("http://proxy:{number}"),
            ring_version: Default::default(),
            live: !mishap(if number == 0 { 1 } else { 4 }),
            protocol: PROTOCOL,
            last_poll_at: clock::now(),
        };
        statement().await.map(|()| (0..self.proxies).map(session).collect())
    }

    async fn operation(&self, id: OperationId) -> Stored<Record> {
        self.read(|book| book.operations.get(&id).cloned())
            .await?
            .ok_or_else(|| Code::NotFound.because("no such operation"))
    }

    async fn report(&self, record: &Record, _: &Progress, detail: &str, _: bool) -> Stored<()> {
        statement()
            .await
            .map(|()| self.book.lock().owned(record).into_iter().for_each(|now| now.shown.detail = detail.into()))
    }

    async fn append_event(&self, _: &str, _: Value) -> Stored<()> {
        statement().await
    }

    async fn begin(&self) -> Stored<Transaction> {
        statement().await?;
        let _turn = Arc::clone(&self.turn).lock_owned().await;
        Ok(Box::new(MemoryTransaction { draft: Mutex::new(self.look(Book::clone)), ledger: self.clone(), _turn }))
    }
}

struct MemoryTransaction {
    ledger: MemoryLedger,
    draft: Mutex<Book>,
    _turn: OwnedMutexGuard<()>,
}

impl MemoryTransaction {
    async fn run<T>(&self, step: impl FnOnce(&mut Book) -> T) -> Stored<T> {
        statement().await.map(|()| step(&mut self.draft.lock()))
    }
}

#[async_trait]
impl LedgerTransaction for MemoryTransaction {
    async fn lock_ring(&self, _: &str) -> Stored<Option<(RingRow, Arc<Ring>)>> {
        self.run(|book| Some((book.row(), Arc::clone(&book.ring)))).await
    }

    async fn advance(&self, _: &RingRow, _: &Ring, edit: Edit, note: Note<'_>) -> Stored<Ring> {
        self.run(|book| book.issue(edit, note.summary)).await
    }

    async fn keep_members(&self, _: &str, _: &[&str]) -> Stored<()> {
        Err(Code::Internal.because("no pnode leaves a simulated ring"))
    }

    async fn still_owned(&self, record: &Record) -> Stored<bool> {
        self.run(|book| book.owned(record).is_some()).await
    }

    async fn save_checkpoint(
        &self,
        record: &Record,
        checkpoint: &Checkpoint,
        progress: &Progress,
        detail: &str,
    ) -> Stored<bool> {
        let save = |now: &mut Record| {
            (now.turn, now.checkpoint) = (now.turn + 1, checkpoint.clone());
            (now.shown.progress, now.shown.detail) = (progress.clone(), detail.into());
        };
        self.run(|book| book.owned(record).map(save).is_some()).await
    }

    async fn stop(&self, record: &Record, state: OperationState, detail: &str, held: Option<Held>) -> Stored<()> {
        self.run(|book| book.stop(record.shown.id, state, detail, held)).await
    }

    async fn lock_claims(&self) -> Stored<Vec<Claim>> {
        self.run(|book| book.claims.clone()).await
    }

    async fn put_claim(&self, operation: OperationId, wants: &Wants, granted: bool) -> Stored<()> {
        let claim = Claim { operation, wants: wants.clone(), granted };
        self.run(|book| match book.claims.iter_mut().find(|known| known.operation == operation) {
            Some(known) => *known = claim,
            None => book.claims.push(claim),
        })
        .await
    }

    async fn release_claim(&self, id: OperationId) -> Stored<()> {
        self.run(|book| book.claims.retain(|claim| claim.operation != id)).await
    }

    async fn plan_moves(&self, id: OperationId, _: &Ring, planned: &[Move]) -> Stored<u64> {
        self.run(|book| {
            book.phases.extend(planned.iter().map(|step| ((id, step.vnode.entry.id), Phase::Pending)));
            book.phases.iter().filter(|((of, _), phase)| *of == id && **phase == Phase::Done).count() as u64
        })
        .await
    }

    async fn record_wave(&self, id: OperationId, vnodes: &[VnodeId]) -> Stored<()> {
        self.run(|book| book.phases.extend(vnodes.iter().map(|vnode| ((id, *vnode), Phase::Done)))).await
    }

    async fn commit(self: Box<Self>) -> Stored<()> {
        let mut book = self.run(|book| book.clone()).await?;
        self.ledger.history.lock().append(&mut book.issued);
        *self.ledger.book.lock() = book;
        if mishap(200) { Err(Code::OutcomeUnknown.because("the commit's answer is lost")) } else { Ok(()) }
    }
}
