//! Compares each shard's identity and fence with the ring. Points under a claim are left out, and so
//! is a fence that is newer than the ring that was read, since an operation may be changing those.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use itertools::Itertools;
use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use super::{
    Control, addresses, barrier, kept,
    metrics::UNWELL,
    pulse, recovery,
    shards::{self, AT_ONCE, Shards},
    store::{claims, events, rings},
    work::Fault,
};
use crate::{
    placement::{Backend, Pnode, PointRange, Ring, RingVersion, coalesce, without},
    protocol::{
        ApiError,
        fence::{Command, Fence, Hold, Order},
        operation::HoldCode,
        shard::{Change, Expected, Inspect, Inspection},
    },
};

const REWIND_SHOWN_FOR: SignedDuration = SignedDuration::from_hours(24);

/// A pnode's fence against the ring: where they disagree, and which copies were left behind.
fn compare(
    ring: &Ring,
    runs: &[crate::placement::Vnode],
    pnode: &str,
    fence: &Fence,
    claimed: &[PointRange],
) -> (Option<String>, Vec<Order>) {
    let (mut disagreement, mut leftovers) = (None, vec![]);
    for interval in fence.intervals().iter().filter(|interval| interval.standing.version <= ring.version()) {
        let standing = interval.standing;
        for range in without(interval.range, claimed) {
            for run in runs[runs.partition_point(|run| run.range.end < range.start)..]
                .iter()
                .take_while(|run| run.range.start <= range.end)
            {
                let (range, owner) = (run.range.intersect(range).unwrap_or(range), ring.owner(&run.entry).name());
                match standing.hold {
                    Hold::Owned if owner == pnode && standing.mode == run.entry.mode => {}
                    Hold::Absent | Hold::Kept | Hold::Purging if owner != pnode => {}
                    Hold::Receiving | Hold::Sealed if owner != pnode => {
                        leftovers.push(Order { range, command: Command::Discard })
                    }
                    hold => {
                        _ = disagreement.get_or_insert_with(|| {
                            format!(
                                "its fence for {range} is {hold} and {}, and the ring gives that to {owner} as {}",
                                standing.mode, run.entry.mode
                            )
                        })
                    }
                }
            }
        }
    }
    (disagreement, leftovers)
}

async fn halt_if_ahead(control: &Control, ring: &Ring, who: &str, seen: RingVersion) -> Result<(), ApiError> {
    if seen > ring.version() {
        rings::halt(
            &control.database.connect().await?,
            ring.id(),
            Some(seen),
            &format!("{who} has seen version {seen}, and the database has {}", ring.version()),
        )
        .await?;
    }
    Ok(())
}

fn version_seen(found: &Inspection, ring: &Ring) -> RingVersion {
    found
        .identity
        .member
        .as_ref()
        .filter(|member| member.address.ring_id == ring.id())
        .map(|_| found.newest_version())
        .unwrap_or_default()
}

/// Halts the ring if any shard or proxy that answers has seen a later version than the database has,
/// and begins a doubt if any shard has another control's pulse. This comes before a process first
/// issues a version for an operation or a request.
pub(super) async fn halt_if_restored(control: &Arc<Control>, name: &str) -> Result<(), ApiError> {
    let (_, ring) = control.ring(name).await?;
    let (shards, ring) = (&Shards::of(control, Arc::clone(&ring)).await?, &*ring);
    let look = |pnode| async move { shards.look_at(pnode, Duration::from_millis(500)).await.ok() };
    let looks =
        stream::iter(shards.names().into_iter().map(look).collect_vec()).buffered(4 * AT_ONCE).collect::<Vec<_>>();
    let (looks, proxies) = tokio::join!(looks, barrier::roll_call(control, ring.id()));
    let pnodes = shards.names().into_iter().zip(looks).filter_map(|(pnode, found)| Some((pnode, found?))).collect_vec();
    let own = pnodes
        .iter()
        .filter(|(pnode, found)| shards.members[*pnode].expected.database_id == found.identity.database_id);
    let pulses = own.filter_map(|(pnode, found)| Some((*pnode, found.pulse.as_ref()?.latest))).collect_vec();
    pulse::notice_foreign(control, ring.id(), &pulses).await?;
    let proxies = proxies?.into_iter().map(|(proxy, _)| (proxy.ring_version, format!("proxy {}", proxy.id)));
    match pnodes.iter().map(|(pnode, found)| (version_seen(found, ring), format!("pnode {pnode}"))).chain(proxies).max()
    {
        Some((seen, who)) => halt_if_ahead(control, ring, &who, seen).await,
        None => Ok(()),
    }
}

