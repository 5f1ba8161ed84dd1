//! One round of pulses for a ring: commit the next, store it on each shard, and record what they showed.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use itertools::Itertools;
use serde_json::json;

use super::{addresses, restored::notice_foreign};
use crate::{
    control::{
        context::Control,
        rules::pulse::PulseRecord,
        store::{
            events,
            members::{self, Member},
            rings, sessions,
        },
    },
    placement::Pnode,
    postgres::Connection,
    protocol::{
        ApiError,
        shard::{Inspect, Inspection},
    },
};

/// A silent pnode delays the round by this long.
pub const LOOK_TIMEOUT: Duration = Duration::from_secs(2);

/// A look at the member's database, unless that is silent. Of several addresses,
/// only one is given the next pulse. Any that leads to a copy thereby falls behind, and is quarantined.
async fn look(control: &Control, pnode: &Pnode, member: &Member, advances: bool) -> Option<Inspection> {
    let reading = Inspect { expected: Some(member.expected.clone()), ..Inspect::default() };
    let advancing = Inspect { pulse: member.pulse.next.filter(|_| advances), ..reading.clone() };
    let is_own = |found: &Inspection| found.identity.database_id == member.expected.database_id;
    if let [url] = &pnode.urls[..] {
        return addresses::inspect(control, &pnode.name, url, &advancing, LOOK_TIMEOUT).await.ok().filter(is_own);
    }
    let answers = addresses::inspect_each(control, &pnode.name, &pnode.urls, &reading, LOOK_TIMEOUT / 2).await;
    let own = answers.into_iter().filter_map(|(url, found)| Some((url, found.ok().filter(is_own)?))).collect_vec();
    let number = |found: &Inspection| found.pulse.as_ref().map(|shown| shown.latest.number);
    let is_in_place =
        |found: &Inspection| found.pulse.as_ref().map(|shown| &shown.lineage) == member.pulse.lineage.as_ref();
    let (best, _) =
        own.iter().rev().max_by_key(|(_, found)| (!found.identity.quarantined, number(found), is_in_place(found)))?;
    let found = addresses::inspect(control, &pnode.name, best, &advancing, LOOK_TIMEOUT).await.ok().filter(is_own)?;

    // This address had the last pulse both before and after another lacked it, so that was no failover.
    let acknowledged = member.pulse.acknowledged;
    if found.pulse.as_ref().is_some_and(|shown| [shown.latest, shown.previous].contains(&acknowledged)) {
        let mut strict = member.expected.clone();
        strict.pulse.lost = Some(0..=acknowledged.number.saturating_sub(1));
        let behind = own.iter().filter(|(_, other)| {
            !other.identity.quarantined && number(other).is_some_and(|number| number < acknowledged.number)
        });
        join_all(behind.map(|(url, _)| addresses::quarantine(control, url, &strict)).collect_vec()).await;
    }
    Some(found)
}

async fn prepare(control: &Control, ring_id: &str) -> Result<(), ApiError> {
    let db = control.database.connect().await?;
    let known = members::of(&db, ring_id).await?;
    let now = rings::now(&db).await?;
    let prepared = known.values().map(|member| (member, member.pulse.prepared(now, fastrand::u64(..)))).collect_vec();
    members::put_pulses(&db, ring_id, &prepared).await.map(drop)
}

async fn announce(
    transaction: &Connection,
    ring: &str,
    pnode: &str,
    old: &PulseRecord,
    new: &PulseRecord,
) -> Result<(), ApiError> {
    if let Some(rewind) = new.rewind.as_ref().filter(|_| new.rewind != old.rewind) {
        tracing::error!(ring, "pnode {pnode}: {rewind}");
        let details = json!({
            "ring": ring, "pnode": pnode, "from": rewind.from, "to": rewind.to,
            "seconds": rewind.span_ms as f64 / 1e3, "message": format!("pnode {pnode}: {rewind}")
        });
        return events::append(transaction, "pnode_rewound", details).await;
    }
    if old.lineage.as_ref().zip(new.lineage.as_ref()).is_some_and(|(old, new)| !old.same_but_for_timeline(new)) {
        let message = format!(
            "pnode {pnode}: its database is now a copy made after {:.0}; it lacks any write that came after the copy",
            old.acknowledged.at
        );
        return events::append(transaction, "pnode_copied", json!({"ring": ring, "pnode": pnode, "message": message}))
            .await;
    }
    Ok(())
}

pub async fn advance(control: &Control, name: &str) -> Result<(), ApiError> {
    let (head, ring) = control.ring(name).await?;
    if head.doubt.is_some() {
        return Ok(());
    }
    // A halted control must not pass for a live one, but it still looks for a rival.
    let advances = head.halted.is_none();
    if advances {
        prepare(control, &head.id).await?;
    }
    let known = members::of(&control.database.connect().await?, &head.id).await?;
    let pnodes = ring.pnodes().iter().filter_map(|pnode| Some((pnode, known.get(pnode.name())?))).collect_vec();
    let looks = pnodes.iter().map(|(pnode, member)| look(control, pnode, member, advances)).collect_vec();
    let looks = join_all(looks).await;
    let looks = pnodes
        .into_iter()
        .zip(looks)
        .filter_map(|((pnode, member), found)| Some((pnode.name(), member, found?)))
        .collect_vec();

    let shown = looks.iter().filter_map(|(pnode, member, found)| Some((*pnode, *member, found.pulse.as_ref()?.latest)));
    let strange =
        shown.filter(|(_, member, pulse)| member.pulse.is_foreign(pulse)).map(|(pnode, _, pulse)| (pnode, pulse));
    notice_foreign(control, &head.id, &strange.collect_vec()).await?;

    let transaction = control.database.begin().await?;
    let now = rings::now(&transaction).await?;
    let after = |member: &Member, found: &Inspection| match &found.pulse {
        Some(shown) => member.pulse.after(shown, now),
        // A shard of protocol 1 shows none, and is taken on its id and its serial.
        None => PulseRecord { unseen: false, ..member.pulse.clone() },
    };
    let changes = looks.iter().map(|(_, member, found)| (*member, after(member, found))).collect_vec();
    let stored = members::put_pulses(&transaction, &head.id, &changes).await?;
    for ((pnode, ..), (member, record)) in looks.iter().zip(&changes) {
        if stored.contains(&member.expected.database_id) {
            announce(&transaction, name, pnode, &member.pulse, record).await?;
        }
    }
    transaction.commit().await
}

/// The primary does this. One of protocol 1 cannot, and then all the others do.
pub async fn advance_group(control: &Arc<Control>) -> Result<(), ApiError> {
    let db = control.database.connect().await?;
    let group = &control.settings.group;
    let primary = sessions::managers(&db).await?.into_iter().find(|manager| manager.primary && manager.group == *group);
    if !primary.is_some_and(|primary| primary.id == control.me.id || primary.protocol < 2) {
        return Ok(());
    }
    let names = rings::names_in_group(&db, group).await?;
    drop(db);
    join_all(names.iter().map(|name| advance(control, name)).collect_vec()).await.into_iter().collect()
}
