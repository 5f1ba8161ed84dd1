//! Commands on one pnode.

use std::time::Duration;

use anyhow::{Result, bail};
use http::Method;
use serde_json::json;

use super::{
    operation::{Start, signed},
    output::{count, line, note, table},
    session::Session,
};
use crate::{
    client::control::segment,
    protocol::ring::{RecoverPnode, Recovery, RingSummary},
    transport::endpoints::Call,
};

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Report what a restored or lost pnode costs, and with --accept-data-loss go on without it
    Recover {
        name: String,
        /// Go ahead. Without this, nothing changes
        #[arg(long)]
        accept_data_loss: bool,
        /// Refuse any outcome but the one in this report
        #[arg(long, value_name = "ID")]
        if_report: Option<String>,
        /// Give its ranges to the other pnodes and remove it, even if its database answers
        #[arg(long, conflicts_with = "url")]
        give_away: bool,
        /// Go on although other pnodes do not answer, because they are lost too
        #[arg(long)]
        ignore_silent: bool,
        /// Where its restored or replacement database is served, if that has changed
        #[arg(long, value_name = "URL[,URL…]", value_delimiter = ',')]
        url: Option<Vec<String>>,
        #[command(flatten)]
        start: Start,
    },
    /// Change a pnode's URLs at once. Change your topology file to match
    SetUrl {
        name: String,
        #[arg(required = true)]
        urls: Vec<String>,
        /// Kept in the ring's history
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
    },
}

fn show(name: &str, report: &Recovery) -> Result<()> {
    line(format_args!("pnode {name}: {}", report.found.trim_start_matches(&format!("pnode {name}: "))))?;
    let rows = report.ranges.iter().map(|it| {
        let rows = it.rows_as_of.map_or("none: they come back EMPTY".into(), |version| {
            format!("its copy, from ring version {version} or later")
        });
        [it.range.to_string(), count(it.vnodes), it.to.clone(), rows]
    });
    table(["RANGE", "VNODES", "GOES TO", "ROWS"], rows)
}

pub(super) async fn run(session: &Session, command: Command) -> Result<()> {
    match command {
        Command::SetUrl { name, urls, reason } => {
            let call = Call::new(Method::PUT, session.path(&format!("/pnodes/{}/url", segment(&name))))
                .json(&json!({"url": urls}));
            session.show(&session.call::<RingSummary>(signed(call, reason.as_ref())).await?, |ring| {
                line(format_args!("pnode {name} is at {}, from ring version {}", urls.join(", "), ring.version))
            })
        }
        Command::Recover { name, accept_data_loss, if_report, give_away, ignore_silent, url, start } => {
            let may_wait = accept_data_loss && !give_away && if_report.is_none() && url.is_none();
            let request =
                RecoverPnode { accept_data_loss, give_away, ignore_silent, url: url.map(Into::into), if_report };
            let call = Call::post(session.path(&format!("/pnodes/{}/recover", segment(&name)))).json(&request);
            let mut answer = std::pin::pin!(session.slow_call::<Recovery>(start.on(call)));
            let mut report = match tokio::time::timeout(Duration::from_secs(4), &mut answer).await {
                Ok(report) => report,
                Err(_) => {
                    if may_wait {
                        note(format_args!(
                            "if pnode {name} stays silent for 30 s, its ranges are given away, even if you leave now"
                        ));
                    }
                    answer.await
                }
            }?;
            let operation = report.operation.take();
            if operation.is_none() || !session.json {
                session.show(&report, |report| show(&name, report))?;
            }
            match operation {
                Some(operation) => start.follow(session, operation).await,
                // A control of protocol 1 gives no id.
                None if report.id.is_empty() => bail!("nothing was changed; to go ahead, add --accept-data-loss"),
                None => bail!(
                    "nothing was changed; to go ahead with just this, add --accept-data-loss --if-report {}",
                    report.id
                ),
            }
        }
    }
}
