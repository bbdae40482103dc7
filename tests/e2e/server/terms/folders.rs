//! A tenant's paths stay in its folder, whatever its nodes have put there.

use super::*;
use crate::harness::Tree;

/// Red has synced from its node `in/folder` and `in/file`, which are links to blue's.
fn with_links() -> (Server, Client, String) {
    let server = Server::start(LOCAL_TENANTS);
    let (red, blue) = (server.writer("red"), server.folder("blue"));
    server
        .writer("blue")
        .send("PUT", "/v1/files?path=private/secret", b"blue's")
        .ok();
    let node = one_node(&red, local_cluster(1));
    let links = format!(
        "ln -s ../../blue in/folder && ln -s {}/private/secret in/file",
        blue.display()
    );
    shell(
        &red,
        &node,
        &format!("mkdir in out && echo red > out/secret && {links}"),
    );
    assert_eq!(failure(sync(&red, &format!("{node}:in"), "in")), None);
    for path in ["in/folder/private/secret", "in/file"] {
        assert_eq!(
            fs::read_to_string(server.folder("red").join(path)).unwrap(),
            "blue's"
        );
    }
    (server, red, node)
}

#[test]
fn copy_follows_no_link_that_a_node_sent() {
    let (server, red, node) = with_links();
    let before = Tree::read(&server.folder("blue"));
    let (out, taken) = (format!("{node}:out"), format!("{node}:taken"));
    for (from, to) in [
        ("in/folder/private", &*taken),
        ("in/folder/private/secret", "taken"),
        (&out, "in/folder/private"),
        (&out, "in/folder/new/deeper"),
        (&format!("{out}/secret"), "in/folder/private/secret"),
    ] {
        let error =
            failure(sync(&red, from, to)).unwrap_or_else(|| panic!("{from} was copied to {to}"));
        assert!(
            error.contains("./in/folder") && error.contains("link") && !error.contains("state/"),
            "{error}"
        );
    }
    // A link that is named last stands for itself, and may be copied or replaced.
    for mode in ["cp", "sync"] {
        for (from, to) in [
            ("in/folder", "taken/a"),
            ("in/folder/", "taken/b"),
            ("in/folder/.", "taken/c"),
            ("in/file", "taken/d"),
            (&out, "in/folder/."),
            (&out, "in/folder/"),
            (&format!("{out}/secret"), "in/file"),
        ] {
            let order = json!({"from": from, "to": to, "mode": mode, "delete": mode == "sync"});
            red.post(&format!("{C}/copies"), order).ok();
        }
    }
    assert!(
        crate::minio::files(&server.folder("red"))
            .values()
            .all(|content| content != b"blue's")
    );
    before.assert_same(&Tree::read(&server.folder("blue")));
}

#[test]
fn job_follows_no_link_that_a_node_sent_even_after_it_has_begun() {
    let (server, red, node) = with_links();
    let before = Tree::read(&server.folder("blue"));
    let put = |name: &str, from: &str, to: &str| {
        let job = json!({"from": from, "to": to, "delete": true, "policy": {"plugin": "live"}});
        red.put(&format!("{C}/jobs/{name}"), job).ok();
    };
    let errors = || {
        let hops = red.post(&format!("{C}/flush"), json!({})).ok().list();
        Vec::from_iter(
            hops.iter()
                .filter_map(|hop| hop["error"].as_str().map(str::to_owned)),
        )
    };
    put("pull", "*:out", "later/folder/private");
    assert_eq!(errors(), [] as [&str; 0]);
    put("push", "later/folder/private", "*:taken");
    assert_eq!(errors(), [] as [&str; 0]);

    red.post("/v1/moves", json!({"from": "later", "to": "earlier"}))
        .ok();
    // A job may make its folder again before the link arrives.
    wait_until("the link is in place", || {
        red.delete("/v1/files?path=later&recursive=true");
        red.post("/v1/moves", json!({"from": "in", "to": "later"}))
            .status
            == 204
    });
    shell(&red, &node, "echo more > out/secret && echo new > out/new");
    let errors = errors();
    assert!(
        errors.len() == 2 && errors.iter().all(|error| error.contains("./later/folder")),
        "{errors:?}"
    );
    shell(&red, &node, "! grep -r blue taken");
    before.assert_same(&Tree::read(&server.folder("blue")));
    let root = server.sandbox.path("state");
    for path in ["/v1/events".to_owned(), format!("{C}/jobs"), "/".to_owned()] {
        let text = red.get(&path).ok().text();
        assert!(!text.contains(root.to_str().unwrap()), "{text}");
    }
}

#[test]
fn same_names_lead_each_tenant_to_its_own_nodes_files_and_events() {
    let server = Server::start(LOCAL_TENANTS);
    let clients = ["red", "blue"].map(|tenant| (tenant, server.writer(tenant)));
    for (tenant, client) in &clients {
        let node = one_node(client, local_cluster(1));
        shell(
            client,
            &node,
            &format!("mkdir out && echo {tenant} > out/name"),
        );
        client
            .put(
                &format!("{C}/jobs/of-{tenant}"),
                json!({"from": "*:out", "to": "~/out"}),
            )
            .ok();
        client.post(&format!("{C}/flush"), json!({})).ok();
    }
    for ((tenant, client), other) in clients.iter().zip(["of-blue", "of-red"]) {
        assert_eq!(
            client.get("/v1/files?path=out/name").ok().text().trim(),
            *tenant
        );
        assert_eq!(client.get(&format!("{C}/nodes")).ok().list().len(), 1);
        for path in ["/v1/events", "/v1/clusters", &format!("{C}/jobs"), "/"] {
            let text = client.get(path).ok().text();
            assert!(
                text.contains(&format!("of-{tenant}")) && !text.contains(other),
                "{text}"
            );
        }
    }
}

#[test]
fn copy_or_job_cannot_make_a_tree_too_deep_to_remove() {
    let server = Server::start(LOCAL_TENANTS);
    let red = server.writer("red");
    red.put(C, local_cluster(0)).ok();
    red.send(
        "PUT",
        &format!("/v1/files?path={}file", "a/".repeat(127)),
        b"",
    )
    .ok();
    sync(&red, "a", &"b/".repeat(15_000))
        .is(400)
        .says("128 names");
    red.put(
        &format!("{C}/jobs/deep"),
        json!({"from": "*:out", "to": "b/".repeat(129)}),
    )
    .is(400)
    .says("128 names");
    assert_eq!(failure(sync(&red, "a", &"b/".repeat(128))), None);
    red.delete("/v1/files?path=b&recursive=true").ok();
}
