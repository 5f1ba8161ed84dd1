//! Looks at every pnode of a topology before anything changes, and reports all that is wrong.

use std::collections::BTreeMap;

use futures_util::{StreamExt, future::join_all, stream};
use itertools::Itertools;

use super::{
    addresses::{self, Proof},
    shards::{AT_ONCE, INSPECT_TIMEOUT, accepts_connections},
};
use crate::{
    control::{
        context::Control,
        rules::pnodes::{check_identity, objection},
        store::members::{self, Member},
    },
    placement::{Backend, Header},
    protocol::{
        ApiError, Code,
        shard::{Inspect, Inspection},
    },
};

#[derive(Default)]
pub struct Findings {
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

/// Why a database that no known address vouches for may not be the member's own.
pub fn copy_objection(found: &Inspection, member: &Member) -> Option<&'static str> {
    let shown = found.pulse.as_ref()?;
    if member.expected.pulse.rewind(&shown.latest).is_some() {
        return Some("a copy of its database that lacks its latest writes");
    }
    let is_elsewhere = member.pulse.lineage.as_ref().is_some_and(|known| !known.same_but_for_timeline(&shown.lineage));
    is_elsewhere.then_some("a copy of its database, which may lack its latest writes")
}

/// Checks that new addresses lead to the one live database, and not to a copy with the same ids.
async fn examine_new_addresses(
    control: &Control,
    name: &str,
    good: &[(&str, Inspection)],
    known_urls: &[String],
    member: Option<&Member>,
    findings: &mut Findings,
) {
    let is_known = |url: &str| known_urls.iter().any(|known| known == url);
    if good.iter().all(|(url, _)| is_known(url)) {
        return;
    }
    let proof = addresses::prove_one_database(control, name, &good.iter().map(|(url, _)| *url).collect_vec()).await;
    match proof {
        Ok(Proof::Same) if good.iter().any(|(url, _)| is_known(url)) => return,
        Ok(Proof::Same) => {}
        Ok(Proof::Untested) => findings
            .warnings
            .push(format!("pnode {name}: a shard of protocol 1 cannot show that its addresses lead to one database")),
        Ok(Proof::Different(problem)) => return findings.problems.push(format!("pnode {name}: {problem}")),
        Err(error) => return findings.problems.push(error.message),
    }
    findings.problems.extend(good.iter().filter(|(url, _)| !is_known(url)).filter_map(|(url, found)| {
        let what = copy_objection(found, member?)?;
        Some(format!("pnode {name}: {url} leads to {what}; if the original is gone, see `ringway pnode recover {name} --url {url}`"))
    }));
}

async fn examine(
    control: &Control,
    old: Option<&Header>,
    new: &Header,
    name: &str,
    member: Option<&Member>,
) -> Findings {
    let [known_urls, urls] =
        [old, Some(new)].map(|header| header.and_then(|it| it.pnode(name)).map_or(&[][..], |pnode| &pnode.urls));
    let mut findings = Findings::default();
    let expected = member.map(|member| &member.expected);
    let request = &Inspect { expected: expected.cloned(), ..Inspect::default() };
    let look = |url| async move {
        match new.backend {
            Backend::Store => addresses::inspect(control, name, url, request, INSPECT_TIMEOUT)
                .await
                .map(Some)
                .map_err(|error| error.message),
            Backend::Http => accepts_connections(control, &[url.to_owned()])
                .await
                .map(|()| None)
                .map_err(|why| format!("pnode {name}: {why}")),
        }
    };
    // An address that is being dropped can still vouch for its successor.
    let has_new = new.backend == Backend::Store && urls.iter().any(|url| !known_urls.contains(url));
    let dropped = known_urls.iter().filter(|url| has_new && !urls.contains(url)).cloned().collect_vec();
    let (answers, witnesses) = tokio::join!(
        join_all(urls.iter().map(String::as_str).map(look)),
        addresses::inspect_each(control, name, &dropped, request, INSPECT_TIMEOUT)
    );
    let is_own = |found: &Inspection| expected.is_some_and(|expected| check_identity(found, expected).is_ok());
    let mut good =
        witnesses.into_iter().filter_map(|(url, found)| Some((url, found.ok().filter(is_own)?))).collect_vec();
    let any_answers = answers.iter().any(Result::is_ok);
    for (url, answer) in urls.iter().zip(answers) {
        let found = match answer {
            Ok(Some(found)) => found,
            Ok(None) => continue,
            // A known address may be down while another answers. A new one has to prove what it is.
            Err(why) => {
                if known_urls.contains(url) && any_answers { &mut findings.warnings } else { &mut findings.problems }
                    .push(why);
                continue;
            }
        };
        let problem = match expected {
            Some(expected)
                if found.identity.quarantined
                    && !known_urls.contains(url)
                    && found.identity.database_id == expected.database_id =>
            {
                Some(format!(
                    "{url} leads to an old copy of its database, or one that was restored; if the original is gone, see \
                 `ringway pnode recover {name} --url {url}`"
                ))
            }
            Some(expected) => check_identity(&found, expected)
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
        findings.warnings.extend((found.protocol < 2).then(|| {
            format!("pnode {name}: its shard is of protocol 1, so a failover during a move can lose writes unnoticed; upgrade it first")
        }));
        good.push((url, found));
    }
    if findings.problems.is_empty() {
        examine_new_addresses(control, name, &good, known_urls, member, &mut findings).await;
    }
    findings
}

/// Checks the named pnodes of `new`.
pub async fn check(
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
