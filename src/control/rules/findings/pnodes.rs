//! Findings about one pnode, from control's look at it and from what its shards say of themselves.

use itertools::Itertools;

use super::{processes, ring_flag};
use crate::{
    control::rules::fault::Fault,
    protocol::{
        finding::{Finding, FindingCode, Problem},
        operation::HoldCode,
        status::Status,
    },
};

/// What a look at a pnode has found wrong.
#[derive(Clone, Debug)]
pub struct Unwell {
    pub fault: Fault,
    pub code: FindingCode,
    pub remedy: String,
}

impl Unwell {
    pub fn new(fault: Fault, ring: &str, pnode: &str) -> Self {
        let recover = format!("see `ringway pnode recover {pnode}{}`", ring_flag(ring));
        let (code, remedy) = match fault.hold {
            Some(HoldCode::ForeignIdentity) => {
                (FindingCode::WrongDatabase, format!("point its shard at its own database; if that is lost, {recover}"))
            }
            Some(HoldCode::ShardRestored) => (FindingCode::PnodeRestored, recover),
            Some(HoldCode::FenceMismatch) => (FindingCode::FenceMismatch, recover),
            Some(HoldCode::IncompatibleVersion) => (FindingCode::IncompatibleVersion, "upgrade the older".into()),
            _ => {
                let set_url = format!("`ringway pnode set-url {pnode} URL{}`", ring_flag(ring));
                (
                    FindingCode::PnodeUnreachable,
                    format!("start it, or mend the way to it; if it has moved, run {set_url}"),
                )
            }
        };
        Self { fault, code, remedy }
    }

    pub fn taking_no_writes(pnode: &str, why: &str) -> Self {
        Self {
            fault: Fault::transient(format!("pnode {pnode}: writes to its database fail: {why}")),
            code: FindingCode::WritesFailing,
            remedy: "mend that cause; PostgreSQL's log may say more".into(),
        }
    }

    /// Its address leads to another pnode of the ring. `found_at` is where its own database has turned up.
    pub fn misaddressed(fault: Fault, ring: &str, pnode: &str, found_at: Option<&[String]>) -> Self {
        let place = found_at.map_or_else(String::new, |urls| format!(" ({pnode}'s is at {})", urls.join(", ")));
        let remedy = format!(
            "start each shard at its own address again, or put the addresses that they have now in the topology{place} and \
             run `ringway apply FILE{}`; no data is lost",
            ring_flag(ring)
        );
        Self { fault, code: FindingCode::WrongAddress, remedy }
    }

    pub fn with_remedy(self) -> Fault {
        Fault { message: format!("{}; {}", self.fault.message, self.remedy), ..self.fault }
    }
}

pub struct Seen<'a> {
    pub name: &'a str,
    /// Of the ring's keys.
    pub share: f64,
    pub unwell: Option<&'a Unwell>,
    /// Each of a shard's addresses, and its status or why there is none.
    pub shards: Vec<(&'a str, Result<Status, String>)>,
}

/// Why one shard process cannot serve, if it cannot.
pub fn why_down(status: &Result<Status, String>) -> Option<String> {
    let is_lost = |problem: &&Problem| problem.code == FindingCode::DatabaseUnreachable;
    match status {
        Ok(status) => status.problems.iter().find(is_lost).map(|problem| problem.detail.clone()),
        Err(why) => Some(why.clone()),
    }
}

fn with_cost(found: Finding, share: f64) -> Finding {
    use FindingCode::*;
    match found.code {
        _ if !found.is_critical() => found,
        DatabaseReadOnly | CommitsBlocked | DiskFull | WritesFailing => found.costing(0.0, share),
        _ => found.costing(share, share),
    }
}

pub fn find(Seen { name, share, unwell, shards }: &Seen<'_>) -> Vec<Finding> {
    let who = format!("pnode {name}");
    let statuses = || shards.iter().filter_map(|(_, status)| status.as_ref().ok());
    let is_silent = unwell.is_some_and(|unwell| unwell.code == FindingCode::PnodeUnreachable);
    // What a shard says is the more exact, unless its database is not the pnode's.
    let is_own = unwell.is_none_or(|unwell| is_silent || unwell.code == FindingCode::WritesFailing);
    let problems = statuses().flat_map(|status| &status.problems).filter(|_| is_own);
    let mut found = problems
        .filter(|problem| is_silent || problem.code != FindingCode::DatabaseUnreachable)
        .unique_by(|problem| problem.code.to_string())
        .map(|problem| processes::of_problem(name, &who, problem))
        .collect_vec();

    let explains = |finding: &Finding| {
        if is_silent { finding.code == FindingCode::DatabaseUnreachable } else { finding.is_critical() }
    };
    if let Some(Unwell { fault, code, remedy }) = unwell.filter(|_| !found.iter().any(explains)) {
        found.push(Finding::new(*code, name, &fault.message, remedy));
    }
    if unwell.is_none() && shards.len() > 1 {
        found.extend(shards.iter().find_map(|(url, status)| {
            let message = format!("{who}: its shard at {url} cannot serve, and another does: {}", why_down(status)?);
            Some(
                Finding::new(FindingCode::AddressDown, name, message, "start that shard, or mend the way to it")
                    .downgraded(),
            )
        }));
    }
    if found.is_empty() {
        found.extend(statuses().find_map(|status| processes::of_tasks(name, &who, status)));
    }
    found.into_iter().map(|found| with_cost(found, *share)).collect()
}

#[cfg(test)]
mod tests {
    use FindingCode::*;

    use super::*;

    fn found(unwell: Option<Unwell>, shards: &[Option<&[FindingCode]>]) -> Vec<(FindingCode, f64, f64)> {
        let status = |codes: &[FindingCode]| Status {
            problems: codes.iter().map(|code| Problem { code: *code, detail: String::new() }).collect(),
            ..Status::of("shard", "s", vec![])
        };
        let shards = shards.iter().map(|codes| ("url", codes.map(status).ok_or_else(String::new))).collect();
        let found = find(&Seen { name: "a", share: 0.5, unwell: unwell.as_ref(), shards });
        found.iter().map(|it| (it.code, it.unreadable_share, it.unwritable_share)).collect()
    }

    #[test]
    fn the_most_exact_cause_is_named_once() {
        let unwell = |fault| Some(Unwell::new(fault, "r", "a"));
        let silent = || unwell(Fault::transient(""));
        assert_eq!(found(silent(), &[None]), [(PnodeUnreachable, 0.5, 0.5)]);
        assert_eq!(found(silent(), &[Some(&[DatabaseUnreachable])]), [(DatabaseUnreachable, 0.5, 0.5)]);
        assert_eq!(found(None, &[Some(&[]), Some(&[DatabaseUnreachable])]), [(AddressDown, 0.0, 0.0)]);
        let no_writes = || Some(Unwell::taking_no_writes("a", ""));
        assert_eq!(found(no_writes(), &[Some(&[DiskFull]), Some(&[DiskFull])]), [(DiskFull, 0.0, 0.5)]);
        assert_eq!(
            found(no_writes(), &[Some(&[ConnectionLimit])]),
            [(ConnectionLimit, 0.0, 0.0), (WritesFailing, 0.0, 0.5)]
        );
        let foreign = unwell(Fault::permanent(HoldCode::ForeignIdentity, ""));
        assert_eq!(found(foreign, &[Some(&[DatabaseReadOnly])]), [(WrongDatabase, 0.5, 0.5)]);
    }
}
