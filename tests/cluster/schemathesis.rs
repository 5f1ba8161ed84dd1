//! Generated requests against `api/openapi.json`. Control calls the URLs that it is given, so the
//! schema is narrowed to this cluster's own, and a route that takes one gets only requests that fit.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::*;

const CHECKS: &str = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance";
const CONFIG: &str = r#"
[parameters]
"path.ring" = "default"
[checks.not_a_server_error]
expected-statuses = ["2xx", "3xx", "4xx", "503"]
"#;

fn narrowed_schema(cluster: &Cluster) -> Value {
    let mut api: Value = serde_json::from_str(include_str!("../../api/openapi.json")).unwrap();
    let urls = json!({"enum": cluster.shards.iter().map(Process::url).collect::<Vec<_>>()});
    let schemas = &mut api["components"]["schemas"];
    schemas["Urls"] = json!({"anyOf": [urls, {"type": "array", "items": urls}]});
    schemas["Registration"]["properties"]["url"] = urls;
    schemas["Topology"]["properties"]["webhook"] = json!({"type": "null"});
    schemas["Topology"]["properties"]["vnodes"]["maximum"] = 64.into();
    api
}

/// Runs the operations that `chosen` picks by their method and description.
fn run(cluster: &Cluster, process: &Process, [mode, phases]: [&str; 2], chosen: impl Fn(&str, &Value) -> bool) {
    let mut api = narrowed_schema(cluster);
    for path in api["paths"].as_object_mut().unwrap().values_mut() {
        path.as_object_mut().unwrap().retain(|method, operation| method == "parameters" || chosen(method, operation));
    }
    let (config, schema) = (cluster.file("schemathesis.toml", CONFIG), cluster.file("openapi.json", api.to_string()));
    let status = Command::new(std::env::var_os("SCHEMATHESIS").unwrap())
        .args(["--config-file", &config, "run", &schema, "--url", &process.url(), "--checks", CHECKS])
        .args(["--mode", mode, "--phases", phases, "--max-examples", "60"])
        .args(["--request-timeout", "70", "--suppress-health-check", "all"])
        .current_dir(cluster.dir())
        .status();
    assert!(status.unwrap().success());
}

#[test]
#[ignore = "`make schemathesis` runs it"]
fn schemathesis_finds_no_500_and_no_answer_outside_the_schema() {
    let cluster = Cluster::start(Options { vnodes: 8, ..Options::default() });
    cluster.load(50);
    let of_proxy = |operation: &Value| operation["tags"][0] == "proxy";
    let may_take_urls = |method: &str, operation: &Value| method != "patch" && operation["requestBody"].is_object();
    run(&cluster, &cluster.proxies[0], ["all", "coverage,fuzzing"], |_, operation| of_proxy(operation));
    run(&cluster, &cluster.controls[0], ["all", "coverage,fuzzing"], |method, operation| {
        !of_proxy(operation) && !may_take_urls(method, operation)
    });
    run(&cluster, &cluster.controls[0], ["positive", "fuzzing"], |method, operation| {
        !of_proxy(operation) && may_take_urls(method, operation)
    });
}
