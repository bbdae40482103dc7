//! The server's end: runs the process that the client asks for.

use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use futures::future::{BoxFuture, ready};
use futures::{Sink, SinkExt, Stream, StreamExt, stream};
use nodeferry_base::{Error, Result};
use nodeferry_transport::{Command, Outcome, Process, Reader, TerminalSize, Transport, Writer};
use tokio::io::AsyncWriteExt;
use tokio::sync::watch;
use tokio::time::{Instant, interval_at, timeout};
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::Role;

use super::{
    Connection, HEARTBEAT, Order, Report, STDERR, STDIN, STDOUT, decode, encode, read_piece, socket,
};
use crate::api::Caller;
use crate::quota::Transfer;

/// How long a client has to send its command, and to take its leave.
const PATIENCE: Duration = Duration::from_secs(30);

pub(crate) struct Relay<'a> {
    pub(crate) transport: &'a dyn Transport,
    pub(crate) caller: &'a Caller,
    pub(crate) transfer: Transfer,
}

impl Relay<'_> {
    /// Returns when the process has ended or the client has gone.
    pub(crate) async fn run(self, connection: impl Connection) {
        let (mut sink, messages) = socket(connection, Role::Server).await.split();
        let mut messages = messages
            .scan((), |(), message| ready(message.ok()))
            .filter(|message| ready(message.is_text() || message.is_binary()));
        let first = timeout(PATIENCE, messages.next()).await.ok().flatten();
        let last = match self.start(first).await {
            Err(error) => Report::Refused(self.caller.problem(error)),
            Ok(Process {
                stdin,
                stdout,
                stderr,
                can_close_stdin,
                resize,
                outcome,
            }) => {
                let output = async {
                    sink.send(encode(&Report::Started { can_close_stdin }))
                        .await
                        .ok()?;
                    self.send_output(&mut sink, stdout, stderr, outcome).await
                };
                tokio::select! {
                    outcome = output => match outcome {
                        Some(Outcome::Exited(code)) => Report::Exit(code),
                        Some(Outcome::NotStarted(why)) => Report::NotStarted(self.caller.show(&why)),
                        Some(Outcome::Unknown(why)) => Report::Unknown(self.caller.show(&why)),
                        None => return,
                    },
                    () = self.obey(&mut messages, stdin, resize) => return,
                }
            }
        };
        // Closing with input unread would reset the connection, and could destroy the last output.
        let leave = async {
            _ = sink.send(encode(&last)).await;
            _ = sink.close().await;
        };
        let mut drain = pin!(messages.count());
        tokio::select! {
            () = leave => drop(timeout(PATIENCE, drain).await),
            _ = &mut drain => {}
        }
    }

    async fn start(&self, first: Option<Message>) -> Result<Process> {
        match first.as_ref().and_then(decode) {
            Some(Order::Start {
                argv,
                stdin,
                terminal,
            }) if !argv.is_empty() => Ok(self
                .transport
                .spawn(&Command {
                    argv,
                    stdin,
                    terminal: terminal.map(Into::into),
                })
                .await?),
            _ => Err(Error::usage(
                r#"the first message must be {"start": {"argv": [PROGRAM, …]}}"#,
            )),
        }
    }

    /// Returns once the client has gone, or has broken the protocol.
    async fn obey(
        &self,
        messages: &mut (impl Stream<Item = Message> + Unpin),
        stdin: Writer,
        resize: watch::Sender<TerminalSize>,
    ) {
        let mut stdin = Some(stdin);
        while let Some(message) = messages.next().await {
            match (&message, decode(&message)) {
                (Message::Binary(piece), _) if piece.first() == Some(&STDIN) => {
                    self.transfer.count(piece.len() as u64);
                    // A program that has stopped reading says why in its outcome.
                    if let Some(input) = &mut stdin
                        && (input.write_all(&piece[1..]).await.is_err()
                            || input.flush().await.is_err())
                    {
                        stdin = None;
                    }
                }
                (_, Some(Order::Resize(size))) => _ = resize.send_replace(size.into()),
                (_, Some(Order::CloseStdin {})) => stdin = None,
                _ => return,
            }
        }
    }

    /// None if the client has gone.
    async fn send_output(
        &self,
        sink: &mut (impl Sink<Message> + Unpin),
        stdout: Reader,
        stderr: Reader,
        mut outcome: BoxFuture<'static, Outcome>,
    ) -> Option<Outcome> {
        let mut pieces =
            pin!(stream::select(pieces(STDOUT, stdout), pieces(STDERR, stderr)).fuse());
        let mut heartbeat = interval_at(Instant::now() + HEARTBEAT, HEARTBEAT);
        let mut ended = None;
        while !pieces.is_done() || ended.is_none() {
            let message = tokio::select! {
                piece = pieces.next(), if !pieces.is_done() => piece,
                outcome = &mut outcome, if ended.is_none() => {
                    ended = Some(outcome);
                    None
                }
                _ = heartbeat.tick() => Some(Message::Ping(Bytes::new())),
            };
            if let Some(message) = message {
                self.transfer.count(message.len() as u64);
                sink.send(message).await.ok()?;
            }
        }
        ended
    }
}

fn pieces(name: u8, reader: Reader) -> impl Stream<Item = Message> + Send {
    stream::unfold(reader, move |mut reader| async move {
        Some((read_piece(name, &mut reader).await?, reader))
    })
}
