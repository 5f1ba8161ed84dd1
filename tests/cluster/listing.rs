//! Listings, against a model that is too simple to be wrong.

use std::collections::BTreeSet;

use serde_json::json;

use crate::support::*;

/// Wildcards, cases, accents and the last character: all that a collation or a LIKE would get wrong.
const PIECES: [&str; 12] = ["a", "B", "b", "/", "/", "-", "%", "_", "\\", "é", " ", "\u{10ffff}"];

fn text(random: &mut fastrand::Rng, pieces: std::ops::Range<usize>) -> String {
    (0..random.usize(pieces)).map(|_| PIECES[random.usize(..PIECES.len())]).collect()
}

/// Each entry, and whether it is a prefix.
fn model(names: &BTreeSet<String>, prefix: &str, delimiter: &str, marker: &str) -> Vec<(String, bool)> {
    let entry = |name: &String| {
        let cut = name.strip_prefix(prefix)?.find(delimiter).filter(|_| !delimiter.is_empty());
        Some(cut.map_or((name.clone(), false), |cut| (name[..prefix.len() + cut + delimiter.len()].to_owned(), true)))
    };
    names
        .iter()
        .filter_map(entry)
        .filter(|(name, _)| name.as_str() > marker)
        .collect::<BTreeSet<_>>()
        .into_iter()
        .collect()
}

#[test]
fn pages_agree_with_the_model_even_while_rows_are_on_two_pnodes() {
    let cluster = Cluster::start(Options { shards: 3, weights: &[1.0, 1.0, 1.0], vnodes: 12, ..Options::default() });
    assert_eq!(
        cluster.servers[0].count("a", "(SELECT WHERE 'a' < 'B') t"),
        1,
        "the database's own order must not be byte order"
    );
    let seed = fastrand::u64(..);
    let random = &mut fastrand::Rng::with_seed(seed);
    let names: BTreeSet<_> = (0..1500).map(|_| text(random, 1..7)).collect();
    let line =
        |bucket: &str, name: &str| format!("{}\n", json!({"account": "t", "bucket": bucket, "name": name, "doc": 1}));
    cluster
        .feed(
            &["load", "-"],
            names
                .iter()
                .map(|name| line("b", name))
                .chain([line("a", "x"), line("b", ""), line("c", "x")])
                .collect::<String>(),
        )
        .ok();
    cluster.stop_at(&[1.0, 3.0, 0.0], "copying");

    for _ in 0..250 {
        let (prefix, delimiter, mut marker) = (text(random, 0..3), text(random, 0..3), text(random, 0..3));
        let (limit, mut expected) =
            ([1, 2, 7, 100, 5000][random.usize(..5)], &model(&names, &prefix, &delimiter, &marker)[..]);
        for _ in 0..4 {
            let query = format!(
                "prefix={}&delimiter={}&marker={}&limit={limit}",
                encode(&prefix),
                encode(&delimiter),
                encode(&marker)
            );
            let (page, wanted) = (
                cluster.data().get(&format!("/t/buckets/b/objects?{query}")).is(200).json(),
                expected.split_off(..limit.min(1000).min(expected.len())).unwrap(),
            );
            let of_kind = |is_prefix| {
                wanted.iter().filter(|entry| entry.1 == is_prefix).map(|entry| &entry.0).collect::<Vec<_>>()
            };
            let objects: Vec<_> = page["objects"].as_array().unwrap().iter().map(|object| &object["name"]).collect();
            let next = wanted.last().filter(|_| !expected.is_empty()).map(|entry| entry.0.clone());
            assert_eq!(
                json!([objects, page["prefixes"], page["next_marker"]]),
                json!([of_kind(false), of_kind(true), next]),
                "seed {seed}, {query}"
            );
            let Some(next) = next else { break };
            marker = next;
        }
    }
}

#[test]
fn buckets_page_in_byte_order_and_documents_shorten_a_page() {
    let cluster = Cluster::start(Options::default());
    ["b", "B", "a", "%C3%A9", "_"]
        .iter()
        .for_each(|bucket| _ = cluster.data().put(&format!("/t/buckets/{bucket}/objects/x"), "1").is(201));
    assert_eq!(
        cluster.data().get("/t/buckets?limit=2&marker=B").json(),
        json!({"buckets": [{"name": "_"}, {"name": "a"}], "next_marker": "a"})
    );
    assert_eq!(
        cluster.data().get("/t/buckets?limit=2&marker=a").json(),
        json!({"buckets": [{"name": "b"}, {"name": "é"}], "next_marker": null})
    );

    let doc = json!("x".repeat(1_000_000));
    (10..24).for_each(|number| {
        _ = cluster.data().put(&format!("/t/buckets/large/objects/{number}"), doc.to_string()).is(201)
    });
    let (mut marker, mut pages) = (Some(String::new()), vec![]);
    while let Some(after) = marker {
        let page = cluster.data().get(&format!("/t/buckets/large/objects?include=doc&marker={after}")).json();
        pages.push(
            page["objects"]
                .as_array()
                .unwrap()
                .iter()
                .filter(|object| object["doc"] == doc && object["size"] == 1_000_002)
                .count(),
        );
        marker = page["next_marker"].as_str().map(Into::into);
    }
    assert_eq!(pages, [5, 5, 4]);
    let before = cluster.dump();
    cluster.reach(&cluster.topology(&[1.0, 0.0]));
    assert!(cluster.dump() == before, "a move changes no byte, ETag or time");
}
