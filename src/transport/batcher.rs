//! Runs together whatever arrived while the last batch ran. An idle batcher adds no wait, and an
//! item that has joined a batch runs on if its caller leaves.

use std::{collections::VecDeque, sync::Arc, time::Instant};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::protocol::batch::{Outcome, Refusal};

const BATCH_ITEMS: usize = 512;
const SMALLEST_SHARE: usize = 16;
const BATCH_BYTES: usize = 4 << 20;
const QUEUE_ITEMS: usize = 8192;
const QUEUE_BYTES: usize = 32 << 20;

pub(crate) trait Runner: Send + Sync + 'static {
    type Item: Send + 'static;
    /// Shares a long queue with an idle lane. One large batch keeps only one process busy at a time,
    /// and for reads there is no commit to save by it.
    const SPREADS: bool = false;

    fn bytes(item: &Self::Item) -> usize;

    /// Gives one outcome for each item, in order.
    fn run(&self, items: Vec<Self::Item>) -> impl Future<Output = Vec<Outcome>> + Send;
}

type Reply = oneshot::Sender<Outcome>;

struct Waiting<T> {
    item: T,
    /// Past this it is refused rather than started.
    deadline: Instant,
    reply: Reply,
}

struct Queue<T> {
    waiting: VecDeque<Waiting<T>>,
    bytes: usize,
    lanes: usize,
    /// A lane has been started and has not yet taken its first batch.
    starting: bool,
}

pub(crate) struct Batcher<R: Runner> {
    runner: R,
    max_lanes: usize,
    queue: Mutex<Queue<R::Item>>,
}

impl<R: Runner> Batcher<R> {
    pub fn new(runner: R, max_lanes: usize) -> Arc<Self> {
        Arc::new(Self {
            runner,
            max_lanes,
            queue: Mutex::new(Queue { waiting: VecDeque::new(), bytes: 0, lanes: 0, starting: false }),
        })
    }

    pub fn submit(self: &Arc<Self>, item: R::Item, deadline: Instant) -> Ticket {
        let mut queue = self.queue.lock();
        let ticket = queue.push::<R>(item, deadline);
        self.start_lane(&mut queue);
        ticket
    }

    pub fn submit_all(self: &Arc<Self>, items: impl IntoIterator<Item = R::Item>, deadline: Instant) -> Vec<Ticket> {
        let mut queue = self.queue.lock();
        let tickets = items.into_iter().map(|item| queue.push::<R>(item, deadline)).collect();
        self.start_lane(&mut queue);
        tickets
    }

    fn start_lane(self: &Arc<Self>, queue: &mut Queue<R::Item>) {
        if queue.lanes < self.max_lanes && !queue.starting {
            (queue.lanes, queue.starting) = (queue.lanes + 1, true);
            tokio::spawn(Arc::clone(self).lane());
        }
    }

    async fn lane(self: Arc<Self>) {
        let mut failure: Option<String> = None;
        while let Some((items, replies)) = self.take(failure.as_deref()) {
            let outcomes = self.runner.run(items).await;
            failure = outcomes.first().and_then(Outcome::failure).map(Into::into);
            for (outcome, reply) in outcomes.into_iter().zip(replies) {
                _ = reply.send(outcome);
            }
        }
    }

    /// `failure` is what the lane's last batch met, and so why others have waited for too long.
    fn take(self: &Arc<Self>, failure: Option<&str>) -> Option<(Vec<R::Item>, Vec<Reply>)> {
        let mut queue = self.queue.lock();
        let now = Instant::now();
        queue.starting = false;
        let shares =
            if R::SPREADS && queue.waiting.len() >= 2 * SMALLEST_SHARE && queue.lanes < self.max_lanes { 2 } else { 1 };
        let room = queue.waiting.len().div_ceil(shares).min(BATCH_ITEMS);
        let mut items = Vec::with_capacity(room);
        let mut replies = Vec::with_capacity(room);
        let mut bytes = 0;
        while items.len() < room && bytes < BATCH_BYTES {
            let Some(Waiting { item, deadline, reply }) = queue.waiting.pop_front() else { break };
            queue.bytes -= R::bytes(&item);
            if deadline < now {
                _ = reply.send(Outcome::unavailable(failure.unwrap_or("it is not keeping up with its requests")));
                continue;
            }
            bytes += R::bytes(&item);
            items.push(item);
            replies.push(reply);
        }
        if items.is_empty() {
            queue.lanes -= 1;
            return None;
        }
        if !queue.waiting.is_empty() {
            self.start_lane(&mut queue);
        }
        Some((items, replies))
    }
}

impl<T> Queue<T> {
    fn push<R: Runner<Item = T>>(&mut self, item: T, deadline: Instant) -> Ticket {
        let (reply, outcome) = oneshot::channel();
        if self.waiting.len() >= QUEUE_ITEMS || self.bytes >= QUEUE_BYTES {
            _ = reply.send(Outcome::Refused(Refusal::Overloaded));
        } else {
            self.bytes += R::bytes(&item);
            self.waiting.push_back(Waiting { item, deadline, reply });
        }
        Ticket(outcome)
    }
}

pub(crate) struct Ticket(oneshot::Receiver<Outcome>);

impl Ticket {
    pub async fn outcome(self) -> Outcome {
        self.0.await.unwrap_or_else(|_| Outcome::Unknown("its batch was lost".into()))
    }
}
