//! Who may work on which points. An operation gets all that it wants at once or waits, holding
//! nothing, behind everyone older who wants any of it. So none can deadlock, and none can starve.

use std::collections::BTreeMap;

use crate::{
    placement::{PointRange, any_overlap},
    protocol::operation::OperationId,
};

/// For each ring's id, ranges in order.
pub type Wants = BTreeMap<String, Vec<PointRange>>;

#[derive(Clone, Debug, PartialEq)]
pub struct Claim {
    pub operation: OperationId,
    pub wants: Wants,
    pub granted: bool,
}

/// Whom `operation` must wait for. The queue is oldest first, and one that is not in it is last.
pub fn blocker(queue: &[Claim], operation: OperationId, wants: &Wants) -> Option<OperationId> {
    let place = queue.iter().position(|claim| claim.operation == operation).unwrap_or(queue.len());
    let clashes = |claim: &&Claim| {
        claim.operation != operation
            && wants
                .iter()
                .any(|(ring, ranges)| claim.wants.get(ring).is_some_and(|theirs| any_overlap(ranges, theirs)))
    };
    queue.iter().filter(|claim| claim.granted).chain(&queue[..place]).find(clashes).map(|claim| claim.operation)
}
