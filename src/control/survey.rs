//! Compares each shard's identity and fence with the ring. Points under a claim are left out, and so
//! is a fence that is newer than the ring that was read, since an operation may be changing those.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use serde_json::json;

use super::{
    Control, barrier,
    metrics::UNWELL,
    shards::{self, AT_ONCE, Shards},
    store::{claims, events, rings},
    work::Fault,
};
use crate::{
    placement::{Backend, PointRange, Ring, RingVersion, coalesce, without},
    protocol::{
        ApiError,
        fence::{Command, Fence, Hold, Order},
        operation::HoldCode,
        shard::Inspection,
    },
};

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

/// Halts the ring if any shard or proxy that answers has seen a later version than the database has.
/// This comes before a process first issues a version for an operation or a request.
pub(super) async fn notice_restored_control(control: &Arc<Control>, name: &str) -> Result<(), ApiError> {
    let (_, ring) = control.ring(name).await?;
    let (shards, ring) = (&Shards::of(control, Arc::clone(&ring)).await?, &*ring);
    let look = |pnode| async move {
        shards
            .look_at(pnode, Duration::from_millis(500))
            .await
            .ok()
            .map(|found| (version_seen(&found, ring), format!("pnode {pnode}")))
    };
    let pnodes = stream::iter(shards.names().into_iter().map(look).collect::<Vec<_>>())
        .buffer_unordered(4 * AT_ONCE)
        .collect::<Vec<_>>();
    let (pnodes, proxies) = tokio::join!(pnodes, barrier::roll_call(control, ring.id()));
    let proxies = proxies?.into_iter().map(|(proxy, _)| (proxy.ring_version, format!("proxy {}", proxy.id)));
    match pnodes.into_iter().flatten().chain(proxies).max() {
        Some((seen, who)) => halt_if_ahead(control, ring, &who, seen).await,
        None => Ok(()),
    }
}

/// What is wrong with each pnode that has trouble. `tidy` also discards abandoned copies.
pub(super) async fn survey(
    control: &Arc<Control>,
    name: &str,
    tidy: bool,
) -> Result<BTreeMap<String, Fault>, ApiError> {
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
    let sound = head.halted.is_none();

    let check = |pnode: String| async move {
        if ring.backend() == Backend::Http {
            return shards.check(&[&pnode], false).await.err().map(|fault| (pnode, fault));
        }
        let examine = async {
            let found = shards.inspect(&pnode, shards::INSPECT_TIMEOUT).await?;
            halt_if_ahead(control, ring, &format!("pnode {pnode}"), version_seen(&found, ring)).await?;
            let (disagreement, leftovers) = compare(ring, runs, &pnode, &found.fence, claimed);
            if tidy && sound && !leftovers.is_empty() {
                _ = shards.fence(ring.version(), BTreeMap::from([(pnode.clone(), leftovers)])).await;
            }
            disagreement.filter(|_| sound).map_or(Ok(()), |what| {
                Err(Fault::grave(HoldCode::FenceMismatch, format!("pnode {pnode}: {what}")).on(&pnode))
            })
        };
        examine.await.err().map(|fault| (pnode, fault))
    };
    let pnodes = ring
        .pnodes()
        .iter()
        .map(|pnode| pnode.name.clone())
        .filter(|name| ring.backend() == Backend::Http || shards.members.contains_key(name));
    Ok(stream::iter(pnodes.collect::<Vec<_>>())
        .map(check)
        .buffer_unordered(AT_ONCE)
        .collect::<Vec<_>>()
        .await
        .into_iter()
        .flatten()
        .collect())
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
        for (pnode, fault) in survey(control, &ring, true).await? {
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
