//! Objects, buckets and conditions, through a proxy.

use std::{fs, thread};

use crate::support::*;

const OBJECT: &str = "/alice/buckets/photos/objects/x";

#[test]
fn placement_agrees_with_the_reference_vectors() {
    let Some(file) = shared("xxh3.jsonl") else { return };
    let cluster = Cluster::start(Options { vnodes: 1000, ..Options::default() });
    let offline = cluster.file("ring.json", cluster.run(&["ring", "show", "--json"]).ok());
    for (number, case) in json_lines(&fs::read_to_string(file).unwrap()).iter().enumerate() {
        let [account, bucket, name] = ["account", "bucket", "name"].map(|part| case[part].as_str().unwrap());
        let found = cluster
            .api()
            .get(&format!(
                "/v1/rings/default/lookup?account={}&bucket={}&name={}",
                encode(account),
                encode(bucket),
                encode(name)
            ))
            .json();
        assert_eq!((&found["point"], &found["vnode"]), (&case["point"], &case["vnode_of_1000"]));
        let path = format!(
            "/{}/buckets/{}{}{}",
            encode(account),
            encode(bucket),
            if name.is_empty() { "" } else { "/objects/" },
            encode(name)
        );
        assert_eq!(cluster.data().get(&path).header("ringway-vnode").unwrap(), case["vnode_of_1000"].to_string());
        if number < 10 {
            assert_eq!(
                cluster.run(&["lookup", "--json", "--ring-file", &offline, "--", account, bucket, name]).json(),
                found
            );
        }
    }
}

#[test]
fn documents_and_names_come_back_exactly_and_bad_input_changes_nothing() {
    let cluster = Cluster::start(Options::default());
    let (data, at) = (cluster.data(), |name: &str| format!("/alice/buckets/photos/objects/{name}"));
    let largest = format!("\"{}\"", "x".repeat((1 << 20) - 2));
    for (number, doc) in ["1e400", " {\"a\": \"\\u0000\",\n\"a\": 2} ", "null", &largest].into_iter().enumerate() {
        let written = data.put(OBJECT, doc).is(if number == 0 { 201 } else { 200 });
        let (read, head) = (data.get(OBJECT).is(200), data.send("HEAD", OBJECT, "").is(200));
        assert!(read.text() == doc);
        assert_eq!(
            (read.header("etag"), head.header("etag"), head.header("content-length")),
            (written.header("etag"), written.header("etag"), Some(doc.len().to_string()))
        );
        assert!(
            ["last-modified", "ringway-ring-version", "ringway-vnode", "ringway-pnode"]
                .iter()
                .all(|name| read.header(name).is_some())
        );
    }
    assert_ne!(data.put(OBJECT, "1").header("etag"), data.put(OBJECT, "1").header("etag"));

    let names =
        ["a%2Fb", "a//b", "a/../b", "a/", "a+b", "%2e%2e", "'%3B%20DROP%20TABLE%20objects%3B--", &"%C3%A9".repeat(512)];
    names.iter().enumerate().for_each(|(number, name)| _ = data.put(&at(name), number.to_string()).is(201));
    names.iter().enumerate().for_each(|(number, name)| assert_eq!(data.get(&at(name)).text(), number.to_string()));
    assert_eq!((data.get(&at("a/b")).text(), data.get(&at("a%20b")).status), ("0".into(), 404));

    let before = cluster.dump();
    for doc in ["", "{", "1 2", &"[".repeat(100_000)] {
        data.put(OBJECT, doc).fails(400, "invalid_json");
    }
    data.put(OBJECT, format!("{largest} ")).fails(413, "too_large");
    for path in [
        at(""),
        at("%00"),
        at("%ff"),
        at("%"),
        at(&"n".repeat(1025)),
        "/a%2Fb/buckets/b".into(),
        format!("/a/buckets/{}", "b".repeat(256)),
    ] {
        data.put(&path, "1").fails(400, "invalid_key");
    }
    for query in ["limit=0", "limit=-1", "limit=x", "prefix=%00", "marker=%ff", "include=all"] {
        data.get(&format!("/alice/buckets/photos/objects?{query}")).fails(400, "bad_request");
    }
    data.send("POST", OBJECT, "1").fails(405, "method_not_allowed");
    data.get("/nowhere").fails(404, "not_found");
    assert!(cluster.dump() == before);
}

