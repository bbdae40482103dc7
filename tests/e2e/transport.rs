//! Kubernetes exec by itself, with no agent on top to hide its faults.

use std::sync::Arc;

use nodeferry_transport::kubernetes::{Api, PodAddress, PodTransport, Settings};
use nodeferry_transport::{Command, Error, Outcome, Process, TerminalSize, Transport};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

use crate::harness::{Namespace, Pod, Run};

async fn start_pod(namespace: &Namespace) -> PodTransport {
    namespace.start([Pod::busybox("worker")]);
    let kubeconfigs = vec![Namespace::testbed().join("admin.conf")];
    let address = PodAddress {
        namespace: namespace.name.clone(),
        name: "worker".into(),
        uid: namespace.get("worker")["metadata"]["uid"].as_str().unwrap().into(),
        container: None,
    };
    let api = Arc::new(Api::new(Settings { kubeconfigs, ..Settings::default() }));
    PodTransport::open(api, "worker", address).await.unwrap()
}

#[tokio::test]
#[ignore = "needs the test cluster: run tests/run"]
async fn bytes_flow_both_ways_at_once_and_arguments_meet_no_shell() {
    let namespace = Namespace::new();
    let pod = start_pod(&namespace).await;
    assert_eq!(pod.direct_addresses()[0].to_string(), namespace.get("worker")["status"]["podIP"]);

    // More than all the buffers on the way can hold.
    let mut sent = vec![0; 32 << 20];
    blake3::Hasher::new().finalize_xof().fill(&mut sent);
    let argument = "a b+c&d=$(e)%20\n'é";
    let command = Command::new(["sh", "-c", r#"printf %s "$0" >&2; cat; read more; exit 42"#, argument]);
    let Process { mut stdin, mut stdout, mut stderr, outcome, .. } = pod.spawn(&command).await.unwrap();
    let (mut echoed, mut complaint) = (vec![0; sent.len()], String::new());
    tokio::try_join!(stdin.write_all(&sent), stdout.read_exact(&mut echoed)).unwrap();
    drop(stdin);
    stderr.read_to_string(&mut complaint).await.unwrap();
    assert!(echoed == sent);
    assert_eq!((complaint.as_str(), outcome.await), (argument, Outcome::Exited(42)));
}

#[tokio::test]
#[ignore = "needs the test cluster: run tests/run"]
async fn missing_program_is_not_started() {
    let namespace = Namespace::new();
    let process = start_pod(&namespace).await.spawn(&Command::new(["no-such-program"])).await.unwrap();
    let outcome = process.outcome.await;
    assert!(matches!(&outcome, Outcome::NotStarted(why) if why.contains("no-such-program")), "{outcome:?}");
}

#[tokio::test]
#[ignore = "needs the test cluster: run tests/run"]
async fn terminal_gets_its_size_and_follows_a_resize() {
    let namespace = Namespace::new();
    let script = r#"for size in "24 80" "50 132"; do
        timeout 60 sh -c 'until [ "$(stty size)" = "$0" ]; do sleep 0.02; done' "$size" 2>&- && echo "$size"
    done"#;
    let terminal = Some(TerminalSize { rows: 24, columns: 80 });
    let command = Command { terminal, ..Command::new(["sh", "-c", script]) };
    let process = start_pod(&namespace).await.spawn(&command).await.unwrap();
    let mut lines = BufReader::new(process.stdout).lines();
    assert_eq!(lines.next_line().await.unwrap().unwrap(), "24 80");
    process.resize.send(TerminalSize { rows: 50, columns: 132 }).unwrap();
    assert_eq!(lines.next_line().await.unwrap().unwrap(), "50 132");
}

#[tokio::test]
#[ignore = "needs the test cluster: run tests/run"]
async fn quiet_command_outlives_the_limit_on_silence() {
    let namespace = Namespace::new();
    let process = start_pod(&namespace).await.spawn(&Command::new(["sleep", "36"])).await.unwrap();
    assert_eq!(process.outcome.await, Outcome::Exited(0));
}

#[tokio::test]
#[ignore = "needs the test cluster: run tests/run"]
async fn later_pod_of_the_same_name_is_refused() {
    let namespace = Namespace::new();
    let pod = start_pod(&namespace).await;
    namespace.kubectl(&["delete", "pod", "worker"]).run().ok();
    let command = Command::new(["touch", "/tmp/reached"]);
    assert!(matches!(pod.spawn(&command).await.err(), Some(Error::NoSuchPod { .. })));
    namespace.start([Pod::busybox("worker")]);
    assert!(matches!(pod.spawn(&command).await.err(), Some(Error::Replaced { .. })));
    namespace.shell("worker", "test ! -e /tmp/reached").ok();
}
