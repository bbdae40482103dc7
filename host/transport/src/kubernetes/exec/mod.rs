//! Kubernetes' exec protocol, over SPDY or a WebSocket.
//!
//! Sending and receiving never wait for each other: in one loop, a program that must write before it
//! reads on would deadlock with a host that must send before it receives.

mod spdy;
mod websocket;

use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures::{FutureExt, Sink, SinkExt, Stream, StreamExt};
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream, duplex};
use tokio::sync::watch;
use tokio::time::{Instant, MissedTickBehavior, timeout};
use tokio_tungstenite::WebSocketStream;
use tokio_util::task::AbortOnDropHandle;

use crate::{Command, Outcome, Process, TerminalSize};

/// Longer messages cost the API server more for each byte.
const MESSAGE_BYTES: usize = 32 * 1024;
/// How much of each stream may wait in memory.
const BUFFER_BYTES: usize = 512 * 1024;

/// Often enough for proxies that drop idle connections.
const HEARTBEAT: Duration = Duration::from_secs(5);
const SILENCE: Duration = Duration::from_secs(30);
/// The server answers a ping only after the program has read the input before it, so silence proves
/// little while input is waiting. TCP keepalive covers this case sooner.
const SILENCE_BEHIND_INPUT: Duration = Duration::from_secs(3600);
/// The node takes this much input even if the program reads none.
const PIPE_BYTES: u64 = 64 << 10;

/// Bytes of input: those sent, and those that a pong has shown to have arrived.
#[derive(Default)]
struct InputCount {
    sent: AtomicU64,
    arrived: AtomicU64,
}

impl InputCount {
    fn silence_limit(&self) -> Duration {
        let may_wait = self.sent.load(Relaxed) > self.arrived.load(Relaxed).max(PIPE_BYTES);
        if may_wait {
            SILENCE_BEHIND_INPUT
        } else {
            SILENCE
        }
    }
}

enum Sent {
    Input(Bytes),
    EndOfInput,
    /// The terminal's, as JSON.
    Size(String),
    Ping {
        input_sent: u64,
    },
}

enum Received {
    Output(Bytes),
    Errors(Bytes),
    Status(Bytes),
    StreamOpened,
    InputArrived(u64),
    /// Only a sign of life.
    Other,
}

pub(super) trait Socket: AsyncRead + AsyncWrite + Send + Unpin + 'static {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Socket for T {}

trait Wire:
    Sink<Sent, Error = io::Error> + Stream<Item = io::Result<Received>> + Send + 'static
{
}
impl<T: Sink<Sent, Error = io::Error> + Stream<Item = io::Result<Received>> + Send + 'static> Wire
    for T
{
}

pub(super) fn over_spdy(socket: impl Socket, command: &Command) -> Process {
    attach(spdy::wire(socket, command.clone()), command, true)
}

pub(super) fn over_websocket(
    socket: WebSocketStream<impl Socket>,
    command: &Command,
    can_close_stdin: bool,
) -> Process {
    attach(
        std::future::ready(Ok(websocket::wire(socket))),
        command,
        can_close_stdin,
    )
}

