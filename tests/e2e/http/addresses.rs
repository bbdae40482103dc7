//! Where names, ports and redirects may lead. Each test has a network to itself, with no route out.

use std::fs::File;
use std::os::fd::AsFd;
use std::process::Command;
use std::sync::Arc;
use std::thread;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use serde_json::{Value, json};

use super::{configure, greet, greeter, seen};
use crate::harness::{Output, Run, Sandbox, Tunnel, WebServer, web_response};

/// Every address is on the namespace's own loopback interface.
const HOSTS: &str = "\
    203.0.113.7 api.eu.cloud.test\n\
    10.9.9.9 private.cloud.test\n\
    169.254.7.7 link-local.cloud.test\n\
    127.0.0.1 localhost loopback.cloud.test\n\
    ::1 loopback6.cloud.test\n\
    fd12::7 private6.cloud.test\n\
    ::ffff:127.0.0.1 mapped.cloud.test\n\
    127.0.0.1 both.cloud.test\n\
    203.0.113.7 both.cloud.test\n";

/// Threads and processes inherit their network from the thread that starts them.
fn in_a_network_of_its_own(test: impl FnOnce() + Send) {
    let script = "ip link set lo up && for address in 203.0.113.7 10.9.9.9 169.254.7.7 fd12::7; do \
                  ip address add $address dev lo || exit; done && echo $$ ready && exec sleep 1000";
    let mut holder = Command::new("unshare")
        .args(["--net", "sh", "-c", script])
        .start();
    holder.wait_for("ready");
    let network = File::open(format!(
        "/proc/{}/ns/net",
        holder.output().text().split(' ').next().unwrap()
    ))
    .unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
            test();
        });
    });
}

fn send(sandbox: &Sandbox, grants: Value, request: Value) -> Output {
    configure(sandbox, &grants, &request, json!({}));
    sandbox.write("hosts", HOSTS);
    let script = r#"mount --bind hosts /etc/hosts && exec "$0" nodes --json"#;
    sandbox
        .program("unshare")
        .args(["--mount", "sh", "-c", script, Sandbox::BINARY])
        .run()
}

#[test]
#[ignore = "needs root, for namespaces"]
fn name_that_resolves_outside_the_grant_is_refused_before_any_connection() {
    in_a_network_of_its_own(|| {
        let (sandbox, server) = (Sandbox::new(), WebServer::start("[::]:80", greet));
        for (name, address) in [
            ("private", "10.9.9.9"),
            ("link-local", "169.254.7.7"),
            ("loopback", "127.0.0.1"),
            ("loopback6", "::1"),
            ("private6", "fd12::7"),
            ("mapped", "127.0.0.1"),
        ] {
            let (url, before) = (format!("http://{name}.cloud.test"), server.connections());
            let denial = send(
                &sandbox,
                json!(["http://*.cloud.test", url]),
                json!({"url": url}),
            );
            denial
                .exits(1)
                .says("has no grant")
                .says(&format!("{address}\"]}}]"));
            assert_eq!(server.connections(), before, "{name}");
            let answer = seen(send(
                &sandbox,
                json!([{"url": url, "addresses": [address]}]),
                json!({"url": url}),
            ));
            assert_eq!(
                (&answer["body"], server.connections()),
                (&json!("hello"), before + 1),
                "{name}"
            );
        }
        let link_local = json!({"url": "http://link-local.cloud.test"});
        let wide = json!([{"url": "http://*.cloud.test", "addresses": ["public", "private"]}]);
        send(&sandbox, wide, link_local)
            .exits(1)
            .says("has no grant");
        seen(send(
            &sandbox,
            json!(["http://localhost"]),
            json!({"url": "http://localhost"}),
        ));
    });
}

#[test]
#[ignore = "needs root, for namespaces"]
fn of_a_names_addresses_only_the_granted_one_is_dialled() {
    in_a_network_of_its_own(|| {
        let (inside, outside) = (
            WebServer::start("127.0.0.1:80", greet),
            WebServer::start("203.0.113.7:80", greet),
        );
        let (sandbox, url) = (Sandbox::new(), "http://both.cloud.test");
        seen(send(&sandbox, json!([url]), json!({"url": url})));
        assert_eq!((inside.connections(), outside.connections()), (0, 1));
        seen(send(
            &sandbox,
            json!([{"url": url, "addresses": ["127.0.0.0/8"]}]),
            json!({"url": url}),
        ));
        assert_eq!((inside.connections(), outside.connections()), (1, 1));
    });
}

