//! The status page, as a browser shows it.

use std::fs;

use serde_json::{Value, json};

use super::{Client, LOCAL_TENANTS, Server, local_cluster};
use crate::harness::{Browser, repository, wait_until};

const HOSTILE: &str = r#""><img src=x onerror=alert(1)><script>alert(2)<script>&lt;"#;

/// Makes a cluster whose provider does `deed` when it is asked for its nodes.
fn rogue_cluster(client: &Client, name: &str, deed: Value) {
    let component = repository("tests/plugins/components/rogue-provider.wasm");
    client
        .send("PUT", "/v1/plugins/rogue", &fs::read(component).unwrap())
        .ok();
    let config = json!({"provider": {"plugin": "uploaded:rogue", "config": {"do": deed}}});
    client.put(&format!("/v1/clusters/{name}"), config).ok();
}

/// The cluster `training`, whose job `results` has sent 3 MiB, and whose job `logs` cannot write.
fn training_cluster(client: &Client) {
    let mut config = local_cluster(1);
    let job = |to: &str| json!({"from": "*:out", "to": to, "policy": {"plugin": "live"}});
    config["sync"] =
        json!({"results": job("results"), "logs": job(&format!("in-the-way/{HOSTILE}\u{202e}"))});
    client.put("/v1/clusters/training", config).ok();
    client
        .send("PUT", "/v1/files?path=in-the-way", b"a file")
        .ok();
    client.post("/v1/clusters/training/up", json!({})).ok();
    let node = client.get("/v1/clusters/training/nodes").ok().list()[0]["id"]
        .as_str()
        .unwrap()
        .to_owned();
    let argv = [
        "sh",
        "-c",
        "mkdir out && head -c 3145728 /dev/urandom > weights && mv weights out",
    ];
    client
        .post(
            &format!("/v1/clusters/training/nodes/{node}/exec"),
            json!({"argv": argv}),
        )
        .ok();
    wait_until("one job has sent and the other has failed", || {
        let page = client.get("/").ok().text();
        page.contains(">3 MiB<") && page.contains(">failing<")
    });
    client.post("/v1/clusters/training/flush", json!({})).ok();
}

/// The cells and the remark of each row of a section, as a reader sees them.
fn rows(browser: &mut Browser, section: &str) -> Vec<Vec<String>> {
    let all = format!("[...document.querySelectorAll('#{section} tbody')]");
    serde_json::from_value(browser.evaluate(
        &(all + ".map(row => [...row.querySelectorAll('td')].map(cell => cell.innerText))"),
    ))
    .unwrap()
}

#[track_caller]
fn row(browser: &mut Browser, section: &str, cell: &str) -> Vec<String> {
    let rows = rows(browser, section);
    let found = rows
        .iter()
        .find(|row| row.iter().any(|text| text.contains(cell)));
    found
        .unwrap_or_else(|| panic!("no row of {section} holds {cell:?}: {rows:#?}"))
        .clone()
}

/// As if the token had been typed into the browser's prompt.
fn sign_in(browser: &mut Browser, server: &Server, client: &Client) {
    browser.open(&server.url.replace(
        "://",
        &format!("://anyone:{}@", client.token.as_ref().unwrap()),
    ));
}

