//! Looks at a pnode's addresses one by one. Equal ids do not show that they lead to one database,
//! since a copy has every id that the original has.

use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use itertools::Itertools;

use super::shards::INSPECT_TIMEOUT;
use crate::{
    client::shard::ShardClient,
    control::context::Control,
    protocol::{
        ApiError, Code,
        batch::Addressee,
        pulse::Probe,
        shard::{Expected, Inspect, Inspection},
    },
};

const QUARANTINE_TIMEOUT: Duration = Duration::from_secs(2);

fn client(control: &Control, pnode: &str, url: &str) -> ShardClient {
    ShardClient::new(&control.clients, Addressee { ring_id: String::new(), pnode: pnode.into() }, &[url.into()])
}

pub async fn inspect(
    control: &Control,
    pnode: &str,
    url: &str,
    request: &Inspect,
    timeout: Duration,
) -> Result<Inspection, ApiError> {
    client(control, pnode, url).inspect(request, timeout).await.map_err(|error| match error.code {
        Code::NotFound | Code::MethodNotAllowed | Code::Other => {
            error.code.because(format!("pnode {pnode}: {url} is not a ringway shard"))
        }
        _ => error,
    })
}

pub async fn inspect_each<'a>(
    control: &Control,
    pnode: &str,
    urls: &'a [String],
    request: &Inspect,
    timeout: Duration,
) -> Vec<(&'a str, Result<Inspection, ApiError>)> {
    let answers = join_all(urls.iter().map(|url| inspect(control, pnode, url, request, timeout)).collect_vec()).await;
    urls.iter().map(String::as_str).zip(answers).collect()
}

/// The one database at a pnode's addresses. The inner error is that none of them answers.
pub async fn inspect_one_database(
    control: &Control,
    pnode: &str,
    urls: &[String],
    expected: Option<&Expected>,
) -> Result<Result<Inspection, ApiError>, ApiError> {
    let request = Inspect { expected: expected.cloned(), ..Inspect::default() };
    let mut answers = inspect_each(control, pnode, urls, &request, INSPECT_TIMEOUT).await;
    answers.sort_by_key(|(_, answer)| answer.is_err());
    let answering = answers.iter().filter(|(_, answer)| answer.is_ok()).map(|(url, _)| *url).collect_vec();
    if let Proof::Different(problem) = prove_one_database(control, pnode, &answering).await? {
        return Err(Code::PreflightFailed.listing(vec![format!("pnode {pnode}: {problem}")]));
    }
    Ok(answers.swap_remove(0).1)
}

/// Makes the database at `url` stop serving if it is behind `expected`. Says whether that will last.
pub async fn quarantine(control: &Control, url: &str, expected: &Expected) -> bool {
    let request = Inspect { expected: Some(expected.clone()), ..Inspect::default() };
    inspect(control, "", url, &request, QUARANTINE_TIMEOUT).await.is_ok_and(|found| !found.quarantine_is_unstored)
}

pub enum Proof {
    Same,
    Different(String),
    /// A shard of protocol 1 takes no probe.
    Untested,
}

/// Writes a fresh value through each address, and reads them all through each. One way is not
/// enough, since a replica passes that.
pub async fn prove_one_database(control: &Control, pnode: &str, urls: &[&str]) -> Result<Proof, ApiError> {
    if urls.len() < 2 {
        return Ok(Proof::Same);
    }
    let send = async |url: &str, probe: Probe| {
        client(control, pnode, url).ask::<Vec<i64>>("/v1/probe", &probe, INSPECT_TIMEOUT).await
    };
    let values = urls.iter().map(|_| fastrand::i64(..)).collect_vec();
    let writes = urls.iter().zip(&values).map(|(url, value)| send(url, Probe { write: Some(*value), read: vec![] }));
    match try_join_all(writes.collect_vec()).await {
        Err(error) if error.code == Code::NotFound => return Ok(Proof::Untested),
        Err(error) => {
            return Ok(Proof::Different(format!("its addresses cannot be shown to lead to one database: {error}")));
        }
        Ok(_) => {}
    }
    let reads =
        try_join_all(urls.iter().map(|url| send(url, Probe { write: None, read: values.clone() })).collect_vec())
            .await?;
    let missed = urls
        .iter()
        .zip(&reads)
        .find_map(|(reader, found)| Some((urls[values.iter().position(|value| !found.contains(value))?], reader)));
    Ok(missed.map_or(Proof::Same, |(writer, reader)| {
        Proof::Different(format!(
            "{writer} and {reader} lead to different databases, one perhaps a copy of the other: what is written \
             through the first cannot be read through the second"
        ))
    }))
}
