//! The examples of the README and the manual. Those for the server and for Python run in their own tests.

use std::fs;
use std::path::PathBuf;

use crate::harness::{Namespace, Pod, Run, Sandbox, code_blocks, repository, wait_until};
use crate::minio::Minio;

fn pages() -> impl Iterator<Item = PathBuf> {
    let manual = fs::read_dir(repository("docs"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    manual.chain([repository("README.md")])
}

fn first_yaml(page: &str) -> String {
    code_blocks(&fs::read_to_string(repository(page)).unwrap(), "yaml")[0].to_owned()
}

fn shell(sandbox: &Sandbox, script: &str) -> std::process::Command {
    let mut shell = sandbox.program("sh");
    shell.args([
        "-ec",
        &format!("nodeferry() {{ \"$0\" \"$@\"; }}\n{script}"),
        Sandbox::BINARY,
    ]);
    shell
}

#[test]
fn every_command_line_has_only_commands_and_flags_that_exist() {
    let (sandbox, mut checked) = (Sandbox::new(), 0);
    for page in pages() {
        let text = fs::read_to_string(page).unwrap();
        let lines = text.split("```").skip(1).step_by(2).flat_map(str::lines);
        for line in lines.filter(|line| line.starts_with("nodeferry ")) {
            let end = [" -- ", " > ", " #"]
                .iter()
                .filter_map(|mark| line.find(mark))
                .min();
            // The parser stops at `--help`, and so only if it has taken all that comes before.
            shell(
                &sandbox,
                &format!("{} --help", &line[..end.unwrap_or(line.len())]),
            )
            .run()
            .ok();
            checked += 1;
        }
    }
    assert!(checked > 30, "{checked}");
    shell(&sandbox, "nodeferry sync a b --polcy live --help")
        .run()
        .exits(2);
}

#[test]
fn settings_for_a_manifest_make_the_cluster_that_they_describe() {
    let sandbox = Sandbox::new();
    sandbox.write("cluster.yaml", first_yaml("docs/manifests.md"));
    let objects = sandbox
        .run(&["manifest", "cluster.yaml", "--offline", "--json"])
        .ok()
        .json();
    let workers = &objects[0]["spec"]["workerGroupSpecs"][0];
    assert_eq!(
        (&workers["replicas"], &workers["rayStartParams"]["num-gpus"]),
        (&2.into(), &"1".into())
    );
}

#[test]
#[ignore = "needs the test cluster and MinIO: run tests/run"]
fn readmes_config_brings_a_pods_file_to_the_driver_and_the_bucket() {
    let (namespace, minio) = (Namespace::new(), Minio::start());
    let mut sandbox = namespace.sandbox();
    minio
        .env()
        .iter()
        .for_each(|(name, value)| sandbox.set(name, value));
    let config = first_yaml("README.md")
        .replace("research", &namespace.name)
        .replace("{spec: {", "{spec: {terminationGracePeriodSeconds: 0, ")
        .replace("python:3.12", Pod::IMAGE)
        .replace("s3://experiments/tuning", &minio.url("run"));
    sandbox.write("nodeferry.yaml", config);
    sandbox.run(&["up"]).ok();
    let (nodes, _watch) = (sandbox.node_ids(), sandbox.command(&["watch"]).start());
    assert_eq!(nodes.len(), 3);
    namespace
        .shell(
            &nodes[2],
            "mkdir /tmp/results && echo 0.93 > /tmp/results/accuracy",
        )
        .ok();
    wait_until("it is in the bucket", || minio.names("run") == ["accuracy"]);
    sandbox.run(&["down", "--yes"]).ok();
    assert_eq!(sandbox.read("results/accuracy"), "0.93\n");
    assert!(sandbox.node_ids().is_empty());
}
