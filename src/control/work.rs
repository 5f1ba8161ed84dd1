//! What an operation is to do, and what it has recorded of its way there. Both are stored as JSON,
//! so a field may be added, with a default, but never changed.

use serde::{Deserialize, Serialize};
use strum::{EnumString, IntoStaticStr};

use super::{jobs::archive::Part, moves::Wave};
use crate::{
    placement::{Mode, Point, PointRange, RingVersion, VnodeId},
    protocol::{ApiError, Code, operation::HoldCode},
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, IntoStaticStr)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub(super) enum Work {
    /// `version` took the topology in.
    Topology {
        version: RingVersion,
        resize: Option<u32>,
    },
    Verify,
    /// If `halve`, the vnode is cut in the middle of whatever it covers when its turn comes.
    Split {
        vnode: VnodeId,
        at: Point,
        halve: bool,
    },
    Merge {
        range: PointRange,
    },
    SetState {
        ranges: Vec<PointRange>,
        mode: Mode,
    },
    Export {
        name: String,
        ranges: Vec<PointRange>,
    },
    Import {
        name: String,
    },
    Clone {
        source: String,
        source_id: String,
    },
    Delete,
    /// Brings every fence to the ring of `version`. The `accepted` pnodes may have lost data.
    Recover {
        version: RingVersion,
        accepted: Vec<String>,
    },
}

impl Work {
    pub fn kind(&self) -> &'static str {
        self.into()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Stage {
    /// Nothing has been done that would need finishing.
    #[default]
    Fresh,
    Begun,
    Closing,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Memo {
    pub stage: Stage,
    /// The ring version that orders this stage's commands.
    pub version: RingVersion,
    /// The claim outlasts a pause or a hold.
    pub keeps_claim: bool,
    pub wave: Option<Wave>,
    /// The wave is paused for a person to copy its data, and only `resume` says that they have.
    pub awaits_copy: bool,
    /// Comparisons that have failed in a row.
    pub mismatches: u32,
    /// Where a copy by point goes on.
    pub cursor: Option<Point>,
    pub parts: Vec<Part>,
    pub parts_loaded: usize,
    /// What an import has claimed.
    pub ranges: Vec<PointRange>,
}

/// What a person has asked of a running operation.
#[derive(Clone, Copy, Debug, PartialEq, EnumString, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub(super) enum Order {
    Pause,
    Cancel,
}

/// Something that went wrong, and whether it takes a person.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Fault {
    /// `None` if waiting may mend it.
    pub hold: Option<HoldCode>,
    pub message: String,
    pub pnode: Option<String>,
    /// The wave's copy has lost commits, and has to be made again.
    #[serde(default)]
    pub spoils_copy: bool,
}

impl Fault {
    pub fn passing(message: impl Into<String>) -> Self {
        Self { hold: None, message: message.into(), pnode: None, spoils_copy: false }
    }

    pub fn lost_copy(message: impl Into<String>) -> Self {
        Self { spoils_copy: true, ..Self::passing(message) }
    }

    pub fn grave(code: HoldCode, message: impl Into<String>) -> Self {
        Self { hold: Some(code), ..Self::passing(message) }
    }

    pub fn on(self, pnode: &str) -> Self {
        Self { pnode: self.pnode.or(Some(pnode.to_owned())), ..self }
    }
}

impl From<ApiError> for Fault {
    fn from(error: ApiError) -> Self {
        let hold = match error.code {
            Code::ForeignIdentity => Some(HoldCode::ForeignIdentity),
            // If we have been replaced, we will find that we cannot record the hold.
            Code::FenceMismatch | Code::StaleCommand => Some(HoldCode::FenceMismatch),
            Code::ShardRestored => Some(HoldCode::ShardRestored),
            Code::ControlRestored => Some(HoldCode::ControlRestored),
            Code::DiskFull => Some(HoldCode::DiskFull),
            Code::IllegalTransition => Some(HoldCode::IllegalTransition),
            Code::Internal | Code::BadRequest => Some(HoldCode::Unexpected),
            _ => None,
        };
        Self { hold, message: error.message, pnode: None, spoils_copy: false }
    }
}

/// Why a job returned before its end.
#[derive(Debug)]
pub(super) enum Stop {
    /// The operation has a new epoch.
    Replaced,
    Paused(String),
    Cancelled,
    Fault(Fault),
}

impl<E: Into<ApiError>> From<E> for Stop {
    fn from(error: E) -> Self {
        Self::Fault(error.into().into())
    }
}

impl From<Fault> for Stop {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault)
    }
}
