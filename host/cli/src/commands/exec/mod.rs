//! `nodeferry exec`.

mod print;
mod terminal;

use std::ffi::OsString;
use std::io;
use std::process::ExitCode;

use futures::future::{join, join_all};
use nodeferry_base::{Error, Result};
use nodeferry_cluster::node::{Exec, NodeError, NodeLink, SIDE_BY_SIDE, Stream};
use nodeferry_cluster::place::Nodes;
use nodeferry_runtime::Node;
use print::{Piece, Printer};
use serde::Serialize;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::{Semaphore, mpsc};
use tokio_util::sync::CancellationToken;

use crate::interrupt::Interrupt;
use crate::output;
use crate::session::Session;

pub(super) const OWN_FAILURE: u8 = 125;
/// What a shell reports for a program whose output is no longer read.
const BROKEN_PIPE: u8 = 141;

/// Run a command on a node, or on all of them
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  nodeferry exec my-pod -it -- bash\n  nodeferry exec --all -- df -h /tmp"
)]
pub(crate) struct Args {
    /// The node's id or address
    #[arg(required_unless_present = "all")]
    node: Option<String>,
    /// Run on every node at once, and prefix each line with its node. Each gets NODEFERRY_RANK,
    /// NODEFERRY_NODES and NODEFERRY_HEAD_ADDRESS
    #[arg(long, conflicts_with_all = ["node", "tty"])]
    all: bool,
    /// Pass standard input to the command
    #[arg(short = 'i', long)]
    stdin: bool,
    /// Give the command a terminal
    #[arg(short = 't', long)]
    tty: bool,
    /// The container, instead of the pod's default one
    #[arg(short, long)]
    container: Option<String>,
    /// The program and its arguments. No shell reads them
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

/// How the command ended on one node, as `--json` prints it.
#[derive(Default, Serialize)]
struct Ended {
    node: String,
    exit_code: u8,
    stdout: String,
    stderr: String,
    error: Option<String>,
}

pub(crate) async fn run(args: Args, session: &Session) -> Result<ExitCode> {
    let nodes = args.node.clone().map_or(Nodes::Every, Nodes::One);
    let program = args
        .command
        .first()
        .map(|program| program.to_string_lossy())
        .unwrap_or_default();
    let cluster = session.site()?.cluster_to_run(&program).await?;
    let mut nodes = NodeLink::running(&*cluster, &nodes).await?;
    nodes.sort_by(|a, b| a.id.cmp(&b.id));
    let variables: Vec<_> = (0..nodes.len())
        .map(|rank| {
            if args.all {
                variables_of(rank, &nodes)
            } else {
                Vec::new()
            }
        })
        .collect();
    let links = NodeLink::to_these(&*cluster, nodes, args.container.as_deref()).await;
    let mut input = Vec::new();
    if args.all && args.stdin {
        // Nodes read at their own pace, and none may hold up another.
        tokio::io::stdin()
            .read_to_end(&mut input)
            .await
            .map_err(unreadable)?;
    }

    let cancel = CancellationToken::new();
    let stop = cancel.clone();
    let interrupt = Interrupt::on_signal(move || stop.cancel())?;
    let printer = Printer::start(cancel.clone());
    let connecting = Semaphore::new(SIDE_BY_SIDE);
    let run = Run {
        args: &args,
        json: session.json,
        input,
        printer: &printer,
        connecting,
        cancel,
    };
    let ended = join_all(
        links
            .into_iter()
            .zip(variables)
            .map(|((node, link), variables)| run.on(node, link, variables)),
    )
    .await;

    match printer.finish().await {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(BROKEN_PIPE.into()),
        printed => {
            printed.map_err(|error| Error::failure(format!("cannot print the output: {error}")))?
        }
    }
    match &ended[..] {
        [one] if session.json && !args.all => output::json(one)?,
        all if session.json => output::json(&all)?,
        _ => {}
    }
    let highest = ended.iter().map(|ended| ended.exit_code).max();
    Ok(interrupt
        .exit_code()
        .or(highest)
        .unwrap_or(OWN_FAILURE)
        .into())
}

type Variables = Vec<(String, String)>;

/// Returns what tells one of `nodes` its place among them. The first is the head.
fn variables_of(rank: usize, nodes: &[Node]) -> Variables {
    let head = nodes.first().and_then(|head| {
        head.internal_addresses
            .iter()
            .chain(&head.external_addresses)
            .next()
    });
    let variables = [
        ("NODEFERRY_RANK", Some(rank.to_string())),
        ("NODEFERRY_NODES", Some(nodes.len().to_string())),
        ("NODEFERRY_HEAD_ADDRESS", head.map(ToString::to_string)),
    ];
    variables
        .into_iter()
        .filter_map(|(name, value)| Some((name.to_owned(), value?)))
        .collect()
}

struct Run<'a> {
    args: &'a Args,
    json: bool,
    /// With `--all`, the whole of standard input.
    input: Vec<u8>,
    printer: &'a Printer,
    /// Bounds only the connecting: a command such as `tail -f` must run on every node at once.
    connecting: Semaphore,
    cancel: CancellationToken,
}

