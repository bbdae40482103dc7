//! Kubernetes' exec protocol (`v4.channel.k8s.io` and `v5`) over a WebSocket.
//!
//! Sending and receiving never wait for each other: in one loop, a program that must write before it
//! reads on would deadlock with a host that must send before it receives.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytes::{BufMut, Bytes, BytesMut};
use futures::{FutureExt, Sink, SinkExt, Stream, StreamExt};
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream, duplex};
use tokio::sync::watch;
use tokio::time::{Instant, MissedTickBehavior, timeout};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::{self, Message};
use tokio_util::task::AbortOnDropHandle;

use crate::{Command, Outcome, Process, TerminalSize};

// A message's first byte names its channel.
const STDIN: u8 = 0;
const STDOUT: u8 = 1;
const STDERR: u8 = 2;
const STATUS: u8 = 3;
const RESIZE: u8 = 4;
const CLOSE: u8 = 255;

const MESSAGE_BYTES: usize = 128 * 1024;
/// How much of each stream may wait in memory.
const BUFFER_BYTES: usize = 512 * 1024;

/// Often enough for proxies that drop idle connections.
const HEARTBEAT: Duration = Duration::from_secs(5);
const SILENCE: Duration = Duration::from_secs(30);
/// The server answers a ping only after the program has read the input before it, so silence proves
/// little while input is waiting. TCP keepalive covers this case sooner.
const SILENCE_BEHIND_INPUT: Duration = Duration::from_secs(3600);

/// Bytes of input: those sent, and those that a pong has shown to have arrived.
#[derive(Default)]
struct InputCount {
    sent: AtomicU64,
    arrived: AtomicU64,
}

pub(super) fn attach<S>(socket: WebSocketStream<S>, command: &Command, can_close_stdin: bool) -> Process
where
    S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
{
    let (stdin, input) = duplex(BUFFER_BYTES);
    let (stdout, output) = duplex(BUFFER_BYTES);
    let (stderr, errors) = duplex(BUFFER_BYTES);
    let (resize, mut sizes) = watch::channel(command.terminal.unwrap_or_default());
    sizes.mark_changed();
    let outgoing = Outgoing {
        input,
        sizes,
        reading: command.stdin,
        resizing: command.terminal.is_some(),
        can_close_stdin,
    };

    let connection = AbortOnDropHandle::new(tokio::spawn(async move {
        let (sink, stream) = socket.split();
        let count = InputCount::default();
        // A send fails when the program has ended, and its status may still be on the way.
        let send = outgoing.send(sink, &count).then(|_| std::future::pending());
        tokio::select! {
            outcome = receive(stream, output, errors, &count) => outcome,
            outcome = send => outcome,
        }
    }));
    Process {
        stdin: if command.stdin { Box::new(stdin) } else { Box::new(tokio::io::sink()) },
        stdout: Box::new(stdout),
        stderr: Box::new(stderr),
        can_close_stdin,
        resize,
        outcome: connection
            .map(|ended| ended.unwrap_or_else(|error| Outcome::Unknown(error.to_string())))
            .boxed(),
    }
}

struct Outgoing {
    input: DuplexStream,
    sizes: watch::Receiver<TerminalSize>,
    reading: bool,
    resizing: bool,
    can_close_stdin: bool,
}

impl Outgoing {
    async fn send<S: Sink<Message> + Unpin>(
        mut self,
        mut sink: S,
        count: &InputCount,
    ) -> Result<(), S::Error> {
        let mut heartbeat = tokio::time::interval_at(Instant::now() + HEARTBEAT, HEARTBEAT);
        heartbeat.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut buffer = BytesMut::new();
        loop {
            if self.reading && buffer.is_empty() {
                buffer.reserve(MESSAGE_BYTES);
                buffer.put_u8(STDIN);
            }
            let message = tokio::select! {
                read = self.input.read_buf(&mut buffer), if self.reading => match read {
                    Ok(bytes @ 1..) => {
                        count.sent.fetch_add(bytes as u64, Relaxed);
                        Message::Binary(buffer.split().freeze())
                    }
                    _ => {
                        self.reading = false;
                        if !self.can_close_stdin {
                            continue;
                        }
                        Message::Binary(Bytes::from_static(&[CLOSE, STDIN]))
                    }
                },
                Ok(()) = self.sizes.changed(), if self.resizing => {
                    let size = *self.sizes.borrow_and_update();
                    let size = json!({"Width": size.columns, "Height": size.rows}).to_string();
                    Message::binary([&[RESIZE], size.as_bytes()].concat())
                }
                _ = heartbeat.tick() => Message::Ping(count.sent.load(Relaxed).to_be_bytes().to_vec().into()),
            };
            sink.send(message).await?;
        }
    }
}

