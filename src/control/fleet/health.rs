//! Looks at everything, now, and lists what is wrong.

use std::{collections::BTreeMap, sync::Arc};

use futures_util::{StreamExt, TryStreamExt, stream};
use jiff::{SignedDuration, Timestamp};

use super::{
    proxies::roll_call,
    survey::{Survey, survey},
};
use crate::{
    control::{
        context::Control,
        store::{
            doubts,
            operations::{self, Record},
            rings, sessions,
        },
    },
    protocol::{
        self, ApiError,
        cluster::{Health, RingHealth},
        operation::OperationState,
    },
};

/// How long a proxy may take over a version before it counts as lagging.
const LAG: SignedDuration = SignedDuration::from_secs(3);

fn protocol_trouble(who: &str, theirs: u32) -> Option<String> {
    (!protocol::compatible(theirs)).then(|| {
        format!("{who} speaks protocol {theirs}, and this control speaks {}; upgrade the older", protocol::PROTOCOL)
    })
}

/// The ring, its trouble and its warnings.
async fn ring_health(control: &Arc<Control>, name: String) -> Result<(RingHealth, Vec<String>, Vec<String>), ApiError> {
    let (_, ring) = control.ring(&name).await?;
    let (Survey { unwell, warnings }, roll) =
        tokio::try_join!(survey(control, &name, false), roll_call(control, ring.id()))?;
    let db = control.database.connect().await?;
    let row = rings::find(&db, &name).await?.ok_or_else(|| rings::not_found(&name))?;

    let watch = doubts::all(&db).await?.into_iter().find(|doubt| doubt.ring == name && !doubt.is_stopped);
    let detail = watch.map_or_else(String::new, |doubt| format!("; {}", doubt.detail));
    let mut trouble = Vec::from_iter(row.head.check_running().err().map(|error| error.message + &detail));
    trouble.extend(unwell.values().map(|fault| fault.message.clone()));
    for (proxy, answered) in &roll {
        let who = format!("proxy {}", proxy.id);
        let lags = proxy.ring_version < ring.version() && Timestamp::now().duration_since(ring.updated_at()) > LAG;
        trouble.extend(match answered {
            Err(why) if !proxy.live => {
                Some(format!("{who}: {why}; if it is gone for good, run `ringway proxies evict {}`", proxy.id))
            }
            Err(why) => Some(format!("{who} polls, but its /status does not answer: {why}")),
            Ok(()) if lags => {
                Some(format!("{who} has version {}, and the ring is at {}", proxy.ring_version, ring.version()))
            }
            Ok(()) => protocol_trouble(&who, proxy.protocol),
        });
    }
    let live = roll.iter().filter(|(proxy, _)| proxy.live).count();
    trouble.extend(
        row.topology
            .min_proxies
            .filter(|needed| live < *needed as usize)
            .map(|needed| format!("{live} proxies are live, and min_proxies is {needed}")),
    );
    if sessions::managers(&db).await?.iter().all(|manager| manager.group != row.topology.group()) {
        trouble.push(format!("no manager of its group, {}, is alive", row.topology.group()));
    }

    let mut states = BTreeMap::new();
    ring.entries().for_each(|entry| *states.entry(entry.state()).or_default() += 1);
    let unwell = unwell.into_iter().map(|(pnode, fault)| (pnode, fault.message)).collect();
    let health = RingHealth {
        ring: (&*ring).into(),
        states,
        unwell,
        proxies: roll.into_iter().map(|(proxy, _)| proxy).collect(),
    };
    let of_ring = |lines: Vec<String>| lines.into_iter().map(|what| format!("ring {name}: {what}")).collect();
    Ok((health, of_ring(trouble), of_ring(warnings)))
}

fn operation_trouble(record: &Record) -> Option<String> {
    let shown = &record.shown;
    let blocks_writes = record.checkpoint.wave.as_ref().is_some_and(|wave| wave.frozen_at.is_some());
    let what = match &shown.held {
        Some(held) => format!("is held ({}): {}; next, `{}`", held.code, shown.detail, held.next_command),
        None if shown.state == OperationState::Paused && blocks_writes => {
            format!("is paused with vnodes read-only; `ringway operation resume {}`", shown.id)
        }
        None if shown.state.is_active()
            && (!record.staffed
                || (shown.detail.starts_with("waiting:") && record.seconds_without_progress > 60.0)) =>
        {
            format!("is {}", shown.detail)
        }
        None => return None,
    };
    Some(format!("operation {} on ring {} {what}", shown.id, shown.ring))
}

pub async fn health(control: &Arc<Control>) -> Result<Health, ApiError> {
    let heads = rings::heads(&control.database.connect().await?).await?;
    let checks: Vec<_> = heads.iter().map(|head| ring_health(control, head.name.clone())).collect();
    let present = stream::iter(checks).buffered(4).filter(|checked| {
        std::future::ready(!checked.as_ref().is_err_and(|error| error.code == protocol::Code::RingNotFound))
    });
    let (rings, troubles, warnings): (Vec<_>, Vec<_>, Vec<_>) =
        present.try_collect::<Vec<_>>().await?.into_iter().collect();

    let db = control.database.connect().await?;
    let records = operations::unfinished(&db, None).await?;
    let managers = sessions::managers(&db).await?;
    let mut trouble: Vec<_> =
        records.iter().filter_map(operation_trouble).chain(troubles.into_iter().flatten()).collect();
    trouble.extend(
        managers.iter().filter_map(|manager| protocol_trouble(&format!("manager {}", manager.id), manager.protocol)),
    );
    for seen in sessions::sightings(&db)
        .await?
        .iter()
        .filter(|seen| seen.is_recent && heads.iter().all(|head| head.id != seen.ring_id))
    {
        trouble.push(format!(
            "the proxy at {} serves a ring {} that control does not have; if control's database was lost, run \
             `ringway ring recover FILE`",
            seen.url, seen.ring
        ));
    }
    Ok(Health {
        trouble,
        warnings: warnings.concat(),
        rings,
        managers,
        operations: records.into_iter().map(|record| record.shown).collect(),
    })
}
