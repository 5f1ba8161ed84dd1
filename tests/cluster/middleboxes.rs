//! Something between two processes passes a request on, and then answers in the server's place.

use std::{
    io::{Read, Write},
    net::TcpStream,
    sync::{
        Arc,
        atomic::{AtomicU16, Ordering::Relaxed},
    },
};

use serde_json::json;

use crate::support::*;

#[test]
fn a_write_that_a_balancer_refuses_after_passing_it_on_is_not_sent_again() {
    let cluster = Cluster::start(Options::default());
    let ([path], shard, status) = (cluster.paths_in(0), cluster.shards[0].http.clone(), Arc::new(AtomicU16::new(0)));
    let (server, next_status) = (cluster.servers[0].url("a"), Arc::clone(&status));
    let balancer = StandIn::of_bytes(&cluster.address(7300), move |asked| {
        let mut body = vec![];
        asked.body.read_to_end(&mut body).unwrap();
        let answer = shard.send(&asked.method, &asked.target, body);
        let status = if asked.target == "/v1/write" { next_status.swap(0, Relaxed) } else { 0 };
        if status == 0 {
            return (answer.status, answer.body);
        }
        // Another client deletes the object meanwhile.
        postgres::Client::connect(&server, postgres::NoTls)
            .unwrap()
            .batch_execute("DELETE FROM ringway_shard.objects")
            .unwrap();
        let page =
            if status == 503 { "<h1>No server</h1>" } else { r#"{"code": "overloaded", "message": "slow down"}"# };
        (status, page.into())
    });
    cluster.run(&["pnode", "set-url", "a", &balancer.url()]).ok();
    cluster.data().post("/refresh", json!({})).is(200);

    for refusal in [503, 429, 403] {
        status.store(refusal, Relaxed);
        cluster.data().put(&path, "1").fails(502, "outcome_unknown");
        cluster.data().get(&path).is(404);
    }
    let (_, name) = path.rsplit_once('/').unwrap();
    status.store(503, Relaxed);
    cluster
        .feed(&["load", "-"], json!({"account": "t", "bucket": "v", "name": name, "doc": 1}).to_string())
        .fails_with("answered in its place");
    cluster.data().get(&path).is(404);
    cluster.data().put(&path, "1").is(201);
}

#[test]
fn a_command_that_a_balancer_refuses_after_passing_it_on_is_not_sent_to_another_control() {
    let cluster = Cluster::start(Options::default());
    let balancers = [7300, 7301].map(|port| {
        let control = cluster.api().clone();
        StandIn::new(&cluster.address(port), move |asked| {
            let body = asked.text();
            let answer = control.send(&asked.method, &asked.target, body);
            if asked.method == "POST" { (503, "No server".into()) } else { (answer.status, answer.text()) }
        })
    });
    let urls = balancers.each_ref().map(StandIn::url).join(",");
    let ran = cluster.run(&["vnode", "split", "0", "--control", &urls]);
    assert_eq!(
        cluster.events("operation_started").iter().filter(|event| event["operation_kind"] == "split").count(),
        1
    );
    ran.fails_with("may have passed the request on");
}

#[test]
fn a_shard_with_no_connection_to_spare_still_refuses_in_its_own_name() {
    let mut cluster = Cluster::start(Options { proxies: 0, ..Options::default() });
    cluster.add_proxy(&["--hold-timeout", "1s"]).start();
    let [path] = cluster.paths_in(0);
    cluster.controls[0].kill();
    cluster.shards[0].kill();
    cluster.shards[0].arguments.extend(["--max-connections".into(), "1".into()]);
    cluster.shards[0].spawn().wait_listening();
    let occupy = || {
        let (mut connection, mut start) = (TcpStream::connect(&cluster.shards[0].address).unwrap(), [0; 12]);
        connection.write_all(b"GET /status HTTP/1.1\r\nhost: 127.0.0.1\r\n\r\n").unwrap();
        connection.read_exact(&mut start).unwrap();
        (connection, &start == b"HTTP/1.1 200")
    };
    let _only_connection = eventually("the shard is full", occupy, |(_, is_served)| *is_served);
    assert!(cluster.data().put(&path, "1").fails(503, "pnode_unavailable").contains("--max-connections"));
}