fn attach(
    wire: impl Future<Output = io::Result<impl Wire>> + Send + 'static,
    command: &Command,
    can_close_stdin: bool,
) -> Process {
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
        let (sink, stream) = match timeout(SILENCE, wire)
            .await
            .unwrap_or_else(|late| Err(late.into()))
        {
            Ok(wire) => wire.split(),
            Err(error) => return broken(&error),
        };
        let count = InputCount::default();
        // A send fails when the program has ended, and its status may still be on the way.
        let send = outgoing.send(sink, &count).then(|_| std::future::pending());
        tokio::select! {
            outcome = receive(stream, output, errors, &count) => outcome,
            outcome = send => outcome,
        }
    }));
    Process {
        stdin: if command.stdin {
            Box::new(stdin)
        } else {
            Box::new(tokio::io::sink())
        },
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
    async fn send(
        mut self,
        mut sink: impl Sink<Sent, Error = io::Error> + Unpin,
        count: &InputCount,
    ) -> io::Result<()> {
        let mut heartbeat = tokio::time::interval_at(Instant::now() + HEARTBEAT, HEARTBEAT);
        heartbeat.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut buffer = BytesMut::new();
        loop {
            buffer.reserve(MESSAGE_BYTES);
            let message = tokio::select! {
                read = self.input.read_buf(&mut buffer), if self.reading => match read {
                    Ok(bytes @ 1..) => {
                        count.sent.fetch_add(bytes as u64, Relaxed);
                        Sent::Input(buffer.split().freeze())
                    }
                    _ => {
                        self.reading = false;
                        if !self.can_close_stdin {
                            continue;
                        }
                        Sent::EndOfInput
                    }
                },
                Ok(()) = self.sizes.changed(), if self.resizing => {
                    let size = *self.sizes.borrow_and_update();
                    Sent::Size(json!({"Width": size.columns, "Height": size.rows}).to_string())
                }
                _ = heartbeat.tick() => Sent::Ping { input_sent: count.sent.load(Relaxed) },
            };
            sink.send(message).await?;
        }
    }
}

async fn receive(
    mut stream: impl Stream<Item = io::Result<Received>> + Unpin,
    mut output: DuplexStream,
    mut errors: DuplexStream,
    count: &InputCount,
) -> Outcome {
    let mut silent = Duration::ZERO;
    loop {
        let Ok(message) = timeout(HEARTBEAT, stream.next()).await else {
            silent += HEARTBEAT;
            if silent >= count.silence_limit() {
                return Outcome::Unknown(format!(
                    "the connection was silent for {} s",
                    silent.as_secs()
                ));
            }
            continue;
        };
        silent = Duration::ZERO;
        match message {
            // Writing fails only if the caller dropped that stream, and then its bytes are not wanted.
            Some(Ok(Received::Output(bytes))) => _ = output.write_all(&bytes).await,
            Some(Ok(Received::Errors(bytes))) => _ = errors.write_all(&bytes).await,
            Some(Ok(Received::Status(status))) if !status.is_empty() => return outcome(&status),
            Some(Ok(Received::InputArrived(arrived))) => count.arrived.store(arrived, Relaxed),
            Some(Ok(_)) => {}
            Some(Err(error)) => return broken(&error),
            None => return Outcome::Unknown("the connection was closed".into()),
        }
    }
}

