//! The file that `manifest` reads, and the YAML that it writes.

use super::*;

fn offline(sandbox: &Sandbox, settings: &str) -> Output {
    sandbox.write("cluster.yaml", settings);
    sandbox.run(&["manifest", "cluster.yaml", "--offline", "-n", "research"])
}

#[test]
fn a_wrong_field_is_refused_by_name_and_nothing_is_printed() {
    let sandbox = Sandbox::new();
    sandbox.write("deep.yaml", "[".repeat(200) + &"]".repeat(200));
    for (settings, words) in [
        ("template: deep.yaml", "template, line 1"),
        (
            "name: a\nnum_wokers: 2",
            "cluster.yaml:2: unknown field `num_wokers`. The nearest is `num_workers`",
        ),
        ("pull_secrets: []", "The nearest is `image_pull_secrets`"),
        (
            "name: a\nname: b",
            "cluster.yaml:2: the key `name` is repeated",
        ),
        (
            "name: My Cluster",
            "name `My Cluster` cannot name a RayCluster",
        ),
        (
            "name: a\nnum_workers: -1",
            "cluster.yaml:2: num_workers is -1",
        ),
        (
            "name: a\nenvs: [A]",
            "cluster.yaml:2: envs: expected a mapping",
        ),
        (
            "head_tolerations: [{key: gpu, value: 1}]",
            "head_tolerations.0.value: expected text",
        ),
        (
            "head_cpu_requests: 3\nhead_cpu_limits: 2",
            "head_cpu_requests (3) is above head_cpu_limits",
        ),
        (
            "worker_memory_limits: 2GB",
            "worker_memory_limits is \"2GB\"",
        ),
        (
            "envs: {UMASK: 0755}",
            "envs.UMASK must be text. Put it in quotes",
        ),
        ("appwrapper: perhaps", "appwrapper"),
        (
            "write_to_file: perhaps",
            "write_to_file: expected true or false",
        ),
        ("name: a\ntemplate: absent.yaml", "cluster.yaml:2: $file"),
        (
            "{name: a, adopt: true}",
            "an adopted cluster has no manifest",
        ),
        ("- name: a", "expected a mapping"),
    ] {
        assert!(
            offline(&sandbox, settings)
                .exits(2)
                .says(words)
                .stdout
                .is_empty()
        );
    }
}

#[test]
fn an_old_name_is_warned_of_once_and_an_idle_one_changes_nothing() {
    let sandbox = Sandbox::new();
    let plain = offline(
        &sandbox,
        "{name: a, head_cpu_requests: 1, head_cpu_limits: 1}",
    )
    .ok();
    let old = offline(
        &sandbox,
        "{name: a, head_cpus: 1, head_info: [], machine_types: [m5], verify_tls: false}",
    )
    .ok();
    assert_eq!((old.text(), plain.stderr.as_str()), (plain.text(), ""));
    assert_eq!(
        old.says("head_cpus is deprecated: use head_cpu_requests")
            .stderr
            .lines()
            .count(),
        1
    );
}

#[test]
fn variables_keep_the_order_in_which_they_can_refer_to_each_other() {
    let made = documents(
        &offline(&Sandbox::new(), "envs: {ROOT: /data, LOGS: $(ROOT)/logs}")
            .ok()
            .text(),
    );
    let expected =
        json!([{"name": "ROOT", "value": "/data"}, {"name": "LOGS", "value": "$(ROOT)/logs"}]);
    assert_eq!(
        made[0].pointer("/spec/headGroupSpec/template/spec/containers/0/env"),
        Some(&expected)
    );
}

#[test]
fn a_yes_in_a_volume_or_a_mount_is_true_as_it_is_for_kubectl() {
    let settings = "volumes: [{name: v, secret: {secretName: s, optional: yes}}]\n\
                    volume_mounts: [{name: v, mountPath: /v, readOnly: yes}]";
    let made = documents(&offline(&Sandbox::new(), settings).ok().text());
    let pod = &made[0]["spec"]["headGroupSpec"]["template"]["spec"];
    assert_eq!(pod["volumes"][0]["secret"]["optional"], true);
    assert_eq!(pod["containers"][0]["volumeMounts"][0]["readOnly"], true);
}

