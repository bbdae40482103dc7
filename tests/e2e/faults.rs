//! Things that break in mid-transfer. None may leave a torn file, a process or a temporary file.

use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{
    Pod, Proxy, Run, Running, SharedPod, assert_same_tree, noise, wait_until_midway,
};

const SIZE: usize = 24 << 20;

/// A slow sync that replaces the file `weights`.
pub(crate) struct Transfer {
    pub(crate) pod: SharedPod,
    places: [&'static str; 2],
    /// The same two folders, as the test sees them.
    folders: [&'static str; 2],
}

impl Transfer {
    pub(crate) fn pull(pod: SharedPod) -> Self {
        Self {
            pod,
            places: ["w:/data/model", "model"],
            folders: ["pod/model", "model"],
        }
    }

    pub(crate) fn push(pod: SharedPod) -> Self {
        Self {
            pod,
            places: ["model", "w:/data/model"],
            folders: ["model", "pod/model"],
        }
    }

    /// Returns once a quarter of the file has arrived.
    pub(crate) fn start(&self, route: &str) -> Running {
        let (sandbox, [source, destination]) = (&self.pod.sandbox, self.folders);
        let content = noise("new", SIZE);
        sandbox.write(format!("{source}/weights"), &content);
        sandbox.write(format!("{destination}/weights"), "old");
        let running = self
            .sync()
            .args(["--bandwidth", "2M", "--route", route])
            .start();
        wait_until_midway(&sandbox.path(destination), &content);
        running
    }

    fn sync(&self) -> Command {
        self.pod
            .sandbox
            .command(&["sync", self.places[0], self.places[1], "--json"])
    }

    #[track_caller]
    fn assert_old(&self) {
        assert_eq!(
            self.pod
                .sandbox
                .read(format!("{}/weights", self.folders[1])),
            "old"
        );
    }

    /// The trees are equal, so no temporary file remains either.
    #[track_caller]
    pub(crate) fn assert_finished(&self) {
        assert_same_tree(
            self.pod.sandbox.path(self.folders[0]),
            self.pod.sandbox.path(self.folders[1]),
        );
        self.pod.wait_until_no_agent_runs();
    }

    /// `summary` is of the command that finished the job.
    #[track_caller]
    fn assert_resumed(&self, summary: &Value) {
        // One that reconnected counts its first attempt too, which sent a quarter at least.
        let afresh = if summary["transfers"][0]["reconnections"] == 0 {
            SIZE
        } else {
            SIZE + SIZE / 4
        };
        assert!(
            summary["data_bytes"].as_u64().unwrap() < afresh as u64,
            "it started afresh: {summary}"
        );
        self.assert_finished();
    }
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn killed_host_leaves_the_old_file_and_the_next_sync_resumes() {
    for transfer in [Transfer::pull, Transfer::push].map(|direction| direction(SharedPod::start()))
    {
        let running = transfer.start("auto");
        running.signal(Signal::KILL);
        running.wait().exits(137);
        transfer.pod.wait_until_no_agent_runs();
        transfer.assert_old();
        transfer.assert_resumed(&transfer.sync().run().ok().json());
    }
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn ctrl_c_leaves_the_old_file_and_the_next_sync_resumes() {
    let transfer = Transfer::push(SharedPod::start());
    let running = transfer.start("auto");
    running.signal(Signal::INT);
    running.wait().exits(130).says("interrupted");
    transfer.pod.wait_until_no_agent_runs();
    transfer.assert_old();
    transfer.assert_resumed(&transfer.sync().run().ok().json());
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn killed_agent_is_started_again_and_the_sync_resumes() {
    for transfer in [Transfer::pull, Transfer::push].map(|direction| direction(SharedPod::start()))
    {
        let running = transfer.start("auto");
        transfer
            .pod
            .shell("kill -9 $(ps -o pid,comm | awk '$2 == \"nodeferry-agent\" { print $1 }')");
        let summary = running.wait().ok().says("connecting again").json();
        assert_eq!(summary["transfers"][0]["reconnections"], 1);
        transfer.assert_resumed(&summary);
    }
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn file_that_is_rewritten_between_two_attempts_is_never_a_mixture() {
    let transfer = Transfer::pull(SharedPod::start());
    let running = transfer.start("exec");
    running.signal(Signal::KILL);
    running.wait().exits(137);
    transfer
        .pod
        .sandbox
        .write("pod/model/weights", noise("newer", SIZE));
    transfer.sync().run().ok();
    transfer.assert_finished();
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn cp_that_reconnects_does_not_copy_into_its_own_first_attempt() {
    let pod = SharedPod::start();
    let proxy = Proxy::before(&pod.sandbox, None);
    let content = noise("new", SIZE / 2);
    pod.sandbox.write("pod/model/weights", &content);
    let running = pod
        .sandbox
        .command(&[
            "cp",
            "w:/data/model",
            "out",
            "--route",
            "exec",
            "--bandwidth",
            "2M",
        ])
        .start();
    wait_until_midway(&pod.sandbox.path("out"), &content);
    proxy.cut();
    running.wait().ok().says("connecting again");
    assert_same_tree(pod.sandbox.path("pod/model"), pod.sandbox.path("out"));
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn deleted_pod_fails_the_sync_and_its_successor_finishes_it() {
    let transfer = Transfer::pull(SharedPod::start());
    let SharedPod { namespace, sandbox } = &transfer.pod;
    let running = transfer.start("auto");
    // A pod's processes outlive its record for a moment, so hold the transfer until they are gone.
    running.signal(Signal::STOP);
    let mut witness = namespace
        .kubectl(&["exec", "w", "--", "sh", "-c", "echo here; sleep 1000"])
        .start();
    witness.wait_for("here");
    namespace.kubectl(&["delete", "pod", "w"]).run().ok();
    witness.wait();
    running.signal(Signal::CONT);
    running.wait().exits(1).says("there is no pod w");
    transfer.assert_old();

    namespace.start([Pod::busybox("w").mount(&sandbox.path("pod"), "/data")]);
    transfer.sync().run().ok();
    transfer.assert_finished();
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn api_restart_is_outlasted_and_the_sync_resumes() {
    let transfer = Transfer::pull(SharedPod::start());
    let running = transfer.start("exec");
    Command::new(std::env::var_os("TESTBED").unwrap())
        .args(["restart-api", "2"])
        .run()
        .ok();
    let summary = running.wait().ok().says("connecting again").json();
    assert_eq!(summary["routes"], json!(["exec"]));
    transfer.assert_resumed(&summary);
}
