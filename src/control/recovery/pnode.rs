//! Gives each range of a lost pnode to whoever has its newest whole copy, or starts it empty.

use std::{collections::BTreeMap, sync::Arc};

use futures_util::future::join_all;
use itertools::Itertools;

use super::{announce, supersede};
use crate::{
    control::{
        Control,
        intent::{self, Present},
        preflight,
        shards::{INSPECT_TIMEOUT, Shards},
        store::{
            members,
            rings::{self, Author, Note},
        },
        survey,
    },
    placement::{Backend, Edit, Entry, PointRange, Ring, RingVersion, Slot, Transit, Vnode},
    protocol::{
        ApiError, Code,
        fence::Fence,
        operation::OperationId,
        ring::{RecoverPnode, RecoveredRange, Recovery},
        shard::{Expected, Inspection},
    },
};

struct Fate {
    vnode: Vnode,
    to: Slot,
    rows_as_of: Option<RingVersion>,
}

/// `fences` has the lost pnode's own only if its database is adopted.
fn decide(ring: &Ring, lost: Slot, fences: &BTreeMap<Slot, Fence>) -> Option<Vec<Fate>> {
    let best_copy = |range: PointRange| {
        let rate = |(slot, fence): (&Slot, &Fence)| {
            let whole = fence.within(range).filter_map(|part| {
                Some((part.range.width(), part.standing.whole_as_of()?, part.standing.hold.serves()))
            });
            whole.reduce(|a, b| (a.0 + b.0, a.1.min(b.1), a.2 && b.2)).map(|rating| (rating, *slot))
        };
        fences.iter().filter_map(rate).max().map(|((_, version, _), slot)| (slot, version))
    };
    let fate = |vnode: Vnode| {
        best_copy(vnode.range).map_or(Fate { vnode, to: lost, rows_as_of: None }, |(to, version)| Fate {
            vnode,
            to,
            rows_as_of: Some(version),
        })
    };
    let mut fates = ring.vnodes().filter(|vnode| vnode.entry.slot == lost).map(fate).collect_vec();
    if fences.contains_key(&lost) {
        return Some(fates);
    }

    // The empty ones go out in unbroken runs, by weight.
    let heirs = ring.pnodes().iter().filter(|pnode| pnode.slot != lost && pnode.weight > 0.0).collect_vec();
    let (total, mut empty) = (
        heirs.iter().map(|pnode| pnode.weight).sum::<f64>(),
        fates.iter_mut().filter(|fate| fate.to == lost).collect_vec(),
    );
    let ends = heirs
        .iter()
        .scan(0.0, |sum, pnode| Some(std::mem::replace(sum, *sum + pnode.weight) + pnode.weight))
        .collect_vec();
    let count = empty.len() as f64;
    for (at, fate) in empty.iter_mut().enumerate() {
        fate.to = heirs.get(ends.partition_point(|end| *end < (at as f64 + 0.5) / count * total))?.slot;
    }
    (!heirs.is_empty()).then_some(fates)
}

fn report(ring: &Ring, fates: &[Fate]) -> Vec<RecoveredRange> {
    let ranges = fates.iter().map(|fate| RecoveredRange {
        range: fate.vnode.range,
        vnodes: 1,
        to: ring.pnodes()[ring.index_of(fate.to)].name.clone(),
        rows_as_of: fate.rows_as_of,
    });
    let join = |low: RecoveredRange, high: RecoveredRange| match low.range.end.next() == Some(high.range.start)
        && (&low.to, low.rows_as_of) == (&high.to, high.rows_as_of)
    {
        true => Ok(RecoveredRange {
            range: PointRange { start: low.range.start, end: high.range.end },
            vnodes: low.vnodes + 1,
            ..low
        }),
        false => Err((low, high)),
    };
    ranges.coalesce(join).collect()
}

