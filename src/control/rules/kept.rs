//! When the rows that a move has left on its source may go. They may be the only copy, so their time
//! is not enough: the range's owner must be well, and its standbys must have the range. This is pure.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};

use crate::{
    placement::{PointRange, any_overlap, coalesce, without},
    protocol::{
        finding::{Finding, FindingCode},
        shard::Inspection,
    },
};

/// A standby that lags by less is not worth a warning.
const USUAL_DELAY: SignedDuration = SignedDuration::from_secs(60);

/// For each of the pnodes that are well, the ranges to purge now.
pub fn expiries(
    well: &BTreeMap<String, Inspection>,
    claimed: &[PointRange],
    now: Timestamp,
) -> BTreeMap<String, Vec<PointRange>> {
    let secured = coalesce(well.values().flat_map(Inspection::secured));
    let needed = coalesce(without(PointRange::ALL, &secured).into_iter().chain(claimed.iter().copied()));
    let free = |found: &Inspection| -> Vec<_> {
        found.fence.ranges(|status| status.is_due(now)).into_iter().flat_map(|range| without(range, &needed)).collect()
    };
    well.iter().map(|(pnode, found)| (pnode.clone(), free(found))).filter(|(_, ranges)| !ranges.is_empty()).collect()
}

/// Names the pnodes whose standbys have been holding up a purge.
pub fn delays(well: &BTreeMap<String, Inspection>, now: Timestamp) -> impl Iterator<Item = Finding> {
    let overdue =
        coalesce(well.values().flat_map(|found| found.fence.ranges(|status| status.is_due(now - USUAL_DELAY))));
    well.iter().filter(move |(_, found)| any_overlap(&found.unreplicated, &overdue)).map(|(pnode, _)| {
        let message =
            format!("pnode {pnode}: a standby lacks vnodes that have moved here, so their sources keep the rows");
        Finding::new(FindingCode::StandbyLagging, pnode, message, "let it catch up, or drop its replication slot")
            .downgraded()
    })
}
