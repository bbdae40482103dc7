//! Runs one of our shell scripts on a node, and tells its words from the noise around them.

use std::time::Duration;

use futures::future::BoxFuture;
use nodeferry_base::{Error, Result};
use nodeferry_transport::{Command, Outcome, Reader, Transport, Writer};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::task::JoinHandle;
use tokio_util::sync::{CancellationToken, DropGuard};

/// How much of a line, and of what a script says on stderr, is kept.
const MAX_TEXT: usize = 2048;

/// How much a node's start-up files may print before a script's next word.
const MAX_NOISE: usize = 1 << 20;

/// How long a program has to end by itself once the host is done with it.
const FAREWELL: Duration = Duration::from_secs(5);

pub(super) struct Script {
    pub(super) stdin: Writer,
    pub(super) stdout: BufReader<Reader>,
    pub(super) can_close_stdin: bool,
    pub(super) ending: Ending,
    /// Closes the connection soon after it is dropped, whatever the program does.
    pub(super) connection: DropGuard,
    /// Starts each line that is meant for the host.
    nonce: String,
}

impl Script {
    /// Runs `source` with a fresh nonce as `$1`, and then `arguments`.
    pub(super) async fn run(
        transport: &dyn Transport,
        source: &str,
        arguments: &[&str],
    ) -> Result<Self> {
        let nonce = getrandom::u64()
            .map_err(|error| Error::failure(format!("no random numbers: {error}")))?;
        let nonce = format!("{nonce:016x}");
        // The script travels in a URL, which API servers log.
        let lines = source
            .lines()
            .map(str::trim)
            .filter(|line| !line.is_empty() && !line.starts_with('#'));
        let source = lines.collect::<Vec<_>>().join("\n");
        let argv = ["sh", "-c", &source, "nodeferry", &nonce]
            .into_iter()
            .chain(arguments.iter().copied());
        let script = Self::spawn(transport, &Command::new(argv)).await?;
        Ok(Self { nonce, ..script })
    }

    /// Runs a program that needs no shell.
    pub(super) async fn spawn(transport: &dyn Transport, command: &Command) -> Result<Self> {
        let process = transport.spawn(command).await?;
        let done = CancellationToken::new();
        Ok(Self {
            stdin: process.stdin,
            stdout: BufReader::new(process.stdout),
            can_close_stdin: process.can_close_stdin,
            ending: Ending(tokio::spawn(follow(
                process.outcome,
                process.stderr,
                done.clone(),
            ))),
            connection: done.drop_guard(),
            nonce: String::new(),
        })
    }

    /// The rest of the next line that starts with the nonce, or `None` if the output ends first.
    pub(super) async fn next_word(&mut self) -> Option<String> {
        let mut noise = 0;
        while noise < MAX_NOISE {
            let mut line = Vec::new();
            let read = (&mut self.stdout)
                .take(MAX_TEXT as u64)
                .read_until(b'\n', &mut line)
                .await;
            noise += read.ok().filter(|&length| length > 0)?;
            if let Some(word) = line.strip_prefix(self.nonce.as_bytes()) {
                return Some(String::from_utf8_lossy(word).trim().into());
            }
        }
        None
    }
}

/// How a program ended, and the last that it said on stderr.
pub(super) struct Ending(JoinHandle<(Outcome, String)>);

impl Ending {
    /// Waits for a program that should be about to end.
    pub(super) async fn wait(self) -> (Outcome, String) {
        tokio::time::timeout(FAREWELL * 2, self.wait_long())
            .await
            .unwrap_or_else(|_| (abandoned(), String::new()))
    }

    pub(super) async fn wait_long(self) -> (Outcome, String) {
        self.0
            .await
            .unwrap_or_else(|_| (abandoned(), String::new()))
    }

    /// Closes the connection now.
    pub(super) fn abort(&self) {
        self.0.abort();
    }
}

fn abandoned() -> Outcome {
    Outcome::Unknown("the node stopped answering".into())
}

async fn follow(
    outcome: BoxFuture<'static, Outcome>,
    stderr: Reader,
    done: CancellationToken,
) -> (Outcome, String) {
    let overdue = async {
        done.cancelled().await;
        tokio::time::sleep(FAREWELL).await;
    };
    tokio::select! {
        ending = futures::future::join(outcome, last_words(stderr)) => ending,
        () = overdue => (abandoned(), String::new()),
    }
}

async fn last_words(mut stderr: Reader) -> String {
    let mut text = Vec::new();
    while let Ok(1..) = stderr.read_buf(&mut text).await {
        text.drain(..text.len().saturating_sub(MAX_TEXT));
    }
    String::from_utf8_lossy(&text).trim().replace('\n', "; ")
}
