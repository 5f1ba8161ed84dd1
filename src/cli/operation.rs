//! Starts, watches and steers operations.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use http::Method;
use itertools::Itertools;

use super::{
    output::{self, count, line, note, table},
    session::Session,
};
use crate::{
    protocol::{
        ApiError,
        operation::{Operation, OperationId, OperationList, OperationRequest, OperationState, Phase, Retune},
    },
    transport::endpoints::Call,
};

const GIVE_UP_AFTER: Duration = Duration::from_secs(120);

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// List the ring's operations
    List {
        /// Those of every ring
        #[arg(long)]
        all: bool,
    },
    /// Show one, with a page of its moves
    Show {
        id: i64,
        /// Start the page after this vnode
        #[arg(long, value_name = "VNODE")]
        moves_after: Option<u32>,
    },
    /// Follow one until it ends, pauses or needs a person
    Watch { id: i64 },
    /// Pause one, leaving no vnode read-only
    Pause { id: i64 },
    /// Resume a paused or held one
    Resume { id: i64 },
    /// Undo the moves not yet committed, and finish the rest
    Cancel { id: i64 },
    /// Change the pace of one, or where it pauses
    Tune {
        id: i64,
        #[command(flatten)]
        tuning: Tuning,
    },
}

#[derive(clap::Args, Clone, Default)]
pub(super) struct Tuning {
    /// For the whole operation. 0 is no limit [default: as fast as the shards' clients and standbys allow]
    #[arg(long, value_name = "N")]
    max_rows_per_second: Option<u32>,
    /// The most vnodes in a wave [default: a 64th of the ring, from 4 to 1024]
    #[arg(long, value_name = "N")]
    max_parallel_moves: Option<u32>,
    /// Stop each move at pending, copying, read_only, moving, committed or writable
    #[arg(long, value_name = "PHASE")]
    pause_at: Option<Phase>,
}

/// The options of every command that starts an operation.
#[derive(clap::Args, Clone, Default)]
pub(super) struct Start {
    /// Kept in the ring's history
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    /// Start it, and don't wait for it
    #[arg(long)]
    detach: bool,
    #[command(flatten)]
    tuning: Tuning,
}

pub(super) fn signed(call: Call, reason: Option<&String>) -> Call {
    let user = std::env::var("SUDO_USER")
        .ok()
        .or_else(|| Some(nix::unistd::User::from_uid(nix::unistd::getuid()).ok()??.name));
    let host = nix::unistd::gethostname().unwrap_or_default();
    call.query("requested_by", Some(format!("{}@{}", user.unwrap_or_default(), host.to_string_lossy())))
        .query("reason", reason)
}

impl Start {
    pub fn on(&self, call: Call) -> Call {
        let Tuning { max_rows_per_second, max_parallel_moves, pause_at } = self.tuning;
        signed(call, self.reason.as_ref())
            .query("max_rows_per_second", max_rows_per_second)
            .query("max_parallel_moves", max_parallel_moves)
            .query("pause_at", pause_at)
    }

    pub async fn request(&self, session: &Session, request: OperationRequest) -> Result<()> {
        self.follow(session, session.slow_call(self.on(Call::post(session.path("/operations")).json(&request))).await?)
            .await
    }

    pub async fn follow(&self, session: &Session, operation: Operation) -> Result<()> {
        if self.detach {
            return session.show(&operation, |started| {
                line(format_args!(
                    "operation {0} has started; follow it with `ringway operation watch {0}`",
                    started.id
                ))
            });
        }
        watch(session, operation.id).await
    }
}

pub(super) fn progress(operation: &Operation) -> String {
    let progress = &operation.progress;
    let parts = [
        (progress.moves_total > 0)
            .then(|| format!("{}/{} vnodes", count(progress.moves_done), count(progress.moves_total))),
        (progress.rows_copied > 0).then(|| format!("{} rows", count(progress.rows_copied))),
        (progress.rows_per_second > 0).then(|| format!("{} rows/s", count(progress.rows_per_second))),
        progress
            .eta_seconds
            .filter(|_| operation.state.is_active())
            .map(|seconds| format!("ETA {}", humantime::format_duration(Duration::from_secs(seconds)))),
    ];
    parts.into_iter().flatten().join(", ")
}

fn headline(operation: &Operation) -> String {
    [progress(operation), operation.detail.clone()].iter().filter(|part| !part.is_empty()).join("; ")
}

pub(super) fn list(operations: &[Operation]) -> Result<()> {
    let row = |it: &Operation| {
        [
            it.id.to_string(),
            it.ring.clone(),
            it.kind.clone(),
            it.state.to_string(),
            output::time(it.created_at),
            headline(it),
        ]
    };
    table(["OPERATION", "RING", "KIND", "STATE", "STARTED", "DETAIL"], operations.iter().map(row))
}

