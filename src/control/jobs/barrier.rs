//! Waits until every proxy's own `/status` shows a ring version. On a `store` ring the fence is what
//! protects, so it goes on without a proxy that is late. On an `http` ring it skips nobody, and also
//! waits for the requests that the version would have routed otherwise.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use futures_util::{StreamExt, stream};
use itertools::Itertools;
use serde_json::json;
use tokio::time::{Instant, timeout};

use super::job::Job;
use crate::{
    control::{
        fleet::proxies::{AT_ONCE, ask},
        rules::{fault::Fault, operation::Work},
    },
    placement::{Backend, RingVersion},
    protocol::{cluster::ProxySession, status::ProxyStatus},
    transport::Backoff,
};

const ANNOUNCING_TIME: Duration = Duration::from_secs(2);
const PATIENCE: Duration = Duration::from_secs(1);
/// A proxy can follow a handoff only to a pnode that it has heard of.
const PATIENCE_FOR_TOPOLOGY: Duration = Duration::from_secs(5);
/// For a proxy that has been late before, to show that it no longer is.
const GLANCE: Duration = Duration::from_millis(20);
const FIRST_TIMEOUT: Duration = Duration::from_millis(1500);
const LONGEST_TIMEOUT: Duration = Duration::from_secs(24);

async fn check(job: &Job, proxy: &ProxySession, version: RingVersion) -> Result<(), String> {
    let strict = job.backend == Backend::Http;
    let timeout = job.slow_proxies.lock().get(&proxy.id).copied().unwrap_or(FIRST_TIMEOUT);
    let since = Instant::now();
    let wait = (if strict { "wait_drained" } else { "wait_version" }, version);
    let status = ask(&job.control, &job.ring_id, proxy, wait, timeout).await;
    if since.elapsed() >= timeout {
        job.slow_proxies.lock().insert(proxy.id.clone(), (2 * timeout).min(LONGEST_TIMEOUT));
    }
    match status? {
        ProxyStatus { ring_version, .. } if ring_version < version => Err(format!("it has version {ring_version}")),
        ProxyStatus { drained_version, .. } if strict && drained_version < version => {
            Err(format!("it has a request out under version {drained_version}"))
        }
        _ => Ok(()),
    }
}

/// Asks each once, and gives the answers. On a `store` ring it stops when answers have stopped coming.
async fn ask_all(job: &Job, due: &[ProxySession], version: RingVersion) -> BTreeMap<String, Result<(), String>> {
    let is_punctual = |proxy: &ProxySession| !job.late_proxies.lock().contains(&proxy.id);
    let mut punctual = due.iter().filter(|proxy| is_punctual(proxy)).count();
    let asks = due.iter().sorted_by_key(|proxy| !is_punctual(proxy));
    let asks = asks.map(|proxy| async move { (proxy, check(job, proxy, version).await) }).collect_vec();
    let mut asks = stream::iter(asks).buffer_unordered(AT_ONCE);
    let mut answers = BTreeMap::new();
    loop {
        let patience = match job.backend {
            Backend::Http => 2 * LONGEST_TIMEOUT,
            Backend::Store if punctual > 0 => PATIENCE,
            Backend::Store => GLANCE,
        };
        let Ok(Some((proxy, answer))) = timeout(patience, asks.next()).await else { return answers };
        punctual -= usize::from(is_punctual(proxy));
        answers.insert(proxy.id.clone(), answer);
    }
}

fn may_skip(job: &Job, proxy: &ProxySession, waited: Duration) -> bool {
    let lacks_topology = matches!(job.record().work, Work::Topology { version, .. } if proxy.ring_version < version);
    let patience = if lacks_topology { PATIENCE_FOR_TOPOLOGY } else { PATIENCE };
    job.backend == Backend::Store && (!proxy.live || waited >= patience || job.late_proxies.lock().contains(&proxy.id))
}

/// Says so once, and not again until the proxy has been in time.
async fn skip(job: &Job, proxy: &ProxySession, version: RingVersion) -> Result<(), Fault> {
    if job.late_proxies.lock().insert(proxy.id.clone()) {
        tracing::warn!(proxy = proxy.id, "going on without a proxy that has not shown ring version {version}");
        let details = json!({"ring": job.ring_name, "operation": job.id, "proxy": proxy.id, "version": version});
        job.control.ledger.append_event("proxy_skipped", details).await?;
    }
    Ok(())
}

pub async fn reach(job: &Job, version: RingVersion) -> Result<(), Fault> {
    let strict = job.backend == Backend::Http;
    let mut settled = BTreeSet::new();
    let mut awaited = BTreeSet::new();
    let mut since = None;
    let mut backoff = Backoff::new(Duration::from_millis(5), Duration::from_millis(250));
    loop {
        // The version was committed before this is read, so a proxy that is not listed will start from it.
        let mut due = job.control.ledger.proxies(&job.ring_id).await?;
        due.retain(|proxy| !settled.contains(&proxy.id) && (proxy.live || strict || awaited.contains(&proxy.id)));
        if since.is_none() && !due.is_empty() {
            job.meter.say(format!("waiting for {} to show ring version {version}", name_some(&due)));
        }
        let since = *since.get_or_insert_with(Instant::now);
        let mut answers = ask_all(job, &due, version).await;
        let mut behind = vec![];
        for proxy in due {
            match answers.remove(&proxy.id).unwrap_or_else(|| Err("it does not answer".into())) {
                Ok(()) => _ = job.late_proxies.lock().remove(&proxy.id),
                Err(_) if may_skip(job, &proxy, since.elapsed()) => skip(job, &proxy, version).await?,
                Err(why) => {
                    behind.push((proxy, why));
                    continue;
                }
            }
            settled.insert(proxy.id);
        }
        let Some((first, why)) = behind.first() else { return Ok(()) };
        let remedy = if strict && !first.live {
            format!("; if it is stopped and its cache is gone, run `ringway proxies evict {}`", first.id)
        } else {
            String::new()
        };
        job.meter.say(format!(
            "waiting for {} to show ring version {version}: {why}{remedy}",
            name_some(behind.iter().map(|(proxy, _)| proxy))
        ));
        awaited.extend(behind.into_iter().map(|(proxy, _)| proxy.id));
        backoff.wait().await;
    }
}

/// A barrier that nothing depends on, because whoever sees an operation done may go straight to a proxy.
pub async fn announce(job: &Job, version: RingVersion) {
    _ = timeout(ANNOUNCING_TIME, reach(job, version)).await;
}

fn name_some<'a>(proxies: impl IntoIterator<Item = &'a ProxySession>) -> String {
    let mut names = proxies.into_iter().map(|proxy| format!("proxy {}", proxy.id));
    let first = names.by_ref().take(3).join(", ");
    match names.count() {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}
