//! One tenant misuses every kind of route at once, beside a quiet one.

use std::io::{Read, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use super::*;
use crate::harness::noise;

/// Of growth, in a debug build.
const MOST_MEGABYTES: u64 = 250;
const ROUNDS: usize = 12;

/// `kuberay`, with a schema that refers to itself twice.
fn deep_plugin() -> Vec<u8> {
    let mut component = std::fs::read(repository("providers/components/kuberay.wasm")).unwrap();
    let schema = std::fs::read(repository("providers/node/kuberay/src/schema.json")).unwrap();
    let at = component
        .windows(schema.len())
        .position(|found| found == schema)
        .unwrap();
    let inner = json!({"type": "object", "properties": {"a": {"$ref": "#"}}});
    let twice = format!(
        "{:1$}",
        json!({"allOf": [inner, inner]}).to_string(),
        schema.len()
    );
    component[at..at + schema.len()].copy_from_slice(twice.as_bytes());
    component
}

/// `choice` is a seeded number. No answer matters.
fn misuse(kind: usize, choice: usize, red: &Client, reader: &Client) {
    let begin = |text: String| {
        let mut stream = red.connect();
        _ = stream.write_all(text.as_bytes());
        stream
    };
    let linger = || thread::sleep(Duration::from_millis(100 + choice as u64));
    let put = |path: &str, body: Value| {
        _ = begin(red.head("PUT", path, body.to_string().len()) + &body.to_string()).read(&mut [0])
    };
    match kind {
        0 => {
            let mut downloads: Vec<_> = (0..12)
                .map(|_| begin(red.head("GET", "/v1/files?path=big", 0)))
                .collect();
            for _ in 0..3 {
                linger();
                downloads
                    .iter_mut()
                    .for_each(|stream| _ = stream.read(&mut vec![0; choice << 13]));
            }
        }
        1 => {
            let _heads: Vec<_> = (0..200)
                .map(|_| begin(format!("GET /v1/whoami HTTP/1.1\r\nx: {:x<60000}", "")))
                .collect();
            linger();
        }
        2 => {
            let _bodies: Vec<_> = (0..40)
                .map(|_| begin(red.head("PUT", C, 1 << 20) + &" ".repeat(choice << 11)))
                .collect();
            linger();
        }
        3 => {
            let config = (0..choice % 55).fold(json!(1), |config, _| json!({"a": config}));
            put(
                C,
                json!({"provider": {"plugin": "uploaded:deep", "config": config}}),
            );
            put(
                C,
                json!({"provider": {"plugin": "uploaded:deep", "config": vec![0; choice * 60]}}),
            );
        }
        4 => {
            let component =
                std::fs::read(repository("providers/components/periodic.wasm")).unwrap();
            red.send("PUT", "/v1/plugins/passing", &component);
            red.delete("/v1/plugins/passing");
        }
        _ => {
            for _ in 0..10 {
                reader.get("/v1/tenants");
                red.with_token(&format!("nft_{choice}")).get("/v1/whoami");
            }
        }
    }
}

#[test]
fn quiet_tenant_is_always_answered_and_memory_stays_within_its_bound() {
    let server = Server::start(&roll(
        json!({"red": {"quotas": {"plugin_cpu": 4}}, "blue": {}}),
    ));
    let (red, reader, blue) = (
        server.writer("red"),
        server.client(&["--tenant", "red"]),
        server.writer("blue"),
    );
    bring_up(&blue, C, local_cluster(1));
    red.send("PUT", "/v1/files?path=big", &noise("big", 40 << 20))
        .ok();
    red.send("PUT", "/v1/plugins/deep", &deep_plugin()).ok();
    let (before, is_over) = (megabytes(&server, "VmHWM:"), &AtomicBool::new(false));

    let (answer, answers) = mpsc::channel();
    thread::spawn(move || {
        while answer.send(blue.get(&format!("{C}/nodes")).status).is_ok() {
            thread::sleep(Duration::from_millis(20))
        }
    });
    thread::scope(|scope| {
        let (red, reader) = (&red, &reader);
        let misuser = |kind| {
            scope.spawn(move || {
                noise(&format!("{kind}"), ROUNDS)
                    .into_iter()
                    .for_each(|choice| misuse(kind, choice.into(), red, reader))
            })
        };
        let misusers: Vec<_> = (0..6).map(misuser).collect();
        scope.spawn(move || {
            let ends: Vec<_> = misusers.into_iter().map(|misuser| misuser.join()).collect();
            is_over.store(true, Ordering::Relaxed);
            assert!(ends.iter().all(Result::is_ok));
        });
        while !is_over.load(Ordering::Relaxed) {
            let status = answers.recv_timeout(Duration::from_secs(30));
            if status != Ok(200) {
                // Or those that wait for it would wait for ever.
                server.process.signal(Signal::KILL);
                panic!("the quiet tenant got {status:?}");
            }
        }
    });
    let growth = megabytes(&server, "VmHWM:") - before;
    assert!(growth < MOST_MEGABYTES, "the server grew by {growth} MB");
}
