//! `manifest --apply`, and the choice of a queue.

use super::*;

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn applying_again_makes_the_objects_match_the_file() {
    let namespace = namespace();
    let sandbox = namespace.sandbox();
    let template = repository("examples/kuberay/template.yaml");
    let first = json!({"name": "a", "template": template, "labels": {"team": "x"}, "head_tolerations": [{"key": "k"}]});
    let said = manifest(&sandbox, &first, &["--apply"])
        .ok()
        .says("applied ConfigMap site")
        .text();
    assert_eq!(said, format!("applied RayCluster {}/a\n", namespace.name));
    assert_eq!(
        ray_cluster(&namespace, "a")["metadata"]["labels"]["team"],
        "x"
    );
    fetch(&namespace, "v1", "configmaps/site").ok();

    manifest(
        &sandbox,
        &json!({"name": "a", "template": template, "num_workers": 3}),
        &["--apply"],
    )
    .ok();
    let updated = ray_cluster(&namespace, "a");
    assert_eq!(updated["spec"]["workerGroupSpecs"][0]["replicas"], 3);
    assert_eq!(
        updated["metadata"]["labels"],
        json!({"nodeferry.dev/cluster": "a"})
    );
    assert_eq!(
        updated.pointer("/spec/headGroupSpec/template/spec/tolerations"),
        None
    );

    let unnamed = json!({"template": template, "appwrapper": true});
    let made = manifest(&sandbox, &unnamed, &["--apply", "--json"])
        .ok()
        .says("ConfigMap site exists")
        .json();
    let name = made[1]["metadata"]["name"].as_str().unwrap();
    let wrapper = fetch(
        &namespace,
        "workload.codeflare.dev/v1beta2",
        &format!("appwrappers/{name}"),
    )
    .ok()
    .json();
    assert_eq!(
        wrapper["spec"]["components"][0]["template"]["metadata"]["name"],
        name
    );
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn an_object_that_two_clusters_share_outlasts_the_first() {
    let namespace = namespace();
    let sandbox = namespace.sandbox();
    let template = repository("examples/kuberay/template.yaml");
    manifest(
        &sandbox,
        &json!({"name": "a", "template": template}),
        &["--apply"],
    )
    .ok();
    let second = manifest(
        &sandbox,
        &json!({"name": "b", "template": template, "appwrapper": true}),
        &["--apply"],
    );
    assert!(
        !second
            .ok()
            .says("is used as it is")
            .to_string()
            .contains("applied ConfigMap")
    );

    let provider =
        json!({"plugin": "kuberay", "config": {"name": "a", "template": {"$file": template}}});
    sandbox.write(
        "nodeferry.yaml",
        json!({"cluster": "a", "provider": provider}).to_string(),
    );
    sandbox
        .run(&["down", "--yes"])
        .ok()
        .says("left ConfigMap site");
    fetch(&namespace, "ray.io/v1", "rayclusters/a").says("NotFound");
    fetch(&namespace, "v1", "configmaps/site").ok();
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn somebody_elses_cluster_of_that_name_is_left_alone() {
    let namespace = namespace();
    let sandbox = namespace.sandbox();
    namespace.create(
        &manifest(&sandbox, &json!({"name": "a"}), &["--json"])
            .ok()
            .json()[0],
    );
    let before = ray_cluster(&namespace, "a");
    manifest(
        &sandbox,
        &json!({"name": "a", "num_workers": 0}),
        &["--apply"],
    )
    .exits(1)
    .says("adopt: true");
    sandbox.write(
        "nodeferry.yaml",
        "{cluster: a, provider: {plugin: kuberay, config: {name: a}}}",
    );
    sandbox.run(&["up"]).exits(1).says("is not this cluster's");
    sandbox.run(&["down", "--yes"]).ok();
    assert_eq!(ray_cluster(&namespace, "a"), before);
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn a_forbidden_listing_is_not_called_a_missing_queue() {
    let namespace = namespace();
    let sandbox =
        namespace.sandbox_as(json!({"token": namespace.account("plain", &[("pods", &["get"])])}));
    for (queue, outcome) in [
        (json!("main"), "main is used unchecked"),
        (Value::Null, "no default queue is looked for"),
    ] {
        let output = manifest(&sandbox, &json!({"local_queue": queue}), &["--json"])
            .ok()
            .says("is forbidden")
            .says(outcome);
        assert!(!output.stderr.contains("no LocalQueue"), "{output}");
        assert_eq!(
            output.json()[0]["metadata"]["labels"]["kueue.x-k8s.io/queue-name"],
            queue
        );
    }
}
