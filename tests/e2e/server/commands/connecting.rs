//! How the client reaches a server, what it refuses, and what it makes of a server's text.

use serde_json::json;

use super::{one_node, user_of};
use crate::harness::{Run, Sandbox, WebServer, web_response};
use crate::server::{LOCAL_TENANTS, Server, local_cluster};

#[test]
fn flag_that_cannot_apply_is_refused_by_name_before_any_request() {
    let server = WebServer::start("127.0.0.1:0", |_| web_response(200, "", "[]"));
    let (user, url) = (Sandbox::new(), server.url());
    for (line, flag) in [
        ("nodes -n research", "-n"),
        ("nodes -l app=ray", "-l"),
        ("status --context other", "--context"),
        ("up --kubeconfig file", "--kubeconfig"),
        ("sync w:a b --watch", "--watch"),
        ("cp a b", "--server"),
        ("demo", "--server"),
        ("plugin inspect local", "--server"),
        ("token list --state state", "--server"),
    ] {
        let output = user
            .command(&["--server", &url])
            .args(line.split(' '))
            .run();
        output.exits(2).says(&format!("error: {flag} "));
    }
    assert_eq!(server.connections(), 0);
    user.run(&["nodes", "--cluster", "c"])
        .exits(2)
        .says("there is no --server");
    user.run(&["plugin", "activate", "mine"])
        .exits(2)
        .says("--server");
}

#[test]
fn variable_counts_only_where_a_server_can_and_an_empty_flag_overrides_it() {
    let server = WebServer::start("127.0.0.1:0", |_| web_response(200, "", "[]"));
    let mut user = Sandbox::with_local_nodes(1, "");
    user.set("NODEFERRY_SERVER", server.url());
    user.write("a", "text");
    user.run(&["cp", "a", "b"]).ok();
    user.run(&["plugin", "inspect", "local"]).ok();
    user.run(&["nodes", "-n", "research"])
        .exits(2)
        .says("NODEFERRY_SERVER");
    assert_ne!(
        user.run(&["nodes", "--json", "--server", ""]).ok().json(),
        json!([])
    );
    assert_eq!(server.connections(), 0);
    assert_eq!(user.run(&["nodes", "--json"]).ok().json(), json!([]));
}

#[test]
fn missing_wrong_or_weak_token_is_explained_and_never_shown() {
    let (server, user, node) = one_node();
    let with = |token: &str, arguments: &[&str]| {
        let output = user
            .command(&["--verbose"])
            .args(arguments)
            .env("NODEFERRY_TOKEN", token)
            .run();
        assert!(
            token.is_empty() || !output.to_string().contains(token),
            "{output}"
        );
        output
    };
    with("", &["nodes"])
        .exits(1)
        .says("needs a token")
        .says("NODEFERRY_TOKEN");
    with("hunter2", &["nodes"])
        .exits(1)
        .says("unknown, expired or revoked");
    with("hunter2\nx: y", &["nodes"])
        .exits(2)
        .says("NODEFERRY_TOKEN must be one line");
    let reader = server.token(&["--tenant", "red", "--role", "read"]);
    with(&reader, &["nodes"]).ok();
    with(&reader, &["exec", &node, "--", "true"])
        .exits(125)
        .says("needs the role write");
    with(
        &server.token(&["--tenant", "blue", "--role", "write"]),
        &["nodes"],
    )
    .exits(1)
    .says("no cluster test");

    let operator = server.token(&["--role", "operator"]);
    with(&operator, &["nodes"])
        .exits(2)
        .says("NODEFERRY_TENANT");
    let mut nodes = user.command(&["nodes"]);
    assert!(
        nodes
            .env("NODEFERRY_TOKEN", operator)
            .env("NODEFERRY_TENANT", "red")
            .run()
            .ok()
            .text()
            .contains(&node)
    );
}

#[test]
fn token_follows_no_redirect_and_no_proxy() {
    let elsewhere = WebServer::start("127.0.0.1:0", |_| web_response(200, "", "[]"));
    let location = format!("location: {}/v1/clusters\r\n", elsewhere.url());
    let server = WebServer::start("127.0.0.1:0", move |_| {
        web_response(307, &location, "<html>")
    });
    let mut user = Sandbox::new();
    user.set("NODEFERRY_TOKEN", "hunter2");
    user.set("http_proxy", elsewhere.url());
    let prefixed = format!("{}/ferry/", server.url());
    user.run(&["nodes", "--server", &prefixed])
        .exits(1)
        .says("307")
        .says("not as nodeferry does");
    let request = server.take_requests().remove(0);
    assert!(
        request.head.starts_with("GET /ferry/v1/clusters "),
        "{}",
        request.head
    );
    assert_eq!(request.header("authorization"), Some("Bearer hunter2"));
    assert_eq!(elsewhere.connections(), 0);
}

