//! Looks at every pnode of a topology before anything changes, and reports all that is wrong.

use std::collections::BTreeMap;

use futures_util::{StreamExt, future::join_all, stream};
use itertools::Itertools;

use super::{
    Control,
    shards::{AT_ONCE, INSPECT_TIMEOUT, accepts_connections, judge},
    store::members,
};
use crate::{
    client::shard::ShardClient,
    placement::{Backend, Header},
    protocol::{
        self, ApiError, Code,
        batch::Addressee,
        fence::Hold,
        shard::{Expected, Inspect, Inspection},
    },
};

#[derive(Default)]
pub(super) struct Findings {
    pub problems: Vec<String>,
    pub warnings: Vec<String>,
    /// Each pnode's database.
    pub databases: BTreeMap<String, String>,
}

impl Findings {
    pub fn passed(self) -> Result<Self, ApiError> {
        if self.problems.is_empty() { Ok(self) } else { Err(Code::PreflightFailed.listing(self.problems)) }
    }
}

pub(super) async fn inspect(
    control: &Control,
    pnode: &str,
    urls: &[String],
    expected: Option<&Expected>,
) -> Result<Inspection, ApiError> {
    let shard = ShardClient::new(&control.directory, Addressee { ring_id: String::new(), pnode: pnode.into() }, urls);
    shard.inspect(&Inspect { expected: expected.cloned(), witness: None }, INSPECT_TIMEOUT).await.map_err(|error| {
        match error.code {
            Code::NotFound | Code::MethodNotAllowed | Code::Other => {
                error.code.because(format!("pnode {pnode}: {} is not a ringway shard", urls.join(", ")))
            }
            _ => error,
        }
    })
}

/// Why a database that the ring does not know yet cannot join it.
pub(super) fn objection(found: &Inspection, ring: &Header, pnode: &str) -> Option<String> {
    let holds_rows = found.fence.intervals().iter().any(|interval| interval.standing.hold != Hold::Absent);
    match &found.identity.member {
        _ if !protocol::compatible(found.protocol) => {
            Some(format!("it speaks protocol {}, and this control speaks {}", found.protocol, protocol::PROTOCOL))
        }
        Some(member) if !member.left && member.address.ring_id != ring.id => {
            let advice = if member.ring == ring.name {
                "; if control's database was lost, run `ringway ring recover FILE`"
            } else {
                ""
            };
            Some(format!(
                "its database is pnode {} of another ring, {} ({}){advice}",
                member.address.pnode, member.ring, member.address.ring_id
            ))
        }
        Some(member) if !member.left && member.address.pnode != pnode => {
            Some(format!("its database is already pnode {}", member.address.pnode))
        }
        Some(member) if holds_rows && member.address.ring_id != ring.id => {
            Some(format!("its database is still keeping rows for ring {}", member.ring))
        }
        _ => None,
    }
}

async fn examine(
    control: &Control,
    old: Option<&Header>,
    new: &Header,
    name: &str,
    expected: Option<&Expected>,
) -> Findings {
    let (mut findings, urls) = (Findings::default(), new.pnode(name).map_or(&[][..], |pnode| &pnode.urls));
    let look = |url| async move {
        match new.backend {
            Backend::Store => inspect(control, name, std::slice::from_ref(url), expected)
                .await
                .map(Some)
                .map_err(|error| error.message),
            Backend::Http => accepts_connections(control, std::slice::from_ref(url))
                .await
                .map(|()| None)
                .map_err(|why| format!("pnode {name}: {why}")),
        }
    };
    let answers = join_all(urls.iter().map(look)).await;
    let any_answers = answers.iter().any(Result::is_ok);
    for (url, answer) in urls.iter().zip(answers) {
        // A known address may be down while another answers. A new one has to prove what it is.
        let is_known = old.and_then(|old| old.pnode(name)).is_some_and(|pnode| pnode.urls.contains(url));
        let found = match answer {
            Ok(Some(found)) => found,
            Ok(None) => continue,
            Err(why) => {
                if is_known && any_answers { &mut findings.warnings } else { &mut findings.problems }.push(why);
                continue;
            }
        };
        let problem = match expected {
            Some(expected) => judge(&found, expected)
                .err()
                .map(|fault| format!("{}; if it was lost, see `ringway pnode recover {name}`", fault.message)),
            None => objection(&found, new, name).or_else(|| {
                let advice = "its database was given up in a recovery, and its rows are out of date; start it on an \
                              empty database";
                found.identity.current().map(|_| advice.into())
            }),
        };
        let first = findings.databases.entry(name.into()).or_insert_with(|| found.identity.database_id.clone());
        let problem =
            problem.or((*first != found.identity.database_id).then(|| "its URLs lead to different databases".into()));
        findings.problems.extend(problem.map(|problem| format!("pnode {name}: {problem}")));
        findings.warnings.extend(found.warnings.iter().map(|warning| format!("pnode {name}: {warning}")));
    }
    findings
}

/// Checks the named pnodes of `new`.
pub(super) async fn check(
    control: &Control,
    old: Option<&Header>,
    new: &Header,
    pnodes: Vec<&str>,
) -> Result<Findings, ApiError> {
    let known = members::of(&control.database.connect().await?, &new.id).await?;
    let checks =
        pnodes.into_iter().sorted().map(|name| examine(control, old, new, name, known.get(name))).collect_vec();
    let mut all = Findings::default();
    for findings in stream::iter(checks).buffered(AT_ONCE).collect::<Vec<_>>().await {
        all.problems.extend(findings.problems.into_iter().unique());
        all.warnings.extend(findings.warnings.into_iter().unique());
        all.databases.extend(findings.databases);
    }
    let shared = all
        .databases
        .iter()
        .map(|(pnode, database)| (database, pnode))
        .sorted()
        .tuple_windows()
        .filter(|(a, b)| a.0 == b.0);
    all.problems
        .extend(shared.map(|(a, b)| format!("pnodes {} and {} are the same database under two names", a.1, b.1)));

    let holders =
        members::holders(&control.database.connect().await?, &all.databases.values().map(String::as_str).collect_vec())
            .await?;
    for (pnode, database) in all.databases.iter().filter(|(pnode, _)| !known.contains_key(*pnode)) {
        let reported = all.problems.iter().any(|problem| problem.starts_with(&format!("pnode {pnode}:")));
        all.problems.extend(
            holders
                .get(database)
                .filter(|_| !reported)
                .map(|(ring, other)| format!("pnode {pnode}: its database is already pnode {other} of ring {ring}")),
        );
    }
    Ok(all)
}
