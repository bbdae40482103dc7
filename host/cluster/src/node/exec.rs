//! Runs a user's command on a node: through the agent, or by the transport alone where it cannot run.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::time::Duration;

use nodeferry_base::{Error, Result};
use nodeferry_sync::command::{self, CHUNK, INPUT_WINDOW, Input, Output, Start};
use nodeferry_sync::{Agent, ChannelKind, Receiver};
use nodeferry_transport::{Command, Outcome, Reader, TerminalSize, Writer};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;

use super::{NodeError, NodeLink};

/// How long the agent has to confirm that a cancelled command has ended.
const CANCEL_PATIENCE: Duration = Duration::from_secs(5);

/// A command, and the ends of its streams.
pub struct Exec {
    /// The program and its arguments. No shell reads them.
    pub argv: Vec<OsString>,
    /// Set beside the node's own. Where the agent cannot run, that takes the program `env`.
    pub variables: Vec<(String, String)>,
    /// Its input, in pieces of at most [`Exec::MAX_INPUT`] bytes.
    pub stdin: Option<mpsc::Receiver<Vec<u8>>>,
    pub terminal: Option<Terminal>,
    pub output: mpsc::Sender<(Stream, Vec<u8>)>,
    /// Ends the command and its process group.
    pub cancel: CancellationToken,
}

impl Exec {
    pub const MAX_INPUT: usize = CHUNK;
}

pub struct Terminal {
    /// The value for `TERM`.
    pub kind: String,
    pub size: watch::Receiver<TerminalSize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stream {
    Stdout,
    Stderr,
}

impl NodeLink {
    /// Runs a command at most once. Returns its exit code, or 128 plus the signal that killed it.
    pub async fn exec(&self, exec: Exec) -> Result<u8> {
        let code = match exec.cancel.run_until_cancelled(self.agent()).await {
            None => Err(NodeError::Cancelled.into()),
            Some(Ok(agent)) => through_agent(agent, exec).await,
            Some(Err(error)) if NodeError::unfit(&error).is_some() => {
                self.without_agent(exec).await
            }
            Some(Err(error)) => return Err(error),
        };
        code.map_err(|error| error.context(self.name()))
    }

    /// Whether the node has `program`, which must be harmless when it is given no arguments.
    async fn runs(&self, program: &str) -> bool {
        let command = Command {
            argv: vec![program.to_owned()],
            stdin: false,
            terminal: None,
        };
        let Ok(mut process) = self.transport().spawn(&command).await else {
            return false;
        };
        let mut nowhere = tokio::io::sink();
        let (outcome, _) = futures::join!(
            process.outcome,
            tokio::io::copy(&mut process.stdout, &mut nowhere)
        );
        matches!(outcome, Outcome::Exited(0))
    }

