//! Whether a control whose database may be a copy has a rival. It only reads until this says. This is pure.

use std::{collections::BTreeMap, time::Duration};

use crate::protocol::pulse::Pulse;

/// Long enough for a live control to advance a pulse twice, or to elect a new primary and advance it once.
pub const STILL_FOR: Duration = Duration::from_secs(6);
/// After a longer gap between two looks, we know nothing of the time between them.
const LONGEST_GAP: Duration = Duration::from_secs(5);

/// How control's database differs from the one in which it last acted on the ring.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Difference {
    /// Only a manager of protocol 1 has acted on it, and those record no lineage.
    Unrecorded,
    Timeline,
    Other,
}

/// Where a manager is that the database listed when the doubt began.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Whereabouts {
    /// The same process now uses this database.
    Followed,
    /// Another process at its address does.
    Replaced,
    /// It has the ring in another database.
    Elsewhere,
    /// Its host says that no such manager is there.
    Gone,
    Silent,
}

#[derive(Clone, Debug)]
pub struct Peer {
    pub url: String,
    pub whereabouts: Whereabouts,
    /// A manager of protocol 1 advances no pulse, so stillness says nothing about it.
    pub makes_pulses: bool,
}

#[derive(Clone, Debug)]
pub struct Look {
    /// Since the watch began.
    pub at: Duration,
    pub difference: Difference,
    pub pulses: BTreeMap<String, Reading>,
    /// Some pulse is one that this database never made.
    pub is_behind: bool,
    pub peers: Vec<Peer>,
    pub proxies: Proxies,
}

/// What a pnode has shown.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reading {
    Pulse(Pulse),
    /// A shard of protocol 1 has none.
    NoPulse,
    Silent,
}

impl Reading {
    pub fn pulse(self) -> Option<Pulse> {
        if let Self::Pulse(pulse) = self { Some(pulse) } else { None }
    }
}

/// Whom the ring's proxies poll.
#[derive(Clone, Debug, PartialEq)]
pub enum Proxies {
    PollHere,
    /// The one at this URL is served, and not by this database.
    PollElsewhere(String),
    Unknown,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    Wait(String),
    TakeOver,
    /// Another control is alive.
    Stop(String),
}

struct Watched {
    highest: u64,
    advances: u32,
    /// `None` while it is silent.
    still_since: Option<Duration>,
}

#[derive(Default)]
pub struct Watch {
    pnodes: BTreeMap<String, Watched>,
    rival_since: Option<Duration>,
    unbroken_since: Duration,
    last_look: Duration,
}

impl Watch {
    fn note(&mut self, look: &Look) {
        if look.at > std::mem::replace(&mut self.last_look, look.at) + LONGEST_GAP {
            (self.unbroken_since, self.rival_since) = (look.at, None);
        }
        for (pnode, pulse) in &look.pulses {
            match (self.pnodes.get_mut(pnode), pulse.pulse()) {
                (None, None) => {}
                (None, Some(pulse)) => {
                    self.pnodes.insert(
                        pnode.clone(),
                        Watched { highest: pulse.number, advances: 0, still_since: Some(look.at) },
                    );
                }
                (Some(watched), None) => watched.still_since = None,
                (Some(watched), Some(pulse)) if pulse.number > watched.highest => {
                    *watched =
                        Watched { highest: pulse.number, advances: watched.advances + 1, still_since: Some(look.at) };
                }
                (Some(watched), Some(_)) => _ = watched.still_since.get_or_insert(look.at),
            }
        }
    }

    pub fn verdict(&mut self, look: &Look) -> Verdict {
        self.note(look);
        // One advance may be our own, sent before a failover and delayed.
        if let Some((pnode, _)) = self.pnodes.iter().find(|(_, watched)| watched.advances >= 2) {
            return Verdict::Stop(format!("it keeps advancing the pulse of pnode {pnode}"));
        }
        let manager = look.peers.iter().find(|peer| peer.whereabouts == Whereabouts::Elsewhere);
        let why = match (manager, &look.proxies) {
            (Some(rival), _) => format!("the manager at {} has the ring in another database", rival.url),
            (None, Proxies::PollElsewhere(url)) => format!("the proxy at {url} gets the ring from another database"),
            (None, _) => {
                self.rival_since = None;
                return self.verdict_without_a_rival(look);
            }
        };
        // In a failover, a manager may stay on the old primary for a moment.
        if look.at >= *self.rival_since.get_or_insert(look.at) + STILL_FOR {
            Verdict::Stop(why)
        } else {
            Verdict::Wait(why)
        }
    }

