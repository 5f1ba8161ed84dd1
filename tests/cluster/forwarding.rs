//! Forwarding on `http` rings against RFC 9110 and 9112, with both ends written byte by byte.

use std::{
    io::{ErrorKind, Read, Write},
    net::{TcpListener, TcpStream},
    sync::mpsc::{Receiver, channel},
    thread,
};

use serde_json::json;

use crate::support::*;

/// One end of a connection. In its text, `|` stands for the end of a line.
struct Peer(TcpStream);

impl Peer {
    fn new(stream: TcpStream) -> Self {
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        Self(stream)
    }

    fn send(&mut self, text: &str) -> &mut Self {
        self.0.write_all(text.replace('|', "\r\n").as_bytes()).unwrap();
        self
    }

    /// In lower case. It ends early if the connection does.
    fn read_to(&mut self, end: &str) -> String {
        let (mut text, mut byte) = (String::new(), [0]);
        while !text.ends_with(end) {
            match self.0.read(&mut byte) {
                Ok(1) if byte == *b"\r" => {}
                Ok(1) => text.push(if byte == *b"\n" { '|' } else { byte[0].to_ascii_lowercase().into() }),
                Err(error) if error.kind() == ErrorKind::WouldBlock => panic!("nothing came after {text:?}"),
                _ => break,
            }
        }
        text
    }

    fn head(&mut self) -> String {
        self.read_to("||")
    }
}

struct Rig {
    cluster: Cluster,
    /// Each new connection to the server, with the head of its first request.
    arrivals: Receiver<(Peer, String)>,
}

impl Rig {
    fn new(flags: &[&str]) -> Self {
        let mut cluster = Cluster::control_only();
        let (listener, (sender, arrivals)) = (TcpListener::bind(cluster.address(7300)).unwrap(), channel());
        thread::spawn(move || {
            // Control's checks connect, and say nothing.
            let requests = listener.incoming().flatten().map(Peer::new).map(|mut peer| (peer.head(), peer));
            requests.filter(|(head, _)| !head.is_empty()).try_for_each(|(head, peer)| sender.send((peer, head)))
        });
        cluster.reach(&Cluster::own_servers(
            &[format!("http://{}", cluster.address(7300))],
            &[1.0],
            json!({"key": "path"}),
        ));
        cluster.add_proxy(&[&["--threads", "1"], flags].concat()).start();
        Self { cluster, arrivals }
    }

    fn client(&self, request: &str) -> Peer {
        let mut client = Peer::new(TcpStream::connect(&self.cluster.proxies[0].address).unwrap());
        client.send(request);
        client
    }

    fn arrival(&self) -> (Peer, String) {
        self.arrivals.recv_timeout(PATIENCE).unwrap()
    }

    /// The head that the server gets for this request.
    fn forwarded(&self, request: &str) -> String {
        let mut client = self.client(request);
        let (mut server, head) = self.arrival();
        server.send(DONE_AND_CLOSE);
        assert!(client.head().contains(" 204 "));
        head
    }
}

const GET: &str = "GET /k HTTP/1.1|host: h||";
const DELETE: &str = "DELETE /k HTTP/1.1|host: h||";
const DONE: &str = "HTTP/1.1 204 No Content||";
const DONE_AND_CLOSE: &str = "HTTP/1.1 204 No Content|connection: close||";

#[test]
fn an_answer_that_stalls_is_ended_and_reported() {
    let rig = Rig::new(&["--upstream-timeout", "2s"]);
    for start in ["content-length: 9||half", "transfer-encoding: chunked||4|half|", "|half"] {
        let mut client = rig.client(GET);
        let (mut server, _) = rig.arrival();
        server.send(&format!("HTTP/1.1 200 OK|{start}"));
        let got = client.read_to("never");
        assert!(got.trim_end_matches('|').ends_with("half"), "it must not look whole: {got}");
    }
    assert!(
        rig.cluster.finding("critical", "requests_failing", "a")["message"]
            .as_str()
            .unwrap()
            .contains("--upstream-timeout")
    );
}

#[test]
fn a_server_that_hangs_or_fails_every_request_is_named_and_a_slow_client_is_not_its_fault() {
    let mut cluster = Cluster::control_only();
    let server =
        nginx(&cluster, 7300, "server { listen LISTEN; location /bad { return 502; } location / { return 204; } }");
    cluster.reach(&Cluster::own_servers(&[server.url()], &[1.0], json!({"key": "path"})));
    cluster.add_proxy(&["--upstream-timeout", "10m"]).start();
    let message = || cluster.finding("critical", "requests_failing", "a")["message"].as_str().unwrap().to_owned();
    server.freeze();
    thread::scope(|scope| {
        scope.spawn(|| cluster.data().get("/k").is(204));
        let said = message();
        server.thaw();
        assert!(said.contains("did not answer"), "{said}");
    });
    cluster.findings_clear();
    until("failures have lasted", || {
        cluster.data().get("/bad").status == 502 && cluster.run(&["status", "--check"]).code == Some(1)
    });
    assert!(message().contains("it answered 502"));

    let rig = Rig::new(&["--upstream-timeout", "3s"]);
    let answer = rig.client("PUT /k HTTP/1.1|host: h|content-length: 9||half").read_to("}");
    assert!(answer.contains(" 504 ") && answer.contains("the client sent nothing"), "{answer}");
    assert!(rig.cluster.findings().is_empty());
}