#[test]
#[ignore = "needs root, for namespaces"]
fn another_port_scheme_or_name_is_refused_before_any_connection() {
    in_a_network_of_its_own(|| {
        let (granted, other) = (
            WebServer::start("203.0.113.7:80", greet),
            WebServer::start("203.0.113.7:81", greet),
        );
        let (sandbox, grants) = (Sandbox::new(), json!(["http://api.*.cloud.test/"]));
        for url in [
            "http://api.eu.cloud.test:81",
            "https://api.eu.cloud.test:80",
            "http://both.cloud.test",
            "http://203.0.113.7",
        ] {
            send(&sandbox, grants.clone(), json!({"url": url}))
                .exits(1)
                .says(&format!("http: [{{url: {url:?}}}]"));
        }
        assert_eq!((granted.connections(), other.connections()), (0, 0));
        seen(send(
            &sandbox,
            grants,
            json!({"url": "http://api.eu.cloud.test/nodes"}),
        ));
        assert_eq!(
            granted.take_requests()[0].header("host"),
            Some("api.eu.cloud.test")
        );
        seen(send(
            &sandbox,
            json!(["http://api.*.cloud.test:81"]),
            json!({"url": "http://api.eu.cloud.test:81"}),
        ));
        assert_eq!(other.connections(), 1);
    });
}

#[test]
#[ignore = "needs root, for namespaces"]
fn redirect_is_not_followed_and_the_plugin_can_follow_it_only_within_its_grant() {
    in_a_network_of_its_own(|| {
        let (sandbox, target) = (Sandbox::new(), greeter());
        let location = format!("location: {}\r\n", target.url());
        let url =
            WebServer::start("203.0.113.7:0", move |_| web_response(307, &location, "")).url();
        assert_eq!(
            seen(send(
                &sandbox,
                json!([url, target.url()]),
                json!({"url": url})
            ))["status"],
            307
        );
        let follow = json!({"url": url, "follow": true});
        send(&sandbox, json!([url]), follow.clone())
            .exits(1)
            .says(&format!("no grant to send requests to {}", target.url()));
        assert_eq!(target.connections(), 0);
        assert_eq!(
            seen(send(&sandbox, json!([url, target.url()]), follow))["body"],
            "hello"
        );
    });
}

#[test]
#[ignore = "needs root, for namespaces"]
fn proxy_carries_only_what_the_grant_allows() {
    in_a_network_of_its_own(|| {
        let mut sandbox = Sandbox::new();
        let tls = sandbox.self_signed(
            "certificate",
            "DNS:*.cloud.test,DNS:*.eu.cloud.test",
            "CA:FALSE",
        );
        let server = WebServer::start_with("127.0.0.1:0", Some(tls), Arc::new(greet));
        let tunnel = Tunnel::to(server.address);
        sandbox.set("SSL_CERT_FILE", sandbox.path("certificate"));
        sandbox.set("HTTPS_PROXY", tunnel.address.to_string());
        // Only the proxy knows `outside.cloud.test`.
        for (grant, host, is_sent) in [
            (
                json!("https://api.eu.cloud.test"),
                "api.eu.cloud.test",
                true,
            ),
            (json!("https://*.cloud.test"), "outside.cloud.test", true),
            (json!("https://*.cloud.test"), "private.cloud.test", false),
            (json!("https://*.cloud.test"), "outside.other.test", false),
            (
                json!({"url": "https://*.cloud.test", "addresses": ["10.0.0.0/8"]}),
                "outside.cloud.test",
                false,
            ),
        ] {
            let output = send(
                &sandbox,
                json!([grant]),
                json!({"url": format!("https://{host}")}),
            );
            let requests = tunnel.take_requests();
            assert_eq!(
                requests.len(),
                usize::from(is_sent),
                "{grant} {host}: {output}"
            );
            if is_sent {
                assert!(requests[0].starts_with(&format!("CONNECT {host}:443 ")));
                assert_eq!(seen(output)["body"], "hello");
            }
        }
    });
}
