//! Takes in a topology. The checks come first, with no lock held. Then one transaction finds the
//! ring's intent as it was checked, and records the new one with the operation that will reach it.

mod create;
mod plan;

use std::sync::Arc;

pub(super) use create::{NewRing, import_layout};
use itertools::Itertools;
pub(super) use plan::plan;
use tokio::task::block_in_place;
use xxhash_rust::xxh3::xxh3_64;

use super::{
    Control, preflight, pulse,
    store::{
        members, moves,
        operations::{self, New, Record},
        rings::{self, Author, Note, RingRow},
        sessions,
    },
    survey,
    work::Work,
};
use crate::{
    placement::{Edit, Header, Ring, RingVersion, planner},
    postgres::Connection,
    protocol::{
        ApiError, Code,
        error::to_json,
        operation::{OperationId, OperationState, Tuning},
        topology::{PnodeSpec, Topology, Urls},
    },
};

/// A ring, and what it is meant to become.
pub(super) struct Present {
    pub row: RingRow,
    pub ring: Arc<Ring>,
    pub intent: Topology,
    /// The operation that is bringing it there.
    running: Option<Record>,
    /// One that leaves no room for any other.
    exclusive: Option<Record>,
}

#[derive(PartialEq)]
enum Change {
    None,
    Urls,
    Full,
}

impl Present {
    async fn of(db: &Connection, row: RingRow, ring: Arc<Ring>) -> Result<Self, ApiError> {
        let unfinished = operations::unfinished(db, Some(&row.head.id)).await?;
        let find = |wanted: fn(&Work) -> bool| unfinished.iter().find(|record| wanted(&record.work)).cloned();
        let running = find(|work| matches!(work, Work::Topology { .. }));
        let exclusive = find(|work| matches!(work, Work::Delete | Work::Clone { .. } | Work::Recover { .. }));
        // Splits and merges change the count too, so it is only an intent while a resize is under way.
        let resize = running
            .as_ref()
            .and_then(|record| if let Work::Topology { resize, .. } = record.work { resize } else { None });
        let vnodes = if running.is_some() { resize.or(row.topology.vnodes) } else { Some(ring.vnode_count() as u32) };
        Ok(Self { intent: Topology { vnodes, ..row.topology.clone() }, row, ring, running, exclusive })
    }

    pub async fn read(control: &Control, name: &str) -> Result<Option<Self>, ApiError> {
        let db = control.database.connect().await?;
        let Some(row) = rings::find(&db, name).await? else { return Ok(None) };
        let ring = control.rings.get(&db, &row.head).await?;
        Self::of(&db, row, ring).await.map(Some)
    }

    pub async fn lock(control: &Control, transaction: &Connection, name: &str) -> Result<Self, ApiError> {
        let (row, ring) = control.lock_ring(transaction, name).await?.ok_or_else(|| rings::not_found(name))?;
        Self::of(transaction, row, ring).await
    }

    pub fn check_open(&self) -> Result<(), ApiError> {
        self.row.head.check_running()?;
        self.exclusive.as_ref().map_or(Ok(()), |record| Err(busy(record)))
    }

    fn change_to(&self, topology: &Topology) -> Result<Change, ApiError> {
        self.row.head.check_running()?;
        let at_most_urls = if *topology == self.intent { Change::None } else { Change::Urls };
        let is_balanced = || self.row.settled && block_in_place(|| planner::plan(&self.ring).is_empty());
        match (topology.same_but_for_urls(&self.intent), &self.running, &self.exclusive) {
            (true, Some(running), _)
                if running.shown.state != OperationState::Cancelling || at_most_urls == Change::Urls =>
            {
                Ok(at_most_urls)
            }
            (true, _, Some(_)) if at_most_urls == Change::Urls => Ok(Change::Urls),
            (_, Some(other), _) | (_, _, Some(other)) => Err(busy(other)),
            (true, None, None) if is_balanced() => Ok(at_most_urls),
            _ => Ok(Change::Full),
        }
    }

    /// A pnode that is left out stays, with no weight, until it is empty.
    fn header_for(&self, topology: &Topology) -> Header {
        let mut header = (**self.ring.header()).clone();
        header.pnodes.iter_mut().for_each(|pnode| pnode.weight = 0.0);
        topology.pnodes.iter().for_each(|pnode| header.put_pnode(&pnode.name, pnode.url.list().to_vec(), pnode.weight));
        header
    }

