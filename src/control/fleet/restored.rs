//! Notices that control's own database is behind what the pnodes and proxies have seen.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use itertools::Itertools;
use tokio::time::{Instant, sleep};

use super::{
    proxies::roll_call,
    shards::{AT_ONCE, Shards},
};
use crate::{
    control::{
        context::Control,
        rules::pnodes::version_seen,
        store::{
            doubts, members,
            rings::{self, DoubtState},
        },
    },
    placement::{Ring, RingVersion},
    protocol::{ApiError, pulse::Pulse},
};

pub async fn halt_if_ahead(control: &Control, ring: &Ring, who: &str, seen: RingVersion) -> Result<(), ApiError> {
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

/// Halts the ring if any shard or proxy that answers has seen a later version than the database has,
/// and begins a doubt if any shard has another control's pulse. This comes before a process first
/// issues a version for an operation or a request.
pub async fn halt_if_restored(control: &Arc<Control>, name: &str) -> Result<(), ApiError> {
    let (_, ring) = control.ring(name).await?;
    let shards = &Shards::of(control, Arc::clone(&ring)).await?;
    let ring = &*ring;
    let look = |pnode| async move { shards.look_at(pnode, Duration::from_millis(500)).await.ok() };
    let looks =
        stream::iter(shards.names().into_iter().map(look).collect_vec()).buffered(4 * AT_ONCE).collect::<Vec<_>>();
    let (looks, proxies) = tokio::join!(looks, roll_call(control, ring.id()));
    let pnodes = shards.names().into_iter().zip(looks).filter_map(|(pnode, found)| Some((pnode, found?))).collect_vec();
    let own = pnodes
        .iter()
        .filter(|(pnode, found)| shards.members[*pnode].expected.database_id == found.identity.database_id);
    let pulses = own.filter_map(|(pnode, found)| Some((*pnode, found.pulse.as_ref()?.latest))).collect_vec();
    notice_foreign(control, ring.id(), &pulses).await?;
    let proxies = proxies?.into_iter().map(|(proxy, _)| (proxy.ring_version, format!("proxy {}", proxy.id)));
    match pnodes.iter().map(|(pnode, found)| (version_seen(found, ring), format!("pnode {pnode}"))).chain(proxies).max()
    {
        Some((seen, who)) => halt_if_ahead(control, ring, &who, seen).await,
        None => Ok(()),
    }
}

/// For a request that is about to change the ring or its pnodes.
pub async fn confirm_control(control: &Arc<Control>, name: &str) -> Result<(), ApiError> {
    halt_if_restored(control, name).await?;
    await_verdict(control, name).await?;
    control.ring(name).await?.0.check_running()
}

/// Begins a doubt if any of these pnodes' pulses is still foreign by the latest record.
pub async fn notice_foreign(control: &Control, ring_id: &str, shown: &[(&str, Pulse)]) -> Result<(), ApiError> {
    if shown.is_empty() {
        return Ok(());
    }
    let db = control.database.connect().await?;
    let known = members::of(&db, ring_id).await?;
    match shown.iter().find(|(pnode, pulse)| known.get(*pnode).is_some_and(|member| member.pulse.is_foreign(pulse))) {
        Some((pnode, _)) => {
            doubts::begin(&db, ring_id, &format!("pnode {pnode} has a pulse that this database never made")).await
        }
        None => Ok(()),
    }
}

/// How long a request waits for a verdict.
const PATIENCE: Duration = Duration::from_secs(20);

/// Spares a request that comes just after a failover from being refused.
pub async fn await_verdict(control: &Control, name: &str) -> Result<(), ApiError> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        let head = rings::head_of(&control.database.connect().await?, name).await?;
        if Instant::now() >= deadline || head.is_none_or(|head| head.doubt != Some(DoubtState::Watching)) {
            return Ok(());
        }
        sleep(Duration::from_millis(50)).await;
    }
}
