//! Follows a host's name to its addresses, so that connections to an address that it has left are given up.

use std::{
    collections::HashMap,
    io,
    net::{IpAddr, SocketAddr},
    sync::{Arc, LazyLock, Weak},
    time::{Duration, Instant},
};

use parking_lot::Mutex;

const REFRESH_EVERY: Duration = Duration::from_secs(2);
/// While lookups fail or hang, new connections go by the last answer for this long.
const STALE_FOR: Duration = Duration::from_secs(300);
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
struct Known {
    addresses: Vec<SocketAddr>,
    answered_at: Option<Instant>,
    /// Why the last lookup failed.
    failure: Option<String>,
    /// When the last lookup ended, or `None` while one runs in the background.
    asked_at: Option<Instant>,
}

pub(crate) struct HostName {
    name: String,
    literal: Option<IpAddr>,
    known: Mutex<Known>,
    /// Held for the length of a lookup.
    turn: tokio::sync::Mutex<()>,
}

impl HostName {
    /// All threads share one for each name, and so its lookups.
    pub fn of(name: &str) -> Arc<Self> {
        static ALL: LazyLock<Mutex<HashMap<String, Weak<HostName>>>> = LazyLock::new(Mutex::default);
        let new = || {
            let known = Mutex::new(Known { asked_at: Some(Instant::now()), ..Known::default() });
            Arc::new(Self { name: name.into(), literal: name.parse().ok(), known, turn: Default::default() })
        };
        if name.parse::<IpAddr>().is_ok() {
            return new();
        }
        let mut all = ALL.lock();
        all.get(name).and_then(Weak::upgrade).unwrap_or_else(|| {
            let host = new();
            all.retain(|_, host| host.strong_count() > 0);
            all.insert(name.into(), Arc::downgrade(&host));
            host
        })
    }

    /// It runs on when its caller has stopped waiting, and one that is under way serves all callers.
    fn look_up(self: &Arc<Self>) -> tokio::task::JoinHandle<()> {
        let host = Arc::clone(self);
        tokio::spawn(async move {
            let Ok(_turn) = host.turn.try_lock() else { return drop(host.turn.lock().await) };
            let found = tokio::net::lookup_host((&*host.name, 0)).await;
            let mut known = host.known.lock();
            known.asked_at = Some(Instant::now());
            match found {
                Ok(addresses) => (known.addresses, known.answered_at) = (addresses.collect(), known.asked_at),
                Err(error) => known.failure = Some(error.to_string()),
            }
        })
    }

    /// Asks afresh, but does not wait long if there is an earlier answer.
    pub async fn resolve(self: &Arc<Self>, port: u16) -> io::Result<Vec<SocketAddr>> {
        if let Some(address) = self.literal {
            return Ok(vec![(address, port).into()]);
        }
        let has_answer = || self.known.lock().answered_at.is_some_and(|at| at.elapsed() < STALE_FOR);
        _ = tokio::time::timeout(if has_answer() { LOOKUP_TIMEOUT / 20 } else { LOOKUP_TIMEOUT }, self.look_up()).await;
        if !has_answer() {
            return Err(io::Error::other(
                self.known.lock().failure.as_deref().unwrap_or("its name was not resolved in time"),
            ));
        }
        let mut addresses = self.known.lock().addresses.clone();
        addresses.iter_mut().for_each(|address| address.set_port(port));
        Ok(addresses)
    }

    /// Goes by the last answer, and asks again in the background if that is old.
    pub fn leads_to(self: &Arc<Self>, address: SocketAddr, now: Instant) -> bool {
        if self.literal.is_some() {
            return true;
        }
        let mut known = self.known.lock();
        if known.asked_at.take_if(|at| now - *at >= REFRESH_EVERY).is_some() {
            self.look_up();
        }
        known.addresses.iter().any(|known| known.ip() == address.ip())
    }
}
