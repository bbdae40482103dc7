//! A program on this machine, as a [`Process`].

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

use futures::FutureExt;
use rustix::fs::{Mode, OFlags};
use rustix::pty::OpenptFlags;
use rustix::termios::Winsize;
use tokio::net::unix::pipe;
use tokio::process::Child;
use tokio::sync::watch;

use crate::{Outcome, Process, Reader, TerminalSize, Writer};

/// Take the program out of the host's process group first. There, Ctrl-C would kill the agent before
/// the host could flush through it.
pub(crate) fn spawn_on_pipes(
    mut command: tokio::process::Command,
    stdin: bool,
) -> io::Result<Process> {
    command.stdin(if stdin { Stdio::piped() } else { Stdio::null() });
    let mut child = command
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    Ok(Process {
        stdin: or_sink(child.stdin.take()),
        stdout: or_empty(child.stdout.take()),
        stderr: or_empty(child.stderr.take()),
        can_close_stdin: true,
        resize: watch::Sender::default(),
        outcome: outcome(child).boxed(),
    })
}

/// Leaves the program no terminal to ask questions on.
pub(crate) fn detach(command: &mut tokio::process::Command) {
    // SAFETY: the closure makes one system call, and neither allocates nor takes a lock.
    #[allow(unsafe_code)]
    unsafe {
        command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?));
    }
}

pub(crate) fn spawn_on_terminal(
    mut command: tokio::process::Command,
    stdin: bool,
    size: TerminalSize,
) -> io::Result<Process> {
    let (controller, terminal) = open_terminal()?;
    set_size(&controller, size)?;
    command
        .stdin(terminal.try_clone()?)
        .stdout(terminal.try_clone()?)
        .stderr(terminal);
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
    let terminal = rustix::fs::open(
        name,
        OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC,
        Mode::empty(),
    )?;
    Ok((controller, terminal))
}

fn set_size(controller: &OwnedFd, size: TerminalSize) -> io::Result<()> {
    let size = Winsize {
        ws_row: size.rows,
        ws_col: size.columns,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    Ok(rustix::termios::tcsetwinsize(controller, size)?)
}

async fn outcome(mut child: Child) -> Outcome {
    match child.wait().await {
        Ok(status) => Outcome::Exited(
            status
                .code()
                .unwrap_or_else(|| 128 + status.signal().unwrap_or(0)),
        ),
        Err(error) => Outcome::Unknown(error.to_string()),
    }
}

/// A program that cannot start is an outcome, not an error, as it is on a remote node.
pub(crate) fn not_started(reason: String) -> Process {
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
