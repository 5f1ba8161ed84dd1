//! Processes and networks that are half dead, and what `status` says of them.

use std::{fs, io::Read, thread};

use serde_json::{Value, json};

use crate::support::*;

fn text(finding: &Value, field: &str) -> String {
    finding[field].as_str().unwrap().into()
}

#[test]
fn one_finding_shows_alike_in_status_the_api_and_the_metrics() {
    let mut cluster = Cluster::start(Options { controls: 2, ..Options::default() });
    cluster.findings_clear();
    cluster.shards[1].kill();
    let found = cluster.finding("critical", "pnode_unreachable", "b");
    assert_eq!(found["ring"], "default");
    assert!(text(&found, "message").ends_with("50.0% of keys cannot be read or written"), "{found}");
    let status = cluster.run(&["status", "--check"]).fails_with("pnode b").out;
    assert!(
        [text(&found, "remedy"), "pnode_unreachable of b".into()].iter().all(|words| status.contains(words)),
        "{status}"
    );

    let sample = r#"ringway_finding{code="pnode_unreachable",ring="default",severity="critical",subject="b"}"#;
    let samples = |cluster: &Cluster| cluster.controls.iter().map(|control| control.metric(sample)).sum::<f64>();
    until("the primary's metrics show it", || samples(&cluster) == 1.0);
    until("it is recorded", || cluster.servers[0].count("control", "findings") == 1);
    let since = |control: &Process| control.http.get("/v1/health").json()["findings"][0]["since"].clone();
    assert_eq!(since(&cluster.controls[0]), since(&cluster.controls[1]));
    cluster.shards[1].start();
    cluster.findings_clear();
    until("the metrics drop it", || samples(&cluster) == 0.0);
}

#[test]
fn a_proxy_serves_on_when_nothing_reads_its_log() {
    let mut cluster = Cluster::start(Options { proxies: 0, ..Options::default() });
    let (mut reader, writer) = std::io::pipe().unwrap();
    cluster.add_proxy(&["--access-log"]).spawn_logging_to(writer.into()).wait_ready();
    let proxy = &cluster.proxies[0];
    let long = format!("/{}", "x".repeat(20_000));
    (0..150).for_each(|_| _ = proxy.http.get(&long).is(404));
    assert!(proxy.metric("ringway_log_dropped_lines_total") > 0.0);
    assert!(
        text(&cluster.finding("warning", "task_failing", &proxy.address), "message").contains("lines were dropped")
    );

    let reading = thread::spawn(move || {
        let mut log = String::new();
        reader.read_to_string(&mut log).map(|_| log)
    });
    cluster.findings_clear();
    cluster.proxies[0].stop();
    assert!(reading.join().unwrap().unwrap().contains("the log has dropped"));
}

#[test]
fn a_name_is_followed_to_its_new_address_and_past_a_dead_one() {
    let mut cluster = Cluster::control_only();
    let [dead, old, new] = [2, 3, 4].map(|last| format!("{}{last}", cluster.host.strip_suffix('1').unwrap()));
    let _servers = [(&old, "old"), (&new, "new")]
        .map(|(host, name)| StandIn::new(&format!("{host}:7300"), move |_| (200, name.into())));
    let _silent = std::net::TcpListener::bind(format!("{dead}:7300")).unwrap();
    let hosts = cluster.file("hosts", format!("{old} pnode.test\n"));
    cluster.controls[0].resolve_by(&hosts).restart_with(&[]);
    cluster.reach(&Cluster::own_servers(&["http://pnode.test:7300".into()], &[1.0], json!({"key": "path"})));
    cluster.add_proxy(&["--upstream-timeout", "2s", "--threads", "1"]).resolve_by(&hosts).start();
    assert_eq!(cluster.data().get("/k").text(), "old");

    // These requests keep the old connection alive.
    let answers_from =
        |name: &str| eventually("the name is followed", || cluster.data().get("/k"), |reply| reply.text() == name);
    rewrite(&hosts, &format!("{new} pnode.test\n"));
    answers_from("new");
    rewrite(&hosts, &format!("{dead} pnode.test\n{old} pnode.test\n"));
    answers_from("old");
    (0..5).for_each(|_| _ = cluster.data().get("/k").is(200));
}

