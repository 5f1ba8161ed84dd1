//! The queue of replaced documents, as a collector of blobs uses it.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::support::*;

/// Reads and acknowledges the whole queue.
fn consume(cluster: &Cluster) -> Vec<Value> {
    let (mut entries, mut marker) = (vec![], Some(String::new()));
    while let Some(after) = marker {
        let page = eventually(
            "the queue answers",
            || cluster.api().get(&format!("/v1/rings/default/replaced?limit=50&marker={after}")),
            |reply| reply.status == 200,
        )
        .json();
        entries.extend_from_slice(page["replaced"].as_array().unwrap());
        marker = page["next_marker"].as_str().map(encode);
    }
    cluster
        .api()
        .post(
            "/v1/rings/default/replaced/ack",
            json!({"ids": entries.iter().map(|entry| &entry["id"]).collect::<Vec<_>>()}),
        )
        .is(200);
    entries
}

#[test]
fn the_queue_yields_every_replaced_document_and_never_a_live_one() {
    let mut cluster = Cluster::start(Options { vnodes: 8, ..Options::default() });
    let keeping = |cluster: &Cluster, weights: &[f64]| cluster.topology_with(weights, json!({"keep_replaced": true}));
    cluster.reach(&keeping(&cluster, &[1.0, 1.0]));
    let [path] = cluster.paths_in(7);
    ["1", "1", "2"].iter().for_each(|doc| _ = cluster.data().put(&path, doc));
    cluster.data().delete(&path).is(204);
    assert_eq!(cluster.shards[1].metric("ringway_shard_replaced_queue_length"), 2.0);
    assert_eq!(
        consume(&cluster).iter().map(|entry| json!([entry["doc_text"], entry["replaced_by_text"]])).collect::<Vec<_>>(),
        [json!(["1", "2"]), json!(["2", null])]
    );

    let (traffic, mut entries) = (Traffic::start(&cluster), vec![]);
    for (victim, weights) in [[0.0, 1.0], [1.0, 0.0], [1.0, 3.0]].iter().enumerate() {
        let id = cluster.begin(&keeping(&cluster, weights), "max_parallel_moves=1");
        traffic.flow();
        cluster.shards[victim % 2].restart_with(&[]);
        cluster.wait(id, "done");
        entries.extend(consume(&cluster));
    }
    (0..5).for_each(|_| traffic.flow());
    let report = traffic.stop().correct();
    let id = cluster.begin(&keeping(&cluster, &[1.0]), "");
    cluster.wait_detail(id, "pnode b: its queue of replaced documents is not empty");
    entries.extend(consume(&cluster));
    cluster.wait(id, "done");

    let queued: HashSet<_> = entries.iter().map(|entry| entry["doc_text"].as_str().unwrap()).collect();
    assert_eq!(queued.len(), entries.len(), "a move adds no entry");
    assert!(!report.replaced.is_empty() && report.replaced.iter().all(|doc| queued.contains(&**doc)));
    assert!(report.live.iter().all(|doc| !queued.contains(&**doc)));
    assert_eq!(consume(&cluster).len(), 0);
}

fn texts(entries: &[Value]) -> Vec<Value> {
    entries.iter().map(|entry| json!([entry["doc_text"], entry["replaced_by_text"], entry["present_text"]])).collect()
}

#[test]
fn a_document_that_is_put_back_is_not_freed_even_after_its_key_has_moved() {
    let mut cluster = Cluster::start(Options::default());
    let keeping = |cluster: &Cluster, weights: &[f64]| cluster.topology_with(weights, json!({"keep_replaced": true}));
    cluster.reach(&keeping(&cluster, &[1.0, 1.0]));
    let [overwritten, deleted, changed] = cluster.paths_in(0);
    [(&overwritten, "1"), (&deleted, "10")].iter().for_each(|(path, doc)| _ = cluster.data().put(path, doc).is(201));
    let backup = cluster.dump();
    cluster.data().put(&overwritten, "2").is(200);
    cluster.data().delete(&deleted).is(204);
    ["20", "21"].iter().for_each(|doc| _ = cluster.data().put(&changed, doc));

    // The entries stay on a, and b has the keys.
    cluster.reach(&keeping(&cluster, &[0.0, 1.0]));
    cluster.feed(&["load", "-"], backup).ok();
    cluster.shards[1].kill();
    cluster.api().get("/v1/rings/default/replaced").fails(503, "pnode_unavailable");
    cluster.shards[1].start();
    cluster.data().put(&changed, "22").is(200);

    let expected = [json!(["20", "21", "22"]), json!(["2", "1", "1"]), json!(["21", "22", "22"])];
    assert_eq!(texts(&consume(&cluster)), expected);
    assert_eq!(["a", "b"].map(|shard| cluster.servers[0].count(shard, "replaced")), [0, 0]);
}

#[test]
fn min_age_holds_young_entries_back_and_pages_of_large_documents_miss_none() {
    let cluster = Cluster::start(Options::default());
    cluster.reach(&cluster.topology_with(&[1.0, 1.0], json!({"keep_replaced": true})));
    let path = |number| format!("/t/buckets/v/objects/k{number}");
    let large = |version: u8| format!("\"{}\"", version.to_string().repeat(100_000));
    for version in [1, 2] {
        (0..80).for_each(|number| _ = cluster.data().put(&path(number), large(version)));
    }
    let listed = |query: &str| cluster.api().get(&format!("/v1/rings/default/replaced?{query}"));
    assert_eq!(listed("min_age=7d").is(200).json(), json!({"replaced": [], "next_marker": null}));
    cluster.sql("b", "UPDATE replaced SET at = at - interval '8 days' WHERE id <= 3");
    assert_eq!(listed("min_age=7d").is(200).json()["replaced"].as_array().unwrap().len(), 3);
    for spelling in ["min-age", "minage", "minAge"] {
        assert_eq!(listed(&format!("{spelling}=7d")).is(200).json()["replaced"].as_array().unwrap().len(), 3);
    }
    for age in ["min_age=soon", "min_age=", "min-age=", "minAge"] {
        assert!(listed(age).fails(400, "bad_request").contains("length of time"));
    }
    assert!(listed("marker=null").fails(400, "bad_request").contains("next_marker"));

    let entries = consume(&cluster);
    assert_eq!(entries.iter().map(|entry| entry["name"].to_string()).collect::<HashSet<_>>().len(), 80);
    assert!(entries.len() == 80 && entries.iter().all(|entry| entry["present_text"] == large(2)));
}
