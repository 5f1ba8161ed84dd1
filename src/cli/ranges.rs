//! Commands on vnodes.

use anyhow::Result;

use super::{operation::Start, session::Session};
use crate::{
    placement::{Mode, Point, PointRange, VnodeId},
    protocol::operation::OperationRequest,
};

#[derive(clap::Args)]
pub(super) struct Selection {
    /// These vnodes
    #[arg(long, value_name = "ID[,ID…]", value_delimiter = ',', conflicts_with = "range")]
    vnodes: Option<Vec<u32>>,
    /// These points, both ends included
    #[arg(long, value_name = "START-END")]
    pub range: Option<PointRange>,
}

impl Selection {
    pub fn vnodes(&self) -> Option<Vec<VnodeId>> {
        self.vnodes.as_ref().map(|ids| ids.iter().copied().map(VnodeId).collect())
    }
}

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Split a vnode in two
    Split {
        vnode: u32,
        /// The first point of the upper part [default: the middle]
        #[arg(long, value_name = "POINT")]
        at: Option<Point>,
        #[command(flatten)]
        start: Start,
    },
    /// Merge vnodes that are next to each other
    Merge {
        #[arg(required = true, num_args = 2..)]
        vnodes: Vec<u32>,
        #[command(flatten)]
        start: Start,
    },
    /// Make vnodes writable, read_only, disabled or snapshot
    #[command(after_help = "Examples:\n  ringway vnode set-state read_only --vnodes 3,4\n  ringway vnode set-state \
                            writable --all")]
    #[command(group = clap::ArgGroup::new("which").args(["vnodes", "range", "all"]).required(true))]
    SetState {
        /// writable, read_only, disabled, or snapshot, which cannot be undone
        state: Mode,
        #[command(flatten)]
        selection: Selection,
        /// The whole ring
        #[arg(long)]
        all: bool,
        #[command(flatten)]
        start: Start,
    },
}

pub(super) async fn run(session: &Session, command: Command) -> Result<()> {
    let (start, request) = match command {
        Command::Split { vnode, at, start } => (start, OperationRequest::Split { vnode: VnodeId(vnode), at }),
        Command::Merge { vnodes, start } => {
            (start, OperationRequest::Merge { vnodes: vnodes.into_iter().map(VnodeId).collect() })
        }
        Command::SetState { state, selection, start, .. } => {
            (start, OperationRequest::SetState { vnodes: selection.vnodes(), range: selection.range, state })
        }
    };
    start.request(session, request).await
}
