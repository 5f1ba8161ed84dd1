//! Waits until every proxy's own `/status` shows a ring version. On a `store` ring it goes on
//! without a proxy whose session has expired. On an `http` ring, which has no fence, it skips nobody,
//! and also waits for their older requests to end.

use std::{collections::HashSet, time::Duration};

use futures_util::{StreamExt, stream};
use itertools::Itertools;
use serde_json::json;

use super::job::Job;
use crate::{
    control::{
        fleet::proxies::{AT_ONCE, ask},
        rules::fault::Fault,
    },
    placement::{Backend, RingVersion},
    protocol::{cluster::ProxySession, status::ProxyStatus},
    transport::Backoff,
};

const ANNOUNCING_TIME: Duration = Duration::from_secs(2);

pub async fn reach(job: &Job, version: RingVersion) -> Result<(), Fault> {
    let control = &*job.control;
    let strict = job.backend == Backend::Http;
    let mut reached = HashSet::new();
    let mut awaited = HashSet::new();
    let mut backoff = Backoff::new(Duration::from_millis(5), Duration::from_millis(250));
    loop {
        // The version was committed before this is read, so a proxy that is not listed will start from it.
        let (due, skipped): (Vec<_>, Vec<_>) = control
            .ledger
            .proxies(&job.ring_id)
            .await?
            .into_iter()
            .filter(|proxy| !reached.contains(&proxy.id))
            .partition(|proxy| proxy.live || strict);
        for proxy in skipped.iter().filter(|proxy| awaited.remove(&proxy.id)) {
            control
                .ledger
                .append_event(
                    "proxy_skipped",
                    json!({"ring": job.ring_name, "operation": job.id, "proxy": proxy.id, "version": version}),
                )
                .await?;
        }

        let check = |proxy: ProxySession| async move {
            let status = ask(
                control,
                &job.ring_id,
                &proxy,
                (if strict { "wait_drained" } else { "wait_version" }, version),
                Duration::from_millis(1500),
            )
            .await;
            let verdict = status.and_then(|status| match status {
                ProxyStatus { ring_version, .. } if ring_version < version => {
                    Err(format!("it has version {ring_version}"))
                }
                ProxyStatus { drained_version, .. } if strict && drained_version < version => {
                    Err(format!("it has a request out under version {drained_version}"))
                }
                _ => Ok(()),
            });
            (proxy, verdict)
        };
        if awaited.is_empty() && !due.is_empty() {
            job.meter.say(format!("waiting for {} to show ring version {version}", name_some(&due)));
        }
        let mut answers = stream::iter(due).map(check).buffer_unordered(AT_ONCE);
        let mut behind = vec![];
        while let Some((proxy, verdict)) = answers.next().await {
            match verdict {
                Ok(()) => _ = reached.insert(proxy.id),
                Err(why) => behind.push((proxy, why)),
            }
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
    _ = tokio::time::timeout(ANNOUNCING_TIME, reach(job, version)).await;
}

fn name_some<'a>(proxies: impl IntoIterator<Item = &'a ProxySession>) -> String {
    let mut names = proxies.into_iter().map(|proxy| format!("proxy {}", proxy.id));
    let first = names.by_ref().take(3).join(", ");
    match names.count() {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}