    async fn preflight(
        &self,
        control: &Control,
        header: &Header,
        change: &Change,
    ) -> Result<preflight::Findings, ApiError> {
        // A preflight writes probes, which a copy of control must not.
        if self.row.head.doubt.is_some() {
            return Ok(preflight::Findings {
                problems: Vec::from_iter(self.row.head.check_running().err().map(|error| error.message)),
                ..preflight::Findings::default()
            });
        }
        let old = self.ring.header();
        let concerned = header
            .pnodes
            .iter()
            .filter(|pnode| *change == Change::Full || old.pnode(&pnode.name).is_none_or(|old| old.urls != pnode.urls));
        let mut findings =
            preflight::check(control, Some(old), header, concerned.map(|pnode| pnode.name()).collect()).await?;
        let pinned = self
            .ring
            .entries()
            .filter(|entry| *change == Change::Full && !entry.mode.can_move())
            .unique_by(|entry| entry.slot);
        for (entry, pnode) in pinned.filter_map(|entry| {
            Some((entry, header.pnode(&self.ring.owner(entry).name).filter(|pnode| pnode.weight == 0.0)?))
        }) {
            findings.problems.push(format!(
                "pnode {}: it cannot be drained, because vnode {} is {} and cannot become moving",
                pnode.name, entry.id, entry.mode
            ));
        }
        Ok(findings)
    }
}

fn busy(other: &Record) -> ApiError {
    let (id, kind, state) = (other.shown.id, &other.shown.kind, other.shown.state);
    Code::OperationRunning.because(format!(
        "operation {id} ({kind}) is {state} on this ring; wait for it, or run `ringway operation cancel {id}`"
    ))
}

/// What a caller planned against.
pub(super) enum Precondition {
    Version(RingVersion),
    /// The `tag` of a plan.
    Tag(String),
}

/// All that a plan for `topology` depends on. Moves depend on the whole ring, and anything else only
/// on the topology that it would replace.
fn plan_tag(present: Option<&Present>, topology: &Topology) -> String {
    let basis = present.map(|present| {
        let may_move = !matches!(present.change_to(topology), Ok(Change::None | Change::Urls));
        (present.ring.id(), &present.intent, may_move.then(|| present.ring.version()))
    });
    format!("plan-{:016x}", xxh3_64(&to_json(&basis)))
}

fn check_precondition(
    wanted: Option<&Precondition>,
    present: Option<&Present>,
    topology: &Topology,
) -> Result<(), ApiError> {
    let actual = present.map(|present| present.ring.version()).unwrap_or_default();
    match wanted {
        Some(Precondition::Version(wanted)) if *wanted != actual => Err(Code::PreconditionFailed.because(format!(
            "the plan was made for ring version {wanted}, and the ring is now at {actual}; plan again"
        ))),
        Some(Precondition::Tag(wanted)) if *wanted != plan_tag(present, topology) => Err(Code::PreconditionFailed
            .because(format!(
                "the ring has changed since the plan was made, and is now at version {actual}; plan again"
            ))),
        _ => Ok(()),
    }
}

pub(super) fn inherit(topology: &mut Topology, present: Option<&Present>) -> Result<(), ApiError> {
    let problems = topology.inherit(present.map(|present| &present.intent));
    if problems.is_empty() { Ok(()) } else { Err(Code::InvalidTopology.listing(problems)) }
}

/// A manager of protocol 1 would drop a field that it does not know.
pub(super) async fn check_fields(control: &Control, topology: &Topology) -> Result<(), ApiError> {
    let managers = sessions::managers(&control.database.connect().await?).await?;
    match managers.iter().find(|manager| manager.protocol < 2 && topology.max_rewind.is_some()) {
        Some(old) => Err(Code::InvalidTopology
            .listing(vec![format!("max_rewind cannot be set until manager {} has been upgraded", old.id)])),
        None => Ok(()),
    }
}

pub(super) struct Submission {
    pub topology: Topology,
    pub precondition: Option<Precondition>,
    pub tuning: Tuning,
    pub author: Author,
}

