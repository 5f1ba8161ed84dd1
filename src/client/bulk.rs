//! Reads and writes many objects at once, straight at their shards, by one version of a ring.

use futures_util::future::join_all;
use itertools::Itertools;

use super::shard::ShardClient;
use crate::{
    placement::{Point, PointRange, Ring, RingVersion},
    protocol::{
        ApiError,
        batch::{Outcome, Write},
        shard::{Chunk, Pull},
    },
    transport::endpoints::Directory,
};

pub(crate) const CHUNK_ROWS: usize = 2000;
pub(crate) const CHUNK_BYTES: usize = 4 << 20;

/// The first rows of `range`, in order of point.
pub(crate) async fn scan(
    directory: &Directory,
    ring: &Ring,
    range: PointRange,
    max_rows: u32,
) -> Result<Chunk, ApiError> {
    let found = ring.locate_point(range.start);
    let same_owner = ring.vnodes_in(range).take(1 << 14).take_while(|vnode| vnode.entry.slot == found.entry.slot);
    let end = same_owner.last().map_or(range.end, |vnode| vnode.range.end.min(range.end));
    let shard = ShardClient::of(directory, ring, found.pnode);
    let pull = Pull {
        to: shard.address.clone(),
        range: PointRange { start: range.start, end },
        max_rows,
        copy: None,
        frozen: false,
    };
    let chunk: Chunk = shard.pull("/v1/rows", &pull).await?;
    Ok(Chunk { next: chunk.next.or(range.after(end).map(PointRange::start)), rows: chunk.rows })
}

/// Gives an outcome for each write, in order. Writes to one key apply in order too.
pub(crate) async fn write(
    directory: &Directory,
    ring: &Ring,
    writes: &[Write],
    under: Option<RingVersion>,
) -> Vec<Outcome> {
    let owner = |point: Point| ring.locate_point(point).index;
    let groups = (0..writes.len()).into_group_map_by(|at| owner(writes[*at].key.point()));
    let sends = groups.into_iter().map(|(index, positions)| async move {
        let items = positions.iter().map(|at| writes[*at].clone()).collect();
        positions.into_iter().zip(ShardClient::of(directory, ring, &ring.pnodes()[index]).write(items, under).await)
    });
    join_all(sends).await.into_iter().flatten().sorted_by_key(|(at, _)| *at).map(|(_, outcome)| outcome).collect()
}