pub(in crate::control) async fn recover_pnode(
    control: &Arc<Control>,
    name: &str,
    pnode: &str,
    request: RecoverPnode,
    author: &Author,
) -> Result<(Recovery, Option<OperationId>), ApiError> {
    let (_, ring) = control.ring(name).await?;
    let lost = ring.header().pnode(pnode).ok_or_else(|| intent::no_pnode(name, pnode))?;
    if ring.backend() != Backend::Store {
        return Err(Code::InvalidOperation.because(
            "an http ring's data is its servers' own; point the pnode at a replacement with `ringway pnode set-url`",
        ));
    }
    survey::notice_restored_control(control, name).await?;
    let (shards, has_new_url) = (Shards::of(control, Arc::clone(&ring)).await?, request.url.is_some());
    let urls = request.url.map_or_else(|| Ok(lost.urls.clone()), |url| intent::tidy_urls(pnode, url))?;
    let expected = shards.members.get(pnode);
    let (found, adopted) = match preflight::inspect(control, pnode, &urls, expected).await {
        _ if request.give_away => ("its ranges go to the other pnodes, and it leaves the ring".to_owned(), None),
        Err(error) if has_new_url => return Err(Code::PreflightFailed.because(error.message)),
        Err(error) => (format!("{error}; so its ranges go to the other pnodes, and it leaves the ring"), None),
        Ok(found) => {
            if let Some(objection) = preflight::objection(&found, ring.header(), pnode) {
                return Err(Code::PreflightFailed.because(format!(
                    "pnode {pnode}: {objection}; correct its URL with `ringway pnode set-url`, or pass --give-away"
                )));
            }
            let what = match found.identity.current() {
                None => "an empty database, which takes its place",
                Some(_) if found.identity.quarantined => {
                    "its database, restored from a backup: writes since then are lost"
                }
                Some(_) => "its database, with no sign of a restore",
            };
            (what.to_owned(), Some(found))
        }
    };

    let others = ring.pnodes().iter().filter(|other| other.slot != lost.slot);
    let looks =
        join_all(others.map(async |other| (other, shards.look_at(&other.name, INSPECT_TIMEOUT).await)).collect_vec())
            .await;
    let silent = looks.iter().filter(|(_, look)| look.is_err()).map(|(other, _)| other.name()).join(", ");
    // Another that was restored counts too: it may have the only copy.
    let fences = looks.into_iter().filter_map(|(other, look)| {
        let is_its_own = |found: &Inspection| {
            shards.members.get(&other.name).is_some_and(|known| known.database_id == found.identity.database_id)
        };
        Some((other.slot, look.ok().filter(is_its_own)?.fence))
    });
    // A database that has left the ring, or never joined it, holds nothing that counts.
    let own = adopted.as_ref().map(|found| {
        (lost.slot, if found.identity.current().is_some() { found.fence.clone() } else { Fence::default() })
    });
    let no_heir = || {
        Code::InvalidOperation.because(
            "no other pnode has a weight, so nothing can take its ranges; start a shard on an empty database and pass \
             its --url",
        )
    };
    let fates = decide(&ring, lost.slot, &fences.chain(own).collect()).ok_or_else(no_heir)?;
    if !silent.is_empty() && !request.ignore_silent {
        return Err(Code::PreflightFailed.because(format!(
            "these pnodes do not answer, and may have copies that would be lost: {silent}; start them, or if they are \
             lost too, pass --ignore-silent"
        )));
    }
    let recovery = Recovery { found, ranges: report(&ring, &fates), operation: None };
    if !request.accept_data_loss {
        return Ok((recovery, None));
    }

    if let (None, Some(known)) = (&adopted, expected) {
        // If it still runs, this quarantines it, so that a stale proxy cannot write to it.
        _ = preflight::inspect(control, pnode, &lost.urls, Some(&Expected { serial: u64::MAX, ..known.clone() })).await;
    }
    let transaction = control.database.begin().await?;
    let Present { row, ring: now, .. } = Present::lock(control, &transaction, name).await?;
    if !now
        .vnodes()
        .filter(|vnode| vnode.entry.slot == lost.slot)
        .map(|vnode| vnode.range)
        .eq(fates.iter().map(|fate| fate.vnode.range))
        || now.header() != ring.header()
    {
        return Err(Code::Conflict.because("the ring changed meanwhile; try again"));
    }
    let (mut header, mut topology) = intent::readdressed(&row, &now, pnode, &urls)?;
    match &adopted {
        Some(found) => {
            members::put(
                &transaction,
                now.id(),
                &BTreeMap::from([(pnode.to_owned(), found.identity.database_id.clone())]),
            )
            .await?
        }
        None => {
            header.pnodes.retain(|other| other.name != pnode);
            topology.pnodes.retain(|other| other.name != pnode);
            members::keep_only(&transaction, now.id(), &header.pnodes.iter().map(|other| other.name()).collect_vec())
                .await?;
        }
    }
    let mut heirs = fates.iter().map(|fate| fate.to);
    let touched = now.entries().filter(|entry| entry.slot == lost.slot || entry.transit != Transit::Settled);
    let upserts = touched
        .map(|entry| Entry {
            slot: if entry.slot == lost.slot { heirs.next().unwrap_or(entry.slot) } else { entry.slot },
            transit: Transit::Settled,
            ..*entry
        })
        .collect();

    rings::set_topology(&transaction, now.id(), &topology, false).await?;
    let started = supersede(
        &transaction,
        now.id(),
        now.version().next(),
        adopted.iter().map(|_| pnode.to_owned()).collect(),
        author,
    )
    .await?;
    let note = Note {
        summary: &format!("recovering pnode {pnode}, accepting the loss of data"),
        operation: Some(started.0),
        author,
    };
    let next =
        rings::advance(&transaction, &row, &now, Edit { header: Some(header), upserts, removed: vec![] }, note).await?;
    announce(&transaction, &started).await?;
    transaction.commit().await?;
    control.rings.put(next);
    Ok((recovery, Some(started.0)))
}
