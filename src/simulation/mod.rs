//! Runs the code that ships (jobs, the driver, barriers, the patrol, copies and purges) on tokio's
//! paused clock. Only its edges are in memory: the databases and the network. A seed makes every
//! choice, and the promises are checked after every commit.

mod contract;
mod database;
mod ledger;
mod network;
mod operator;
mod scenarios;
mod storm;
mod weather;
mod world;

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use self::world::{Scale, Violation};
use crate::sabotage::{REMOVED, Safeguard};

const SMALL: Scale = Scale { pnodes: 3, proxies: 2, vnodes: 4, keys: 8, operations: 3, storm: Duration::from_secs(4) };

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().and_then(|text| text.parse().ok())
}

#[test]
fn every_seed_keeps_the_promises_and_ends_its_operations() {
    let seeds = setting("SEED").map_or(0..setting("SEEDS").unwrap_or(500), |seed| seed..seed + 1);
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let add = |totals: [u64; 6], counts: [u64; 6]| std::array::from_fn(|at| totals[at] + counts[at]);
    let failures = AtomicU64::new(0);
    let run = |seed| match storm::run(seed, SMALL) {
        Ok(tally) => tally.counts,
        Err(violation) => {
            println!("{violation:?}; replay it with SEED={seed} make simulate");
            assert!(failures.fetch_add(1, Relaxed) < 20, "too many seeds fail to go on");
            [0; 6]
        }
    };
    let totals = std::thread::scope(|scope| {
        let shares = (0..threads).map(|thread| seeds.clone().skip(thread).step_by(threads));
        let running: Vec<_> = shares.map(|share| scope.spawn(move || share.map(run).fold([0; 6], add))).collect();
        running.into_iter().map(|thread| thread.join().unwrap()).fold([0; 6], add)
    });
    println!(
        "seeds {seeds:?}: commits, rollbacks, copies made again, recoveries, writes, late commands refused: {totals:?}"
    );
    assert_eq!(failures.into_inner(), 0, "seeds have failed");
    assert!(seeds.count() < 500 || totals.iter().all(|total| *total > 0));
}

#[test]
fn a_seed_replays_exactly() {
    let run = |seed| storm::run(seed, SMALL).unwrap().trace;
    (0..20).for_each(|seed| assert_eq!(run(seed), run(seed)));
    assert_ne!(run(7), run(8));
}

#[test]
fn taking_away_any_safeguard_loses_a_write_or_serves_a_stale_read() {
    use Safeguard::*;
    for safeguard in [Fence, Version, Seal, ChangeLog, Release, Token] {
        REMOVED.set(Some(safeguard));
        let wrong_data =
            |seed| storm::run(seed, SMALL).err().filter(|violation| matches!(violation, Violation::WrongData(_)));
        let caught = (0..2000).find_map(|seed| Some((seed, wrong_data(seed)?)));
        REMOVED.set(None);
        assert!(caught.as_ref().is_none_or(|(seed, _)| wrong_data(*seed).is_none()), "that seed fails anyway");
        println!("without {safeguard:?}: {caught:?}");
        assert!(caught.is_some(), "nothing went wrong without {safeguard:?}");
    }
}

#[test]
#[ignore = "`make simulate` runs it"]
fn a_thousand_pnodes_and_a_thousand_proxies() {
    let scale =
        Scale { pnodes: 1000, proxies: 1000, vnodes: 1024, keys: 4096, operations: 50, storm: Duration::from_secs(20) };
    let tally = storm::run(setting("SEED").unwrap_or(0), scale).unwrap();
    println!("{tally:?}");
    assert!(tally.counts[0] > 0);
}