#[test]
fn the_example_is_written_where_o_says_but_never_over_an_input() {
    let sandbox = Sandbox::new();
    for file in ["cluster.yaml", "template.yaml"] {
        sandbox.write(
            format!("site/{file}"),
            fs::read(repository("examples/kuberay").join(file)).unwrap(),
        );
    }
    let run = |flags: &[&str]| {
        sandbox
            .command(&["manifest", "site/cluster.yaml", "--offline"])
            .args(flags)
            .run()
    };
    assert_eq!(run(&["-o", "out/ray.yaml"]).ok().text(), "");
    assert_eq!(sandbox.read("out/ray.yaml"), run(&[]).ok().text());
    let objects = run(&["--json"]).ok().json();
    assert_eq!(objects, json!(documents(&sandbox.read("out/ray.yaml"))));
    assert_eq!(
        [&objects[0]["kind"], &objects[1]["kind"]],
        ["ConfigMap", "RayCluster"]
    );

    for input in ["site/cluster.yaml", "out/../site/template.yaml"] {
        run(&["-o", input]).exits(2).says("would be lost");
    }
    run(&["--server", "unix:socket"]).exits(2).says("--server");
    assert_eq!(run(&["--json"]).ok().json(), objects);
}

#[test]
fn with_no_kubeconfig_it_points_to_offline_which_uses_the_default_namespace() {
    let sandbox = Sandbox::new();
    for settings in [json!({}), json!({"namespace": "research"})] {
        manifest(&sandbox, &settings, &[])
            .exits(2)
            .says("found no Kubernetes cluster")
            .says("--offline");
    }
    let names = [(); 2].map(|()| {
        let made = manifest(&sandbox, &json!({}), &["--offline", "--json"])
            .ok()
            .says("`default` is used")
            .json();
        assert_eq!(made[0]["metadata"]["namespace"], "default");
        made[0]["metadata"]["name"].as_str().unwrap().to_owned()
    });
    assert!(
        names[0].starts_with("cluster-") && names[0] != names[1],
        "{names:?}"
    );
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn text_stays_text_when_kubectl_reads_it() {
    let texts = [
        "on",
        "Off",
        "y",
        "N",
        "null",
        "~",
        "",
        "1e3",
        "0755",
        "0x1F",
        "1_000",
        "12:30",
        "2001-01-01",
        ".inf",
        "<<",
        "-",
        "a: b",
        "a #b",
        "a:",
        " a ",
        "it's \"x\"\\",
        "é🙂",
        "a\n\n b\n",
        "a\nb",
        "\n",
        "a \n",
        "\ta\r\n",
        "\u{1b}[2J\u{85}\u{202e}",
    ];
    let is_a_name = |text: &&&str| !text.is_empty() && text.chars().all(|c| c.is_ascii_graphic());
    let mut envs: serde_json::Map<_, _> = texts
        .iter()
        .filter(is_a_name)
        .map(|text| (text.to_string(), json!(text)))
        .collect();
    envs.extend(
        texts
            .iter()
            .enumerate()
            .map(|(index, text)| (format!("V{index}"), json!(text))),
    );
    let labels = json!({"on": "on", "y": "no", "1e3": "1e3", "0755": "0755"});
    let settings = json!({"name": "a", "envs": envs, "labels": labels, "worker_cpu_requests": 0.5});

    let namespace = namespace();
    let sandbox = namespace.sandbox();
    // YAML does not allow every character that JSON does.
    sandbox.write(
        "cluster.yaml",
        settings.to_string().replace('\u{85}', "\\u0085"),
    );
    let yaml = sandbox.run(&["manifest", "cluster.yaml"]).ok().stdout;
    let read = namespace
        .kubectl(&["create", "--dry-run=server", "-o", "json", "-f", "-"])
        .run_with(&yaml)
        .ok()
        .json();
    assert_eq!(read["metadata"]["labels"], labels);
    let variables = read
        .pointer("/spec/headGroupSpec/template/spec/containers/0/env")
        .unwrap()
        .as_array()
        .unwrap();
    let pair = |variable: &Value| {
        (
            variable["name"].as_str().unwrap().to_owned(),
            variable["value"].clone(),
        )
    };
    assert_eq!(
        variables
            .iter()
            .map(pair)
            .collect::<serde_json::Map<_, _>>(),
        envs
    );
}
