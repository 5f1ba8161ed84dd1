//! Whether a control whose database may be a copy has a rival. It only reads until this says. This is pure.

use std::{collections::BTreeMap, time::Duration};

use crate::protocol::pulse::Pulse;

/// Long enough for a live control to advance a pulse twice, or to elect a new primary and advance it once.
pub(in crate::control) const STILL_FOR: Duration = Duration::from_secs(6);
/// After a longer gap between two looks, we know nothing of the time between them.
const LONGEST_GAP: Duration = Duration::from_secs(5);

/// How control's database differs from the one in which it last acted on the ring.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::control) enum Difference {
    /// Only a manager of protocol 1 has acted on it, and those record no lineage.
    Unrecorded,
    Timeline,
    Other,
}

/// Where a manager is that the database listed when the doubt began.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::control) enum Whereabouts {
    /// The same process now uses this database.
    Followed,
    /// Another process at its address does.
    Replaced,
    /// It has the ring in another database.
    Elsewhere,
    Silent,
}

#[derive(Clone, Debug)]
pub(in crate::control) struct Peer {
    pub url: String,
    pub whereabouts: Whereabouts,
    /// A manager of protocol 1 advances no pulse, so stillness says nothing about it.
    pub makes_pulses: bool,
}

#[derive(Clone, Debug)]
pub(in crate::control) struct Look {
    /// Since the watch began.
    pub at: Duration,
    pub difference: Difference,
    /// Each pnode's pulse, or `None` if it is silent.
    pub pulses: BTreeMap<String, Option<Pulse>>,
    /// Some pulse is one that this database never made.
    pub is_behind: bool,
    pub peers: Vec<Peer>,
}

#[derive(Clone, Debug, PartialEq)]
pub(in crate::control) enum Verdict {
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
pub(in crate::control) struct Watch {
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
            match (self.pnodes.get_mut(pnode), pulse) {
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
        // In a failover, a manager may stay on the old primary for a moment.
        let Some(rival) = look.peers.iter().find(|peer| peer.whereabouts == Whereabouts::Elsewhere) else {
            self.rival_since = None;
            return self.verdict_without_a_rival(look);
        };
        let why = format!("the manager at {} has the ring in another database", rival.url);
        if look.at >= *self.rival_since.get_or_insert(look.at) + STILL_FOR {
            Verdict::Stop(why)
        } else {
            Verdict::Wait(why)
        }
    }

    fn verdict_without_a_rival(&self, look: &Look) -> Verdict {
        let all_followed =
            !look.peers.is_empty() && look.peers.iter().all(|peer| peer.whereabouts == Whereabouts::Followed);
        // An upgrade, or a failover that left nobody behind.
        if !look.is_behind
            && (look.difference == Difference::Unrecorded || (look.difference == Difference::Timeline && all_followed))
        {
            return Verdict::TakeOver;
        }
        if let Some(peer) = look.peers.iter().find(|peer| !peer.makes_pulses && peer.whereabouts == Whereabouts::Silent)
        {
            return Verdict::Wait(format!(
                "the manager at {} is of protocol 1, and may be alive on another database; start a manager at that \
                 address, or if it is gone for good, run `ringway ring recover FILE`",
                peer.url
            ));
        }
        if !look.pulses.is_empty() && look.pulses.values().all(Option::is_none) {
            return Verdict::Wait("no pnode answers, so nothing shows whether another control is alive".into());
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
    use super::{Whereabouts::*, *};

    /// The first verdict that is not to wait, and its second.
    fn outcome(
        difference: Difference,
        peers: &[(Whereabouts, bool)],
        pulse: impl Fn(u64) -> Option<u64>,
    ) -> Option<(bool, u64)> {
        let peers: Vec<_> = peers
            .iter()
            .map(|&(whereabouts, makes_pulses)| Peer { url: "m".into(), whereabouts, makes_pulses })
            .collect();
        let mut watch = Watch::default();
        (0..60).find_map(|second| {
            let pulses =
                BTreeMap::from([("a".into(), pulse(second).map(|number| Pulse { number, ..Pulse::default() }))]);
            match watch.verdict(&Look {
                at: Duration::from_secs(second),
                difference,
                pulses,
                is_behind: false,
                peers: peers.clone(),
            }) {
                Verdict::Wait(_) => None,
                verdict => Some((verdict == Verdict::TakeOver, second)),
            }
        })
    }

    #[test]
    fn an_upgrade_and_a_failover_that_every_manager_followed_cost_no_wait() {
        assert_eq!(outcome(Difference::Unrecorded, &[(Silent, false)], |_| Some(0)), Some((true, 0)));
        assert_eq!(outcome(Difference::Timeline, &[(Followed, true), (Followed, false)], |_| Some(5)), Some((true, 0)));
        assert_eq!(outcome(Difference::Timeline, &[(Followed, true), (Silent, true)], |_| Some(5)), Some((true, 6)));
        assert_eq!(outcome(Difference::Other, &[(Followed, true)], |_| Some(5)), Some((true, 6)));
    }

    #[test]
    fn a_rival_shows_by_its_pulses_or_by_its_own_word() {
        assert_eq!(outcome(Difference::Other, &[], Some), Some((false, 2)));
        assert_eq!(outcome(Difference::Unrecorded, &[(Elsewhere, false)], |_| Some(0)), Some((false, 6)));
    }

    #[test]
    fn one_late_pulse_is_no_rival_and_silence_is_not_stillness() {
        assert_eq!(outcome(Difference::Other, &[], |second| Some(u64::from(second > 2))), Some((true, 9)));
        assert_eq!(
            outcome(Difference::Other, &[], |second| (!(1..20).contains(&second)).then_some(5)),
            Some((true, 26))
        );
        assert_eq!(outcome(Difference::Other, &[], |_| None), None);
        assert_eq!(outcome(Difference::Other, &[(Silent, false)], |_| Some(5)), None);
    }
}