    async fn without_agent(&self, exec: Exec) -> Result<u8> {
        let Exec {
            argv,
            variables,
            stdin,
            terminal,
            output,
            cancel,
        } = exec;
        let program = program(&argv);
        let settings = variables
            .iter()
            .map(|(name, value)| format!("{name}={value}").into());
        let has_env = !variables.is_empty() && self.runs("env").await;
        let prefix = ["env".into()]
            .into_iter()
            .chain(settings)
            .filter(|_| has_env);
        let argv = prefix
            .chain(argv)
            .map(OsString::into_string)
            .collect::<Result<_, _>>();
        let argv = argv
            .map_err(|word| Error::usage(format!("without the agent, {word:?} must be UTF-8")))?;
        let mut size = terminal.map(|terminal| terminal.size);
        let command = Command {
            argv,
            stdin: stdin.is_some(),
            terminal: size.as_ref().map(|size| *size.borrow()),
        };
        let process = self.transport().spawn(&command).await?;
        if command.stdin && command.terminal.is_none() && !process.can_close_stdin {
            tracing::warn!(
                "{}: before Kubernetes 1.30, the command cannot see its input end",
                self.name()
            );
        }

        let resize = async {
            loop {
                process.resize.send_replace(next_size(&mut size).await);
            }
        };
        let stdout = pass_on(process.stdout, Stream::Stdout, &output);
        let stderr = pass_on(process.stderr, Stream::Stderr, &output);
        let outcome = tokio::select! {
            (outcome, (), ()) = futures::future::join3(process.outcome, stdout, stderr) => outcome,
            (_, never) = futures::future::join(feed(stdin, process.stdin), resize) => never,
            () = cancel.cancelled() => Outcome::Unknown("without the agent it cannot be signalled".into()),
        };
        match outcome {
            Outcome::Exited(code) => Ok(u8::try_from(code).unwrap_or(u8::MAX)),
            Outcome::NotStarted(reason) => {
                let missing = !reason.to_lowercase().contains("permission denied");
                Err(NodeError::NotStarted {
                    program,
                    missing,
                    reason,
                }
                .into())
            }
            Outcome::Unknown(why) => Err(NodeError::OutcomeUnknown(why).into()),
        }
    }
}

async fn through_agent(agent: Agent, exec: Exec) -> Result<u8> {
    let Exec {
        argv,
        variables,
        stdin,
        terminal,
        output,
        cancel,
    } = exec;
    let start = Start {
        argv: argv.iter().map(|word| word.as_bytes().into()).collect(),
        variables,
        stdin: stdin.is_some(),
        terminal: terminal.as_ref().map(|Terminal { kind, size }| {
            let TerminalSize { rows, columns } = *size.borrow();
            command::Terminal {
                kind: kind.clone(),
                rows,
                columns,
            }
        }),
    };
    let window = Arc::new(Semaphore::new(INPUT_WINDOW));
    let finished = CancellationToken::new();
    let _finish = finished.drop_guard_ref();
    let mut inputs = Inputs {
        stdin,
        size: terminal.map(|terminal| terminal.size),
        window: Arc::clone(&window),
        cancel: Some(cancel.clone()),
        finished: finished.clone(),
    };

    let runtime = Handle::current();
    let running = on_own_thread(move || {
        let (mut sender, receiver) = agent.open(ChannelKind::Command)?.split();
        // A failure to send shows on the receiving side as well.
        let _sending = on_own_thread(move || {
            sender.send(&start).and_then(|()| sender.flush())?;
            while let Some(input) = runtime.block_on(inputs.next()) {
                sender.send(&input).and_then(|()| sender.flush())?;
            }
            Ok::<_, nodeferry_sync::Error>(())
        })?;
        Ok(receive(receiver, &output, &window, program(&argv))?)
    })?;
    let unconfirmed = async {
        cancel.cancelled().await;
        tokio::time::sleep(CANCEL_PATIENCE).await;
    };
    tokio::select! {
        code = running => code.map_err(|error| NodeError::OutcomeUnknown(error.to_string()))?,
        () = unconfirmed => Err(NodeError::OutcomeUnknown("the node did not confirm its end".into()).into()),
    }
}

/// A command holds its threads for as long as it runs. In tokio's blocking pool, which is bounded, those
/// of a few hundred nodes would keep the rest from starting.
fn on_own_thread<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<oneshot::Receiver<T>> {
    let (done, result) = oneshot::channel();
    let thread = std::thread::Builder::new()
        .name("exec".into())
        .spawn(move || drop(done.send(work())));
    thread.map(|_| result).map_err(|error| {
        Error::failure(format!(
            "cannot start a thread: {error}; raise `ulimit -u`, or select fewer nodes"
        ))
    })
}

fn receive(
    mut receiver: Receiver,
    output: &mpsc::Sender<(Stream, Vec<u8>)>,
    window: &Semaphore,
    program: String,
) -> Result<u8, NodeError> {
    loop {
        let piece = match receiver
            .receive()
            .map_err(|error| NodeError::OutcomeUnknown(error.to_string()))?
        {
            Output::Stdout(bytes) => (Stream::Stdout, bytes),
            Output::Stderr(bytes) => (Stream::Stderr, bytes),
            Output::InputTaken => {
                window.add_permits(usize::from(window.available_permits() < INPUT_WINDOW));
                continue;
            }
            Output::Exited(code) => return Ok(code),
            Output::NotStarted { missing, reason } => {
                return Err(NodeError::NotStarted {
                    program,
                    missing,
                    reason,
                });
            }
        };
        // A caller that has stopped listening still wants to know how the command ends.
        let _ = output.blocking_send(piece);
    }
}

/// All that the host may have to tell a running command.
struct Inputs {
    stdin: Option<mpsc::Receiver<Vec<u8>>>,
    size: Option<watch::Receiver<TerminalSize>>,
    window: Arc<Semaphore>,
    cancel: Option<CancellationToken>,
    finished: CancellationToken,
}

impl Inputs {
    async fn next(&mut self) -> Option<Input> {
        let data = async {
            let stdin = self.stdin.as_mut()?;
            let permit = self.window.acquire().await.ok()?;
            let data = stdin.recv().await;
            permit.forget();
            Some(data.map_or(Input::End, Input::Data))
        };
        let cancelled = async {
            self.cancel.as_ref()?.cancelled().await;
            Some(Input::Cancel)
        };
        let input = tokio::select! {
            biased;
            () = self.finished.cancelled() => return None,
            Some(input) = cancelled => input,
            TerminalSize { rows, columns } = next_size(&mut self.size) => Input::Resize { rows, columns },
            Some(input) = data => input,
        };
        match input {
            Input::End => self.stdin = None,
            Input::Cancel => self.cancel = None,
            Input::Data(_) | Input::Resize { .. } => {}
        }
        Some(input)
    }
}

/// Never returns if there is no terminal.
async fn next_size(size: &mut Option<watch::Receiver<TerminalSize>>) -> TerminalSize {
    if let Some(size) = size
        && size.changed().await.is_ok()
    {
        return *size.borrow();
    }
    std::future::pending().await
}

async fn feed(pieces: Option<mpsc::Receiver<Vec<u8>>>, mut stdin: Writer) -> std::io::Result<()> {
    let Some(mut pieces) = pieces else {
        return Ok(());
    };
    while let Some(piece) = pieces.recv().await {
        stdin.write_all(&piece).await?;
        stdin.flush().await?;
    }
    Ok(())
}

async fn pass_on(mut reader: Reader, stream: Stream, output: &mpsc::Sender<(Stream, Vec<u8>)>) {
    let mut piece = vec![0; CHUNK];
    while let Ok(length @ 1..) = reader.read(&mut piece).await {
        let _ = output.send((stream, piece[..length].to_vec())).await;
    }
}

fn program(argv: &[OsString]) -> String {
    argv.first()
        .map(|word| word.to_string_lossy().into())
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use nodeferry_transport::{Identity, LocalTransport};

    use super::*;

    #[test]
    fn more_commands_run_at_once_than_the_blocking_pool_has_threads() {
        let home = tempfile::tempdir().unwrap();
        let identity = Identity {
            name: "w1".into(),
            instance: "1".into(),
        };
        let link = NodeLink::new(Arc::new(LocalTransport::new(identity, home.path().into())));
        // None ends until all have started.
        let meet = r#"touch "started-$$"; until set -- started-*; [ $# = 3 ]; do sleep 0.05; done"#;
        let run = || {
            link.exec(Exec {
                variables: Vec::new(),
                argv: ["sh", "-c", meet].map(OsString::from).into(),
                stdin: None,
                terminal: None,
                output: mpsc::channel(1).0,
                cancel: CancellationToken::new(),
            })
        };
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let runtime = runtime
            .worker_threads(1)
            .max_blocking_threads(2)
            .enable_all()
            .build()
            .unwrap();
        let all = futures::future::try_join_all([run(), run(), run()]);
        let codes =
            runtime.block_on(async { tokio::time::timeout(Duration::from_secs(180), all).await });
        runtime.shutdown_background();
        assert_eq!(codes.expect("some never started").unwrap(), [0; 3]);
    }
}
