//! Changes a pnode's addresses, at once and with no operation.

use std::sync::Arc;

use super::current::{Change, CurrentRing};
use crate::{
    control::{
        context::Control,
        fleet::restored,
        store::rings::{self, Author, Note, RingRow},
    },
    placement::{Edit, Header, Ring},
    protocol::{
        ApiError, Code,
        topology::{PnodeSpec, Topology, Urls},
    },
};

pub fn tidy_urls(pnode: &str, url: Urls) -> Result<Vec<String>, ApiError> {
    let mut spec = PnodeSpec { name: pnode.into(), url, weight: 1.0, capacity: None };
    let problems = spec.tidy();
    if problems.is_empty() { Ok(spec.url.list().to_vec()) } else { Err(Code::InvalidTopology.listing(problems)) }
}

pub fn no_pnode(ring: &str, pnode: &str) -> ApiError {
    Code::NotFound.because(format!("ring {ring} has no pnode {pnode:?}"))
}

/// The ring's header and stored topology, with new URLs for one pnode.
pub fn readdressed(row: &RingRow, ring: &Ring, pnode: &str, urls: &[String]) -> Result<(Header, Topology), ApiError> {
    let mut header = (**ring.header()).clone();
    let mut topology = row.topology.clone();
    let weight = header.pnode(pnode).ok_or_else(|| no_pnode(ring.name(), pnode))?.weight;
    header.put_pnode(pnode, urls.to_vec(), weight);
    topology.pnodes.iter_mut().filter(|spec| spec.name == pnode).for_each(|spec| spec.url = urls.to_vec().into());
    Ok((header, topology))
}

/// This also reaches a pnode that is being removed, which no topology lists.
pub async fn set_urls(
    control: &Arc<Control>,
    name: &str,
    pnode: &str,
    url: Urls,
    author: &Author,
) -> Result<Arc<Ring>, ApiError> {
    let urls = tidy_urls(pnode, url)?;
    restored::confirm_control(control, name).await?;
    let checked = CurrentRing::read(control, name).await?.ok_or_else(|| rings::not_found(name))?;
    checked
        .preflight(control, &readdressed(&checked.row, &checked.ring, pnode, &urls)?.0, &Change::Urls)
        .await?
        .passed()?;

    let transaction = control.database.begin().await?;
    let CurrentRing { row, ring, .. } = CurrentRing::lock(control, &transaction, name).await?;
    let (header, topology) = readdressed(&row, &ring, pnode, &urls)?;
    rings::set_topology(&transaction, ring.id(), &topology, row.settled).await?;
    let note = Note { summary: &format!("pnode {pnode} is at {}", urls.join(", ")), operation: None, author };
    let ring =
        rings::advance(&transaction, &row, &ring, Edit { header: Some(header), ..Edit::default() }, note).await?;
    transaction.commit().await?;
    Ok(control.rings.put(ring))
}
