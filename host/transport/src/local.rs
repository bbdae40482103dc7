//! Nodes on this machine: a folder that serves as home for its processes.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::Stdio;

use async_trait::async_trait;
use futures::FutureExt;
use rustix::fs::{Mode, OFlags};
use rustix::pty::OpenptFlags;
use rustix::termios::Winsize;
use tokio::net::unix::pipe;
use tokio::process::Child;
use tokio::sync::watch;

use crate::{Command, Error, Identity, Outcome, Process, Reader, Result, TerminalSize, Transport, Writer};

pub struct LocalTransport {
    identity: Identity,
    home: PathBuf,
}

impl LocalTransport {
    pub fn new(identity: Identity, home: PathBuf) -> Self {
        Self { identity, home }
    }
}

#[async_trait]
impl Transport for LocalTransport {
    fn identity(&self) -> &Identity {
        &self.identity
    }

    fn direct_addresses(&self) -> &[IpAddr] {
        &[IpAddr::V4(Ipv4Addr::LOCALHOST)]
    }

    async fn spawn(&self, command: &Command) -> Result<Process> {
        let node = || self.identity.name.clone();
        if !self.home.is_dir() {
            return Err(Error::NoHome { node: node(), home: self.home.clone() });
        }
        let Some((program, arguments)) = command.argv.split_first() else {
            return Ok(not_started("the command is empty".into()));
        };
        let mut child = tokio::process::Command::new(program);
        child.args(arguments).current_dir(&self.home).env("HOME", &self.home).env("PWD", &self.home);
        let started = match command.terminal {
            Some(size) => spawn_on_terminal(child, command.stdin, size),
            None => spawn_on_pipes(child, command.stdin),
        };
        started.or_else(|source| match source.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied => {
                Ok(not_started(format!("{program}: {source}")))
            }
            _ => Err(Error::Local { node: node(), source }),
        })
    }
}

fn spawn_on_pipes(mut command: tokio::process::Command, stdin: bool) -> io::Result<Process> {
    // In the host's process group, Ctrl-C would kill the agent before the host could flush through it.
    command.process_group(0);
    command.stdin(if stdin { Stdio::piped() } else { Stdio::null() });
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    Ok(Process {
        stdin: or_sink(child.stdin.take()),
        stdout: or_empty(child.stdout.take()),
        stderr: or_empty(child.stderr.take()),
        can_close_stdin: true,
        resize: watch::Sender::default(),
        outcome: outcome(child).boxed(),
    })
}

fn spawn_on_terminal(
    mut command: tokio::process::Command,
    stdin: bool,
    size: TerminalSize,
) -> io::Result<Process> {
    let (controller, terminal) = open_terminal()?;
    set_size(&controller, size)?;
    command.stdin(terminal.try_clone()?).stdout(terminal.try_clone()?).stderr(terminal);
    // SAFETY: the closure makes two system calls, and neither allocates nor takes a lock.
    #[allow(unsafe_code)]
    unsafe {
        command.pre_exec(|| {
            rustix::process::setsid()?;
            Ok(rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?)
        });
    }
    let input = pipe::Sender::from_owned_fd_unchecked(controller.try_clone()?)?;
    let mut output = pipe::Receiver::from_owned_fd_unchecked(controller.try_clone()?)?;
    let child = command.spawn()?;

    let (stdout, mut forward) = tokio::io::duplex(64 * 1024);
    let (resize, mut sizes) = watch::channel(size);
    tokio::spawn(async move {
        // A terminal's end shows as an I/O error, which the pipe turns into an ordinary end.
        let mut copy = std::pin::pin!(tokio::io::copy(&mut output, &mut forward));
        loop {
            tokio::select! {
                _ = &mut copy => break,
                Ok(()) = sizes.changed() => drop(set_size(&controller, *sizes.borrow())),
            }
        }
    });
    Ok(Process {
        stdin: or_sink(stdin.then_some(input)),
        stdout: Box::new(stdout),
        stderr: Box::new(tokio::io::empty()),
        can_close_stdin: false,
        resize,
        outcome: outcome(child).boxed(),
    })
}