async fn receive(
    mut stream: impl Stream<Item = tungstenite::Result<Message>> + Unpin,
    mut output: DuplexStream,
    mut errors: DuplexStream,
    count: &InputCount,
) -> Outcome {
    let mut silent = Duration::ZERO;
    loop {
        let Ok(message) = timeout(HEARTBEAT, stream.next()).await else {
            silent += HEARTBEAT;
            let input_waits = count.sent.load(Relaxed) > count.arrived.load(Relaxed);
            if silent >= if input_waits { SILENCE_BEHIND_INPUT } else { SILENCE } {
                return Outcome::Unknown(format!("the connection was silent for {} s", silent.as_secs()));
            }
            continue;
        };
        silent = Duration::ZERO;
        match message {
            // Writing fails only if the caller dropped that stream, and then its bytes are not wanted.
            Some(Ok(Message::Binary(message))) => match message.split_first() {
                Some((&STDOUT, bytes)) => _ = output.write_all(bytes).await,
                Some((&STDERR, bytes)) => _ = errors.write_all(bytes).await,
                Some((&STATUS, status)) if !status.is_empty() => return outcome(status),
                _ => {}
            },
            Some(Ok(Message::Pong(echo))) => {
                if let Ok(arrived) = echo[..].try_into() {
                    count.arrived.store(u64::from_be_bytes(arrived), Relaxed);
                }
            }
            Some(Ok(Message::Close(_))) | None => {
                return Outcome::Unknown("the connection was closed".into());
            }
            Some(Ok(_)) => {}
            Some(Err(error)) => return Outcome::Unknown(format!("the connection broke: {error}")),
        }
    }
}

fn outcome(status: &[u8]) -> Outcome {
    let status: Value = serde_json::from_slice(status).unwrap_or_default();
    if status["status"] == "Success" {
        return Outcome::Exited(0);
    }
    let mut causes = status["details"]["causes"].as_array().into_iter().flatten();
    let code = causes.find(|cause| cause["reason"] == "ExitCode");
    if let Some(code) = code.and_then(|cause| cause["message"].as_str()?.parse().ok()) {
        return Outcome::Exited(code);
    }
    // A runtime tells a failure to start from any other only in words.
    let message = status["message"].as_str().unwrap_or("the node sent no exit status");
    match ["unable to start container process: ", "exec failed: ", "failed to start exec"]
        .iter()
        .find_map(|sign| message.split_once(sign))
    {
        Some((_, reason)) => Outcome::NotStarted(reason.trim_end_matches(": unknown").trim().to_owned()),
        None => Outcome::Unknown(message.to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use tokio_tungstenite::tungstenite::protocol::Role;

    use super::*;

    const SUCCESS: &[u8] = b"\x03{\"status\": \"Success\"}";

    /// Stands in for the server, to produce what a real one will not on demand.
    async fn connect(can_close_stdin: bool) -> (Process, WebSocketStream<DuplexStream>) {
        let (near, far) = duplex(4096);
        let near = WebSocketStream::from_raw_socket(near, Role::Client, None).await;
        let far = WebSocketStream::from_raw_socket(far, Role::Server, None).await;
        (attach(near, &Command::new(["cat"]), can_close_stdin), far)
    }

    #[tokio::test]
    async fn stream_that_ends_without_a_status_has_an_unknown_outcome() {
        let (mut process, mut server) = connect(true).await;
        server.send(Message::binary(&b"\x01half"[..])).await.unwrap();
        server.close(None).await.unwrap();
        let mut output = String::new();
        process.stdout.read_to_string(&mut output).await.unwrap();
        assert_eq!(output, "half");
        assert!(matches!(process.outcome.await, Outcome::Unknown(_)));
    }

    #[tokio::test]
    async fn output_flows_while_input_is_blocked() {
        let (Process { mut stdin, mut stdout, outcome, .. }, mut server) = connect(true).await;
        stdin.write_all(&vec![0; BUFFER_BYTES]).await.unwrap();
        let reader = tokio::spawn(async move { tokio::io::copy(&mut stdout, &mut tokio::io::sink()).await });
        for _ in 0..4 {
            server.send(Message::binary(vec![STDOUT; BUFFER_BYTES + 1])).await.unwrap();
        }
        server.send(Message::binary(SUCCESS)).await.unwrap();
        assert_eq!(outcome.await, Outcome::Exited(0));
        assert_eq!(reader.await.unwrap().unwrap(), 4 * BUFFER_BYTES as u64);
    }

    #[tokio::test]
    async fn end_of_input_is_sent_only_to_a_server_that_knows_it_and_a_quiet_one_is_pinged() {
        let (process, mut server) = connect(true).await;
        drop(process.stdin);
        assert_eq!(server.next().await.unwrap().unwrap(), Message::binary(vec![CLOSE, STDIN]));

        let (process, mut server) = connect(false).await;
        drop(process.stdin);
        assert!(server.next().await.unwrap().unwrap().is_ping());
    }

    #[test]
    fn status_tells_an_exit_from_a_failure_to_start_and_from_a_broken_stream() {
        let exited =
            br#"{"status": "Failure", "details": {"causes": [{"reason": "ExitCode", "message": "42"}]}}"#;
        assert_eq!(outcome(exited), Outcome::Exited(42));
        let missing =
            br#"{"message": "OCI runtime exec failed: unable to start container process: no sh: unknown"}"#;
        assert_eq!(outcome(missing), Outcome::NotStarted("no sh".into()));
        assert_eq!(outcome(br#"{"message": "stream reset"}"#), Outcome::Unknown("stream reset".into()));
        assert!(matches!(outcome(b"{\"status\": \"Succ"), Outcome::Unknown(_)));
    }
}