#[test]
#[ignore = "needs chromium"]
fn chromium_shows_what_a_tenant_has_and_hostile_names_stay_text() {
    let server = Server::start(LOCAL_TENANTS);
    let (red, reader) = (
        server.writer("red"),
        server.client(&["--tenant", "red", "--role", "read"]),
    );
    training_cluster(&red);
    let long = "w".repeat(250);
    let claims = json!([{"id": "odd", "address": "10.1.2.3", "tags": [["nodeferry-node-type", HOSTILE]]}, {"id": long}]);
    rogue_cluster(&red, "strange", json!({"nodes": claims}));
    reader.post("/v1/clusters/training/up", json!({})).is(403);

    let browser = &mut Browser::start();
    sign_in(browser, &server, &reader);
    assert_eq!(browser.evaluate("document.title"), "red · nodeferry");
    assert_eq!(
        row(browser, "nodes", "odd")[..5],
        ["odd", "strange", "running", HOSTILE, "10.1.2.3"]
    );
    assert_eq!(
        row(browser, "nodes", "training")[2..4],
        ["running", "worker"]
    );
    let sent = row(browser, "jobs", "3 MiB");
    assert_eq!(sent[..4], ["results", "training", "ok", "live"]);
    assert!(
        sent[4].ends_with(" s") && sent[5].ends_with("KiB/s"),
        "{sent:?}"
    );
    let escaped = format!("{HOSTILE}\\u{{202e}}");
    assert_eq!(
        row(browser, "jobs", &escaped)[..3],
        ["logs", "training", "failing"]
    );
    assert_eq!(
        row(browser, "errors", &escaped)[1..3],
        ["training", "error"]
    );
    assert_eq!(row(browser, "errors", "needs the role write")[2], "denied");
    let digest = red.get("/v1/plugins/rogue").ok().json()["active"]
        .as_str()
        .unwrap()[..19]
        .to_owned();
    assert_eq!(
        row(browser, "plugins", &digest)[..3],
        ["uploaded:rogue", "strange", "provider"]
    );
    assert!(
        browser
            .evaluate("quotas.innerText")
            .as_str()
            .unwrap()
            .contains("clusters\n2 of 16")
    );
    assert_eq!(
        browser.evaluate("document.querySelectorAll('img, script, [onerror]').length"),
        0
    );

    // The page's own style applies, and a script or style that got in some other way would not.
    let intrusion =
        "for (const [tag, text] of [['script', 'window.ran = true'], ['style', 'dd {font-weight: 100}']])
            document.body.append(Object.assign(document.createElement(tag), {textContent: text}));
        [window.ran === true, getComputedStyle(document.querySelector('dd')).fontWeight]";
    assert_eq!(browser.evaluate(intrusion), json!([false, "600"]));
    let phone = json!({"width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": false});
    browser.call("Emulation.setDeviceMetricsOverride", phone);
    let too_wide = "[...document.querySelectorAll('html, section')].filter(box => box.scrollWidth > box.clientWidth).length";
    assert_eq!(browser.evaluate(too_wide), 0);

    let browser = &mut Browser::start();
    sign_in(browser, &server, &server.operator());
    let tenants = rows(browser, "tenants");
    assert_eq!(
        [&tenants[0][..3], &tenants[1][..3]],
        [["red", "1 failing", "2"], ["blue", "idle", "0"]]
    );
    assert_eq!(row(browser, "errors", &escaped)[1], "red");
    let link = browser.evaluate("document.querySelector('#tenants a').href");
    browser.open(link.as_str().unwrap());
    assert_eq!(row(browser, "nodes", "odd")[3], HOSTILE);
}

#[test]
fn page_shows_each_token_only_what_it_reaches() {
    let server = Server::start(LOCAL_TENANTS);
    let red = server.writer("red");
    rogue_cluster(&red, "first", json!({"nodes": [{"id": "node-of-first"}]}));
    rogue_cluster(
        &red,
        "second",
        json!({"kubernetes": {"verb": "list", "namespace": "namespace-of-second"}}),
    );
    let shows = |client: &Client, path: &str| {
        let page = client.get(path).ok().text();
        ["node-of-first", "namespace-of-second", "second", "Quotas"].map(|word| page.contains(word))
    };
    assert_eq!(shows(&red, "/"), [true; 4]);
    assert_eq!(shows(&server.operator(), "/?tenant=red"), [true; 4]);
    assert_eq!(
        shows(&server.writer("blue"), "/"),
        [false, false, false, true]
    );
    let held = server.client(&["--tenant", "red", "--role", "read", "--cluster", "first"]);
    assert_eq!(shows(&held, "/"), [true, false, false, false]);

    // The refusal is the same whether or not the tenant exists.
    let refusal = |path| server.writer("blue").get(path).is(403).text();
    assert_eq!(refusal("/?tenant=red"), refusal("/?tenant=green"));
    server.operator().get("/?tenant=green").is(404);
    server
        .client(&["--tenant", "red", "--role", "read", "--folder", "runs"])
        .get("/")
        .is(403);
    let asked = server.anonymous().get("/").is(401);
    assert_eq!(
        asked.header("www-authenticate"),
        Some("Basic realm=\"nodeferry\"")
    );
}

#[test]
fn provider_that_never_answers_costs_the_page_only_its_own_nodes() {
    let server = Server::start(LOCAL_TENANTS);
    let red = server.writer("red");
    rogue_cluster(&red, "asleep", json!("sleep"));
    rogue_cluster(&red, "awake", json!({"nodes": [{"id": "still-listed"}]}));
    wait_until("the other cluster's node is shown", || {
        let page = red.get("/").ok().text();
        assert!(
            page.contains("asleep: its provider did not answer within 2 s"),
            "{page}"
        );
        page.contains("still-listed")
    });
    // Looking at the page leaves no call behind to use up the quota.
    let idle = "nodeferry_quota_used{tenant=\"red\",quota=\"calls\"} 0\n";
    wait_until("no call is under way", || {
        red.get("/metrics").ok().text().contains(idle)
    });
}
