//! Kubernetes exec by itself, with no agent on top to hide its faults.

use std::sync::Arc;

use nodeferry_transport::kubernetes::{Api, PodAddress, PodTransport, Settings};
use nodeferry_transport::{Command, Error, Outcome, Process, TerminalSize, Transport};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

use crate::harness::{Namespace, Pod, Run};

/// The verb on `pods/exec` that allows only this protocol. From Kubernetes 1.35, a WebSocket needs both.
const SPDY: &str = "create";
const WEBSOCKET: &str = "get";

async fn start_pod(namespace: &Namespace, protocol: &str) -> PodTransport {
    namespace.start([Pod::busybox("worker")]);
    let token = namespace.account("user", &[("pods", &["get"]), ("pods/exec", &[protocol])]);
    let sandbox = namespace.sandbox_as(json!({"token": token}));
    let address = PodAddress {
        namespace: namespace.name.clone(),
        name: "worker".into(),
        uid: namespace.get("worker")["metadata"]["uid"]
            .as_str()
            .unwrap()
            .into(),
        container: None,
    };
    let api = Arc::new(Api::new(Settings {
        kubeconfigs: vec![sandbox.path("../kubeconfig")],
        ..Settings::default()
    }));
    PodTransport::open(api, "worker", address).await.unwrap()
}

/// Runs a test over both protocols, side by side.
async fn on_both(test: impl AsyncFn(&Namespace, PodTransport)) {
    let on = async |protocol| {
        let namespace = Namespace::new();
        test(&namespace, start_pod(&namespace, protocol).await).await;
    };
    tokio::join!(on(SPDY), on(WEBSOCKET));
}

#[tokio::test]
#[ignore = "needs the test cluster: run tests/run"]
async fn bytes_flow_both_ways_at_once_and_arguments_meet_no_shell() {
    on_both(async |namespace, pod| {
        assert_eq!(
            pod.direct_addresses()[0].to_string(),
            namespace.get("worker")["status"]["podIP"]
        );

        // More than all the buffers on the way can hold.
        let mut sent = vec![0; 32 << 20];
        blake3::Hasher::new().finalize_xof().fill(&mut sent);
        let argument = "a b+c&d=$(e)%20\n'é";
        let command = Command::new([
            "sh",
            "-c",
            r#"printf %s "$0" >&2; cat; read more; exit 42"#,
            argument,
        ]);
        let Process {
            mut stdin,
            mut stdout,
            mut stderr,
            outcome,
            ..
        } = pod.spawn(&command).await.unwrap();
        let (mut echoed, mut complaint) = (vec![0; sent.len()], String::new());
        tokio::try_join!(stdin.write_all(&sent), stdout.read_exact(&mut echoed)).unwrap();
        drop(stdin);
        stderr.read_to_string(&mut complaint).await.unwrap();
        assert!(echoed == sent);
        assert_eq!(
            (complaint.as_str(), outcome.await),
            (argument, Outcome::Exited(42))
        );
    })
    .await;
}

#[tokio::test]
#[ignore = "needs the test cluster: run tests/run"]
async fn missing_program_is_not_started() {
    on_both(async |_, pod| {
        let process = pod.spawn(&Command::new(["no-such-program"])).await.unwrap();
        let outcome = process.outcome.await;
        assert!(
            matches!(&outcome, Outcome::NotStarted(why) if why.contains("no-such-program")),
            "{outcome:?}"
        );
    })
    .await;
}

#[tokio::test]
#[ignore = "needs the test cluster: run tests/run"]
async fn terminal_gets_its_size_and_follows_a_resize() {
    on_both(async |_, pod| {
        let script = r#"for size in "24 80" "50 132"; do
        timeout 60 sh -c 'until [ "$(stty size)" = "$0" ]; do sleep 0.02; done' "$size" 2>&- && echo "$size"
    done"#;
        let terminal = Some(TerminalSize { rows: 24, columns: 80 });
        let command = Command { terminal, ..Command::new(["sh", "-c", script]) };
        let process = pod.spawn(&command).await.unwrap();
        let mut lines = BufReader::new(process.stdout).lines();
        assert_eq!(lines.next_line().await.unwrap().unwrap(), "24 80");
        process.resize.send(TerminalSize { rows: 50, columns: 132 }).unwrap();
        assert_eq!(lines.next_line().await.unwrap().unwrap(), "50 132");
    })
    .await;
}

#[tokio::test]
#[ignore = "needs the test cluster: run tests/run"]
async fn quiet_command_outlives_the_limit_on_silence() {
    on_both(async |_, pod| {
        let process = pod.spawn(&Command::new(["sleep", "36"])).await.unwrap();
        assert_eq!(process.outcome.await, Outcome::Exited(0));
    })
    .await;
}

#[tokio::test]
#[ignore = "needs the test cluster: run tests/run"]
async fn later_pod_of_the_same_name_is_refused() {
    let namespace = Namespace::new();
    let pod = start_pod(&namespace, SPDY).await;
    namespace.kubectl(&["delete", "pod", "worker"]).run().ok();
    let command = Command::new(["touch", "/tmp/reached"]);
    assert!(matches!(
        pod.spawn(&command).await.err(),
        Some(Error::NoSuchPod { .. })
    ));
    namespace.start([Pod::busybox("worker")]);
    assert!(matches!(
        pod.spawn(&command).await.err(),
        Some(Error::Replaced { .. })
    ));
    namespace.shell("worker", "test ! -e /tmp/reached").ok();
}