#[test]
fn conditions_follow_rfc_9110_and_are_atomic() {
    let cluster = Cluster::start(Options { proxies: 2, ..Options::default() });
    let (data, on) = (cluster.data(), |name: &str, value: &str| cluster.data().with(name, value));
    on("if-match", "*").put(OBJECT, "0").fails(412, "precondition_failed");
    on("if-match", "*").get(OBJECT).fails(404, "not_found");
    on("if-match", "\"x\"").delete(OBJECT).fails(404, "not_found");
    let etag = on("if-none-match", "*").put(OBJECT, "0").is(201).header("etag").unwrap();
    assert_eq!(on("if-none-match", &format!("\"x\", W/{etag}")).get(OBJECT).is(304).header("etag").unwrap(), etag);
    for (name, value) in
        [("if-none-match", "*"), ("if-none-match", &etag), ("if-match", "\"x\""), ("if-match", &format!("W/{etag}"))]
    {
        on(name, value).put(OBJECT, "1").fails(412, "precondition_failed");
        on(name, value).delete(OBJECT).fails(412, "precondition_failed");
    }
    on("if-match", "\"x\"").get(OBJECT).fails(412, "precondition_failed");
    on("if-match", &format!("\"x\", {etag}")).put(OBJECT, "0").is(200);

    let race = |number: usize| {
        let proxy = cluster.proxies[number % 2].http.with_own_connections();
        let created = (0..20)
            .filter(|key| proxy.with("if-none-match", "*").put(&format!("{OBJECT}{key}"), "1").status == 201)
            .count();
        let increment = || {
            Some(proxy.get(OBJECT)).map(|seen| {
                proxy
                    .with("if-match", &seen.header("etag").unwrap())
                    .put(OBJECT, (seen.json().as_u64().unwrap() + 1).to_string())
                    .status
            })
        };
        assert_eq!(
            std::iter::from_fn(increment).filter(|status| *status != 412).take(20).collect::<Vec<_>>(),
            [200; 20]
        );
        created
    };
    let created: usize = thread::scope(|scope| {
        (0..8)
            .map(|number| scope.spawn(move || race(number)))
            .collect::<Vec<_>>()
            .into_iter()
            .map(|racer| racer.join().unwrap())
            .sum()
    });
    assert_eq!((created, data.get(OBJECT).text()), (20, "160".into()));
}

#[test]
fn a_bucket_exists_while_it_has_a_document_or_an_object() {
    let cluster = Cluster::start(Options::default());
    let (data, bucket) = (cluster.data(), "/alice/buckets/photos");
    let buckets = || data.get("/alice/buckets").is(200).json()["buckets"].to_string();
    assert_eq!(
        (buckets(), data.get(&format!("{bucket}/objects")).json()["objects"].to_string()),
        ("[]".into(), "[]".into())
    );
    data.put(OBJECT, "1").is(201);
    data.get(bucket).fails(404, "not_found");
    assert_eq!(buckets(), r#"[{"name":"photos"}]"#);
    data.put(bucket, "2").is(201);
    data.delete(bucket).fails(409, "bucket_not_empty");
    data.delete(OBJECT).is(204);
    assert_eq!((buckets(), data.get(bucket).text()), (r#"[{"name":"photos"}]"#.into(), "2".into()));
    data.delete(bucket).is(204);
    assert_eq!(buckets(), "[]");
}

#[test]
fn a_locked_row_fails_no_other_write_and_a_dead_pnode_is_a_503() {
    let mut cluster = Cluster::start(Options { proxies: 0, ..Options::default() });
    cluster.add_proxy(&["--hold-timeout", "1s"]).start();
    let ([locked], [elsewhere]) = (cluster.paths_in(0), cluster.paths_in(1));
    cluster.data().put(&locked, "1").is(201);
    let mut locker = cluster.servers[0].client("a");
    locker.batch_execute("BEGIN; SELECT FROM objects FOR UPDATE").unwrap();
    let traffic = Traffic::start(&cluster);
    cluster.data().put(&locked, "2").fails(503, "pnode_unavailable");
    traffic.stop().flawless();
    drop(locker);
    assert_eq!(cluster.data().get(&locked).text(), "1");

    cluster.shards[0].kill();
    assert!(cluster.data().get(&locked).is(503).header("retry-after").is_some());
    cluster.data().get("/t/buckets/v/objects").fails(503, "pnode_unavailable");
    cluster.data().put(&elsewhere, "1").is(201);
}