    fn verdict_without_a_rival(&self, look: &Look) -> Verdict {
        use Whereabouts::*;
        let all = |wanted: &[Whereabouts]| {
            !look.peers.is_empty() && look.peers.iter().all(|peer| wanted.contains(&peer.whereabouts))
        };
        // The processes that served the ring use this database, which those of a copy's original never do.
        let is_vouched_for = look.proxies == Proxies::PollHere
            || all(&[Followed, Replaced])
            || look.peers.iter().any(|peer| peer.whereabouts == Followed);
        let is_plain = match look.difference {
            Difference::Unrecorded => is_vouched_for,
            Difference::Timeline => all(&[Followed]),
            Difference::Other => false,
        };
        if is_plain && !look.is_behind {
            return Verdict::TakeOver;
        }
        // An upgrade may follow the crash of an old manager, and must not need a person.
        let may_live = |peer: &&Peer| {
            peer.whereabouts == Silent || (peer.whereabouts == Gone && look.difference != Difference::Unrecorded)
        };
        let advice = "if none is, start a proxy that has its cache, or run `ringway ring recover FILE`";
        if let Some(peer) = look.peers.iter().filter(|peer| !peer.makes_pulses && !is_vouched_for).find(may_live) {
            return Verdict::Wait(format!(
                "the manager at {} is of protocol 1, and may be alive on another database; {advice}",
                peer.url
            ));
        }
        if !look.pulses.is_empty() && look.pulses.values().all(|reading| *reading == Reading::Silent) {
            return Verdict::Wait("no pnode answers, so nothing shows whether another control is alive".into());
        }
        let is_blind = !look.pulses.is_empty() && look.pulses.values().all(|reading| reading.pulse().is_none());
        if is_blind && !is_vouched_for && look.difference != Difference::Unrecorded {
            return Verdict::Wait(format!(
                "shards of protocol 1 cannot show whether another control is alive; {advice}"
            ));
        }
        let still_since =
            self.pnodes.values().filter_map(|watched| watched.still_since).fold(self.unbroken_since, Duration::max);
        if look.at < still_since + STILL_FOR {
            return Verdict::Wait("it is watching the pnodes for signs of another control".into());
        }
        Verdict::TakeOver
    }
}

#[cfg(test)]
mod tests {
    use super::{Difference::*, Whereabouts::*, *};

    const OLD: bool = false;
    const NEW: bool = true;

    /// Whether the first verdict that is not to wait is to take over, and its second.
    fn outcome(
        difference: Difference,
        peers: &[(Whereabouts, bool)],
        proxies: Proxies,
        reading: impl Fn(u64) -> Reading,
    ) -> Option<(bool, u64)> {
        let peers: Vec<_> = peers
            .iter()
            .map(|&(whereabouts, makes_pulses)| Peer { url: "m".into(), whereabouts, makes_pulses })
            .collect();
        let mut watch = Watch::default();
        (0..60).find_map(|second| {
            let at = Duration::from_secs(second);
            let pulses = BTreeMap::from([("a".into(), reading(second))]);
            match watch.verdict(&Look {
                at,
                difference,
                pulses,
                is_behind: false,
                peers: peers.clone(),
                proxies: proxies.clone(),
            }) {
                Verdict::Wait(_) => None,
                verdict => Some((verdict == Verdict::TakeOver, second)),
            }
        })
    }

    fn pulse(number: u64) -> Reading {
        Reading::Pulse(Pulse { number, ..Pulse::default() })
    }

    #[test]
    fn a_failover_costs_no_wait_if_every_manager_has_followed() {
        assert_eq!(
            outcome(Timeline, &[(Followed, NEW), (Followed, OLD)], Proxies::Unknown, |_| pulse(5)),
            Some((true, 0))
        );
        assert_eq!(
            outcome(Timeline, &[(Followed, NEW), (Silent, OLD)], Proxies::Unknown, |_| pulse(5)),
            Some((true, 6))
        );
        assert_eq!(outcome(Timeline, &[(Silent, NEW)], Proxies::PollHere, |_| Reading::NoPulse), Some((true, 6)));
        assert_eq!(outcome(Other, &[(Followed, NEW)], Proxies::PollHere, |_| pulse(5)), Some((true, 6)));
    }

    #[test]
    fn an_upgrade_needs_no_person_unless_an_old_manager_may_be_alive_elsewhere() {
        let upgrade = |peers, proxies| outcome(Unrecorded, peers, proxies, |_| Reading::NoPulse);
        assert_eq!(upgrade(&[(Replaced, OLD)], Proxies::Unknown), Some((true, 0)));
        assert_eq!(upgrade(&[(Silent, OLD)], Proxies::PollHere), Some((true, 0)));
        assert_eq!(upgrade(&[(Gone, OLD)], Proxies::Unknown), Some((true, 6)));
        assert_eq!(upgrade(&[(Silent, OLD)], Proxies::Unknown), None);
        assert_eq!(upgrade(&[(Elsewhere, OLD)], Proxies::Unknown), Some((false, 6)));
        assert_eq!(upgrade(&[], Proxies::PollElsewhere("p".into())), Some((false, 6)));
    }

    #[test]
    fn two_pulses_show_a_rival_and_one_late_pulse_does_not() {
        assert_eq!(outcome(Other, &[], Proxies::Unknown, pulse), Some((false, 2)));
        assert_eq!(outcome(Other, &[], Proxies::Unknown, |second| pulse(u64::from(second > 2))), Some((true, 9)));
    }

    #[test]
    fn silence_is_not_stillness_and_nor_is_what_an_old_process_shows() {
        let with_a_gap = |second| if (1..20).contains(&second) { Reading::Silent } else { pulse(5) };
        assert_eq!(outcome(Other, &[], Proxies::Unknown, with_a_gap), Some((true, 26)));
        assert_eq!(outcome(Other, &[], Proxies::Unknown, |_| Reading::Silent), None);
        assert_eq!(outcome(Other, &[], Proxies::Unknown, |_| Reading::NoPulse), None);
        assert_eq!(outcome(Other, &[(Gone, OLD)], Proxies::Unknown, |_| pulse(5)), None);
    }
}