#[test]
fn a_write_avoids_a_closed_connection_and_is_never_sent_twice() {
    let rig = Rig::new(&[]);
    let mut client = rig.client("");
    for _ in 0..20 {
        client.send(DELETE);
        let (mut server, _) = rig.arrival();
        server.send(DONE);
        drop(server);
        assert!(client.head().contains(" 204 "));
    }
    client.send(DELETE);
    drop(rig.arrival());
    assert!(client.head().contains(" 502 "));
    assert!(rig.forwarded(GET).starts_with("get"), "the write came again");
}

#[test]
fn with_fresh_connections_no_write_goes_on_a_used_one() {
    let rig = Rig::new(&["--fresh-write-connections"]);
    let (mut client, mut still_open) = (rig.client(""), vec![]);
    for request in [GET, DELETE, DELETE] {
        client.send(request);
        let (mut server, _) = rig.arrival();
        server.send(DONE);
        assert!(client.head().contains(" 204 "));
        still_open.push(server);
    }
}

#[test]
fn transfer_codings_keep_their_label_both_ways() {
    let rig = Rig::new(&[]);
    let mut client = rig.client("PUT /k HTTP/1.1|host: h|transfer-encoding: gzip|transfer-encoding: chunked||2|ab|0||");
    let (mut server, head) = rig.arrival();
    assert!(head.contains("|transfer-encoding: gzip, chunked|"), "{head}");
    assert_eq!(server.read_to("0||"), "2|ab|0||");
    let coded = "HTTP/1.1 200 OK|connection: close|transfer-encoding: gzip, chunked||2|cd|0||";
    server.send(coded);
    assert!(client.head().contains("|transfer-encoding: gzip, chunked|"));
    assert_eq!(client.read_to("0||"), "2|cd|0||");

    let mut old_client = rig.client("GET /k HTTP/1.0||");
    rig.arrival().0.send(coded);
    assert!(old_client.head().contains(" 502 "));
}

#[test]
fn interim_answers_are_passed_on_as_they_come() {
    let rig = Rig::new(&[]);
    let mut client = rig.client(GET);
    let (mut server, _) = rig.arrival();
    server.send("HTTP/1.1 103 Early Hints|link: </a>|connection: x-hop|x-hop: 1||");
    assert_eq!(client.head(), "http/1.1 103 early hints|link: </a>|via: 1.1 ringway||");
    server.send(&format!("HTTP/1.1 102 Processing||{DONE_AND_CLOSE}"));
    assert!(client.head().contains(" 102 ") && client.head().contains(" 204 "));

    assert!(client.send("PUT /k HTTP/1.1|host: h|expect: 100-continue|content-length: 1||").head().contains(" 100 "));
    client.send("x");
    let (mut server, _) = rig.arrival();
    server.read_to("x");
    server.send(&format!("HTTP/1.1 100 Continue||{DONE_AND_CLOSE}"));
    assert!(client.head().contains(" 204 "), "100 came twice");

    let mut old_client = rig.client("GET /k HTTP/1.0||");
    rig.arrival().0.send(&format!("HTTP/1.1 103 Early Hints||{DONE_AND_CLOSE}"));
    assert!(old_client.head().contains(" 204 "));
}

#[test]
fn a_request_has_one_host_and_cannot_claim_its_scheme() {
    let rig = Rig::new(&[]);
    for headers in [
        "",
        "host: a|host: b|",
        "host: a|host: a|",
        "host: a, b|",
        "host: a/b|",
        "host: a|transfer-encoding: chunked, chunked|",
    ] {
        assert!(rig.client(&format!("GET /k HTTP/1.1|{headers}|")).head().contains(" 400 "), "{headers}");
    }
    assert!(
        rig.forwarded("GET http://target:1/k HTTP/1.1|host: other||").starts_with("get /k http/1.1|host: target:1|")
    );
    assert!(rig.forwarded("OPTIONS /k HTTP/1.1|host: h|max-forwards: 2||").contains("|max-forwards: 1|"));
    assert!(rig.client("OPTIONS /k HTTP/1.1|host: h|max-forwards: 0||").head().contains(" 200 "));

    let claims = "GET /k HTTP/1.1|host: h|x-forwarded-proto: https|x_forwarded_proto: https|x-forwarded-ssl: on|forwarded: for=x||";
    let head = rig.forwarded(claims);
    assert!(head.contains("|x-forwarded-proto: http|") && !head.contains("https") && !head.contains("-ssl"), "{head}");
    assert!(head.contains("|forwarded: for=x, for=127.") && head.contains(";proto=http|"), "{head}");
    assert!(Rig::new(&["--trust-forwarded-proto"]).forwarded(claims).contains("|x-forwarded-proto: https|"));
}
