//! docs/server.md: its examples run, and it leaves out no route or metric.

use std::path::Path;

use super::Server;
use crate::harness::{Run, Sandbox, code_blocks};

const MANUAL: &str = include_str!("../../../docs/server.md");

/// Those for Kubernetes are left to `in_pod`.
fn blocks(language: &str) -> Vec<&'static str> {
    code_blocks(MANUAL.split_once("## On Kubernetes").unwrap().0, language)
}

#[test]
#[ignore = "needs curl"]
fn examples_run_in_order_and_every_route_and_metric_is_named() {
    let (mut sandbox, files, scripts) = (Sandbox::new(), blocks("yaml"), blocks("sh"));
    sandbox.set(
        "PATH",
        format!(
            "{}:/usr/bin:/bin",
            Path::new(Sandbox::BINARY).parent().unwrap().display()
        ),
    );
    sandbox.write("tenants.yaml", files[0]);
    sandbox.write("nodeferry.yaml", files[1]);
    let serve = format!("exec {} --listen 127.0.0.1:0", scripts[0].trim());
    let server =
        Server::once_listening(sandbox.program("sh").args(["-c", &serve]).start(), sandbox);
    let script = scripts[1..]
        .concat()
        .replace("http://127.0.0.1:8470", &server.url);
    let printed = server
        .sandbox
        .program("sh")
        .args(["-exc", &script])
        .run()
        .ok()
        .text();
    for result in [
        "0.93\n",
        "dashboard",
        r#""path":"archive/inputs/config.yaml""#,
        r#""action":"activatePlugin""#,
    ] {
        assert!(printed.contains(result), "{result} is not in {printed}");
    }
    assert!(
        server.sandbox.path("today.db").exists()
            && !server.folder("vision").join("archive").exists()
    );

    let api = server.anonymous().get("/v1/openapi.json").ok().json();
    let paths = api["paths"]
        .as_object()
        .unwrap()
        .keys()
        .filter(|path| *path != "/");
    let metrics = server.operator().get("/metrics").ok().text();
    let metrics = metrics
        .lines()
        .filter_map(|line| line.strip_prefix("# TYPE nodeferry_")?.split(' ').next());
    for name in paths
        .map(|path| path.replace("/v1/clusters/{cluster}", "C"))
        .chain(metrics.map(str::to_owned))
    {
        assert!(
            MANUAL.contains(&format!("{name}`")),
            "docs/server.md does not name {name}"
        );
    }
}
