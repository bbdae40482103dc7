//! The client's end: a process on the server's side, as if it ran through a transport here.

use std::convert::Infallible;

use futures::{FutureExt, Sink, SinkExt, Stream, StreamExt};
use nodeferry_base::{Error, ErrorKind, Result};
use nodeferry_transport::{Command, Outcome, Process, TerminalSize};
use tokio::io::{AsyncWriteExt, DuplexStream, duplex};
use tokio::sync::watch;
use tokio_tungstenite::tungstenite::protocol::Role;
use tokio_tungstenite::tungstenite::{self, Message};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Connection, Order, PIECE, Report, STDERR, STDIN, STDOUT, decode, encode, read_piece, socket,
};

const LOST: &str = "the connection to the server ended";

pub(crate) async fn attach(connection: impl Connection, command: &Command) -> Result<Process> {
    let lost = || {
        Error::new(
            ErrorKind::Unavailable,
            format!("{LOST} before the program started"),
        )
    };
    let (mut sink, mut messages) = socket(connection, Role::Client).await.split();
    sink.send(encode(&Order::from(command)))
        .await
        .map_err(|_| lost())?;
    let can_close_stdin = loop {
        match decode(
            &messages
                .next()
                .await
                .and_then(Result::ok)
                .ok_or_else(lost)?,
        ) {
            Some(Report::Started { can_close_stdin }) => break can_close_stdin,
            Some(Report::Refused(problem)) => return Err(problem.into()),
            _ => {}
        }
    };

    let [(stdin, input), (stdout, output), (stderr, errors)] = [(); 3].map(|()| duplex(4 * PIECE));
    let (resize, sizes) = watch::channel(command.terminal.unwrap_or_default());
    // A task, so that the streams move whether or not the outcome is being awaited.
    let carrying = AbortOnDropHandle::new(tokio::spawn(async move {
        let outcome = tokio::select! {
            outcome = receive(&mut messages, output, errors) => outcome,
            never = send(&mut sink, input, sizes) => match never {},
        };
        _ = sink.close().now_or_never();
        outcome
    }));
    Ok(Process {
        stdin: Box::new(stdin),
        stdout: Box::new(stdout),
        stderr: Box::new(stderr),
        can_close_stdin,
        resize,
        outcome: carrying
            .map(|outcome| outcome.unwrap_or_else(|_| Outcome::Unknown(LOST.into())))
            .boxed(),
    })
}

async fn receive(
    messages: &mut (impl Stream<Item = tungstenite::Result<Message>> + Unpin),
    mut stdout: DuplexStream,
    mut stderr: DuplexStream,
) -> Outcome {
    while let Some(Ok(message)) = messages.next().await {
        match (&message, decode(&message)) {
            // A stream that was dropped is one that nobody wants.
            (Message::Binary(piece), _) => match piece.split_first() {
                Some((&STDOUT, bytes)) => _ = stdout.write_all(bytes).await,
                Some((&STDERR, bytes)) => _ = stderr.write_all(bytes).await,
                _ => {}
            },
            (_, Some(Report::Exit(code))) => return Outcome::Exited(code),
            (_, Some(Report::NotStarted(why))) => return Outcome::NotStarted(why),
            (_, Some(Report::Unknown(why))) => return Outcome::Unknown(why),
            _ => {}
        }
    }
    Outcome::Unknown(LOST.into())
}

/// A failure to send shows on the receiving side as well.
async fn send(
    sink: &mut (impl Sink<Message> + Unpin),
    stdin: DuplexStream,
    mut sizes: watch::Receiver<TerminalSize>,
) -> Infallible {
    let mut stdin = Some(stdin);
    loop {
        let message = tokio::select! {
            Some(piece) = async { Some(read_piece(STDIN, stdin.as_mut()?).await) } => {
                piece.unwrap_or_else(|| {
                    stdin = None;
                    encode(&Order::CloseStdin {})
                })
            }
            Ok(()) = sizes.changed() => encode(&Order::Resize((*sizes.borrow()).into())),
            else => break,
        };
        if sink.send(message).await.is_err() {
            break;
        }
    }
    drop(stdin);
    std::future::pending().await
}