/// For a request that is about to change the ring or its pnodes.
pub(super) async fn confirm_control(control: &Arc<Control>, name: &str) -> Result<(), ApiError> {
    halt_if_restored(control, name).await?;
    pulse::await_verdict(control, name).await?;
    control.ring(name).await?.0.check_running()
}

/// Finds an address that leads to a bad database, while another leads to the pnode's own.
async fn check_addresses(control: &Control, pnode: &Pnode, expected: &Expected) -> Result<(), Fault> {
    if pnode.urls.len() < 2 {
        return Ok(());
    }
    let request = Inspect { expected: Some(expected.clone()), ..Inspect::default() };
    let answers = addresses::inspect_each(control, &pnode.name, &pnode.urls, &request, shards::INSPECT_TIMEOUT).await;
    let (good, bad): (Vec<_>, Vec<_>) = answers
        .iter()
        .filter_map(|(url, found)| Some(shards::judge(found.as_ref().ok()?, expected).map(|()| *url).map_err(|_| *url)))
        .partition_result();
    let (Some(_), Some(url)) = (good.first(), bad.first()) else { return Ok(()) };
    let message = format!(
        "pnode {0}: {url} leads to a copy of its database, or to another, and requests sent there fail; point that \
         shard at the right database, or run `ringway pnode set-url {0} {1}`",
        pnode.name,
        good.join(" ")
    );
    Err(Fault::grave(HoldCode::ForeignIdentity, message).on(&pnode.name))
}

fn with_remedy(fault: Fault, pnode: &str) -> Fault {
    match fault.hold {
        Some(HoldCode::ForeignIdentity | HoldCode::ShardRestored | HoldCode::FenceMismatch) => {
            Fault { message: format!("{}; see `ringway pnode recover {pnode}`", fault.message), ..fault }
        }
        _ => fault,
    }
}

pub(super) struct Survey {
    /// What is wrong with each pnode that has trouble.
    pub unwell: BTreeMap<String, Fault>,
    pub warnings: Vec<String>,
}