fn broken(error: &io::Error) -> Outcome {
    Outcome::Unknown(format!("the connection broke: {error}"))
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
    let message = status["message"]
        .as_str()
        .unwrap_or("the node sent no exit status");
    match [
        "unable to start container process: ",
        "exec failed: ",
        "failed to start exec",
    ]
    .iter()
    .find_map(|sign| message.split_once(sign))
    {
        Some((_, reason)) => {
            Outcome::NotStarted(reason.trim_end_matches(": unknown").trim().to_owned())
        }
        None => Outcome::Unknown(message.to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use tokio_tungstenite::tungstenite::Message;
    use tokio_tungstenite::tungstenite::protocol::Role;

    use super::websocket::{CLOSE, STDIN, STDOUT};
    use super::*;

    const SUCCESS: &[u8] = b"\x03{\"status\": \"Success\"}";

    /// Stands in for the server, to produce what a real one will not on demand.
    async fn connect(can_close_stdin: bool) -> (Process, WebSocketStream<DuplexStream>) {
        let (near, far) = duplex(4096);
        let near = WebSocketStream::from_raw_socket(near, Role::Client, None).await;
        let far = WebSocketStream::from_raw_socket(far, Role::Server, None).await;
        (
            over_websocket(near, &Command::new(["cat"]), can_close_stdin),
            far,
        )
    }

    #[tokio::test]
    async fn stream_that_ends_without_a_status_has_an_unknown_outcome() {
        let (mut process, mut server) = connect(true).await;
        server
            .send(Message::binary(&b"\x01half"[..]))
            .await
            .unwrap();
        server.close(None).await.unwrap();
        let mut output = String::new();
        process.stdout.read_to_string(&mut output).await.unwrap();
        assert_eq!(output, "half");
        assert!(matches!(process.outcome.await, Outcome::Unknown(_)));
    }

    #[tokio::test]
    async fn spdy_that_ends_anywhere_before_the_status_has_an_unknown_outcome() {
        let replies = b"\x80\x03\0\x02\0\0\0\x04\0\0\0\x01".repeat(4);
        let whole = [
            &replies,
            &b"\0\0\0\x05\0\0\0\x02hi\0\0\0\x01\0\0\0\x15"[..],
            &SUCCESS[1..],
        ]
        .concat();
        for length in 0..=whole.len() {
            let socket =
                tokio::io::join(io::Cursor::new(whole[..length].to_vec()), tokio::io::sink());
            let outcome = over_spdy(socket, &Command::new(["cat"])).outcome.await;
            assert_eq!(
                matches!(outcome, Outcome::Unknown(_)),
                length < whole.len(),
                "{length}: {outcome:?}"
            );
        }
    }

    #[tokio::test]
    async fn output_flows_while_input_is_blocked() {
        let (
            Process {
                mut stdin,
                mut stdout,
                outcome,
                ..
            },
            mut server,
        ) = connect(true).await;
        stdin.write_all(&vec![0; BUFFER_BYTES]).await.unwrap();
        let reader =
            tokio::spawn(async move { tokio::io::copy(&mut stdout, &mut tokio::io::sink()).await });
        for _ in 0..4 {
            server
                .send(Message::binary(vec![STDOUT; BUFFER_BYTES + 1]))
                .await
                .unwrap();
        }
        server.send(Message::binary(SUCCESS)).await.unwrap();
        assert_eq!(outcome.await, Outcome::Exited(0));
        assert_eq!(reader.await.unwrap().unwrap(), 4 * BUFFER_BYTES as u64);
    }

    #[tokio::test]
    async fn end_of_input_is_sent_only_to_a_server_that_knows_it_and_a_quiet_one_is_pinged() {
        let (process, mut server) = connect(true).await;
        drop(process.stdin);
        assert_eq!(
            server.next().await.unwrap().unwrap(),
            Message::binary(vec![CLOSE, STDIN])
        );

        let (process, mut server) = connect(false).await;
        drop(process.stdin);
        assert!(server.next().await.unwrap().unwrap().is_ping());
    }

    #[test]
    fn long_silence_is_borne_only_behind_input_that_could_be_stuck() {
        let limit = |sent: u64, arrived: u64| {
            InputCount {
                sent: sent.into(),
                arrived: arrived.into(),
            }
            .silence_limit()
        };
        assert_eq!(
            [limit(0, 0), limit(100, 0), limit(1 << 20, 1 << 20)],
            [SILENCE; 3]
        );
        assert_eq!(limit(1 << 20, 100), SILENCE_BEHIND_INPUT);
    }

    #[test]
    fn status_tells_an_exit_from_a_failure_to_start_and_from_a_broken_stream() {
        let exited =
            br#"{"status": "Failure", "details": {"causes": [{"reason": "ExitCode", "message": "42"}]}}"#;
        assert_eq!(outcome(exited), Outcome::Exited(42));
        let missing =
            br#"{"message": "OCI runtime exec failed: unable to start container process: no sh: unknown"}"#;
        assert_eq!(outcome(missing), Outcome::NotStarted("no sh".into()));
        assert_eq!(
            outcome(br#"{"message": "stream reset"}"#),
            Outcome::Unknown("stream reset".into())
        );
        assert!(matches!(
            outcome(b"{\"status\": \"Succ"),
            Outcome::Unknown(_)
        ));
    }
}
