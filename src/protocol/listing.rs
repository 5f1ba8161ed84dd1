//! A page of names: what a proxy asks of each pnode, and what it answers to the client.

use bytes::Bytes;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::ToSchema;

use super::{
    batch::{Addressee, Refusal},
    wire::{wire_enum, wire_struct},
};
use crate::placement::PointRange;

pub(crate) const MAX_PAGE: u32 = 1000;
/// A page with documents ends once it holds this much.
pub(crate) const MAX_PAGE_BYTES: usize = 4 << 20;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Query {
    pub account: String,
    /// `None` lists the account's buckets.
    pub bucket: Option<String>,
    pub prefix: String,
    pub delimiter: String,
    pub marker: String,
    pub limit: u32,
    pub with_docs: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Ask {
    pub to: Addressee,
    pub ranges: Vec<PointRange>,
    pub query: Query,
    /// As in a read.
    #[serde(default)]
    pub trace: String,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Item {
    pub name: String,
    /// `None` for a prefix or a bucket.
    pub details: Option<Details>,
}
wire_struct!(Item { name, details });

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Details {
    pub etag: String,
    pub size: u32,
    pub modified: Timestamp,
    pub doc: Option<Bytes>,
}
wire_struct!(Details { etag, size, modified, doc });

impl Item {
    pub fn doc_bytes(&self) -> usize {
        self.details.as_ref().and_then(|details| details.doc.as_ref()).map_or(0, Bytes::len)
    }
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Part {
    pub items: Vec<Item>,
    /// There may be names after the last.
    pub more: bool,
}
wire_struct!(Part { items, more });

#[derive(Debug)]
pub(crate) enum Answer {
    Listed(Part),
    Refused(Refusal),
}
wire_enum!(Answer { 0 => Listed(part), 1 => Refused(refusal) });

#[derive(Serialize, ToSchema)]
pub(crate) struct ObjectPage {
    pub objects: Vec<ListedObject>,
    pub prefixes: Vec<String>,
    /// The `marker` of the next page, or null on the last.
    pub next_marker: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct ListedObject {
    pub name: String,
    /// As in the `ETag` header, quotes included.
    pub etag: String,
    pub size: u32,
    pub modified: Timestamp,
    /// With `include=doc`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<serde_json::Value>)]
    pub doc: Option<Box<RawValue>>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct BucketPage {
    pub buckets: Vec<ListedBucket>,
    pub next_marker: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct ListedBucket {
    pub name: String,
}