/// The non-blocking side that the host keeps, and the side that the program gets.
fn open_terminal() -> io::Result<(OwnedFd, OwnedFd)> {
    let controller = rustix::pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY)?;
    rustix::io::fcntl_setfd(&controller, rustix::io::FdFlags::CLOEXEC)?;
    rustix::fs::fcntl_setfl(&controller, OFlags::NONBLOCK)?;
    rustix::pty::grantpt(&controller)?;
    rustix::pty::unlockpt(&controller)?;
    let name = rustix::pty::ptsname(&controller, Vec::new())?;
    let terminal = rustix::fs::open(name, OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty())?;
    Ok((controller, terminal))
}

fn set_size(controller: &OwnedFd, size: TerminalSize) -> io::Result<()> {
    let size = Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 };
    Ok(rustix::termios::tcsetwinsize(controller, size)?)
}

async fn outcome(mut child: Child) -> Outcome {
    match child.wait().await {
        Ok(status) => Outcome::Exited(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0))),
        Err(error) => Outcome::Unknown(error.to_string()),
    }
}

/// A program that cannot start is an outcome, not an error, as it is on a remote node.
fn not_started(reason: String) -> Process {
    Process {
        stdin: Box::new(tokio::io::sink()),
        stdout: Box::new(tokio::io::empty()),
        stderr: Box::new(tokio::io::empty()),
        can_close_stdin: true,
        resize: watch::Sender::default(),
        outcome: std::future::ready(Outcome::NotStarted(reason)).boxed(),
    }
}

fn or_sink(writer: Option<impl tokio::io::AsyncWrite + Send + Unpin + 'static>) -> Writer {
    match writer {
        Some(writer) => Box::new(writer),
        None => Box::new(tokio::io::sink()),
    }
}

fn or_empty(reader: Option<impl tokio::io::AsyncRead + Send + Unpin + 'static>) -> Reader {
    match reader {
        Some(reader) => Box::new(reader),
        None => Box::new(tokio::io::empty()),
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

    use super::*;

    fn node(home: &std::path::Path) -> LocalTransport {
        LocalTransport::new(Identity { name: "local-1".into(), instance: "1".into() }, home.into())
    }

    #[tokio::test]
    async fn program_runs_in_the_home_and_carries_every_byte() {
        let home = tempfile::tempdir().unwrap();
        let command = Command::new(["sh", "-c", "tee ~/copy; test -f copy && exit 7"]);
        let mut process = node(home.path()).spawn(&command).await.unwrap();
        let bytes: Vec<u8> = (0..=255).collect();
        process.stdin.write_all(&bytes).await.unwrap();
        drop(process.stdin);
        let mut echoed = Vec::new();
        process.stdout.read_to_end(&mut echoed).await.unwrap();
        assert_eq!(echoed, bytes);
        assert_eq!(process.outcome.await, Outcome::Exited(7));
    }

    #[tokio::test]
    async fn missing_program_is_not_started_and_a_signal_is_an_exit_code() {
        let home = tempfile::tempdir().unwrap();
        let missing = node(home.path()).spawn(&Command::new(["no-such-program"])).await.unwrap();
        assert!(matches!(missing.outcome.await, Outcome::NotStarted(why) if why.contains("no-such-program")));
        let killed = node(home.path()).spawn(&Command::new(["sh", "-c", "kill -9 $$"])).await.unwrap();
        assert_eq!(killed.outcome.await, Outcome::Exited(137));
    }

    #[tokio::test]
    async fn terminal_has_its_size_and_follows_a_resize() {
        let home = tempfile::tempdir().unwrap();
        let script = r#"stty size; while [ "$(stty size)" = "24 80" ]; do sleep 0.01; done; stty size"#;
        let terminal = Some(TerminalSize { rows: 24, columns: 80 });
        let command = Command { terminal, ..Command::new(["sh", "-c", script]) };
        let process = node(home.path()).spawn(&command).await.unwrap();
        let mut lines = BufReader::new(process.stdout).lines();
        assert_eq!(lines.next_line().await.unwrap().unwrap(), "24 80");
        process.resize.send(TerminalSize { rows: 50, columns: 132 }).unwrap();
        assert_eq!(lines.next_line().await.unwrap().unwrap(), "50 132");
        assert_eq!(lines.next_line().await.unwrap(), None);
    }
}
