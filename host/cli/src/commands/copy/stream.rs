//! `cp` with `-`: one file from standard input, or to standard output.
//!
//! The file passes through a temporary folder. So only bytes that were verified reach standard
//! output, and a destination is replaced only once the input has ended.

use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Instant;

use nodeferry_base::{Error, Result, StateFolder};
use nodeferry_cluster::Host;
use nodeferry_cluster::copy::{Leg, Placement};
use nodeferry_cluster::place::{Nodes, Place};
use nodeferry_sync::Cancel;
use tempfile::TempDir;
use tokio::fs::File;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio_util::sync::CancellationToken;

use super::report::Closing;
use super::{Args, Operand, follow, places, plan};
use crate::interrupt::Interrupt;
use crate::output;
use crate::session::{Session, refuse};

const BUFFER_BYTES: usize = 1 << 20;

pub(super) async fn to_stdout(
    args: &Args,
    source: &Operand,
    session: &Session,
) -> Result<ExitCode> {
    refuse(
        session.json.then_some("--json"),
        "standard output carries the file",
    )?;
    let source = source.place(session)?;
    if matches!(
        source,
        Place::Node {
            nodes: Nodes::Every,
            ..
        }
    ) {
        return Err(Error::usage(
            "- takes one file, and *:PATH names one on each node. Name a node",
        ));
    }
    let folder = temporary_folder()?;
    let path = folder.path().join("stdout");
    // The ledger of a temporary destination is temporary too.
    let host = session.host_with_state(StateFolder::new(folder.path().join("state")))?;
    let stop = Stop::on_signal()?;
    let prepare = async {
        let legs = plan_one_file(
            args,
            source.clone(),
            Place::Driver(path.clone()),
            &host,
            session,
        )
        .await?;
        for leg in &legs {
            if leg.source_is_folder().await? {
                return Err(Error::usage(format!(
                    "{source} is a folder, and - takes one file. Name a file in it, or copy it to a folder"
                )));
            }
        }
        Ok(legs)
    };
    let Some(legs) = stop.token.run_until_cancelled(prepare).await else {
        return Ok(stop.exit_code(1));
    };
    let code = stop.copy(legs?, false).await.exit_code();
    if code != 0 {
        return Ok(stop.exit_code(code));
    }
    let file = open_copy(&path).await.map_err(|error| {
        Error::failure(format!(
            "{source} did not arrive as a file: {error}. Name a regular file"
        ))
    })?;
    drop(folder);
    let written = stop
        .token
        .run_until_cancelled(pour(file, tokio::io::stdout()))
        .await;
    written.map_or(Ok(()), output::written)?;
    Ok(stop.exit_code(0))
}

pub(super) async fn from_stdin(args: &Args, session: &Session) -> Result<ExitCode> {
    let destination = args.destination.place(session)?;
    let many = matches!(
        destination,
        Place::Node {
            nodes: Nodes::Every,
            ..
        }
    );
    let folder = temporary_folder()?;
    let path = folder.path().join("stdin");
    let host = session.host()?;
    let stop = Stop::on_signal()?;
    let prepare = async {
        let legs = plan_one_file(
            args,
            Place::Driver(path.clone()),
            destination.clone(),
            &host,
            session,
        )
        .await?;
        for leg in &legs {
            let is_folder = match leg.destination_is_folder().await {
                // A node that cannot be asked fails in its own leg, and holds up no other.
                Err(_) if many => false,
                is_folder => is_folder?,
            };
            if is_folder {
                return Err(Error::usage(format!(
                    "{destination} is a folder, and standard input has no name. Add the file's name to it"
                )));
            }
        }
        let keep = async { pour(tokio::io::stdin(), File::create(&path).await?).await };
        keep.await
            .map_err(|error| no_room("keep standard input", &error))?;
        Ok(legs)
    };
    let Some(legs) = stop.token.run_until_cancelled(prepare).await else {
        return Ok(stop.exit_code(1));
    };
    let outcome = stop.copy(legs?, many).await;
    if session.json {
        outcome.print_json()?;
    } else {
        outcome.print()?;
    }
    Ok(stop.exit_code(outcome.exit_code()))
}

async fn plan_one_file(
    args: &Args,
    source: Place,
    destination: Place,
    host: &Arc<Host>,
    session: &Session,
) -> Result<Vec<Leg>> {
    refuse(
        args.dry_run.then_some("--dry-run"),
        "- always copies its one file",
    )?;
    refuse(args.choice.given(), "- always copies its one file")?;
    // `Onto` reads what a link leads to, as `cat` does.
    let mut transfer = args.transfer(source, destination, Placement::Onto, session)?;
    // A stream has no time of its own to compare by.
    transfer.options.checksum = true;
    let session = places::session_for([&transfer.source, &transfer.destination], session)?;
    plan(transfer, host, &session).await
}

/// Ends each step at a signal, so that the temporary folder is removed.
struct Stop {
    interrupt: Interrupt,
    token: CancellationToken,
    cancel: Cancel,
}

impl Stop {
    fn on_signal() -> Result<Self> {
        let token = CancellationToken::new();
        let cancel = Cancel::new();
        let signalled = (token.clone(), cancel.clone());
        let interrupt = Interrupt::on_signal(move || {
            signalled.0.cancel();
            signalled.1.cancel();
        })?;
        Ok(Self {
            interrupt,
            token,
            cancel,
        })
    }

    async fn copy(&self, legs: Vec<Leg>, many: bool) -> Closing {
        let started = Instant::now();
        let copied = follow(legs, &self.cancel).await;
        Closing {
            copied,
            uploaded: None,
            many,
            dry_run: false,
            elapsed: started.elapsed(),
        }
    }

    fn exit_code(&self, without_signal: u8) -> ExitCode {
        self.interrupt.exit_code().unwrap_or(without_signal).into()
    }
}

fn temporary_folder() -> Result<TempDir> {
    let made = tempfile::Builder::new()
        .prefix("nodeferry-")
        .permissions(Permissions::from_mode(0o700))
        .tempdir();
    made.map_err(|error| no_room("make a temporary folder", &error))
}

fn no_room(action: &str, error: &io::Error) -> Error {
    Error::failure(format!(
        "cannot {action}: {error}. Set TMPDIR to a folder with room for the file"
    ))
}

/// Never through a link, which a node may have sent in the file's place.
async fn open_copy(path: &Path) -> io::Result<File> {
    if !tokio::fs::symlink_metadata(path).await?.is_file() {
        return Err(io::Error::other("it is something else"));
    }
    // The copy has its source's mode, which may not let even its owner read it.
    tokio::fs::set_permissions(path, Permissions::from_mode(0o600)).await?;
    File::open(path).await
}

async fn pour(from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> io::Result<()> {
    tokio::io::copy_buf(&mut BufReader::with_capacity(BUFFER_BYTES, from), &mut to).await?;
    to.flush().await
}
