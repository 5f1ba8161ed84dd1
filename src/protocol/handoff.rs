//! The cutover of a `store` ring. Control arms a source and a target, and they finish by themselves:
//! the target pulls the tail of the log, the source commits, and its answer lets the target open.

use serde::{Deserialize, Serialize};

use super::{
    batch::Addressee,
    shard::{Round, Token, TokenSwap},
    wire::wire_enum,
};
use crate::placement::{Point, PointRange, RingVersion};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct HandoffId {
    /// The ring version that armed it.
    pub version: RingVersion,
    pub source: String,
    pub target: String,
}

/// All that goes from one source to one target in a wave. Both are given the same.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Arm {
    pub id: HandoffId,
    pub copy: RingVersion,
    pub source_urls: Vec<String>,
    /// The ranges as they were copied, each with a token of its own, in order.
    pub pieces: Vec<PointRange>,
    /// The target opens for reads, and takes writes only once control says so.
    pub reads_only: bool,
}

/// The target's call to the source.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct TailPull {
    pub to: Addressee,
    pub id: HandoffId,
    /// The last round, which the target has committed.
    pub taken: Option<TakenTail>,
    /// For each piece, the tokens that the target has.
    pub known: Vec<Vec<Token>>,
    /// Asks the source to make writes wait for so long, unless it is 0.
    pub park_ms: u16,
    /// And to slow them by so much afterwards.
    pub brake_ms: u16,
    pub max_rows: u32,
    pub max_bytes: u32,
}

/// A round of the tail covers every piece, under the token of the first.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct TakenTail {
    pub points: Vec<Point>,
    pub ids: Vec<i64>,
    pub swap: TokenSwap,
}

#[derive(Debug)]
pub(crate) enum Tail {
    /// More to take, and whether writes are waiting for that.
    Round(Round, bool),
    /// The source has committed, and this is its serial.
    Granted(u64),
    /// The source is not armed, or has a token that the target lacks.
    Lost,
}
wire_enum!(Tail { 0 => Round(round, is_parked), 1 => Granted(serial), 2 => Lost });

/// Control's question to the target, which waits a moment for the answer to change.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct HandoffQuery {
    pub to: Addressee,
    pub id: HandoffId,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum HandoffStatus {
    Pending,
    Opened {
        opening: Opening,
        target_serial: u64,
    },
    /// One of the two has lost commits.
    Lost,
    /// The target's rows were not what it had just written.
    Differs,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Opening {
    pub source_serial: u64,
    /// From the call at which the source stopped taking writes, until the grant arrived.
    pub closed_micros: u64,
}
