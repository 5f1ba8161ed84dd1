//! The queues of replaced documents, one on each pnode, shown as one. An entry's id starts with its pnode.

use std::time::Duration;

use itertools::Itertools;
use serde::Deserialize;
use utoipa::IntoParams;

use super::{Reply, Shared, page_size};
use crate::{
    client::shard::ShardClient,
    placement::Backend,
    protocol::{
        Code,
        ring::{Acknowledge, Acknowledged, ReplacedPage},
        shard::{Replaced, ReplacedAck, ReplacedQuery},
    },
    transport::web::{Json, Path, Query},
};

const TIMEOUT: Duration = Duration::from_secs(10);
const PAGE_BYTES: usize = 4 << 20;

fn pnode_of(id: &str) -> &str {
    id.rsplitn(3, ':').last().unwrap_or_default()
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Page {
    /// The last page's `next_marker`. Start each pass without one: an entry may commit behind it.
    marker: Option<String>,
    /// At most 1,000, which is the default.
    limit: Option<u32>,
}

/// Pages through the overwritten and deleted documents. Each is listed until it is acknowledged.
#[utoipa::path(
    get, path = "/v1/rings/{ring}/replaced", tag = "control", params(("ring" = String, Path), Page),
    responses((status = 200, description = "One page", body = ReplacedPage))
)]
pub(super) async fn list_replaced(
    control: Shared,
    Path(name): Path<String>,
    Query(page): Query<Page>,
) -> Reply<ReplacedPage> {
    let ((_, ring), limit) = (control.ring(&name).await?, page_size(page.limit, 1000, 1000)? as usize);
    let first = page.marker.as_deref().map_or("", pnode_of);
    let mut replaced = Vec::<Replaced>::new();
    for pnode in ring
        .pnodes()
        .iter()
        .filter(|pnode| ring.backend() == Backend::Store && pnode.name() >= first)
        .sorted_by_key(|pnode| pnode.name())
    {
        let shard = ShardClient::of(&control.directory, &ring, pnode);
        let query = ReplacedQuery {
            to: shard.address.clone(),
            after: page.marker.clone().filter(|_| pnode.name == first),
            limit: (limit - replaced.len()) as u32,
        };
        match shard.ask::<Vec<Replaced>>("/v1/replaced", &query, TIMEOUT).await {
            Ok(entries) => replaced.extend(entries),
            // A pnode that has not joined yet, or has just left, has no queue.
            Err(error)
                if error.code == Code::ForeignIdentity && ring.entries().all(|entry| entry.slot != pnode.slot) => {}
            Err(error) if replaced.is_empty() => return Err(Code::PnodeUnavailable.because(error.message)),
            Err(_) => {
                return Ok(Json(ReplacedPage { next_marker: replaced.last().map(|last| last.id.clone()), replaced }));
            }
        }
        if replaced.len() >= limit
            || replaced
                .iter()
                .map(|entry| entry.doc_text.len() + entry.replaced_by_text.as_ref().map_or(0, String::len))
                .sum::<usize>()
                >= PAGE_BYTES
        {
            return Ok(Json(ReplacedPage { next_marker: replaced.last().map(|last| last.id.clone()), replaced }));
        }
    }
    Ok(Json(ReplacedPage { replaced, next_marker: None }))
}

/// Removes entries from the queue. An id that is not there is ignored.
#[utoipa::path(
    post, path = "/v1/rings/{ring}/replaced/ack", tag = "control", params(("ring" = String, Path)),
    request_body = Acknowledge, responses((status = 200, description = "How many were removed", body = Acknowledged))
)]
pub(super) async fn acknowledge(
    control: Shared,
    Path(name): Path<String>,
    Json(Acknowledge { ids }): Json<Acknowledge>,
) -> Reply<Acknowledged> {
    let ((_, ring), mut removed) = (control.ring(&name).await?, 0);
    for (pnode, ids) in ids.into_iter().into_group_map_by(|id| pnode_of(id).to_owned()) {
        let Some(pnode) = ring.header().pnode(&pnode).filter(|_| ring.backend() == Backend::Store) else { continue };
        let shard = ShardClient::of(&control.directory, &ring, pnode);
        let answer =
            shard.ask::<u64>("/v1/replaced/ack", &ReplacedAck { to: shard.address.clone(), ids }, TIMEOUT).await;
        removed += answer.map_err(|error| {
            Code::OutcomeUnknown.because(format!("some entries may be left, so send them all again: {error}"))
        })?;
    }
    Ok(Json(Acknowledged { removed }))
}
