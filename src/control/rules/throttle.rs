//! The pace of an operation that was given none. It rises while the shards' clients and standbys do not
//! feel it, and falls when they do. Only a rest shows what clients would have without it. This is pure.

use std::collections::BTreeMap;

use crate::protocol::shard::Load;

/// Rows a second.
pub const FIRST_RATE: u32 = 5000;
const LOWEST_RATE: f64 = 500.0;
const HIGHEST_RATE: f64 = 1e6;
/// How much slower clients' requests may get.
const TOLERATED_SLOWDOWN: f64 = 1.12;
const TOLERATED_LAG_BYTES: u64 = 16 << 20;
/// Fewer requests in a window say nothing.
const FEWEST_REQUESTS: u64 = 3;
const WINDOWS_BETWEEN_RESTS: u32 = 10;

#[derive(Debug, PartialEq)]
pub enum Order {
    Run(u32),
    /// For one window.
    Rest,
}

#[derive(Default)]
pub struct Throttle {
    rate: Option<f64>,
    last: BTreeMap<String, Load>,
    /// Each pnode's mean latency at rest.
    at_rest: BTreeMap<String, f64>,
    is_resting: bool,
    windows_since_rest: u32,
}

impl Throttle {
    pub fn is_resting(&self) -> bool {
        self.is_resting
    }

    /// Takes the pnodes' figures at the end of a window, and the rate that was reached in it.
    pub fn next(&mut self, loads: BTreeMap<String, Load>, reached: f64) -> Order {
        let before = std::mem::replace(&mut self.last, loads);
        let spans = self.last.iter().filter_map(|(pnode, now)| {
            let was = before.get(pnode).filter(|was| was.process == now.process)?;
            Some((pnode, now.requests.checked_sub(was.requests)?, now.micros.checked_sub(was.micros)?))
        });
        let is_measured = spans.clone().next().is_some();
        let latencies: Vec<_> = spans
            .filter(|(_, requests, _)| *requests >= FEWEST_REQUESTS)
            .map(|(pnode, requests, micros)| (pnode, micros as f64 / requests as f64))
            .collect();
        let rate = self.rate.unwrap_or(FIRST_RATE.into());
        if std::mem::take(&mut self.is_resting) {
            for (pnode, latency) in latencies {
                let known = self.at_rest.entry(pnode.clone()).or_insert(latency);
                *known = known.midpoint(latency);
            }
            return Order::Run(rate as u32);
        }

        let slowdowns: Option<Vec<_>> =
            latencies.iter().map(|(pnode, latency)| Some(latency / self.at_rest.get(*pnode)?)).collect();
        let is_felt = slowdowns.iter().flatten().any(|slowdown| *slowdown > TOLERATED_SLOWDOWN);
        let rate = match () {
            () if self.last.values().any(|load| load.standby_lag_bytes > TOLERATED_LAG_BYTES) => {
                rate.min(reached) / 2.0
            }
            () if !is_measured => return Order::Run(rate as u32),
            () if latencies.is_empty() && self.rate.is_none() => HIGHEST_RATE,
            () if latencies.is_empty() => rate * 2.0,
            () if slowdowns.is_none() => rate.min(FIRST_RATE.into()),
            () if is_felt => rate.min(2.0 * reached) * 0.7,
            () => rate * 1.25,
        };
        let rate = *self.rate.insert(rate.clamp(LOWEST_RATE, HIGHEST_RATE));
        self.windows_since_rest += 1;
        if slowdowns.is_none() || (!latencies.is_empty() && self.windows_since_rest > WINDOWS_BETWEEN_RESTS) {
            (self.is_resting, self.windows_since_rest) = (true, 0);
            return Order::Rest;
        }
        Order::Run(rate as u32)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For a rate, the clients' latency if there are any, and the standby's lag.
    type Part = fn(f64) -> (Option<f64>, u64);

    /// On a shard that can copy 50,000 rows a second. Each part lasts 60 windows, and gives the mean of its last 20.
    fn rates<const N: usize>(parts: [Part; N]) -> [f64; N] {
        let (mut throttle, mut load, mut rate) = (Throttle::default(), Load::default(), f64::from(FIRST_RATE));
        parts.map(|part| {
            let mut window = || {
                let (latency, lag) = part(rate);
                load.requests += latency.map_or(0, |_| 100);
                load.micros += latency.map_or(0, |latency| (100.0 * latency) as u64);
                load.standby_lag_bytes = lag;
                rate = match throttle.next(BTreeMap::from([("a".into(), load.clone())]), rate) {
                    Order::Run(rate) => f64::from(rate).min(50_000.0),
                    Order::Rest => 0.0,
                };
                rate
            };
            (0..60).map(|_| window()).collect::<Vec<_>>()[40..].iter().sum::<f64>() / 20.0
        })
    }

    #[test]
    fn the_rate_follows_clients_and_standbys_down_and_up() {
        let [idle, sensitive, sturdy, lagging, recovered] = rates([
            |_| (None, 0),
            |rate| (Some(1000.0 + rate / 20.0), 0),
            |rate| (Some(1000.0 + rate / 200.0), 0),
            |_| (None, 64 << 20),
            |_| (None, 0),
        ]);
        assert_eq!([idle, lagging, recovered], [50_000.0, LOWEST_RATE, 50_000.0]);
        assert!((1500.0..3000.0).contains(&sensitive), "{sensitive}");
        assert!((15_000.0..30_000.0).contains(&sturdy), "{sturdy}");
    }
}
