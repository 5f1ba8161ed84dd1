//! Runs the real decisions (move steps, claims, assignment, fences, the proxy's retry rules) against
//! stores in memory, in an order that a seed chooses. The promises are checked after every step.

mod managers;
mod shards;
mod world;

use self::world::{Scale, Violation, World};
use crate::sabotage::{REMOVED, Safeguard};

const SMALL: Scale = Scale { pnodes: 3, proxies: 3, vnodes: 4, keys: 8, operations: 3, stormy_steps: 1200 };

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().and_then(|text| text.parse().ok())
}

#[test]
fn every_seed_keeps_the_promises_and_ends_its_operations() {
    let seeds = setting("SEED").map_or(0..setting("SEEDS").unwrap_or(2000), |seed| seed..seed + 1);
    let mut totals = [0; 4];
    for seed in seeds.clone() {
        let tally = World::new(seed, SMALL)
            .run()
            .unwrap_or_else(|violation| panic!("{violation:?}; replay it with SEED={seed} make simulate"));
        totals = std::array::from_fn(|at| {
            totals[at] + [tally.commits, tally.rollbacks, tally.writes, tally.late_refusals][at]
        });
    }
    println!("seeds {seeds:?}: commits, rollbacks, writes and late commands refused: {totals:?}");
    assert!(seeds.count() < 100 || totals.iter().all(|total| *total > 100));
}

#[test]
fn a_seed_replays_exactly() {
    let run = |seed| World::new(seed, SMALL).run().unwrap().trace;
    assert_eq!(run(7), run(7));
    assert_ne!(run(7), run(8));
}

#[test]
fn taking_away_any_safeguard_loses_a_write_or_serves_a_stale_read() {
    for safeguard in [Safeguard::Fence, Safeguard::Version, Safeguard::Seal, Safeguard::ChangeLog, Safeguard::Release] {
        REMOVED.set(Some(safeguard));
        let caught = (0..20_000).find_map(|seed| {
            Some((
                seed,
                World::new(seed, SMALL).run().err().filter(|violation| matches!(violation, Violation::WrongData(_)))?,
            ))
        });
        REMOVED.set(None);
        println!(
            "without {safeguard:?}: {:?}",
            caught.as_ref().unwrap_or_else(|| panic!("nothing went wrong without {safeguard:?}"))
        );
    }
}

#[test]
#[ignore = "`make simulate` runs it"]
fn a_thousand_pnodes_and_a_thousand_proxies() {
    let scale =
        Scale { pnodes: 1000, proxies: 1000, vnodes: 4096, keys: 4096, operations: 50, stormy_steps: 1_000_000 };
    let tally = World::new(setting("SEED").unwrap_or(0), scale).run().unwrap();
    println!("{tally:?}");
    assert!(tally.commits > 1000);
}
