//! Bucket prefixes, on a real S3 server.

use super::*;
use crate::minio::{KEY, Minio, SECRET};

fn bucket(minio: &Minio, prefix: &str, secret: &str) -> Value {
    let keys = json!({"access_key_id": KEY, "secret_access_key": secret});
    json!({"prefix": minio.url(prefix), "endpoint": minio.endpoint(), "aws": keys})
}

#[test]
#[ignore = "needs MinIO"]
fn tenant_reaches_only_its_prefixes_and_each_with_its_own_keys_and_endpoint() {
    let (shared, own, mut sandbox) = (Minio::start(), Minio::start(), Sandbox::new());
    // The server's own keys would open everything.
    shared
        .env()
        .into_iter()
        .for_each(|(name, value)| sandbox.set(&name, value));
    let server = serve(
        sandbox,
        &json!({
            "defaults": {"grants": {"connect": {"local": true}}, "buckets": [bucket(&shared, "{tenant}", SECRET)]},
            "tenants": {
                "red": {"buckets": [bucket(&shared, "red", SECRET), bucket(&own, "own", SECRET), bucket(&shared, "stale", "wrong")]},
                "redder": {},
                "blue": {"buckets": []},
            },
        }),
    );
    let [red, redder, blue] = ["red", "redder", "blue"].map(|tenant| server.writer(tenant));
    for (client, name) in [(&redder, "redder"), (&red, "red")] {
        let node = one_node(client, local_cluster(1));
        shell(
            client,
            &node,
            &format!("mkdir out && echo {name} > out/{name}.txt"),
        );
        let job = json!({"from": "*:out", "to": "out", "upload": shared.url(name), "delete": true});
        client.put(&format!("{C}/jobs/out"), job).ok();
        let hops = client.post(&format!("{C}/flush"), json!({})).ok().list();
        assert!(hops.iter().all(|hop| hop["error"].is_null()), "{hops:?}");
    }
    assert_eq!(failure(sync(&red, "out", &own.url("own/copy"))), None);
    assert_eq!(failure(sync(&red, &shared.url("red"), "back")), None);
    assert_eq!(
        Vec::from_iter(crate::minio::files(&server.folder("red").join("back")).into_keys()),
        ["red.txt"]
    );

    for place in ["redder", "redder/redder.txt", "", "re"].map(|prefix| shared.url(prefix)) {
        sync(&red, &place, "taken").is(403);
        sync(&red, "out", &place).is(403);
        red.post(
            &format!("{C}/copies"),
            json!({"from": "*:out", "to": "out", "mode": "sync", "upload": place}),
        )
        .is(403);
    }
    sync(&red, &shared.url("red/../redder"), "taken").is(400);
    assert!(failure(sync(&red, &shared.url("red/%2e%2e/redder"), "taken")).is_some());
    let error = failure(sync(&red, "out", &shared.url("stale"))).unwrap();
    assert!(
        error.contains("refused") && error.contains("Ask the operator"),
        "{error}"
    );
    std::os::unix::fs::symlink("../redder", server.folder("red").join("link")).unwrap();
    assert!(failure(sync(&red, "link/out", &shared.url("red/taken"))).is_some());
    assert!(failure(sync(&red, &shared.url("red"), "link/planted")).is_some());
    assert!(!server.folder("redder").join("planted").exists());
    blue.put(C, local_cluster(0)).ok();
    sync(&blue, &shared.url("red"), "taken")
        .is(403)
        .says("Ask the operator");

    assert_eq!(shared.names(""), ["red/red.txt", "redder/redder.txt"]);
    assert_eq!(own.names(""), ["own/copy/red.txt"]);
    assert!(!server.folder("red").join("taken").exists());
}
