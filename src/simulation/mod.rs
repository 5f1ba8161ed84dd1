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

const SMALL: Scale = Scale {
    pnodes: 3,
    proxies: 2,
    vnodes: 4,
    keys: 8,
    operations: 3,
    storm: Duration::from_secs(4),
    aims_at_handoffs: true,
};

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

fn check_caught(safeguards: &[Safeguard], is_the_harm: fn(&Violation) -> bool) {
    let missed = safeguards.iter().filter(|safeguard| {
        REMOVED.set(Some(**safeguard));
        let harm = |seed| storm::run(seed, SMALL).err().filter(is_the_harm);
        let caught = (0..3000).find_map(|seed| Some((seed, harm(seed)?)));
        REMOVED.set(None);
        assert!(caught.as_ref().is_none_or(|(seed, _)| harm(*seed).is_none()), "that seed fails anyway");
        println!("without {safeguard:?}: {caught:?}");
        caught.is_none()
    });
    assert_eq!(missed.collect::<Vec<_>>(), [] as [&Safeguard; 0], "nothing went wrong without these");
}

#[test]
fn taking_away_a_safeguard_of_the_data_loses_a_write_or_serves_a_stale_read() {
    use Safeguard::*;
    let safeguards =
        [Fence, Version, Seal, ChangeLog, Token, TokenSwap, EmptyLog, Grant, ReleaseIsFinal, DisarmToRecover];
    check_caught(&safeguards, |violation| matches!(violation, Violation::WrongData(_)));
}

#[test]
fn taking_away_a_safeguard_of_progress_leaves_a_range_closed_or_needs_a_person() {
    use Safeguard::*;
    check_caught(&[KeepAsking, ParkingEnds, Successors], |violation| matches!(violation, Violation::Closed(_)));
    check_caught(&[DisarmToRollBack, AwaitOpening], |violation| matches!(violation, Violation::NeedsAPerson(_)));
}

#[test]
#[ignore = "`make simulate` runs it"]
fn a_thousand_pnodes_and_a_thousand_proxies() {
    let scale = Scale {
        pnodes: 1000,
        proxies: 1000,
        vnodes: 1024,
        keys: 4096,
        operations: 50,
        storm: Duration::from_secs(20),
        aims_at_handoffs: false,
    };
    let tally = storm::run(setting("SEED").unwrap_or(0), scale).unwrap();
    println!("{tally:?}");
    assert!(tally.counts[0] > 0);
}
