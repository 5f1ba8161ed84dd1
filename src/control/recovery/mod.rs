//! Decides who owns what after a database was restored or lost. It takes the place of every
//! unfinished operation on the ring, and starts one that brings the fences to its decision.

mod copies;
mod fates;
mod pnode;
mod ring;

use futures_util::future::join_all;
use itertools::Itertools;
pub(super) use pnode::recover_pnode;
pub(super) use ring::recover_ring;

use super::{
    Control, addresses,
    claims::Wants,
    store::{
        abandoned, claims,
        members::{self, Members},
        operations::{self, New},
        rings::Author,
    },
    work::Work,
};
use crate::{
    placement::{Header, PointRange, RingVersion},
    postgres::Connection,
    protocol::{
        ApiError,
        operation::{OperationId, OperationState, Tuning},
        shard::Expected,
    },
};

/// Changes of fence that a database may have, though control has not confirmed them.
const SERIAL_MARGIN: u64 = 1000;

/// The addresses that a recovery leaves behind. A stale proxy may still call them, so their databases
/// must stop serving. They are held to a serial that a database gets only by being accepted.
struct LeftBehind(Vec<(String, Expected)>);

impl LeftBehind {
    fn new(old: &Header, new: &Header, known: &Members) -> Self {
        let dropped = old.pnodes.iter().filter_map(|pnode| Some((pnode, &known.get(pnode.name())?.expected))).flat_map(
            |(pnode, known)| {
                let urls =
                    pnode.urls.iter().filter(|url| new.pnode(&pnode.name).is_none_or(|kept| !kept.urls.contains(url)));
                urls.map(|url| (url.clone(), Expected { serial: known.serial + SERIAL_MARGIN, ..known.clone() }))
            },
        );
        Self(dropped.collect())
    }

    async fn quarantine(&self, control: &Control) {
        join_all(self.0.iter().map(|(url, expected)| addresses::quarantine(control, url, expected)).collect_vec())
            .await;
    }

    /// The primary goes on telling any address that has not heard.
    async fn record(&self, transaction: &Connection, new: &Header) -> Result<(), ApiError> {
        abandoned::reclaim(transaction, &new.id, &new.pnodes.iter().flat_map(|pnode| &pnode.urls).collect_vec())
            .await?;
        for (url, expected) in &self.0 {
            abandoned::add(transaction, &new.id, url, expected).await?;
            members::confirm(transaction, &expected.database_id, expected.serial).await?;
        }
        Ok(())
    }
}

/// Gives the new operation, and those that it has replaced. All need announcing.
async fn supersede(
    transaction: &Connection,
    ring_id: &str,
    version: RingVersion,
    mut accepted: Vec<String>,
    author: &Author,
) -> Result<(OperationId, Vec<OperationId>), ApiError> {
    let unfinished = operations::unfinished(transaction, Some(ring_id)).await?;
    for record in &unfinished {
        operations::stop(
            transaction,
            record.shown.id,
            OperationState::Cancelled,
            "a recovery took its place; apply the topology again afterwards",
            None,
        )
        .await?;
        if let Work::Recover { accepted: earlier, .. } = &record.work {
            accepted.extend_from_slice(earlier);
        }
    }
    let new = New {
        ring_id,
        work: Work::Recover { version, accepted },
        tuning: Tuning::default(),
        author,
        warnings: &[],
        moves_total: 0,
    };
    let id = operations::insert(transaction, new).await?;
    claims::put(transaction, id, &Wants::from([(ring_id.to_owned(), vec![PointRange::ALL])]), true).await?;
    Ok((id, unfinished.iter().map(|record| record.shown.id).collect()))
}

async fn announce(transaction: &Connection, (id, replaced): &(OperationId, Vec<OperationId>)) -> Result<(), ApiError> {
    for other in replaced {
        operations::announce(transaction, *other, "operation_cancelled").await?;
    }
    operations::announce(transaction, *id, "operation_started").await
}
