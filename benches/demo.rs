//! The main job, on real input: load this machine's files as objects, grow from three shards to
//! five and then drain one, while clients read, write, delete and list through two proxies.

#![allow(clippy::unwrap_used, reason = "a failure should stop the demo")]

#[path = "../tests/support/mod.rs"]
mod support;

use std::{fs, path::PathBuf, time::Instant};

use serde_json::json;
use support::*;

const OBJECTS: usize = 100_000;

/// A line for each installed file. A machine with too few lends them to more than one account.
fn installed_files() -> String {
    let (mut files, mut dirs) = (vec![], ["/var", "/etc", "/opt", "/usr"].map(PathBuf::from).to_vec());
    while let Some(dir) = dirs.pop().filter(|_| files.len() < OBJECTS) {
        for (path, found) in fs::read_dir(dir)
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|entry| Some((entry.path(), entry.metadata().ok()?)))
        {
            let modified = found.modified().ok().and_then(|time| time.duration_since(std::time::UNIX_EPOCH).ok());
            match path.to_str().and_then(|path| path[1..].split_once('/')).filter(|(_, name)| name.len() <= 1024) {
                Some(_) if found.is_dir() => dirs.push(path),
                Some((bucket, name)) => files.push(json!({
                    "bucket": bucket, "name": name,
                    "doc": {"size": found.len(), "mtime": modified.map(|since| since.as_secs())}
                })),
                None => {}
            }
        }
    }
    println!("Found {} installed files.", files.len());
    let line = |(number, file): (usize, &serde_json::Value)| {
        format!("{{\"account\": \"machine-{}\", {}\n", number / files.len(), &file.to_string()[1..])
    };
    files.iter().cycle().take(files.len().max(OBJECTS)).enumerate().map(line).collect()
}

fn main() {
    let cluster = Cluster::start(Options {
        shards: 5,
        proxies: 2,
        weights: &[1.0; 3],
        vnodes: 1024,
        durable: true,
        ..Options::default()
    });
    let files = |cluster: &Cluster| {
        cluster.dump().lines().filter(|line| line.contains("\"machine-")).map(str::to_owned).collect::<Vec<_>>()
    };
    print!("{}", cluster.feed(&["load", "-"], installed_files()).ok());
    let loaded = files(&cluster);

    for (what, weights) in
        [("Growing from three shards to five", [1.0; 5]), ("Draining shard a", [0.0, 1.0, 1.0, 1.0, 1.0])]
    {
        println!("\n{what}, under traffic...");
        let (traffic, since) = (
            Traffic::through(&[cluster.proxies[0].http.clone(), cluster.proxies[1].http.clone()], 8, true),
            Instant::now(),
        );
        let progress =
            cluster.wait(cluster.begin(&cluster.topology(&weights), "reason=demo"), "done")["progress"].clone();
        let (took, report) = (since.elapsed(), traffic.stop());
        until("the purges are over", || {
            SHARD_NAMES[..5].iter().all(|shard| cluster.servers[0].count(shard, "fences WHERE hold = 'purging'") == 0)
        });
        println!("  requests           {}", report.requests);
        println!("  failures           {}", report.failures.len());
        println!("  wrong reads        {}", report.wrong.len());
        println!("  longest write      {:.0?}", report.longest_write);
        println!(
            "  rows moved         {} in {} vnodes, in {took:.1?}",
            progress["rows_copied"], progress["moves_done"]
        );
        println!(
            "  objects per shard  {}",
            SHARD_NAMES[..5]
                .iter()
                .map(|shard| format!("{shard}: {}", cluster.rows_on(shard)))
                .collect::<Vec<_>>()
                .join(", ")
        );
        report.flawless();
        cluster.verify();
        assert!(files(&cluster) == loaded, "an object has changed");
        println!("  verify is clean, and all {} files' objects are unchanged", loaded.len());
    }
}
