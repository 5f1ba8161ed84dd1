//! The addresses that a recovery leaves behind. A stale proxy may still call them, so their databases
//! must stop serving. They are held to a serial that a database gets only by being accepted.

use futures_util::future::join_all;
use itertools::Itertools;

use super::addresses;
use crate::{
    control::{
        context::Control,
        store::{
            abandoned,
            members::{self, Members},
        },
    },
    placement::Header,
    postgres::Connection,
    protocol::{ApiError, shard::Expected},
};

/// Changes of fence that a database may have, though control has not confirmed them.
const SERIAL_MARGIN: u64 = 1000;

/// `known` is the ring's members as they were before the recovery.
pub async fn abandon(transaction: &Connection, old: &Header, new: &Header, known: &Members) -> Result<(), ApiError> {
    for (pnode, member) in old.pnodes.iter().filter_map(|pnode| Some((pnode, known.get(pnode.name())?))) {
        let expected = Expected { serial: member.expected.serial + SERIAL_MARGIN, ..member.expected.clone() };
        for url in pnode.urls.iter().filter(|url| new.pnode(&pnode.name).is_none_or(|kept| !kept.urls.contains(url))) {
            abandoned::add(transaction, &new.id, url, &expected).await?;
            members::confirm(transaction, &expected.database_id, expected.serial).await?;
        }
    }
    abandoned::reclaim(transaction, &new.id, &new.pnodes.iter().flat_map(|pnode| &pnode.urls).collect_vec()).await
}

/// The recovery does this first, and the patrol goes on with any address that has not heard.
pub async fn quarantine_abandoned(control: &Control, ring_id: &str) -> Result<(), ApiError> {
    let left = control.ledger.abandoned(ring_id).await?;
    let tell = async |(url, expected): &(String, Expected)| {
        if addresses::quarantine(control, url, expected).await {
            abandoned::remove(&control.database.connect().await?, url, &expected.database_id).await?;
        }
        Ok(())
    };
    join_all(left.iter().map(&tell).collect_vec()).await.into_iter().collect()
}