/// `tidy` also discards unfinished copies, lets kept rows go, and quarantines abandoned addresses.
pub(super) async fn survey(control: &Arc<Control>, name: &str, tidy: bool) -> Result<Survey, ApiError> {
    // One snapshot: a claim that is not in it can only lead to versions after this ring's.
    let (head, ring, claimed) = {
        let snapshot = control.database.snapshot().await?;
        let head = rings::head_of(&snapshot, name).await?.ok_or_else(|| rings::not_found(name))?;
        let claims = claims::all(&snapshot).await?.into_iter().filter(|claim| claim.granted);
        let claimed = coalesce(claims.filter_map(|mut claim| claim.wants.remove(&head.id)).flatten());
        let ring = match control.rings.find(&(&head).into()) {
            Some(ring) => ring,
            None => Arc::new(
                rings::load(
                    &snapshot,
                    &head,
                    control.rings.last_seen(&head.id).filter(|seen| seen.version() < head.version).as_deref(),
                    head.version,
                )
                .await?,
            ),
        };
        (head, ring, claimed)
    };
    let (shards, ring, claimed) = (&Shards::of(control, Arc::clone(&ring)).await?, &*ring, &claimed);
    let runs = &tokio::task::block_in_place(|| ring.runs().collect::<Vec<_>>());
    let sound = head.check_running().is_ok();
    let examine = async |pnode: &str| {
        let found = shards.inspect(pnode, shards::INSPECT_TIMEOUT).await?;
        halt_if_ahead(control, ring, &format!("pnode {pnode}"), version_seen(&found, ring)).await?;
        let (disagreement, leftovers) = compare(ring, runs, pnode, &found.fence, claimed);
        if tidy && sound && !leftovers.is_empty() {
            _ = shards.fence(ring.version(), BTreeMap::from([(pnode.to_owned(), leftovers)])).await;
        }
        match disagreement.filter(|_| sound) {
            Some(what) => Err(Fault::grave(HoldCode::FenceMismatch, format!("pnode {pnode}: {what}")).on(pnode)),
            None => Ok(found),
        }
    };
    let check = async |pnode: &Pnode| {
        let name = pnode.name();
        if ring.backend() == Backend::Http {
            return shards.check(&[name], false).await.map(|()| None);
        }
        let Some(member) = shards.members.get(name) else { return Ok(None) };
        let (addresses, found) = tokio::join!(check_addresses(control, pnode, &member.expected), examine(name));
        let found = addresses.and(found.map_err(|fault| with_remedy(fault, name)))?;
        match member.pulse.failure().filter(|_| sound) {
            Some(why) => Err(Fault::passing(format!("pnode {name}: its database takes no writes: {why}"))),
            None => Ok(Some(found)),
        }
    };
    let checks =
        stream::iter(ring.pnodes().iter().map(&check).collect_vec()).buffered(AT_ONCE).collect::<Vec<_>>().await;
    let (mut well, mut unwell) = (BTreeMap::new(), BTreeMap::new());
    for (pnode, checked) in ring.pnodes().iter().zip(checks) {
        match checked {
            Ok(found) => well.extend(found.map(|found| (pnode.name.clone(), found))),
            Err(fault) => _ = unwell.insert(pnode.name.clone(), fault),
        }
    }
    let now = Timestamp::now();
    if tidy && sound {
        let expiries =
            kept::expiries(&well, claimed, now).into_iter().map(|(pnode, ranges)| (pnode, Change::Expire(ranges)));
        _ = shards.direct_all(ring.version(), expiries.collect_vec()).await;
        recovery::quarantine_abandoned(control, ring.id()).await?;
    }
    let rewinds = shards.members.iter().filter_map(|(pnode, member)| {
        let rewind = member.pulse.rewind.as_ref().filter(|rewind| now.duration_since(rewind.to) < REWIND_SHOWN_FOR)?;
        Some(format!("pnode {pnode}: {rewind}"))
    });
    Ok(Survey { unwell, warnings: rewinds.chain(kept::delays(&well, now)).collect() })
}

/// By ring and pnode.
pub(super) type Troubles = BTreeMap<(String, String), Option<HoldCode>>;

pub(super) fn stand_down(known: &mut Troubles) {
    known.clear();
    UNWELL.reset();
}

/// Surveys the `store` rings of this group, and adds an event for each change in a pnode's health.
pub(super) async fn patrol(control: &Arc<Control>, known: &mut Troubles) -> Result<(), ApiError> {
    let (names, mut now) =
        (rings::names_in_group(&control.database.connect().await?, &control.settings.group).await?, Troubles::new());
    for ring in names {
        for (pnode, fault) in survey(control, &ring, true).await?.unwell {
            if known.get(&(ring.clone(), pnode.clone())) != Some(&fault.hold) {
                tracing::warn!(ring, "{}", fault.message);
                events::append(
                    &control.database.connect().await?,
                    "pnode_unwell",
                    json!({"ring": ring, "pnode": pnode, "code": fault.hold, "message": fault.message}),
                )
                .await?;
            }
            now.insert((ring.clone(), pnode), fault.hold);
        }
    }
    for (ring, pnode) in known.keys().filter(|key| !now.contains_key(key)) {
        events::append(&control.database.connect().await?, "pnode_well", json!({"ring": ring, "pnode": pnode})).await?;
    }
    UNWELL.reset();
    now.keys().for_each(|(ring, pnode)| UNWELL.with_label_values(&[ring, pnode]).set(1.0));
    *known = now;
    Ok(())
}