/// nss_wrapper goes by the file's time, in whole seconds.
fn rewrite(hosts: &str, text: &str) {
    let later = fs::metadata(hosts).unwrap().modified().unwrap() + std::time::Duration::from_secs(5);
    let draft = format!("{hosts}.new");
    fs::write(&draft, text).unwrap();
    fs::File::open(&draft).unwrap().set_modified(later).unwrap();
    fs::rename(draft, hosts).unwrap();
}

#[test]
fn the_names_of_shards_and_databases_are_followed_too() {
    let mut cluster = Cluster::start(Options { shards: 1, weights: &[], ..Options::default() });
    let [old, new] = [2, 3].map(|last| format!("{}{last}", cluster.host.strip_suffix('1').unwrap()));
    let relays = |host: &str| {
        let targets = [&cluster.shards[0].address, &cluster.servers[0].process.address];
        [0, 1].map(|at| Relay::new(&format!("{host}:{}", 7300 + at), targets[at]))
    };
    let (old_relays, new_relays) = (relays(&old), relays(&new));
    let hosts = cluster.file("hosts", format!("{old} moving.test\n"));
    cluster.shards[0].arguments[2] = "postgres://postgres@moving.test:7301/a".into();
    cluster.shards[0].resolve_by(&hosts).restart_with(&["--insecure"]);
    cluster.controls[0].resolve_by(&hosts).restart_with(&[]);
    cluster.reach(&json!({"vnodes": 2, "pnodes": [{"name": "a", "url": "http://moving.test:7300"}]}));
    cluster.add_proxy(&[]).resolve_by(&hosts).start();
    let write = || assert!(matches!(cluster.data().put("/t/buckets/v/objects/k", "1").status, 200 | 201));
    write();

    rewrite(&hosts, &format!("{new} moving.test\n"));
    until("all connections have moved", || {
        write();
        old_relays.iter().all(|relay| relay.connections() == 0)
            && new_relays.iter().all(|relay| relay.connections() > 0)
    });
}

#[test]
fn a_ring_that_has_had_a_proxy_needs_one() {
    let mut cluster = Cluster::start(Options { proxies: 0, ..Options::default() });
    assert_eq!(cluster.findings(), [] as [Value; 0]);
    cluster.add_proxy(&[]).start();
    cluster.proxies[0].stop();
    assert_eq!(cluster.finding("critical", "no_proxy", "default")["unreadable_share"], 1.0);
    cluster.proxies[0].start();
    cluster.findings_clear();
}

#[test]
fn shards_that_swap_addresses_are_mended_as_the_remedy_says() {
    let mut cluster = Cluster::start(Options::default());
    let paths = [0, 1].map(|vnode| cluster.paths_in::<1>(vnode)[0].clone());
    paths.iter().for_each(|path| _ = cluster.data().put(path, "1").is(201));
    cluster.shards.iter_mut().for_each(Process::kill);
    let [a, b] = &mut cluster.shards[..] else { unreachable!() };
    std::mem::swap(&mut a.arguments[2], &mut b.arguments[2]);
    cluster.shards.iter_mut().for_each(Process::start);

    let remedy = text(&cluster.finding("critical", "wrong_address", "a"), "remedy");
    assert!(remedy.contains(&format!("a's is at {}", cluster.shards[1].url())), "{remedy}");
    assert!(!cluster.run(&["status"]).ok().contains("recover"));
    cluster.shards.swap(0, 1);
    cluster.run(&["apply", "--yes", &cluster.file("swapped.json", cluster.topology(&[1.0, 1.0]).to_string())]).ok();
    paths.iter().for_each(|path| _ = cluster.data().get(path).is(200));
    cluster.findings_clear();
}

