//! Runs a command on a node, and streams what it prints.

use std::convert::Infallible;
use std::ffi::OsString;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::Path;
use axum::response::IntoResponse;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures::future::OptionFuture;
use futures::stream;
use http::header::CONTENT_TYPE;
use nodeferry_base::{Error, ErrorKind, Result};
use nodeferry_cluster::node::{Exec, NodeError, NodeLink, Stream};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio::time::sleep;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::nodes::NodePath;
use super::problem::Detail;
use super::route::NDJSON;
use super::{Caller, Problem, Reply, Route};
use crate::quota::Transfer;
use crate::token::Role;
use crate::tunnel::HEARTBEAT;

/// Pieces of output that may wait for a slow client. After them, the command waits.
const BACKLOG: usize = 4;

pub(crate) fn routes() -> Vec<Route> {
    vec![
        Route::post(
            "/v1/clusters/{cluster}/nodes/{node}/exec",
            Role::Write,
            exec,
        )
        .about(
            "exec",
            "Run a command, which is ended if the client leaves, and stream its output",
        )
        .body::<Command>()
        .reply::<Line>()
        .gives(NDJSON),
    ]
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Command {
    /// The program and its arguments. No shell reads them.
    #[schemars(length(min = 1))]
    argv: Vec<String>,
    /// All of its input, in base64.
    stdin: Option<String>,
    /// The container, if not the pod's default one.
    container: Option<String>,
    /// Seconds after which the command is ended.
    #[schemars(extend("exclusiveMinimum" = 0))]
    timeout: Option<f64>,
}

/// The last line is `exit` or `error`. An empty object only keeps a quiet connection open.
#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(rename = "ExecLine")]
enum Line {
    /// In base64.
    Stdout(String),
    /// In base64.
    Stderr(String),
    /// The exit code, or 128 plus the signal. 127 if there is no such program, and 126 if it cannot run.
    Exit(u8),
    Error(Box<Detail>),
    #[serde(untagged)]
    Heartbeat(Nothing),
}

#[derive(Serialize, JsonSchema)]
#[schemars(inline, deny_unknown_fields)]
struct Nothing {}

/// A [`Command`] that has been checked.
struct Run {
    argv: Vec<OsString>,
    input: Option<Vec<u8>>,
    patience: Duration,
}

impl Command {
    fn check(&self) -> Reply<Run> {
        if self.argv.is_empty() || self.argv.iter().any(|word| word.contains('\0')) {
            return Err(Problem::usage(
                "`argv` must be a program and its arguments, with no NUL in them",
            ));
        }
        let input = self
            .stdin
            .as_ref()
            .map(|text| BASE64_STANDARD.decode(text))
            .transpose();
        let input =
            input.map_err(|_| Problem::usage("`stdin` must be in base64, with its padding"))?;
        if self.timeout.is_some_and(|seconds| seconds <= 0.0) {
            return Err(Problem::usage(
                "`timeout` must be more than 0 seconds. For none, leave it out",
            ));
        }
        let patience = self
            .timeout
            .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        let argv = self.argv.iter().map(OsString::from).collect();
        Ok(Run {
            argv,
            input,
            patience: patience.unwrap_or(Duration::MAX),
        })
    }
}

async fn exec(
    caller: Caller,
    Path(path): Path<NodePath>,
    Json(command): Json<Command>,
) -> Reply<impl IntoResponse> {
    let run = command.check()?;
    // Arguments may hold secrets.
    caller.note(format!("ran {:.200}", command.argv[0]));
    let transfer = caller.tenant()?.quota().command()?;
    transfer.count(run.input.as_ref().map_or(0, Vec::len) as u64);
    let link = tokio::select! {
        link = reach(&caller, &path.node, command.container.as_deref()) => link?,
        () = caller.abandoned() => return Err(Problem::usage("the client left, so the command was not run")),
        () = caller.ended() => return Err(cut_off().into()),
    };

    let (output, pieces) = mpsc::channel(BACKLOG);
    let cancel = CancellationToken::new();
    let _running = cancel.clone().drop_guard();
    // A task, so that the command is ended on time even while the client reads nothing.
    let ending = caller.server().tasks.clone().spawn(async move {
        match run.on(&link, output, cancel, caller.ended()).await {
            Ok(code) => Line::Exit(code),
            Err(error) => Line::Error(caller.problem(error).error),
        }
    });
    let lines = Lines {
        pieces,
        ending: Some(ending),
        last: None,
        transfer,
        _running,
    };
    let lines = stream::unfold(lines, async |mut lines| {
        let mut text = serde_json::to_vec(&lines.next().await?).ok()?;
        text.push(b'\n');
        Some((Ok::<_, Infallible>(text), lines))
    });
    Ok(([(CONTENT_TYPE, NDJSON)], Body::from_stream(lines)))
}

/// Connects before the reply begins, so that a failure to connect has a status of its own.
async fn reach(caller: &Caller, word: &str, container: Option<&str>) -> Reply<NodeLink> {
    let cluster = caller.cluster().await?;
    let link = NodeLink::new(
        cluster
            .transport(&cluster.resolve(word).await?, container)
            .await?,
    );
    match link.agent().await {
        Err(error) if NodeError::unfit(&error).is_none() => Err(error.into()),
        _ => Ok(link),
    }
}

impl Run {
    async fn on(
        self,
        link: &NodeLink,
        output: mpsc::Sender<(Stream, Vec<u8>)>,
        cancel: CancellationToken,
        ended: impl Future<Output = ()>,
    ) -> Result<u8> {
        let Self {
            argv,
            input,
            patience,
        } = self;
        let stdin = input.map(|input| queued(&input));
        let exec = Exec {
            variables: Vec::new(),
            argv,
            stdin,
            terminal: None,
            output: output.clone(),
            cancel: cancel.clone(),
        };
        let mut running = std::pin::pin!(link.exec(exec));
        let why = tokio::select! {
            code = &mut running => return code.or_else(|error| as_a_shell_would(error, &output)),
            () = sleep(patience) => Error::failure(format!("the command ran past its timeout of {patience:?}")),
            () = ended => cut_off(),
        };
        cancel.cancel();
        match running.await {
            Ok(_) => Err(why.context(link.name())),
            Err(unknown) => Err(Error::new(why.kind(), format!("{why}; {unknown}"))),
        }
    }
}

fn queued(input: &[u8]) -> mpsc::Receiver<Vec<u8>> {
    let pieces = input.chunks(Exec::MAX_INPUT);
    let (sender, queue) = mpsc::channel(pieces.len().max(1));
    pieces.for_each(|piece| _ = sender.try_send(piece.to_vec()));
    queue
}

fn as_a_shell_would(error: Error, output: &mpsc::Sender<(Stream, Vec<u8>)>) -> Result<u8> {
    let Some(code) = NodeError::exit_code(&error) else {
        return Err(error);
    };
    _ = output.try_send((Stream::Stderr, format!("{error}\n").into()));
    Ok(code)
}

fn cut_off() -> Error {
    Error::new(
        ErrorKind::Unavailable,
        "the command was cut off, since the token, its tenant or the server has ended",
    )
}

/// The reply's body. It is dropped when the client leaves, and that ends the command.
struct Lines {
    pieces: mpsc::Receiver<(Stream, Vec<u8>)>,
    ending: Option<JoinHandle<Line>>,
    last: Option<Line>,
    transfer: Transfer,
    _running: DropGuard,
}

impl Lines {
    async fn next(&mut self) -> Option<Line> {
        loop {
            let is_running = self.ending.is_some();
            tokio::select! {
                Some((stream, bytes)) = self.pieces.recv() => {
                    self.transfer.count(bytes.len() as u64);
                    let line = if stream == Stream::Stdout { Line::Stdout } else { Line::Stderr };
                    return Some(line(BASE64_STANDARD.encode(bytes)));
                }
                Some(last) = OptionFuture::from(self.ending.as_mut()) => {
                    (self.ending, self.last) = (None, last.ok());
                    // A node that never confirmed the end would keep it open.
                    self.pieces.close();
                }
                () = sleep(HEARTBEAT), if is_running => return Some(Line::Heartbeat(Nothing {})),
                else => return self.last.take(),
            }
        }
    }
}
