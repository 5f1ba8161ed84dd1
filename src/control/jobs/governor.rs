//! Asks the shards how their clients and standbys fare, and sets the pace of an operation that was given none.

use std::{collections::BTreeMap, time::Duration};

use futures_util::{StreamExt, stream};
use itertools::Itertools;
use tokio::time::{Instant, sleep};

use super::job::Job;
use crate::{
    client::shard::ShardClient,
    control::{
        fleet::shards::AT_ONCE,
        rules::throttle::{Order, Throttle},
    },
    placement::Backend,
    protocol::shard::Load,
};

const WINDOW: Duration = Duration::from_millis(500);
/// Long enough to tell whether a cluster is idle.
const FIRST_WINDOW: Duration = Duration::from_millis(150);
const TIMEOUT: Duration = Duration::from_secs(2);

/// Of the wave's pnodes, or without a wave, of all. One that does not answer is left out.
async fn loads(job: &Job) -> BTreeMap<String, Load> {
    let Some(ring) = job.control.rings.last_seen(&job.ring_id) else { return BTreeMap::new() };
    let wave = job.checkpoint().wave;
    let concerned = wave.as_ref().map(|wave| wave.pnodes());
    let pnodes =
        ring.pnodes().iter().filter(|pnode| concerned.as_ref().is_none_or(|names| names.contains(&pnode.name())));
    let shards = pnodes.map(|pnode| ShardClient::of(&job.control.clients, &ring, pnode));
    let asks = shards.map(|shard| async move {
        Some((shard.address.pnode.clone(), shard.ask("/v1/load", &(), TIMEOUT).await.ok()?))
    });
    let answers: Vec<_> = stream::iter(asks.collect_vec()).buffer_unordered(AT_ONCE).collect().await;
    answers.into_iter().flatten().collect()
}

/// Runs for as long as the job does.
pub async fn govern(job: &Job) {
    if job.tuning.max_rows_per_second.is_some() || job.backend != Backend::Store {
        return;
    }
    let mut throttle = Throttle::default();
    let mut window = Duration::from_millis(50);
    let mut is_first = true;
    loop {
        let since = Instant::now();
        sleep(window).await;
        let spent = job.pace.take_spent();
        if spent == 0 && !throttle.is_resting() {
            continue;
        }
        let reached = spent as f64 / since.elapsed().as_secs_f64();
        window = if std::mem::take(&mut is_first) { FIRST_WINDOW } else { WINDOW };
        match throttle.next(loads(job).await, reached) {
            Order::Run(rate) => job.pace.set_rate(rate),
            Order::Rest => job.pace.rest(window),
        }
    }
}