fn show(operation: &Operation) -> Result<()> {
    line(format_args!(
        "operation {} ({}) on ring {} is {}: {}",
        operation.id,
        operation.kind,
        operation.ring,
        operation.state,
        headline(operation)
    ))?;
    let reason = if operation.reason.is_empty() { String::new() } else { format!(": {}", operation.reason) };
    line(format_args!("asked for by {} at {}{reason}", operation.requested_by, output::time(operation.created_at)))?;
    operation.warnings.iter().try_for_each(|warning| line(format_args!("warning: {warning}")))?;
    operation.held.iter().try_for_each(|held| {
        output::alarm(format_args!(
            "held ({}) since {}; next, run `{}`",
            held.code,
            output::time(held.since),
            held.next_command
        ))
    })?;
    if !operation.moves.is_empty() {
        table(
            ["VNODE", "FROM", "TO", "PHASE"],
            operation
                .moves
                .iter()
                .map(|it| [it.vnode.to_string(), it.from.clone(), it.to.clone(), it.phase.to_string()]),
        )?;
    }
    operation.next_moves_after.map_or(Ok(()), |after| line(format_args!("for more, add --moves-after {after}")))
}

/// Outlasts a restart of control.
pub(super) async fn settled(session: &Session, id: OperationId) -> Result<Operation> {
    let bar = output::progress_bar();
    let mut answered = Instant::now();
    let mut printed = Instant::now();
    let mut last = String::new();
    let mut pause = Duration::from_millis(10);
    loop {
        let fetched = session
            .call::<Operation>(Call::get(format!("/v1/operations/{id}?moves_limit=0")).timeout(Duration::from_secs(3)))
            .await;
        let now = match fetched {
            Ok(operation) if !operation.state.is_active() => return Ok(operation),
            Ok(operation) => {
                answered = Instant::now();
                bar.set_position((operation.progress.fraction * 1000.0) as u64);
                headline(&operation)
            }
            Err(error)
                if answered.elapsed() < GIVE_UP_AFTER
                    && !last.is_empty()
                    && error.downcast_ref::<ApiError>().is_some_and(|error| error.code.status().is_server_error()) =>
            {
                format!("waiting for control: {error}")
            }
            Err(error) => return Err(error).with_context(|| format!("cannot watch operation {id}")),
        };
        bar.set_message(output::plain(&now));
        if last.is_empty() || (bar.is_hidden() && now != last && printed.elapsed() >= Duration::from_secs(1)) {
            (!last.is_empty()).then(|| note(&now));
            (last, printed) = (now, Instant::now());
        }
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(Duration::from_millis(200));
    }
}

async fn watch(session: &Session, id: OperationId) -> Result<()> {
    let operation = settled(session, id).await?;
    if session.json {
        output::json(&session.call::<Operation>(Call::get(format!("/v1/operations/{id}"))).await?)?;
    }
    let summary = format!("operation {id} is {}: {}", operation.state, headline(&operation));
    match (operation.state, &operation.held) {
        (_, Some(held)) => {
            bail!("operation {id} is held ({}): {}; next, run `{}`", held.code, operation.detail, held.next_command)
        }
        // A pause that was asked for in advance is a success.
        (OperationState::Paused, _) if operation.tuning.pause_at.is_none() => {
            bail!("{summary}; go on with `ringway operation resume {id}`")
        }
        (OperationState::Cancelled, _) => bail!(summary),
        _ if session.json => Ok(()),
        _ => line(summary),
    }
}

pub(super) async fn run(session: &Session, command: Command) -> Result<()> {
    let order = |id, verb| Call::post(format!("/v1/operations/{id}/{verb}"));
    let call = match command {
        Command::List { all } => {
            let found: OperationList = session
                .call(Call::get("/v1/operations").query("ring", (!all).then_some(&session.control.ring)))
                .await?;
            return session.show(&found, |found| list(&found.operations));
        }
        Command::Show { id, moves_after } => {
            let page = Call::get(format!("/v1/operations/{id}"))
                .query("moves_after", moves_after)
                .query("moves_limit", (!session.json).then_some(40));
            return session.show(&session.call(page).await?, show);
        }
        Command::Watch { id } => return watch(session, OperationId(id)).await,
        Command::Pause { id } => order(id, "pause"),
        Command::Resume { id } => order(id, "resume"),
        Command::Cancel { id } => order(id, "cancel"),
        Command::Tune { id, tuning } => {
            let change = Retune {
                max_rows_per_second: tuning.max_rows_per_second.map(Some),
                max_parallel_moves: tuning.max_parallel_moves.map(Some),
                pause_at: tuning.pause_at.map(Some),
            };
            Call::new(Method::PATCH, format!("/v1/operations/{id}")).json(&change)
        }
    };
    session.show(&session.call::<Operation>(call).await?, |it| {
        line(format_args!("operation {} is {}: {}", it.id, it.state, headline(it)))
    })
}
