//! Findings about a ring's proxies, and about the requests that they see fail.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::{processes, ring_flag};
use crate::{
    placement::RingVersion,
    protocol::{
        cluster::ProxySession,
        finding::{Finding, FindingCode, PnodeFailure},
        status::ProxyStatus,
    },
};

pub type Roll = [(ProxySession, Result<ProxyStatus, String>)];

pub struct Seen<'a> {
    pub ring: &'a str,
    pub roll: &'a Roll,
    /// The version that every proxy has had time to get.
    pub due_version: Option<RingVersion>,
    pub min_proxies: Option<u32>,
    pub has_had_proxy: bool,
}

fn of_proxy(seen: &Seen<'_>, proxy: &ProxySession, status: &Result<ProxyStatus, String>) -> Option<Finding> {
    let (id, who) = (&proxy.id, format!("proxy {}", proxy.id));
    let finding = |code, message: String, remedy: &str| Some(Finding::new(code, id, message, remedy));
    match (status, seen.due_version) {
        (Err(why), _) if !proxy.live => finding(
            FindingCode::ProxySilent,
            format!("{who}: {why}; if it is down, requests sent to it fail"),
            &format!("start it; if it is gone for good, run `ringway proxies evict {id}{}`", ring_flag(seen.ring)),
        ),
        (Err(why), _) => finding(
            FindingCode::ProxyUnreachable,
            format!("{who} polls, but its /status does not answer: {why}; moves wait for it"),
            "restart it if it hangs, or mend the way from control to its --advertise URL",
        ),
        (Ok(status), Some(due)) if proxy.ring_version < due => {
            let cause = status.last_poll_error.as_ref().map_or_else(String::new, |why| format!(": {why}"));
            finding(
                FindingCode::ProxyLagging,
                format!("{who} has version {}, and the ring is at {due}{cause}; moves wait for it", proxy.ring_version),
                "mend the way from it to control, or restart it",
            )
        }
        (Ok(status), _) => {
            processes::of_protocol(id, &who, proxy.protocol).or_else(|| processes::of_tasks(id, &who, &status.process))
        }
    }
}

pub fn find(seen: &Seen<'_>) -> Vec<Finding> {
    let ring = seen.ring;
    let mut found = seen.roll.iter().filter_map(|(proxy, status)| of_proxy(seen, proxy, status)).collect_vec();
    let live = seen.roll.iter().filter(|(proxy, _)| proxy.live).count();
    let start =
        format!("start a proxy with `ringway proxy{}`, or mend the way from the proxies to control", ring_flag(ring));
    if live == 0 && seen.has_had_proxy {
        found.push(
            Finding::new(FindingCode::NoProxy, ring, format!("ring {ring} has no live proxy"), &start)
                .costing(1.0, 1.0),
        );
    }
    found.extend(seen.min_proxies.filter(|needed| live < *needed as usize).map(|needed| {
        let message = format!("{live} proxies are live, and min_proxies is {needed}; moves wait");
        Finding::new(FindingCode::TooFewProxies, ring, message, start)
    }));
    found
}

/// What proxies report and `known` does not explain. `shares` has each pnode's share of the keys.
pub fn of_requests(roll: &Roll, shares: &BTreeMap<&str, f64>, known: &[Finding]) -> Vec<Finding> {
    let is_explained = |failure: &PnodeFailure| {
        let mut own = known.iter().filter(|found| found.subject == failure.pnode && found.unwritable_share > 0.0);
        own.any(|found| found.unreadable_share > 0.0 || !failure.reads)
    };
    let statuses = roll.iter().filter_map(|(_, status)| status.as_ref().ok()).collect_vec();
    let reports = statuses
        .iter()
        .flat_map(|status| status.failures.iter().map(|failure| (&*status.process.id, failure)))
        .filter(|(_, failure)| shares.contains_key(&*failure.pnode) && !is_explained(failure))
        .collect_vec();
    let share_of = |failure: &PnodeFailure, fails: bool| if fails { shares[&*failure.pnode] } else { 0.0 };

    let mut found = vec![];
    let by_pnode = reports.iter().copied().into_group_map_by(|(_, failure)| &*failure.pnode);
    for (pnode, own) in by_pnode.iter().sorted_by_key(|(pnode, _)| **pnode) {
        let Some(&(proxy, worst)) = own.iter().rev().max_by_key(|(_, failure)| (failure.reads, failure.writes)) else {
            continue;
        };
        let others = if own.len() > 1 { format!(" and {} more", own.len() - 1) } else { String::new() };
        let is_lasting = worst.reads || worst.writes;
        let what = if is_lasting { "its requests fail" } else { "some of its requests have just failed" };
        let message = format!("pnode {pnode}: {what} at proxy {proxy}{others}: {}", worst.cause);
        let remedy = "mend that cause, on the pnode or on the way to it from the proxy";
        let finding = Finding::new(FindingCode::RequestsFailing, pnode, message, remedy);
        found.push(match is_lasting {
            true => finding.costing(share_of(worst, worst.reads), share_of(worst, worst.writes)),
            false => finding.downgraded(),
        });
    }
    // A pnode that fails at one proxy, and at no other, points to that proxy.
    let alone =
        reports.iter().filter(|(_, it)| statuses.len() > 1 && it.reads && it.writes && by_pnode[&*it.pnode].len() == 1);
    for (proxy, own) in &alone.chunk_by(|(proxy, _)| *proxy) {
        let own = own.map(|(_, failure)| *failure).collect_vec();
        let names = own.iter().take(3).map(|failure| format!("pnode {}", failure.pnode)).join(", ");
        let share = own.iter().map(|failure| share_of(failure, true)).sum();
        let message = format!("proxy {proxy} alone cannot use {names}: {}", own[0].cause);
        let remedy = "take it out of the balancer, and mend its network or its credentials";
        found.push(Finding::new(FindingCode::ProxyCutOff, proxy, message, remedy).costing(share, share));
    }
    found
}
