//! Findings that come from what a shard, a manager or a proxy says of itself.

use jiff::SignedDuration;

use crate::protocol::{
    self,
    finding::{Finding, FindingCode, Problem},
    status::{Status, TaskStatus},
};

const TASK_FAILING_FOR: SignedDuration = SignedDuration::from_secs(5);

/// `who` is how a message names the subject. The finding has no cost yet.
pub fn of_problem(subject: &str, who: &str, Problem { code, detail }: &Problem) -> Finding {
    let remedy = match code {
        FindingCode::DatabaseUnreachable => {
            "start PostgreSQL or mend the way to it; if its primary is lost, promote a standby"
        }
        FindingCode::DatabaseReadOnly => {
            "turn default_transaction_read_only off, or promote the standby that is to take over"
        }
        FindingCode::CommitsBlocked => {
            "bring the standby back; or, if it has not been promoted, take it out of synchronous_standby_names and reload"
        }
        FindingCode::DiskFull => {
            "add room to its disk, or free some; a shard's vnodes can also be moved to other pnodes"
        }
        FindingCode::ConnectionLimit => {
            "raise the role's CONNECTION LIMIT or max_connections to fit --pool-size, or lower that; it makes do meanwhile"
        }
        FindingCode::CertificatesUnusable => "mend the files, as its log says; it uses the old ones meanwhile",
        _ => "see its log",
    };
    let is_mild = matches!(code, FindingCode::ConnectionLimit | FindingCode::CertificatesUnusable);
    Finding::new(*code, subject, format!("{who}: {detail}"), remedy).downgraded_if(is_mild)
}

/// The loops that have been failing for a while. Its own clock gave both times, so ours does not matter.
pub fn of_tasks(subject: &str, who: &str, status: &Status) -> Option<Finding> {
    let has_lasted = |task: &&TaskStatus| {
        task.failing_since
            .zip(task.last_error_at)
            .is_some_and(|(first, last)| last.duration_since(first) >= TASK_FAILING_FOR)
    };
    let task = status.tasks.iter().find(has_lasted)?;
    let message = format!("{who}: its task {} keeps failing: {}", task.name, task.last_error.as_deref()?);
    Some(Finding::new(FindingCode::TaskFailing, subject, message, "mend that cause; it keeps trying").downgraded())
}

pub fn of_protocol(subject: &str, who: &str, theirs: u32) -> Option<Finding> {
    let message = format!("{who} speaks protocol {theirs}, and this control speaks {}", protocol::PROTOCOL);
    (!protocol::compatible(theirs))
        .then(|| Finding::new(FindingCode::IncompatibleVersion, subject, message, "upgrade the older"))
}

pub fn of_manager(status: &Status) -> Vec<Finding> {
    let who = format!("manager {}", status.id);
    let of_database = |problem| {
        let found = of_problem(&status.id, &who, problem);
        let cost = "; it can change no ring, and running proxies serve on, except for vnodes in a cutover";
        Finding { message: found.message.clone() + if found.is_critical() { cost } else { "" }, ..found }
    };
    match &status.problems[..] {
        [] => Vec::from_iter(of_tasks(&status.id, &who, status)),
        problems => problems.iter().map(of_database).collect(),
    }
}
