//! `http` rings, in front of servers that are not ours.

use std::{
    fs,
    io::{self, BufRead, BufReader, Read, Write},
    net::TcpStream,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use serde_json::{Value, json};

use crate::support::*;

fn webdav(cluster: &Cluster, port: usize) -> Process {
    nginx(
        cluster,
        port,
        "server { listen LISTEN; root files; dav_methods PUT DELETE; create_full_put_path on; client_max_body_size 0; \
         }",
    )
}

fn files(dir: &Path) -> Vec<PathBuf> {
    fs::read_dir(dir)
        .into_iter()
        .flatten()
        .flatten()
        .flat_map(|entry| if entry.path().is_dir() { files(&entry.path()) } else { vec![entry.path()] })
        .collect()
}

/// Moves files between nginx servers over WebDAV, and notes each call.
fn file_mover(cluster: &Cluster) -> (StandIn, Arc<Mutex<Vec<String>>>) {
    let (dir, calls) = (cluster.dir().to_owned(), Arc::<Mutex<Vec<String>>>::default());
    let noted = Arc::clone(&calls);
    let answer = move |asked: &mut Asked| {
        let call: Value = serde_json::from_str(&asked.text()).unwrap();
        let (action, [from, to]) = (
            call["action"].as_str().unwrap(),
            ["from", "to"].map(|side| Http::new(call[side]["url"].as_str().unwrap())),
        );
        let held_by = |server: &Http| {
            let root = dir.join(format!("nginx-{}/files", server.base.rsplit(':').next().unwrap()));
            let paths =
                files(&root).into_iter().map(move |file| format!("/{}", file.strip_prefix(&root).unwrap().display()));
            let point = |path: &String| {
                format!(
                    "{:016x}",
                    xxhash_rust::xxh3::xxh3_64(
                        path[1..].replacen("/buckets/", "\0", 1).replacen("/objects/", "\0", 1).as_bytes()
                    )
                )
            };
            paths
                .filter(|path| {
                    (call["range"]["start"].as_str().unwrap()..=call["range"]["end"].as_str().unwrap())
                        .contains(&&*point(path))
                })
                .collect::<Vec<_>>()
        };
        let first_time = {
            let (mut calls, entry) =
                (noted.lock().unwrap(), format!("{action} {} {}", call["vnode"], call["ring_version"]));
            (!calls.contains(&entry)).then(|| calls.push(entry)).is_some()
        };
        match action {
            "prepare" if first_time => return (202, String::new()),
            "copy" => held_by(&from).iter().for_each(|path| _ = to.put(path, from.get(path).body)),
            "verify"
                if held_by(&from).iter().chain(&held_by(&to)).any(|path| from.get(path).body != to.get(path).body) =>
            {
                return (409, String::new());
            }
            "abort" => held_by(&to).iter().for_each(|path| _ = to.delete(path)),
            "purge" => held_by(&from).iter().for_each(|path| _ = from.delete(path)),
            _ => {}
        }
        (200, String::new())
    };
    (StandIn::new(&cluster.address(7400), answer), calls)
}

fn count(calls: &Mutex<Vec<String>>, action: &str) -> usize {
    calls.lock().unwrap().iter().filter(|call| call.starts_with(action)).count()
}

#[test]
fn files_move_between_nginx_servers_under_traffic_and_none_is_lost() {
    let mut cluster = Cluster::control_only();
    let (servers, (webhook, calls)) = ([7101, 7102, 7103].map(|port| webdav(&cluster, port)), file_mover(&cluster));
    let topology = |weights: &[f64]| {
        Cluster::own_servers(
            &servers.each_ref().map(Process::url),
            weights,
            json!({"vnodes": 12, "webhook": webhook.url()}),
        )
    };
    cluster.reach(&topology(&[1.0, 1.0]));
    (0..2).for_each(|_| cluster.add_proxy(&[]).start());
    let traffic = Traffic::through(&[cluster.proxies[0].http.clone(), cluster.proxies[1].http.clone()], 4, false);
    for weights in [[1.0, 1.0, 1.0], [0.0, 1.0, 3.0], [1.0, 0.0, 0.0]] {
        (0..3).for_each(|_| traffic.flow());
        cluster.reach(&topology(&weights));
    }
    let report = traffic.stop().flawless();
    assert_eq!(
        [7101, 7102, 7103].map(|port| files(&cluster.dir().join(format!("nginx-{port}/files"))).len()),
        [report.live.len(), 0, 0]
    );
    assert_eq!(count(&calls, "purge"), 4 + 5 + 12);
    cluster.run(&["verify"]).ok();
}

#[test]
fn a_slow_write_delays_the_copy_and_an_unreachable_proxy_holds_the_barrier_until_evicted() {
    let mut cluster = Cluster::control_only();
    let (servers, (webhook, calls)) = ([7101, 7102].map(|port| webdav(&cluster, port)), file_mover(&cluster));
    let topology = |weights: &[f64]| {
        Cluster::own_servers(
            &servers.each_ref().map(Process::url),
            weights,
            json!({"vnodes": 2, "webhook": webhook.url(), "read_only_budget": "1h"}),
        )
    };
    cluster.reach(&topology(&[1.0, 1.0]));
    (0..2).for_each(|_| cluster.add_proxy(&[]).start());

    let ([path], copied) = (cluster.paths_in(1), cluster.arm("control", "copying.after"));
    let id = cluster.begin(&topology(&[1.0, 0.0]), "");
    copied.wait();
    let mut slow = TcpStream::connect(&cluster.proxies[0].address).unwrap();
    write!(
        slow,
        "PUT {path} HTTP/1.1\r\nhost: h\r\ntransfer-encoding: chunked\r\n\r\n20000\r\n{}\r\n",
        "s".repeat(0x20000)
    )
    .unwrap();
    until("the write has reached its server", || !files(&cluster.dir().join("nginx-7102/client_body")).is_empty());
    drop(copied);
    cluster.wait_detail(id, "it has a request out under version");
    assert_eq!((count(&calls, "copy"), cluster.vnodes("state")), (0, vec![json!("writable"), json!("read_only")]));
    slow.write_all(b"2\r\nly\r\n0\r\n\r\n").unwrap();
    assert!(BufReader::new(slow).lines().next().unwrap().unwrap().contains("201"));
    cluster.wait(id, "done");
    let read = cluster.data().get(&path);
    assert_eq!(
        (read.text().trim_start_matches('s'), read.body.len(), &*read.header("ringway-pnode").unwrap()),
        ("ly", 0x20002, "a")
    );

    cluster.proxies[1].kill();
    let id = cluster.begin(&topology(&[1.0, 1.0]), "");
    cluster.wait_detail(id, &format!("ringway proxies evict {}", cluster.proxies[1].address));
    assert_eq!(count(&calls, "copy"), 1);
    cluster.run(&["proxies", "evict", &cluster.proxies[1].address]).ok();
    cluster.wait(id, "done");
}

#[test]
fn a_gibibyte_passes_each_way_with_the_proxys_memory_flat() {
    let mut cluster = Cluster::control_only();
    let server = webdav(&cluster, 7101);
    cluster.reach(&Cluster::own_servers(&[server.url()], &[1.0], json!({"key": "path"})));
    cluster.add_proxy(&[]).start();
    cluster.data().put("/small", "1").is(201);
    let (before, size) = (cluster.proxies[0].memory("VmHWM"), 1 << 30);

    let mut stream = BufReader::with_capacity(1 << 20, TcpStream::connect(&cluster.proxies[0].address).unwrap());
    let head = |stream: &mut BufReader<TcpStream>| {
        stream.lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect::<Vec<_>>()
    };
    write!(stream.get_mut(), "PUT /large HTTP/1.1\r\nhost: h\r\ncontent-length: {size}\r\n\r\n").unwrap();
    (0..1024).for_each(|piece| stream.get_mut().write_all(&vec![piece as u8; 1 << 20]).unwrap());
    assert!(head(&mut stream)[0].contains("201"));
    stream.get_mut().write_all(b"GET /large HTTP/1.1\r\nhost: h\r\n\r\n").unwrap();
    assert!(head(&mut stream).contains(&format!("content-length: {size}")));
    let mut buffer = vec![0; 1 << 20];
    (0..1024).for_each(|piece| assert!(stream.read_exact(&mut buffer).is_ok() && buffer == vec![piece as u8; 1 << 20]));
    assert!(
        cluster.proxies[0].memory("VmHWM") < before + 32 * 1024,
        "from {before} to {} KiB",
        cluster.proxies[0].memory("VmHWM")
    );
}

#[test]
fn requests_pass_untouched_but_for_hop_headers_and_our_token_and_each_key_rule_works() {
    let mut cluster = Cluster::control_only();
    let echo = StandIn::new(&cluster.address(7101), |asked| {
        (
            207,
            json!([asked.method, asked.target, asked.headers, io::read_to_string(&mut asked.body).unwrap()])
                .to_string(),
        )
    });
    let urls = json!([format!("http://{}", cluster.address(7102)), echo.url()]);
    let first_url = StandIn::new(&cluster.address(7102), |_| (500, String::new()));
    let rules = [
        (json!({"key": "header:X-Key", "hash": "sha1"}), "/any", "from the header"),
        (json!({"key": "path", "hash": "md5"}), "/a/../%41//b", "/a/../A//b"),
        (json!({"key": "parent"}), "/dir/sub/file", "/dir/sub"),
        (
            json!({"key": "{account}:{bucket}:{md5(name)}", "bucket_key": "{account}:{bucket}", "hash": "sha256"}),
            "/u/buckets/b/objects/a",
            "u:b:0cc175b9c0f1b6a831c399e269772661",
        ),
        (json!({"key": "{account}:{bucket}:{md5(name)}", "bucket_key": "{account}:{bucket}"}), "/u/buckets/b", "u:b"),
    ];
    for (number, (mut topology, ..)) in rules.clone().into_iter().enumerate() {
        (topology["backend"], topology["vnodes"], topology["pnodes"]) =
            (json!("http"), json!(5000), json!([{"name": "a", "url": urls}]));
        cluster.put_topology(&format!("r{number}"), &topology, "").is(202);
        topology["key"] = "manta_parent".into();
        assert!(
            cluster
                .put_topology(&format!("r{number}"), &topology, "")
                .fails(422, "invalid_topology")
                .contains("key cannot change")
        );
        cluster.add_proxy(&["--ring", &format!("r{number}"), "--token", "full", "--data-token", "secret"]).start();
    }
    drop(first_url);
    until("the first URL is down", || TcpStream::connect(cluster.address(7102)).is_err());

    for (number, (_, path, key)) in rules.into_iter().enumerate() {
        let client = cluster.proxies[number]
            .http
            .bearing("secret")
            .with("x-key", "from the header")
            .with("connection", "x-private")
            .with("x-private", "1")
            .with("via", "1.0 cdn");
        let reply =
            client.with("traceparent", "00-ab-cd-01").send("PROPPATCH", &format!("{path}?q=%2e"), "body").is(207);
        let (seen, place) =
            (reply.json(), cluster.api().get(&format!("/v1/rings/r{number}/lookup?key={}", encode(key))).json());
        assert_eq!(
            json!([
                seen[0],
                seen[1],
                seen[3],
                reply.header("ringway-vnode"),
                reply.header("via"),
                reply.header("x-hop")
            ]),
            json!(["PROPPATCH", format!("{path}?q=%2e"), "body", place["vnode"].to_string(), "1.1 ringway", null])
        );
        let headers = seen[2].to_string();
        assert!(
            ["via: 1.0 cdn, 1.1 ringway", "x-forwarded-for: 127.", "traceparent: 00-ab-cd-01"]
                .iter()
                .all(|line| headers.contains(line)),
            "{headers}"
        );
        assert!(
            !headers.contains("private") && !headers.contains("secret") && !headers.contains("authorization"),
            "{headers}"
        );
    }
    assert!(
        cluster.proxies[0].http.bearing("secret").get("/any").fails(400, "invalid_key").contains("one x-key header")
    );
    assert!(
        cluster.proxies[3]
            .http
            .bearing("secret")
            .get("/any")
            .fails(400, "invalid_key")
            .contains("/ACCOUNT/buckets/BUCKET")
    );
}

#[test]
fn with_no_webhook_a_wave_waits_for_the_operator_and_a_lost_control_is_rebuilt_from_a_proxy() {
    let mut cluster = Cluster::control_only();
    let servers = [7101, 7102].map(|port| StandIn::new(&cluster.address(port), |_| (200, String::new())));
    let topology =
        |weights: &[f64], more: Value| Cluster::own_servers(&servers.each_ref().map(StandIn::url), weights, more);
    cluster.reach(&topology(&[1.0, 1.0], json!({"vnodes": 4})));
    cluster.add_proxy(&["--hold-timeout", "100ms"]).start();
    let id = cluster.begin(&topology(&[1.0, 0.0], json!({})), "max_parallel_moves=1&pause_at=writable");
    cluster.wait(id, "paused");
    assert_eq!(
        cluster.api().send("PATCH", &format!("/v1/operations/{id}"), r#"{"pause_at": null}"#).json()["state"],
        "paused"
    );
    for vnode in [2, 3] {
        let [path] = cluster.paths_in(vnode);
        assert!(cluster.wait(id, "paused")["detail"].as_str().unwrap().contains("copy their data, then resume"));
        assert_eq!(
            ["GET", "OPTIONS", "POST"].map(|method| cluster.data().send(method, &path, "").status),
            [200, 200, 503]
        );
        cluster.order(id, "resume");
    }
    cluster.wait(id, "done");

    let failing = StandIn::new(&cluster.address(7400), |asked| {
        (if asked.text().contains("\"verify\"") { 409 } else { 200 }, String::new())
    });
    let id = cluster.begin(&topology(&[1.0, 1.0], json!({"webhook": failing.url()})), "");
    assert_eq!(
        (&cluster.wait(id, "held")["held"]["code"], cluster.vnodes("state")),
        (&json!("comparison_failed"), vec![json!("writable"); 4])
    );

    cluster.servers[0].replace("control", None);
    eventually("status shows it", || cluster.run(&["status"]), |ran| ran.out.contains("that control does not have"));
    cluster.feed(&["ring", "recover", "-"], topology(&[1.0, 0.0], json!({})).to_string()).ok();
    assert_eq!(
        (cluster.vnodes("pnode"), &cluster.data().get("/status").json()["ring_version"]),
        (vec![json!("a"); 4], &cluster.ring()["version"])
    );
}

#[test]
fn the_example_mover_moves_rows_between_two_databases_under_traffic() {
    let mut cluster = Cluster::control_only();
    let databases = ["a", "b"].map(|name| format!("{name}={}", cluster.create_database(name)));
    let servers = [("a", 7101), ("b", 7102)].map(|(name, port)| {
        cluster.sql(name, "CREATE TABLE objects (key text PRIMARY KEY, value text)");
        let db = Mutex::new(cluster.servers[0].client(name));
        StandIn::new(&cluster.address(port), move |asked| {
            let (body, mut db) = (asked.text(), db.lock().unwrap());
            let sql = match &*asked.method {
                "PUT" => {
                    "INSERT INTO objects VALUES ($1, $2) ON CONFLICT (key) DO UPDATE SET value = $2 RETURNING 200 + \
                     (xmax = 0)::int, ''"
                }
                "DELETE" => "DELETE FROM objects WHERE key = $1 RETURNING 200, $2::text",
                _ => "SELECT 200, value || $2 FROM objects WHERE key = $1",
            };
            db.query_opt(sql, &[&asked.target, &body])
                .unwrap()
                .map_or((404, String::new()), |row| (row.get::<_, i32>(0) as u16, row.get(1)))
        })
    });
    let mut mover = Process::new(cluster.dir(), "mover", &cluster.address(7400), || tethered(example("mover"), "KILL"));
    mover.arguments = [&[mover.address.clone(), "objects".into()][..], &databases].concat();
    mover.spawn().wait_listening();

    let topology = |weights: &[f64]| {
        Cluster::own_servers(
            &servers.each_ref().map(StandIn::url),
            weights,
            json!({"vnodes": 4, "key": "path", "hash": "sha256", "webhook": mover.url()}),
        )
    };
    cluster.reach(&topology(&[1.0]));
    cluster.add_proxy(&[]).start();
    let traffic = Traffic::through(std::slice::from_ref(cluster.data()), 3, false);
    for weights in [[1.0, 1.0], [1.0, 0.0], [0.0, 1.0]] {
        traffic.flow();
        cluster.reach(&topology(&weights));
    }
    let live = traffic.stop().flawless().live.len();
    assert_eq!((cluster.rows_on("a"), cluster.rows_on("b")), (0, live as i64));
}