impl Run<'_> {
    async fn on(&self, node: String, link: Result<NodeLink>, variables: Variables) -> Ended {
        let (output, pieces) = mpsc::channel(4);
        let mut ended = Ended {
            node,
            ..Ended::default()
        };
        let (result, ()) = join(
            self.exec(link, variables, output),
            self.show(pieces, &mut ended),
        )
        .await;
        ended.exit_code = match &result {
            Ok(code) => *code,
            Err(error) => NodeError::exit_code(error).unwrap_or(OWN_FAILURE),
        };
        match result {
            Err(error) if self.json => ended.error = Some(error.to_string()),
            Err(error) => tracing::error!("{error}"),
            Ok(code @ 1..) if self.args.all && !self.json && !self.cancel.is_cancelled() => {
                let line = format!("{}: exited with code {code}\n", ended.node);
                self.printer.print((Stream::Stderr, line.into())).await;
            }
            Ok(_) => {}
        }
        ended
    }

    async fn exec(
        &self,
        link: Result<NodeLink>,
        variables: Variables,
        output: mpsc::Sender<Piece>,
    ) -> Result<u8> {
        let link = link?;
        // Before the terminal turns raw, so that Ctrl-C can still stop a connection that hangs.
        let connect = async {
            let _turn = self.connecting.acquire().await;
            link.agent().await
        };
        if let Some(Err(error)) = self.cancel.run_until_cancelled(connect).await
            && NodeError::unfit(&error).is_none()
        {
            return Err(error);
        }
        let terminal = self.args.tty.then(terminal::follow).transpose()?;
        let _raw = if self.args.tty && self.args.stdin {
            terminal::RawMode::enter()
        } else {
            None
        };

        let (input, stdin) = mpsc::channel(4);
        let stdin = self.args.stdin.then_some(stdin);
        let exec = Exec {
            variables,
            argv: self.args.command.clone(),
            stdin,
            terminal,
            output,
            cancel: self.cancel.clone(),
        };
        tokio::select! {
            code = link.exec(exec) => code,
            Err(error) = self.feed(input), if self.args.stdin => Err(unreadable(error)),
        }
    }

    async fn feed(&self, input: mpsc::Sender<Vec<u8>>) -> io::Result<()> {
        let mut source: Box<dyn AsyncRead + Unpin> = if self.args.all {
            Box::new(&self.input[..])
        } else {
            Box::new(tokio::io::stdin())
        };
        let mut piece = vec![0; Exec::MAX_INPUT];
        loop {
            // Cancelled first, so that the command cannot take a part of its input for the whole.
            let length = source
                .read(&mut piece)
                .await
                .inspect_err(|_| self.cancel.cancel())?;
            if length == 0 || input.send(piece[..length].to_vec()).await.is_err() {
                return Ok(());
            }
        }
    }

    async fn show(&self, mut pieces: mpsc::Receiver<Piece>, ended: &mut Ended) {
        let mut stdout = Vec::new();
        let mut stderr = Vec::new();
        while let Some((stream, bytes)) = pieces.recv().await {
            let pending = if stream == Stream::Stdout {
                &mut stdout
            } else {
                &mut stderr
            };
            pending.extend(bytes);
            match (self.json, self.args.all) {
                (true, _) => {}
                (_, true) => self.printer.print_lines(&ended.node, stream, pending).await,
                _ => self.printer.print((stream, std::mem::take(pending))).await,
            }
        }
        for (stream, mut rest, text) in [
            (Stream::Stdout, stdout, &mut ended.stdout),
            (Stream::Stderr, stderr, &mut ended.stderr),
        ] {
            if self.json {
                *text = String::from_utf8_lossy(&rest).into();
            } else if !rest.is_empty() {
                rest.push(b'\n');
                self.printer
                    .print_lines(&ended.node, stream, &mut rest)
                    .await;
            }
        }
    }
}

fn unreadable(error: io::Error) -> Error {
    Error::failure(format!("cannot read standard input: {error}"))
}
