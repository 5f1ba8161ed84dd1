//! What control does while its database may be a copy: it watches the shards and the managers that
//! it knew, and then either takes the ring over or stops. Any manager may watch, and the first to
//! reach a verdict records it.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use futures_util::future::join_all;
use itertools::Itertools;
use tokio::time::{Instant, sleep};

use super::{addresses, pulse::LOOK_TIMEOUT, restored};
use crate::{
    control::{
        context::Control,
        rules::watch::{Difference, Look, Peer, Proxies, Reading, STILL_FOR, Verdict, Watch, Whereabouts},
        store::{
            doubts::{self, Doubt, Listed},
            members,
        },
    },
    placement::{Backend, Header},
    postgres::Connection,
    protocol::{
        ApiError, Code,
        cluster::EventList,
        ring::RingList,
        shard::{Inspect, Inspection},
        status::ProxyStatus,
    },
    transport::{endpoints::Call, stream::Origin},
};

pub const LOOK_EVERY: Duration = Duration::from_millis(250);

async fn refuses_connections(url: &str) -> bool {
    let connecting = tokio::time::timeout(LOOK_TIMEOUT / 2, Origin::new(url).connect()).await;
    connecting
        .is_ok_and(|connected| connected.is_err_and(|error| error.kind() == std::io::ErrorKind::ConnectionRefused))
}

async fn locate_proxies(control: &Control, doubt: &Doubt) -> Proxies {
    if doubt.is_polled {
        return Proxies::PollHere;
    }
    let call = &Call::get("/status?wait_version=0").timeout(LOOK_TIMEOUT);
    let asks = doubt.proxies.iter().map(|url| async move {
        let status: ProxyStatus = control.clients.at(std::slice::from_ref(url)).fetch(call).await.ok()?;
        let is_served = status.last_poll_at.is_some() && status.last_poll_error.is_none();
        (is_served && status.ring_id.as_ref() == Some(&doubt.ring_id)).then(|| url.clone())
    });
    join_all(asks.collect_vec()).await.into_iter().flatten().next().map_or(Proxies::Unknown, Proxies::PollElsewhere)
}

/// A manager uses this database if its event log has the event that began the doubt.
async fn locate(control: &Control, doubt: &Doubt, listed: &Listed) -> Peer {
    let manager = control.clients.at(std::slice::from_ref(&listed.url));
    let get = |path| Call::get(path).timeout(LOOK_TIMEOUT);
    let ask = async {
        let here = if doubt.incarnations.contains(&listed.incarnation) {
            Whereabouts::Followed
        } else {
            Whereabouts::Replaced
        };
        if listed.url == control.me.url {
            return Ok(here);
        }
        let log: EventList = manager.fetch(&get("/v1/events?limit=1").query("after", Some(doubt.event - 1))).await?;
        if log.events.first().is_some_and(|event| event.details.get("doubt").is_some_and(|id| *id == doubt.id)) {
            return Ok(here);
        }
        let RingList { rings } = manager.fetch(&get("/v1/rings")).await?;
        Ok::<_, ApiError>(if rings.iter().any(|ring| ring.id == doubt.ring_id) {
            Whereabouts::Elsewhere
        } else {
            Whereabouts::Gone
        })
    };
    let whereabouts = match ask.await {
        Ok(found) => found,
        Err(error) if error.code == Code::NotFound || refuses_connections(&listed.url).await => Whereabouts::Gone,
        Err(_) => Whereabouts::Silent,
    };
    Peer { url: listed.url.clone(), whereabouts, makes_pulses: listed.protocol >= 2 }
}

/// The latest pulse at any address of each pnode. This only reads.
async fn read_pulses(
    control: &Control,
    header: &Header,
    is_own: impl Fn(&str, &Inspection) -> bool,
) -> BTreeMap<String, Reading> {
    let reading = &Inspect::default();
    let is_own = &is_own;
    let reads = header.pnodes.iter().filter(|_| header.backend == Backend::Store).map(|pnode| async move {
        let answers = addresses::inspect_each(control, &pnode.name, &pnode.urls, reading, LOOK_TIMEOUT).await;
        let own = answers.into_iter().filter_map(|(_, found)| found.ok()).filter(|found| is_own(&pnode.name, found));
        let readings = own.map(|found| found.pulse.map_or(Reading::NoPulse, |shown| Reading::Pulse(shown.latest)));
        (
            pnode.name.clone(),
            readings.max_by_key(|reading| reading.pulse().map(|pulse| pulse.number)).unwrap_or(Reading::Silent),
        )
    });
    join_all(reads.collect_vec()).await.into_iter().collect()
}

async fn locate_all(control: &Control, doubt: &Doubt) -> Vec<Peer> {
    join_all(doubt.managers.iter().map(|listed| locate(control, doubt, listed)).collect_vec()).await
}