/// Gives the operation to watch, or `None` if there is nothing to do.
pub(super) async fn apply(
    control: &Arc<Control>,
    name: &str,
    submission: Submission,
) -> Result<Option<OperationId>, ApiError> {
    let Submission { topology: given, precondition, tuning, author } = submission;
    pulse::await_verdict(control, name).await?;
    check_fields(control, &given).await?;
    for _ in 0..4 {
        let (present, mut topology) = (Present::read(control, name).await?, given.clone());
        inherit(&mut topology, present.as_ref())?;
        let Some(checked) = present else {
            check_precondition(precondition.as_ref(), None, &topology)?;
            match NewRing::even(name, topology)?.create(control, tuning, &author).await {
                Err(error) if error.code == Code::Conflict => continue,
                created => return created.map(Some),
            }
        };
        let (change, running) = (checked.change_to(&topology), checked.running.as_ref().map(|record| record.shown.id));
        if change == Ok(Change::None) && running.is_some() {
            return Ok(running);
        }
        // A stale tag is the better answer, since it makes its caller plan again.
        if change.is_ok() || matches!(precondition, Some(Precondition::Tag(_))) {
            check_precondition(precondition.as_ref(), Some(&checked), &topology)?;
        }
        let change = change?;
        if change == Change::None {
            return Ok(None);
        }
        survey::confirm_control(control, name).await?;
        let findings = checked.preflight(control, &checked.header_for(&topology), &change).await?.passed()?;

        let transaction = control.database.begin().await?;
        let now = Present::lock(control, &transaction, name).await?;
        if (&now.intent, now.ring.header()) != (&checked.intent, checked.ring.header())
            || now.change_to(&topology).as_ref() != Ok(&change)
        {
            continue;
        }
        check_precondition(precondition.as_ref(), Some(&now), &topology)?;
        let (summary, edit) = (
            plan::describe(&now.intent, &topology).join("; "),
            Edit { header: Some(now.header_for(&topology)), ..Edit::default() },
        );
        let summary = if summary.is_empty() { "the same topology again" } else { &summary };
        let resize = topology.vnodes.filter(|count| *count as usize != now.ring.vnode_count());
        let planned = match change {
            Change::Full if resize.is_none() => block_in_place(|| {
                now.ring.next(edit.clone(), now.row.now).map(|(ring, _)| (planner::plan(&ring), ring))
            })
            .ok(),
            _ => None,
        };

        let running = now.running.as_ref().map(|record| record.shown.id);
        let moves_total = planned.as_ref().map_or(0, |(moves, _)| moves.len() as u64);
        let new = New {
            ring_id: now.ring.id(),
            work: Work::Topology { version: now.ring.version().next(), resize },
            tuning,
            author: &author,
            warnings: &findings.warnings,
            moves_total,
        };
        let id = match running {
            Some(id) => id,
            None => operations::insert(&transaction, new).await?,
        };
        if let Some((planned, ring)) = &planned {
            moves::plan(&transaction, id, ring, planned).await?;
        }
        if change == Change::Urls && running.is_none() {
            operations::stop(&transaction, id, OperationState::Done, summary, None).await?;
        }
        members::put(&transaction, now.ring.id(), &findings.databases).await?;
        rings::set_topology(&transaction, now.ring.id(), &topology, change == Change::Urls && now.row.settled).await?;
        let ring = rings::advance(
            &transaction,
            &now.row,
            &now.ring,
            edit,
            Note { summary, operation: Some(id), author: &author },
        )
        .await?;
        if running.is_none() {
            operations::announce(&transaction, id, "operation_started").await?;
        }
        transaction.commit().await?;
        control.rings.put(ring);
        return Ok(Some(id));
    }
    Err(Code::Conflict.because("the ring's topology keeps changing; try again"))
}

pub(super) fn tidy_urls(pnode: &str, url: Urls) -> Result<Vec<String>, ApiError> {
    let mut spec = PnodeSpec { name: pnode.into(), url, weight: 1.0 };
    let problems = spec.tidy();
    if problems.is_empty() { Ok(spec.url.list().to_vec()) } else { Err(Code::InvalidTopology.listing(problems)) }
}

pub(super) fn no_pnode(ring: &str, pnode: &str) -> ApiError {
    Code::NotFound.because(format!("ring {ring} has no pnode {pnode:?}"))
}

/// The ring's header and stored topology, with new URLs for one pnode.
pub(super) fn readdressed(
    row: &RingRow,
    ring: &Ring,
    pnode: &str,
    urls: &[String],
) -> Result<(Header, Topology), ApiError> {
    let (mut header, mut topology) = ((**ring.header()).clone(), row.topology.clone());
    let weight = header.pnode(pnode).ok_or_else(|| no_pnode(ring.name(), pnode))?.weight;
    header.put_pnode(pnode, urls.to_vec(), weight);
    topology.pnodes.iter_mut().filter(|spec| spec.name == pnode).for_each(|spec| spec.url = urls.to_vec().into());
    Ok((header, topology))
}

/// This also reaches a pnode that is being removed, which no topology lists.
pub(super) async fn set_urls(
    control: &Arc<Control>,
    name: &str,
    pnode: &str,
    url: Urls,
    author: &Author,
) -> Result<Arc<Ring>, ApiError> {
    let urls = tidy_urls(pnode, url)?;
    survey::confirm_control(control, name).await?;
    let checked = Present::read(control, name).await?.ok_or_else(|| rings::not_found(name))?;
    checked
        .preflight(control, &readdressed(&checked.row, &checked.ring, pnode, &urls)?.0, &Change::Urls)
        .await?
        .passed()?;

    let transaction = control.database.begin().await?;
    let Present { row, ring, .. } = Present::lock(control, &transaction, name).await?;
    let (header, topology) = readdressed(&row, &ring, pnode, &urls)?;
    rings::set_topology(&transaction, ring.id(), &topology, row.settled).await?;
    let note = Note { summary: &format!("pnode {pnode} is at {}", urls.join(", ")), operation: None, author };
    let ring =
        rings::advance(&transaction, &row, &ring, Edit { header: Some(header), ..Edit::default() }, note).await?;
    transaction.commit().await?;
    Ok(control.rings.put(ring))
}
