//! The audit log.

use super::*;

#[test]
fn audit_says_who_did_what_through_which_digest_and_who_was_refused() {
    let mut server = Server::start(LOCAL_TENANTS);
    let (red, reader) = (server.writer("red"), server.client(&["--tenant", "red"]));
    let digest = upload(&red, "cloud", &component(LOCAL));
    red.put(MAIN, json!({"provider": {"plugin": "uploaded:cloud"}}))
        .ok();
    red.post(&format!("{MAIN}/nodes"), json!({})).ok();
    red.get(&format!("{MAIN}/nodes")).ok();
    reader.delete(MAIN).is(403);
    server.writer("blue").put(MAIN, local_cluster(1)).ok();

    let [writer_id, reader_id] =
        [red, reader].map(|client| client.get("/v1/whoami").json()["token"]["id"].clone());
    let operator = server.operator();
    let entries = operator.get("/v1/audit?tenant=red").ok().list();
    let plugins = json!({digest.as_str().unwrap(): "uploaded:cloud"});
    let told = entries.iter().map(|it| {
        json!([
            it["action"],
            it["token"],
            it["target"],
            it["status"],
            it["plugins"]
        ])
    });
    assert_eq!(
        Value::from_iter(told),
        json!([
            ["createToken", null, writer_id, null, {}],
            ["createToken", null, reader_id, null, {}],
            ["uploadPlugin", writer_id, "/v1/plugins/cloud", 200, plugins],
            ["putCluster", writer_id, MAIN, 200, plugins],
            [
                "createNodes",
                writer_id,
                "/v1/clusters/main/nodes",
                200,
                plugins
            ],
            ["deleteCluster", reader_id, MAIN, 403, {}],
        ])
    );
    assert_eq!(entries[4]["detail"], "created [local-1]");
    let page = operator
        .get(&format!("/v1/audit?after={}&limit=2", entries[1]["id"]))
        .ok()
        .list();
    assert_eq!(page, entries[2..4]);
    assert_eq!(
        operator.get("/v1/audit?tenant=red&limit=1").ok().list(),
        entries[5..]
    );
    server.process.wait_for(r#""action":"createNodes""#);
}

#[test]
fn call_that_a_plugin_is_refused_is_audited_once_with_its_digest() {
    let server = Server::start("version: 1\ntenants: {red: {}}");
    let (red, operator) = (server.writer("red"), server.operator());
    let digest = upload(&red, "rogue", &component(ROGUE_PROVIDER));
    red.put(
        MAIN,
        json!({"provider": {"plugin": "uploaded:rogue", "config": {"do": {"local-nodes": 1}}}}),
    )
    .ok();
    (0..3).for_each(|_| _ = red.get(&format!("{MAIN}/nodes")).is(403));
    let mut denials = Vec::new();
    wait_until("it is audited", || {
        denials = operator.get("/v1/audit").ok().list();
        denials.retain(|entry| entry["action"] == "denyPlugin");
        !denials.is_empty()
    });
    assert_eq!(
        column(&denials, "plugins"),
        [json!({digest.as_str().unwrap(): "uploaded:rogue"})]
    );
    assert!(denials[0]["detail"].as_str().unwrap().contains("local"));
}