/// Goes on from the pulses that the pnodes have shown, once this database is the ring's control.
pub async fn adopt(
    transaction: &Connection,
    ring_id: &str,
    pulses: &BTreeMap<String, Reading>,
) -> Result<(), ApiError> {
    let known = members::of(transaction, ring_id).await?;
    let records = known.iter().map(|(pnode, member)| {
        (member, member.pulse.taken_over(pulses.get(pnode).copied().unwrap_or(Reading::Silent)))
    });
    members::put_pulses(transaction, ring_id, &records.collect_vec()).await.map(drop)
}

async fn settle(control: &Arc<Control>, doubt: &Doubt, (since, watch): &mut (Instant, Watch)) -> Result<(), ApiError> {
    let (_, ring) = control.ring(&doubt.ring).await?;
    let known = members::of(&control.database.connect().await?, ring.id()).await?;
    let is_own = |pnode: &str, found: &Inspection| {
        known.get(pnode).is_some_and(|member| member.expected.database_id == found.identity.database_id)
    };
    let (pulses, peers, proxies) = tokio::join!(
        read_pulses(control, ring.header(), is_own),
        locate_all(control, doubt),
        locate_proxies(control, doubt)
    );
    let is_behind = known.iter().any(|(pnode, member)| {
        pulses.get(pnode).and_then(|reading| reading.pulse()).is_some_and(|pulse| member.pulse.is_foreign(&pulse))
    });
    let look = Look { at: since.elapsed(), difference: doubt.difference, pulses, is_behind, peers, proxies };
    match watch.verdict(&look) {
        Verdict::Wait(why) if why == doubt.detail => Ok(()),
        Verdict::Wait(why) => doubts::describe(&control.database.connect().await?, doubt, &why).await,
        Verdict::Stop(why) => {
            tracing::error!(ring = doubt.ring, "stopping, because another control is alive: {why}");
            doubts::stop(&control.database.connect().await?, doubt, &why).await
        }
        Verdict::TakeOver => {
            restored::halt_if_restored(control, &doubt.ring).await?;
            let transaction = control.database.begin().await?;
            if doubts::end(&transaction, doubt).await? {
                adopt(&transaction, ring.id(), &look.pulses).await?;
                doubts::announce_end(&transaction, doubt).await?;
            }
            transaction.commit().await
        }
    }
}

/// Takes one look for each ring that is in doubt. `watches` carries what has been seen, by doubt.
pub async fn settle_doubts(
    control: &Arc<Control>,
    watches: &mut HashMap<String, (Instant, Watch)>,
) -> Result<(), ApiError> {
    let mut open = doubts::all(&control.database.connect().await?).await?;
    open.retain(|doubt| !doubt.is_stopped);
    let mut going = open
        .iter()
        .map(|doubt| watches.remove(&doubt.id).unwrap_or_else(|| (Instant::now(), Watch::default())))
        .collect_vec();
    let results =
        join_all(open.iter().zip(&mut going).map(|(doubt, watch)| settle(control, doubt, watch)).collect_vec()).await;
    *watches = open.into_iter().map(|doubt| doubt.id).zip(going).collect();
    results.into_iter().collect()
}

/// For a recovery, which is the operator's word that silent managers are gone. It still refuses to
/// take the pnodes from a control that is plainly alive. Gives each pnode's pulse.
pub async fn check_no_other_control(control: &Control, header: &Header) -> Result<BTreeMap<String, Reading>, ApiError> {
    let doubt =
        doubts::all(&control.database.connect().await?).await?.into_iter().find(|doubt| doubt.ring == header.name);
    let since = Instant::now();
    let mut watch = Watch::default();
    loop {
        let pulses = read_pulses(control, header, |_, _| true).await;
        let mut peers = match &doubt {
            Some(doubt) => locate_all(control, doubt).await,
            None => vec![],
        };
        peers.retain(|peer| peer.whereabouts == Whereabouts::Elsewhere);
        if peers.is_empty() && pulses.values().filter_map(|reading| reading.pulse()).all(|pulse| pulse.number == 0) {
            return Ok(pulses);
        }
        let look = Look {
            at: since.elapsed(),
            difference: Difference::Other,
            pulses,
            is_behind: true,
            peers,
            proxies: Proxies::Unknown,
        };
        match watch.verdict(&look) {
            Verdict::TakeOver => return Ok(look.pulses),
            Verdict::Wait(_) if since.elapsed() < 5 * STILL_FOR => sleep(LOOK_EVERY).await,
            Verdict::Wait(why) | Verdict::Stop(why) => {
                return Err(Code::PreflightFailed.listing(vec![format!(
                    "another control is alive: {why}; a ring has only one, so stop every manager of the other first"
                )]));
            }
        }
    }
}
