//! Merges the pnodes' parts into a page. Each round of asking goes by one ring and covers every
//! point once, and a page holds only names below the point that every pnode has reached.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, stream::FuturesUnordered};
use http::{HeaderMap, Response, StatusCode};
use itertools::Itertools;
use serde_json::value::RawValue;

use crate::{
    placement::PointRange,
    protocol::{
        ApiError,
        error::json_response,
        listing::{Answer, Ask, BucketPage, Item, ListedBucket, ListedObject, MAX_PAGE_BYTES, ObjectPage, Part, Query},
        object::quoted,
    },
    proxy::{
        hold::{HeldRequest, Refused},
        request::{self, Context},
        view::View,
    },
};

/// How many names to ask of a pnode so that one round nearly always fills the page: its share, and
/// four standard deviations more.
fn likely_need(wanted: u32, ranges: &[PointRange]) -> u32 {
    let expected = f64::from(wanted) * ranges.iter().map(|range| range.share()).sum::<f64>();
    wanted.min((expected + 4.0 * expected.sqrt()) as u32 + 4)
}

/// Everything up to the lowest name at which some part was cut short.
fn merge(parts: Vec<Part>) -> Part {
    let frontier = parts
        .iter()
        .filter(|part| part.more)
        .filter_map(|part| part.items.last())
        .map(|item| &item.name)
        .min()
        .cloned();
    let merged =
        parts.into_iter().map(|part| part.items).kmerge_by(|a, b| a.name < b.name).dedup_by(|a, b| a.name == b.name);
    Part {
        items: merged.take_while(|item| frontier.as_ref().is_none_or(|frontier| item.name <= *frontier)).collect(),
        more: frontier.is_some(),
    }
}

async fn round(view: &View, query: &Query, trace: &str, frugal: bool) -> Result<Part, Refused> {
    let ask = |(slot, ranges): (_, &Vec<PointRange>)| {
        let upstream = Arc::clone(&view.upstreams[view.ring.index_of(slot)]);
        let limit = if frugal { likely_need(query.limit, ranges) } else { query.limit };
        let ask = Ask {
            to: upstream.shard.address.clone(),
            ranges: ranges.clone(),
            query: Query { limit, ..query.clone() },
            trace: trace.to_owned(),
        };
        async move { (upstream.shard.list(&ask).await, upstream) }
    };
    let mut answers: FuturesUnordered<_> = view.holdings().iter().map(|(slot, ranges)| ask((*slot, ranges))).collect();
    let mut parts = vec![];
    while let Some((answer, upstream)) = answers.next().await {
        match answer {
            Answer::Listed(part) => parts.push(part),
            Answer::Refused(refusal) => {
                return Err(Refused { refusal, routed: view.ring.version(), upstream, by_ring: false });
            }
        }
    }
    Ok(merge(parts))
}

pub async fn page(context: &Context<'_>, headers: &HeaderMap, query: &Query) -> Result<Part, ApiError> {
    let worker = &context.client.worker;
    let trace = request::trace(headers);
    let mut hold = HeldRequest::new(&worker.proxy, context.started, false, 0);
    let mut items = Vec::<Item>::new();
    let limit = query.limit as usize;
    loop {
        // One name past the page shows whether it is the last.
        let rest = Query {
            marker: items.last().map_or(&query.marker, |item| &item.name).clone(),
            limit: (limit + 1 - items.len()) as u32,
            ..query.clone()
        };
        // Prefixes and buckets may be on every pnode, so a share is only a first guess.
        let frugal = items.is_empty() && query.bucket.is_some();
        let view = worker.view()?;
        let listed = round(&view, &rest, &trace, frugal).await;
        if listed.as_ref().is_err_and(|refused| view.follow(&refused.refusal)) {
            continue;
        }
        drop(view);
        let Part { items: found, more } = match listed {
            Ok(part) => part,
            Err(refused) => {
                hold.wait(refused).await?;
                continue;
            }
        };
        items.extend(found);
        let fits = fitting(&items, limit);
        if fits < items.len() || !more {
            let more = fits < items.len();
            items.truncate(fits);
            return Ok(Part { items, more });
        }
    }
}

/// How many of the items make a page.
fn fitting(items: &[Item], limit: usize) -> usize {
    let bytes_before = items.iter().scan(0, |bytes, item| Some(std::mem::replace(bytes, *bytes + item.doc_bytes())));
    bytes_before.take(limit).take_while(|bytes| *bytes < MAX_PAGE_BYTES).count()
}

pub async fn answer(context: &Context<'_>, headers: &HeaderMap, query: Query) -> Result<Response<Bytes>, ApiError> {
    let Part { items, more } = page(context, headers, &query).await?;
    let next_marker = items.last().filter(|_| more).map(|item| item.name.clone());
    if query.bucket.is_none() {
        return Ok(json_response(
            StatusCode::OK,
            &BucketPage {
                buckets: items.into_iter().map(|item| ListedBucket { name: item.name }).collect(),
                next_marker,
            },
        ));
    }
    let mut page = ObjectPage { objects: vec![], prefixes: vec![], next_marker };
    for Item { name, details } in items {
        let Some(details) = details else {
            page.prefixes.push(name);
            continue;
        };
        let doc = details.doc.and_then(|doc| serde_json::from_slice::<Box<RawValue>>(&doc).ok());
        page.objects.push(ListedObject {
            name,
            etag: quoted(&details.etag),
            size: details.size,
            modified: details.modified,
            doc,
        });
    }
    Ok(json_response(StatusCode::OK, &page))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn part(names: &str, more: bool) -> Part {
        Part { items: names.chars().map(|name| Item { name: name.into(), details: None }).collect(), more }
    }

    #[test]
    fn a_merge_stops_where_a_part_was_cut_short() {
        assert_eq!(merge(vec![part("ace", true), part("bcxz", true), part("d", false)]), part("abcde", true));
        assert_eq!(merge(vec![part("az", false), part("", false)]), part("az", false));
    }
}
