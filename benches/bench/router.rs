//! The proxy on an `http` ring. It and its peers get one core, and the load and the servers the other.

use std::time::Duration;

use serde_json::json;

use crate::{measure::*, support::*};

fn pin(process: &Process, core: u8) {
    shell(&format!("taskset -apc {core} {}", process.pid()));
}

pub fn run() {
    let mut cluster = Cluster::control_only();
    let [a, b] = [7101, 7102].map(|port| cluster.address(port));
    let servers = nginx(
        &cluster,
        7101,
        &format!(
            r#"server {{ listen LISTEN; listen {b}; keepalive_requests 100000000; return 200 '{{"size": 1234}}'; }}"#
        ),
    );
    cluster.reach(&Cluster::own_servers(&[&a, &b].map(|address| format!("http://{address}")), &[1.0, 1.0], json!({})));
    cluster.add_proxy(&["--threads", "1"]).start();
    let nginx =
        nginx(&cluster, 7301, &include_str!("../peers/nginx.conf").replace("SERVER_A", &a).replace("SERVER_B", &b));
    let settings = [("LISTEN", cluster.address(7302)), ("SERVER_A", a), ("SERVER_B", b)];
    let mut haproxy = Process::new(cluster.dir(), "haproxy", &cluster.address(7302), move || {
        let mut command = tethered(program("haproxy"), "KILL");
        command
            .args(["-db", "-f", concat!(env!("CARGO_MANIFEST_DIR"), "/benches/peers/haproxy.cfg")])
            .envs(settings.clone());
        command
    });
    haproxy.spawn().wait_listening();

    let proxies = [&cluster.proxies[0], &nginx, &haproxy];
    pin(&servers, 0);
    proxies.iter().for_each(|proxy| pin(proxy, 1));
    let [ours, our_p99, by_nginx, nginx_p99, by_haproxy, haproxy_p99] = rounds(7, || {
        let measured = proxies.map(|proxy| {
            let (before, load) = (cpu_seconds(proxy), wrk(&cluster, "taskset -c 0", &proxy.url(), "GET", 100_000));
            [load.requests / (cpu_seconds(proxy) - before), load.p99_ms]
        });
        measured.as_flattened().try_into().unwrap()
    });
    ratio("requests per CPU-second, to nginx", &ours, &by_nginx);
    ratio("requests per CPU-second, to HAProxy", &ours, &by_haproxy);
    ratio("p99 in ms, to nginx", &our_p99, &nginx_p99);
    ratio("p99 in ms, to HAProxy", &our_p99, &haproxy_p99);
}

pub fn slow_keys() {
    let mut cluster = Cluster::control_only();
    let server = StandIn::new(&cluster.address(7101), |asked| {
        std::thread::sleep(Duration::from_millis(if asked.target.ends_with("slow") { 500 } else { 0 }));
        (200, String::new())
    });
    cluster.reach(&Cluster::own_servers(&[server.url()], &[1.0], json!({})));
    cluster.add_proxy(&["--threads", "1"]).start();
    let p95 = |slow_in_100| {
        let request =
            |proxy: &Http| proxy.get(&(object(1) + if fastrand::u8(..100) < slow_in_100 { "slow" } else { "" }));
        quantile(&latencies(cluster.data(), 16, request, || std::thread::sleep(Duration::from_secs(2))), 0.95)
    };
    let [with, without] = rounds(3, || [p95(1), p95(0)]);
    ratio("p95 in ms when 1% of keys take 500 ms, to none", &with, &without);
}
