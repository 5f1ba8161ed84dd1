//! Rebuilds a ring's vnodes from the fences of its pnodes.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::copies::{Stretch, best_copies};
use crate::{
    placement::{Entry, Header, Mode, Point, Slot, Transit, VnodeId},
    protocol::fence::Fence,
};

/// Gives each point to the pnode that has its newest whole copy, which unless data was lost is one
/// that serves it. A move whose target had begun to serve is thereby finished, and any other undone.
/// Vnodes are cut where the owner changes. If data may be lost, a point with no copy starts empty.
pub fn rebuild(
    header: &Header,
    layout: &[Entry],
    first_free: u32,
    fences: &BTreeMap<Slot, Fence>,
    accept_data_loss: bool,
) -> Result<Vec<Entry>, String> {
    let owner = |Stretch { range, best }| {
        let usable = best.filter(|(_, status)| status.state.serves() || accept_data_loss);
        let heir = header.pnodes.iter().find(|pnode| accept_data_loss && pnode.weight > 0.0);
        let owner = usable.map(|(slot, status)| (slot, status.mode)).or(heir.map(|pnode| (pnode.slot, Mode::Writable)));
        owner.map(|(slot, mode)| (range.start, slot, mode)).ok_or_else(|| {
            format!(
                "no pnode in the file serves the newest copy of {range}; list every pnode that held data, those being \
                 drained too, or if one was lost or restored, pass --accept-data-loss"
            )
        })
    };
    let runs = best_copies(fences)
        .into_iter()
        .map(owner)
        .collect::<Result<Vec<_>, String>>()?
        .into_iter()
        .dedup_by(|a, b| (a.1, a.2) == (b.1, b.2))
        .collect_vec();
    let mut fresh = first_free..;
    let starts = layout.iter().map(|entry| entry.start).merge(runs.iter().map(|run| run.0)).dedup();
    let entry = |start: Point| {
        let (_, slot, mode) = runs[runs.partition_point(|run| run.0 <= start) - 1];
        let id = layout
            .binary_search_by_key(&start, |entry| entry.start)
            .map_or_else(|_| VnodeId(fresh.next().unwrap_or_default()), |at| layout[at].id);
        Entry { start, id, slot, mode, transit: Transit::Settled }
    };
    Ok(starts.map(entry).collect())
}