#[test]
fn a_proxy_reports_a_pnode_that_only_it_cannot_reach() {
    let mut cluster = Cluster::start(Options { weights: &[], ..Options::default() });
    let dead = cluster.host.strip_suffix('1').unwrap().to_owned() + "2";
    let [good, bad] =
        [("good", &cluster.host), ("bad", &dead)].map(|(file, host)| cluster.file(file, format!("{host} b.test\n")));
    cluster.controls[0].resolve_by(&good).restart_with(&[]);
    cluster.shards[1].restart_with(&["--insecure"]);
    let mut topology = cluster.topology_with(&[1.0, 1.0], json!({"vnodes": 2}));
    topology["pnodes"][1]["url"] = "http://b.test:7101".into();
    cluster.reach(&topology);
    [&bad, &good].iter().for_each(|hosts| cluster.add_proxy(&["--hold-timeout", "0s"]).resolve_by(hosts).start());

    let [path] = cluster.paths_in(1);
    assert!(cluster.data().get(&path).fails(503, "pnode_unavailable").contains("cannot connect to http://b.test:7101"));
    let proxy = &cluster.proxies[0].address;
    assert!(text(&cluster.finding("critical", "requests_failing", "b"), "message").contains(proxy));
    assert!(text(&cluster.finding("critical", "proxy_cut_off", proxy), "message").contains("pnode b"));
    rewrite(&bad, &fs::read_to_string(good).unwrap());
    cluster.findings_clear();
}

#[test]
fn a_second_address_that_is_down_and_restricted_vnodes_are_warnings() {
    let cluster = Cluster::start(Options::default());
    let second = cluster.outsider("shard", 7300, &cluster.servers[0].url("b"));
    cluster.run(&["pnode", "set-url", "b", &cluster.shards[1].url(), &second.url()]).ok();
    drop(second);
    cluster.finish(json!({"kind": "set_state", "vnodes": [0], "state": "read_only"}));
    cluster.finding("warning", "address_down", "b");
    assert!(
        text(&cluster.finding("warning", "vnodes_restricted", "default"), "message")
            .ends_with("50.0% of keys cannot be written")
    );
    assert!(!cluster.run(&["status", "--check"]).ok().contains("all is well"));
}

#[test]
fn a_move_that_copies_nothing_is_trouble_and_shows_no_eta() {
    let cluster = Cluster::start(Options { weights: &[1.0, 0.0], ..Options::default() });
    cluster.load(600);
    let copying = cluster.arm("b", "compare");
    let id = cluster.begin(&cluster.topology(&[1.0, 1.0]), "max_rows_per_second=0");
    assert!(
        text(&cluster.finding("critical", "operation_stalled", &id.to_string()), "message").contains("no progress")
    );
    let progress = cluster.operation(id)["progress"].clone();
    assert!(
        progress["rows_copied"] != 0 && progress["rows_per_second"] == 0 && progress["eta_seconds"].is_null(),
        "{progress}"
    );
    drop(copying);
    cluster.wait(id, "done");
    cluster.findings_clear();
}

#[test]
fn a_move_that_keeps_rolling_back_is_trouble_and_backs_off() {
    let cluster = Cluster::control_only();
    let broken = std::path::PathBuf::from(cluster.file("broken", ""));
    let is_broken = broken.clone();
    let server = StandIn::new(&cluster.address(7101), move |asked| {
        if asked.text().contains(r#""copy""#) && is_broken.exists() {
            (500, "no room".into())
        } else {
            (200, String::new())
        }
    });
    let other = StandIn::new(&cluster.address(7102), |_| (200, String::new()));
    let settings = json!({"vnodes": 2, "webhook": server.url()});
    let topology = |weights: &[f64]| Cluster::own_servers(&[server.url(), other.url()], weights, settings.clone());
    cluster.reach(&topology(&[1.0, 0.0]));
    let id = cluster.begin(&topology(&[1.0, 1.0]), "");
    cluster.wait_detail(id, "backing off for 4s after 3 rollbacks in a row, the last because the webhook's copy");
    assert!(text(&cluster.finding("critical", "move_rolling_back", &id.to_string()), "message").contains("no room"));
    assert!(cluster.operation(id)["progress"]["eta_seconds"].is_null());
    std::fs::remove_file(broken).unwrap();
    cluster.resume(id);
    cluster.findings_clear();
}
