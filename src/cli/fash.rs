//! Makes an `http` ring from a fash ring, with each vnode where it already is.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, Error, Result, bail};
use itertools::Itertools;

use super::{
    operation::Start,
    output::note,
    session::{Session, read_text},
};
use crate::{
    placement::{
        Backend,
        fash::Fash,
        rule::{KeyRule, Template},
    },
    protocol::{
        check_pnode_name,
        ring::Layout,
        topology::{PnodeSpec, Topology, origin},
    },
    transport::endpoints::Call,
};

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct Import {
    /// A ring that fash saved, or - for standard input
    #[arg(long, value_name = "FILE")]
    fash: Option<String>,
    /// Where a request's key is: header:NAME, path, parent, manta_parent, or a template such as {account}:{bucket}:{md5(name)}
    #[arg(long, value_name = "RULE", requires = "fash")]
    key: Option<KeyRule>,
    /// The template for a bucket's own path, such as {account}:{bucket}
    #[arg(long, value_name = "TEMPLATE", requires = "fash")]
    bucket_key: Option<Template>,
    /// The address of one of the file's pnodes [default: its name, with http:// for tcp://]
    #[arg(long, value_name = "NAME=URL", requires = "fash")]
    pnode: Vec<String>,
    /// The URL that moves data between the servers
    #[arg(long, value_name = "URL", requires = "fash")]
    webhook: Option<String>,
}

/// A name is kept if it can be, and otherwise made plain.
fn safe_name(original: &str, taken: &mut HashSet<String>) -> String {
    let plain: String = original
        .rsplit("://")
        .next()
        .unwrap_or(original)
        .chars()
        .map(|c| if c.is_ascii_alphanumeric() || c == '.' { c } else { '-' })
        .take(56)
        .collect();
    let candidates = [original.to_owned(), plain.clone()].into_iter().chain((1..).map(|n| format!("p{n}-{plain}")));
    candidates.filter(|name| check_pnode_name(name).is_ok()).find(|name| taken.insert(name.clone())).unwrap_or_default()
}

pub(super) async fn import(
    session: &Session,
    Import { fash: file, key, bucket_key, pnode, webhook }: Import,
    start: &Start,
) -> Result<()> {
    let file = file.unwrap_or_default();
    let fash = Fash::parse(&read_text(&file)?).map_err(Error::msg).context(file)?;
    let mut urls = BTreeMap::<&str, Vec<String>>::new();
    for pair in &pnode {
        match pair.rsplit_once('=').filter(|(name, _)| fash.pnodes.iter().any(|known| known == name)) {
            Some((name, url)) => urls.entry(name).or_default().push(url.to_owned()),
            None => bail!(
                "--pnode {pair:?} must be NAME=URL, for one of {}",
                fash.pnodes.iter().map(|name| format!("{name:?}")).join(", ")
            ),
        }
    }

    let mut taken = HashSet::new();
    let held = fash.owners.iter().counts();
    let mut pnodes = vec![];
    for (original, at) in fash.pnodes.iter().zip(0..) {
        let guess = || {
            origin(&original.replacen("tcp://", "http://", 1))
                .map(|url| vec![url])
                .map_err(|_| Error::msg(format!("pass --pnode {original}=URL")))
        };
        let url = urls.remove(original.as_str()).map_or_else(guess, Ok)?.into();
        // Weights in proportion to what each holds, so that applying this topology moves nothing.
        let weight =
            held.get(&at).copied().unwrap_or(0) as f64 / if fash.owners.len() > 1_000_000 { 10.0 } else { 1.0 };
        pnodes.push(PnodeSpec { name: safe_name(original, &mut taken), url, weight, capacity: None });
    }
    let names = pnodes.iter().map(|pnode| pnode.name.clone()).collect_vec();
    let aliases: BTreeMap<_, _> =
        names.iter().cloned().zip(fash.pnodes).filter(|(name, original)| name != original).collect();
    aliases.iter().for_each(|(name, original)| note(format_args!("{original} is pnode {name}")));

    let topology = Topology {
        vnodes: Some(fash.owners.len() as u32),
        pnodes,
        backend: Some(Backend::Http),
        hash: Some(fash.hash),
        key,
        bucket_key,
        webhook,
        ..Topology::default()
    };
    let layout = Layout {
        topology: serde_json::to_value(topology)?,
        owners: fash.owners,
        names,
        read_only: fash.read_only,
        aliases,
    };
    start.follow(session, session.slow_call(start.on(Call::post(session.path("/import")).json(&layout))).await?).await
}
