//! The web console, in headless Chromium. `SCREENSHOTS=DIR` keeps pictures of it.

use base64::Engine;
use serde_json::{Value, json};

use crate::support::*;

const ENTER: &str = "\u{e007}";
const TAB: &str = "\u{e004}";

struct Browser {
    session: Http,
    _driver: Process,
}

impl Browser {
    fn open(cluster: &Cluster, url: &str) -> Self {
        let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let mut driver = Process::new(cluster.dir(), "chromedriver", &address.to_string(), || {
            tethered(program("chromedriver"), "TERM")
        });
        driver.arguments = vec![format!("--port={}", address.port())];
        driver.spawn().wait_listening();
        let profile = format!("--user-data-dir={}", cluster.dir().join("browser").display());
        let mut flags = vec![
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--no-first-run",
            "--no-proxy-server",
            "--window-size=1440,1130",
            &profile,
        ];
        flags.extend([
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.*",
        ]);
        flags.extend(nix::unistd::Uid::effective().is_root().then_some("--no-sandbox"));
        let wanted = json!({"capabilities": {"alwaysMatch": {
            "goog:chromeOptions": {"args": flags}, "goog:loggingPrefs": {"browser": "SEVERE"}
        }}});
        let id = driver.http.post("/session", wanted).is(200).json()["value"]["sessionId"].clone();
        let browser =
            Self { session: Http::new(&format!("{}/session/{}", driver.url(), id.as_str().unwrap())), _driver: driver };
        browser.session.post("/url", json!({"url": url})).is(200);
        browser
    }

    fn run(&self, script: &str, arguments: Value) -> Value {
        self.session.post("/execute/sync", json!({"script": script, "args": arguments})).is(200).json()["value"].clone()
    }

    #[track_caller]
    fn shows(&self, id: &str, words: &str) {
        eventually(
            &format!("#{id} shows {words:?}"),
            || self.run("return document.getElementById(arguments[0]).innerText", json!([id])),
            |text| text.as_str().unwrap().contains(words),
        );
    }

    /// Puts the focus somewhere, and from there uses only the keyboard.
    fn keys(&self, selector: &str, keys: &str) {
        self.run("document.querySelector(arguments[0])?.focus()", json!([selector]));
        let presses: Vec<_> =
            keys.chars().flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({"type": kind, "value": key}))).collect();
        self.session
            .post("/actions", json!({"actions": [{"type": "key", "id": "keyboard", "actions": presses}]}))
            .is(200);
    }

    fn photograph(&self, name: &str) {
        if let Some(dir) = std::env::var_os("SCREENSHOTS") {
            self.run("scrollTo(0, 0)", json!([]));
            let png = base64::prelude::BASE64_STANDARD
                .decode(self.session.get("/screenshot").json()["value"].as_str().unwrap())
                .unwrap();
            std::fs::write(std::path::Path::new(&dir).join(name), png).unwrap();
        }
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        self.session.delete("");
    }
}

