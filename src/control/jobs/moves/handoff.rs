//! Control's part in a handoff: it arms the shards, learns how they fared, and disarms them to turn back.

use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;

use crate::{
    control::{
        fleet::shards::{AT_ONCE, INSPECT_TIMEOUT, Shards},
        rules::{
            fault::Fault,
            wave::{Pair, Side, Wave},
        },
    },
    placement::PointRange,
    protocol::{
        fence::{Command, Fence, RangeCommand, RangeState, RangeStatus},
        handoff::{Arm, HandoffId, HandoffQuery, HandoffStatus},
        operation::HoldCode,
        shard::Change,
    },
};

const QUERY_TIMEOUT: Duration = Duration::from_secs(10);
/// A target that is down must not keep a move from being undone.
const GLANCE_TIMEOUT: Duration = Duration::from_secs(1);

fn handoff_id(wave: &Wave, (source, target): Pair) -> HandoffId {
    HandoffId { version: wave.handoff.map_or(wave.version, |handoff| handoff.version), source, target }
}

pub async fn arm(shards: &Shards, wave: &Wave, side: Side) -> Result<(), Fault> {
    let mut changes = vec![];
    for (pair, pieces) in wave.pairs() {
        let id = handoff_id(wave, pair);
        let pnode = if side == Side::Source { id.source.clone() } else { id.target.clone() };
        let (_, source_urls) = shards.address(&id.source)?;
        let reads_only = wave.handoff.is_some_and(|handoff| handoff.reads_only);
        changes.push((pnode, Change::Arm(Arm { id, copy: wave.copy, source_urls, pieces, reads_only })));
    }
    shards.direct_all(wave.version, changes).await
}

/// Gives the longest time for which any of the ranges took no write.
pub async fn await_opening(shards: &Shards, wave: &Wave) -> Result<Duration, Fault> {
    let waits = wave.pairs().into_keys().map(|pair| await_pair(shards, handoff_id(wave, pair))).collect_vec();
    let closed: Vec<_> = stream::iter(waits).buffer_unordered(AT_ONCE).try_collect().await?;
    Ok(closed.into_iter().max().unwrap_or_default())
}

async fn await_pair(shards: &Shards, id: HandoffId) -> Result<Duration, Fault> {
    let HandoffId { source, target, .. } = &id;
    loop {
        let shard = shards.client(target)?;
        let query = HandoffQuery { to: shard.address.clone(), id: id.clone() };
        match shard.ask("/v1/handoff", &query, QUERY_TIMEOUT).await {
            Ok(HandoffStatus::Pending) => {}
            // Either database is quarantined if it ever turns out to lack its part of the commit.
            Ok(HandoffStatus::Opened { opening, target_serial }) => {
                shards.record_serial(source, opening.source_serial).await?;
                shards.record_serial(target, target_serial).await?;
                return Ok(Duration::from_micros(opening.closed_micros));
            }
            Ok(HandoffStatus::Lost) => return Err(Fault::lost_commits(source, target, "the wave")),
            Ok(HandoffStatus::Differs) => return Err(Fault::rows_differ(source, target, "the tail of the log")),
            Err(error) => return Err(shards.trace_to_pnode(error.into(), &[target, source]).await),
        }
    }
}

/// Gives the pairs whose source had released. Every other source now serves as it did before the move.
pub async fn disarm(shards: &Shards, wave: &Wave) -> Result<Vec<Pair>, Fault> {
    let each = wave.pairs().into_iter().map(|(pair, pieces)| async move {
        reopen_unless_released(shards, wave, &pair, &pieces).await.map(|released| released.then_some(pair))
    });
    let released: Vec<_> = stream::iter(each.collect_vec()).buffered(AT_ONCE).try_collect().await?;
    Ok(released.into_iter().flatten().collect())
}

fn all_are(fence: &Fence, wave: &Wave, pieces: &[PointRange], wanted: fn(&RangeStatus) -> bool) -> bool {
    let mut statuses = pieces.iter().flat_map(|piece| fence.within(*piece)).map(|interval| interval.status);
    statuses.all(|status| status.copy == Some(wave.copy) && wanted(&status))
}

fn is_released(status: &RangeStatus) -> bool {
    status.state == RangeState::Released
}

async fn shows(
    shards: &Shards,
    pnode: &str,
    wave: &Wave,
    pieces: &[PointRange],
    wanted: fn(&RangeStatus) -> bool,
) -> bool {
    shards.inspect(pnode, GLANCE_TIMEOUT).await.is_ok_and(|found| all_are(&found.fence, wave, pieces, wanted))
}

/// Whether some source has released ranges that its target is not seen to serve.
pub async fn has_closed_ranges(shards: &Shards, wave: &Wave) -> bool {
    for ((source, target), pieces) in wave.pairs() {
        if shows(shards, &source, wave, &pieces, is_released).await
            && !shows(shards, &target, wave, &pieces, RangeStatus::is_newly_opened).await
        {
            return true;
        }
    }
    false
}

async fn reopen_unless_released(
    shards: &Shards,
    wave: &Wave,
    (source, target): &Pair,
    pieces: &[PointRange],
) -> Result<bool, Fault> {
    // A source that has lost its commit in a failover would agree to reopen.
    if shows(shards, target, wave, pieces, RangeStatus::is_newly_opened).await {
        return Ok(true);
    }
    let orders = pieces.iter().map(|range| RangeCommand { range: *range, command: Command::Reopen }).collect();
    match shards.direct_all(wave.version, [(source.clone(), Change::Fence(orders))]).await {
        Err(refusal) if refusal.hold == Some(HoldCode::FenceMismatch) => {
            let fence = shards.inspect(source, INSPECT_TIMEOUT).await?.fence;
            all_are(&fence, wave, pieces, is_released).then_some(true).ok_or(refusal)
        }
        told => told.map(|()| false),
    }
}
