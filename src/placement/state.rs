//! What may be done with a vnode. The operator sets its mode, a move sets its transit, and the
//! state that a ring shows is derived from the two.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumIter, EnumString, FromRepr, IntoStaticStr};
use utoipa::ToSchema;

use super::transitions::Condition;

/// What the operator allows on a vnode.
// The numbers are stored in ring deltas.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    ToSchema,
    Display,
    EnumString,
    EnumIter,
    FromRepr,
    IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[repr(u8)]
pub(crate) enum Mode {
    #[default]
    Writable = 0,
    ReadOnly = 1,
    Disabled = 2,
    Snapshot = 3,
}

/// How far a cutover has come, as far as routing needs to know.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromRepr)]
#[repr(u8)]
pub(crate) enum Transit {
    #[default]
    Settled = 0,
    ReadOnly = 1,
    Moving = 2,
}

/// What a vnode allows just now.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema, Display, IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum State {
    /// Reads and writes.
    Writable,
    /// Reads only, by an operator's order or during a cutover.
    ReadOnly,
    /// Reads only, while its last changes go to a new owner.
    Moving,
    /// Neither reads nor writes.
    Disabled,
    /// Reads only, for good.
    Snapshot,
}

impl Mode {
    pub(crate) fn can_move(self) -> bool {
        Condition::from(self).may_become(Condition::Moving)
    }
}

impl State {
    /// A mode and a transit that show as this state.
    pub(crate) fn parts(self) -> (Mode, Transit) {
        match self {
            Self::Writable => (Mode::Writable, Transit::Settled),
            Self::ReadOnly => (Mode::ReadOnly, Transit::Settled),
            Self::Moving => (Mode::Writable, Transit::Moving),
            Self::Disabled => (Mode::Disabled, Transit::Settled),
            Self::Snapshot => (Mode::Snapshot, Transit::Settled),
        }
    }

    pub(crate) fn of(mode: Mode, transit: Transit) -> Self {
        match (mode, transit) {
            (Mode::Disabled, _) => Self::Disabled,
            (Mode::Snapshot, _) => Self::Snapshot,
            (_, Transit::Moving) => Self::Moving,
            (Mode::ReadOnly, _) | (_, Transit::ReadOnly) => Self::ReadOnly,
            (Mode::Writable, Transit::Settled) => Self::Writable,
        }
    }
}
