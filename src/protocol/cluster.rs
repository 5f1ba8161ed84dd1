//! Proxies, managers, events and health, as control's API shows them.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    finding::Finding,
    operation::{Operation, OperationId},
    ring::RingSummary,
};
use crate::placement::{RingVersion, State};

/// Asks for what has changed, and waits a while if nothing has.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub(crate) struct Poll {
    pub held: Option<HeldRing>,
    /// Asks for the whole ring, whatever is held.
    pub whole: bool,
    pub wait_ms: u32,
    /// Starts or renews a session, so that barriers wait for this proxy.
    pub proxy: Option<Registration>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct HeldRing {
    pub id: String,
    pub version: RingVersion,
    pub digest: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Registration {
    pub id: String,
    pub url: String,
    pub protocol: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct ProxySession {
    pub id: String,
    pub url: String,
    pub ring_version: RingVersion,
    pub live: bool,
    pub protocol: u32,
    pub last_poll_at: Timestamp,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct ProxyList {
    pub proxies: Vec<ProxySession>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Manager {
    pub id: String,
    pub url: String,
    pub group: String,
    pub primary: bool,
    pub protocol: u32,
    pub assigned: Vec<OperationId>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct ManagerList {
    pub managers: Vec<Manager>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Event {
    pub seq: i64,
    pub at: Timestamp,
    pub kind: String,
    /// What the kind has to say, such as `ring`, `operation` and `message`.
    #[serde(flatten)]
    pub details: std::collections::BTreeMap<String, serde_json::Value>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct EventList {
    pub events: Vec<Event>,
}

/// All that `ringway status` shows.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Health {
    /// No finding is critical.
    #[serde(default)]
    pub ok: bool,
    /// All that is wrong, the critical first.
    #[serde(default)]
    pub findings: Vec<Finding>,
    /// The critical findings, as text.
    pub trouble: Vec<String>,
    /// The others, as text.
    #[serde(default)]
    pub warnings: Vec<String>,
    pub rings: Vec<RingHealth>,
    pub managers: Vec<Manager>,
    /// Those not yet finished.
    pub operations: Vec<Operation>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct RingHealth {
    #[serde(flatten)]
    pub ring: RingSummary,
    /// How many vnodes are in each state.
    pub states: std::collections::BTreeMap<State, u64>,
    /// What is wrong with each pnode that has trouble.
    pub unwell: std::collections::BTreeMap<String, String>,
    pub proxies: Vec<ProxySession>,
}