#[test]
fn an_operator_plans_applies_pauses_resumes_and_cancels_by_keyboard() {
    let cluster =
        Cluster::start(Options { shards: 4, weights: &[1.0; 3], vnodes: 64, proxies: 2, ..Options::default() });
    cluster.load(20_000);
    let browser = Browser::open(&cluster, &cluster.api().base);
    browser.shows("trouble", "All is well");
    browser.shows("pnodes", "34.4%");
    browser.shows("proxies", "current");
    browser.shows("managers", "primary");
    browser.keys("[name=account]", &format!("alice{TAB}photos{TAB}a/beach.jpg{ENTER}"));
    browser.shows("lookup-result", "vnode 13, writable on pnode a");

    let edit = |topology: String, reason: &str| {
        browser.run(
            "document.getElementById('topology-text').value = arguments[0]; document.getElementById('reason').value = \
             ''",
            json!([topology]),
        );
        browser.keys("#reason", &format!("{reason}{ENTER}"));
    };
    edit(r#"{"<b>pnodes</b>": []}"#.into(), "");
    browser.shows("plan-result", "unknown field \"<b>pnodes</b>\"");
    edit(format!("{:#}", cluster.topology(&[1.0; 4])), "add shard d");
    browser.shows("plan-result", "16 vnodes move");
    let stalled = cluster.arm("control", "moving.before");
    browser.keys("#plan", &format!("{TAB}{ENTER}"));
    stalled.wait();
    browser.shows("states", "4 moving");
    browser.shows("picture", "64");
    browser.shows("operations", "moving: 4 vnodes");
    browser.photograph("console.png");

    browser.keys("#operations button", ENTER);
    browser.shows("operations", "paused");
    drop(stalled);
    browser.keys("#nothing", ENTER);
    browser.shows("operations", "16 of 16 vnodes");
    browser.shows("pnodes", "25.0%");

    let markup = "<img src=x onerror=alert(1)>";
    let id = cluster.begin(&cluster.topology(&[1.0; 3]), &format!("pause_at=read_only&reason={}", encode(markup)));
    browser.shows("trouble", "paused with vnodes read-only");
    browser.shows("operations", markup);
    let background = || browser.run("return getComputedStyle(document.body).backgroundColor", json!([]));
    let light = background();
    browser.keys("#theme", ENTER);
    assert_ne!(background(), light);
    browser.photograph("console-dark.png");
    browser.keys("#operations button + button", ENTER);
    browser.shows("events", "operation_cancelled");
    assert_eq!(
        (&cluster.operation(id)["state"], browser.run("return document.querySelectorAll('img, b').length", json!([]))),
        (&json!("cancelled"), json!(0))
    );
    let log = browser.session.post("/se/log", json!({"type": "browser"})).is(200).json();
    assert!(
        log["value"].as_array().unwrap().iter().all(|entry| entry["message"].as_str().unwrap().contains("422")),
        "{log}"
    );
}

#[test]
fn it_takes_the_token_as_a_password_and_stays_small_at_a_million_vnodes() {
    let mut cluster = Cluster::control_only();
    let servers = [7101, 7102].map(|port| StandIn::new(&cluster.address(port), |_| (200, String::new())));
    cluster.reach(&Cluster::own_servers(
        &servers.each_ref().map(StandIn::url),
        &[1.0, 3.0],
        json!({"vnodes": 1 << 20}),
    ));
    cluster.controls[0].restart_with(&["--token", "full", "--read-token", "read"]);
    assert!(cluster.api().get("/").is(401).header("www-authenticate").unwrap().starts_with("Basic"));
    let browser = Browser::open(&cluster, &format!("http://anyone:read@{}/", cluster.controls[0].address));
    browser.shows("picture", "1,048,576");
    browser.shows("pnodes", "786,432");
    assert!(browser.run("return document.querySelectorAll('*').length", json!([])).as_u64().unwrap() < 500);
}

#[test]
fn a_plan_that_the_ring_has_outrun_gets_a_refusal_and_a_fresh_plan() {
    let cluster = Cluster::start(Options { vnodes: 4, ..Options::default() });
    let id = cluster.stop_at(&[3.0, 1.0], "copying");
    let browser = Browser::open(&cluster, &cluster.api().base);
    until("the topology is loaded", || {
        browser.run("return document.getElementById('topology-text').value", json!([])) != ""
    });
    browser.keys("#reason", ENTER);
    browser.shows("plan-result", "1 vnodes move");

    cluster.resume(id);
    cluster.reach(&cluster.topology(&[0.0, 1.0]));
    browser.keys("#apply", ENTER);
    browser.shows("plan-result", "nothing was applied");
    browser.shows("plan-result", "3 vnodes move");
    assert_eq!(cluster.vnodes("pnode"), ["b"; 4]);
    browser.keys("#apply", ENTER);
    browser.shows("plan-result", "has started");
}