#[test]
#[ignore = "needs openssl"]
fn https_server_is_trusted_only_by_its_authority_and_carries_tunnels() {
    let sandbox = Sandbox::new();
    let make = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=ferry -keyout key \
                -out certificate -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
    sandbox
        .program("openssl")
        .args(make.split_whitespace())
        .run()
        .ok();
    sandbox.write("tenants.yaml", LOCAL_TENANTS);
    let flags = [
        "--listen",
        "127.0.0.1:0",
        "--tls-cert",
        "certificate",
        "--tls-key",
        "key",
    ];
    let server = Server::start_in(sandbox, &flags);
    let mut user = user_of(&server);
    let mut config = local_cluster(1);
    config["cluster"] = "test".into();
    user.write("nodeferry.yaml", config.to_string());

    user.run(&["up"])
        .exits(1)
        .says("cannot trust")
        .says("NODEFERRY_SERVER_CA");
    user.set("NODEFERRY_SERVER_CA", server.sandbox.path("key"));
    user.run(&["up"]).exits(2).says("holds no PEM certificate");
    user.set("NODEFERRY_SERVER_CA", server.sandbox.path("certificate"));
    user.run(&["up"]).ok();
    assert!(
        user.run(&["exec", "--all", "--", "echo", "hello"])
            .ok()
            .text()
            .ends_with(": hello\n")
    );
}

#[test]
fn servers_text_cannot_drive_the_terminal() {
    const HOSTILE: &str = "\x1b]0;title\x07\u{9b}2J\r\u{202e}";
    let server = WebServer::start("127.0.0.1:0", |request| {
        let node = json!({
            "id": "w", "type": HOSTILE, "state": "pending", "reason": HOSTILE, "tags": {HOSTILE: HOSTILE},
            "internal_addresses": [], "external_addresses": [], "host_addresses": [],
        });
        let job = json!({"job": HOSTILE, "watching": true, "policy": HOSTILE, "policy_error": HOSTILE, "hops": []});
        let (status, body) = match request.head.split(' ').nth(1).unwrap() {
            "/v1/clusters" => (200, json!([{"name": HOSTILE}, {"name": "c"}])),
            "/v1/clusters/c/nodes" => (200, json!([node])),
            "/v1/clusters/c/jobs" => (200, json!([job])),
            "/v1/clusters/c/nodes/odd" => (200, json!({"state": HOSTILE})),
            _ => (
                422,
                json!({"error": {"kind": "new-kind", "message": format!("{HOSTILE}\nerror: forged")}}),
            ),
        };
        web_response(status, "", &body.to_string())
    });
    let user = Sandbox::new();
    for line in [
        "nodes",
        "nodes --cluster c",
        "nodes --cluster c --json",
        "status --cluster c",
        "flush --cluster c",
        "logs odd --cluster c",
        "cp w:a b --cluster c",
    ] {
        let output = user
            .command(&["--server", &server.url()])
            .args(line.split(' '))
            .run();
        let shown = output.text() + &output.stderr;
        assert!(shown.contains("]0;title"), "{output}");
        assert!(
            !shown.contains(['\x1b', '\x07', '\u{9b}', '\r', '\u{202e}']),
            "{output}"
        );
        assert!(!shown.contains("\nerror: forged"), "{output}");
    }
}

#[test]
fn reader_stops_watching_without_a_flush() {
    let (server, mut user, _) = one_node();
    user.set(
        "NODEFERRY_TOKEN",
        server.token(&["--tenant", "red", "--role", "read"]),
    );
    let mut watch = user.command(&["watch"]).start();
    watch.wait_for("Ctrl-C stops.");
    watch.signal(rustix::process::Signal::INT);
    watch.wait().ok();
}

#[test]
fn doctor_finds_a_failing_job_and_skips_what_a_token_cannot_reach() {
    let (server, user, node) = one_node();
    assert!(
        user.run(&["doctor"])
            .ok()
            .text()
            .contains("runs under periodic")
    );
    for flags in [
        &["--role", "operator"][..],
        &["--tenant", "red", "--folder", "results"],
    ] {
        let report = user
            .command(&["doctor", "--json"])
            .env("NODEFERRY_TOKEN", server.token(flags))
            .run();
        assert_eq!(report.ok().json()["checks"][2]["outcome"], "skipped");
    }
    user.run(&[
        "exec",
        &node,
        "--",
        "sh",
        "-c",
        "mkdir out && echo x > out/x",
    ])
    .ok();
    _ = std::fs::remove_dir_all(server.folder("red").join("results"));
    server
        .writer("red")
        .send("PUT", "/v1/files?path=results", b"not a folder")
        .ok();
    user.run(&["flush"]).exits(1);
    assert!(
        user.run(&["doctor"])
            .exits(1)
            .text()
            .contains("FAIL  job job")
    );
}
