//! Whole copies with `tar`, for a node where the agent cannot run.
//!
//! Either way the archive is unpacked aside, and nothing is moved into place until all of it has
//! arrived and tar has succeeded: tar itself takes a stream that is cut between two files for whole.

mod pack;
#[cfg(test)]
mod tests;
mod unpack;

use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use nodeferry_base::{Error, Result};
use nodeferry_sync::{
    Cancel, Kind, Links, Location, Options, Progress, RelativePath, Room, Shape, Space, Summary,
    Throttle,
};
use nodeferry_transport::Outcome;
use tokio::task::spawn_blocking;
use tokio_util::io::SyncIoBridge;

use self::unpack::{Unpacked, unpack};
use super::script::{Ending, Script};
use super::{NodeError, NodeLink, unless_cancelled};
use crate::staging::Staging;

const BUFFER: usize = 128 << 10;
/// How often a file that was written during a fetch is fetched again.
const ATTEMPTS: u32 = 5;

/// What is at `path` on the node, or what it leads to if it is a link.
pub(crate) async fn kind(link: &NodeLink, path: &Path) -> Result<Option<Kind>> {
    Ok(describe(link, "kind", path).await?.0)
}

/// Copies `path` from the node into `staging`, and returns where it is there.
pub async fn fetch(
    link: &NodeLink,
    path: &Path,
    staging: &Staging,
    options: &Options,
    cancel: &Cancel,
) -> Result<PathBuf> {
    if options.excludes.reads_gitignore() {
        return Err(Error::usage(
            "--gitignore needs the agent, which cannot run there. Use --exclude-from",
        ));
    }
    let (fetched, changed) = fetch_once(link, path, staging, options, cancel).await?;
    let is_folder = fetched.is_dir();
    for name in changed
        .iter()
        .filter(|name| !options.excludes.covers(name, false))
    {
        let within = |top: &Path| {
            if is_folder {
                top.join(name.as_path())
            } else {
                top.to_owned()
            }
        };
        let file = within(path);
        let copy = within(&fetched);
        fetch_again(link, &file, &copy, staging, options, cancel).await?;
    }
    Ok(fetched)
}

/// Replaces `copy` by a version that `file` really had, or removes it if the file has gone.
async fn fetch_again(
    link: &NodeLink,
    file: &Path,
    copy: &Path,
    staging: &Staging,
    options: &Options,
    cancel: &Cancel,
) -> Result<()> {
    for _ in 0..ATTEMPTS {
        let aside = staging.another()?;
        let replaced = match fetch_once(link, file, &aside, options, cancel).await {
            Ok((_, changed)) if !changed.is_empty() => continue,
            Ok((fetched, _)) => std::fs::rename(fetched, copy),
            Err(error) if matches!(error.downcast_ref(), Some(NodeError::Missing(_))) => {
                std::fs::remove_file(copy)
            }
            Err(error) => return Err(error),
        };
        return replaced.map_err(|error| Error::io("replace", copy, error));
    }
    let why = format!(
        "{} keeps changing while it is read; try again once it is written",
        file.display()
    );
    Err(link.blame(NodeError::Tar(why).into()))
}

/// Returns where the copy is, and the names in it of the files that were written meanwhile.
async fn fetch_once(
    link: &NodeLink,
    path: &Path,
    staging: &Staging,
    options: &Options,
    cancel: &Cancel,
) -> Result<(PathBuf, Vec<RelativePath>)> {
    let verb = if options.links == Links::Follow {
        "pack-following"
    } else {
        "pack"
    };
    let (kind, script) = unless_cancelled(cancel, describe(link, verb, path)).await??;
    let root = staging.path().join("fetched");
    let fetched = match (&kind, path.file_name()) {
        (Some(Kind::Folder), _) => root.clone(),
        (Some(_), Some(name)) => root.join(name),
        _ => return Err(link.blame(NodeError::Missing(path.display().to_string()).into())),
    };
    std::fs::create_dir(&root).map_err(|error| Error::io("create", &root, error))?;

    let Script {
        stdin,
        stdout,
        ending,
        connection,
        ..
    } = script;
    let room = options.space.as_ref().map(Space::room);
    let stream = Paced {
        room,
        ..Paced::new(SyncIoBridge::new(stdout), options, cancel)
    };
    let unpacking = spawn_blocking(move || unpack(BufReader::with_capacity(BUFFER, stream), &root));
    let unpacked = unless_cancelled(cancel, unpacking).await??;
    drop((stdin, connection));
    let Unpacked { skipped, changed } = match unpacked {
        Ok(unpacked) => unpacked,
        Err(error) if error.kind() == io::ErrorKind::QuotaExceeded && options.space.is_some() => {
            return Err(nodeferry_sync::Error::new(
                nodeferry_sync::ErrorKind::OverQuota,
                error.to_string(),
            )
            .into());
        }
        Err(error) => return Err(link.blame(explain(ending, error, cancel).await.into())),
    };
    for name in skipped {
        tracing::warn!(
            "{}: skipped {}, which is a socket, FIFO or device",
            link.name(),
            name.display()
        );
    }
    // Were it a link, the next step would read the driver's own files through it.
    if !fetched
        .symlink_metadata()
        .is_ok_and(|found| found.is_file() || kind == Some(Kind::Folder))
    {
        return Err(
            link.blame(NodeError::Tar(format!("{} is no file or folder", path.display())).into())
        );
    }
    Ok((fetched, changed))
}

/// Copies all of the driver's `source` to `path` on the node. Of `options`, only `excludes`, `links`,
/// `throttle` and `fsync` apply.
pub(crate) async fn send(
    link: &NodeLink,
    source: &Path,
    path: &Path,
    options: &Options,
    progress: &Arc<Progress>,
    cancel: &Cancel,
) -> Result<Summary> {
    let location = Location::driver(source).following(options.links);
    let scanned = location.clone();
    let Options {
        excludes, links, ..
    } = options.clone();
    let (listing, dangling) = spawn_blocking(move || {
        let listing = scanned.scan(None, &excludes)?;
        let dangling = if links == Links::Check {
            scanned.check_links(&listing)?
        } else {
            Vec::new()
        };
        Ok::<_, Error>((listing, dangling))
    })
    .await??;
    let verb = match (listing.survey.shape, listing.survey.failures.first()) {
        (_, Some(failure)) => return Err(failure.clone().into()),
        (Shape::Missing, _) => {
            return Err(Error::io("read", source, io::ErrorKind::NotFound.into()));
        }
        (Shape::Single, _) => "unpack-file",
        (Shape::Folder, _) => "unpack-folder",
    };
    let files = listing
        .entries()
        .iter()
        .filter(|entry| !entry.is_folder())
        .count() as u64;
    let skipped = listing.survey.skipped.iter();
    let warnings = skipped
        .map(|name| format!("skipped {name}, which is a socket, FIFO or device"))
        .collect();
    progress.total_files.add(files);
    progress
        .total_bytes
        .add(listing.entries().iter().map(|entry| entry.size()).sum());

    let Script {
        stdin,
        mut stdout,
        ending,
        can_close_stdin,
        connection: _connection,
        ..
    } = run(link, verb, path, options.fsync).await?;
    // A shell that greets its user would die of a closed pipe, or stall on a full one.
    tokio::spawn(async move { tokio::io::copy(&mut stdout, &mut tokio::io::sink()).await });
    if !can_close_stdin {
        return Err(
            link.blame(NodeError::Tar("sending needs Kubernetes 1.30 or later".into()).into())
        );
    }
    let stream = BufWriter::with_capacity(
        BUFFER,
        Paced::new(SyncIoBridge::new(stdin), options, cancel),
    );
    let progress = Arc::clone(progress);
    let packing = spawn_blocking(move || pack::pack(&location, &listing, stream, &progress));
    let bytes = match unless_cancelled(cancel, packing).await?? {
        Ok(bytes) => bytes,
        Err(error) => return Err(link.blame(explain(ending, error, cancel).await.into())),
    };
    if let Some(failure) = failure(unless_cancelled(cancel, ending.wait_long()).await?) {
        return Err(link.blame(failure.into()));
    }
    let summary = Summary {
        files,
        bytes,
        data_bytes: bytes,
        wire_bytes: bytes,
        warnings,
        ..Summary::default()
    };
    if dangling.is_empty() {
        Ok(summary)
    } else {
        Err(nodeferry_sync::Error::incomplete(&dangling, summary).into())
    }
}

async fn run(link: &NodeLink, verb: &str, path: &Path, durable: bool) -> Result<Script> {
    let text = path
        .to_str()
        .ok_or_else(|| Error::usage(format!("without the agent, {path:?} must be UTF-8")))?;
    Script::run(
        link.transport(),
        include_str!("tar.sh"),
        &[verb, text, &durable.to_string()],
    )
    .await
}

async fn describe(link: &NodeLink, verb: &str, path: &Path) -> Result<(Option<Kind>, Script)> {
    let mut script = run(link, verb, path, false).await?;
    match script.next_word().await.as_deref() {
        Some("folder") => Ok((Some(Kind::Folder), script)),
        Some("file") => Ok((Some(Kind::File), script)),
        Some("missing") => Ok((None, script)),
        _ => {
            let failure = failure(script.ending.wait().await);
            Err(link.blame(
                failure
                    .unwrap_or_else(|| NodeError::Tar("its shell gave no answer".into()))
                    .into(),
            ))
        }
    }
}

/// If the stream merely ended, the node knows why.
async fn explain(ending: Ending, error: io::Error, cancel: &Cancel) -> NodeError {
    if cancel.is_cancelled() {
        return NodeError::Cancelled;
    }
    let cut = matches!(
        error.kind(),
        io::ErrorKind::UnexpectedEof | io::ErrorKind::BrokenPipe
    );
    let theirs = if cut {
        failure(ending.wait().await)
    } else {
        None
    };
    theirs.unwrap_or_else(|| NodeError::Tar(error.to_string()))
}

fn failure((outcome, said): (Outcome, String)) -> Option<NodeError> {
    match outcome {
        Outcome::Exited(0) => None,
        Outcome::Exited(code) => Some(NodeError::Tar(format!("{said} (exit code {code})"))),
        Outcome::NotStarted(why) => Some(NodeError::shell_did_not_start(why)),
        Outcome::Unknown(why) => Some(NodeError::Lost(why)),
    }
}

/// A stream that keeps to the bandwidth limit, and fails once the copy is cancelled.
struct Paced<S> {
    stream: S,
    throttle: Option<Throttle>,
    /// Books the driver's disk for what is read.
    room: Option<Room>,
    cancel: Cancel,
}

impl<S> Paced<S> {
    fn new(stream: S, options: &Options, cancel: &Cancel) -> Self {
        Self {
            stream,
            throttle: options.throttle.clone(),
            room: None,
            cancel: cancel.clone(),
        }
    }

    fn pay(&self, bytes: usize) -> io::Result<usize> {
        let delay = self
            .throttle
            .as_ref()
            .map_or(Duration::ZERO, |throttle| throttle.reserve(bytes as u64));
        self.cancel
            .sleep(delay)
            .map(|()| bytes)
            .map_err(io::Error::other)
    }
}

impl<S: Read> Read for Paced<S> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let bytes = self.stream.read(buffer)?;
        let booked = self
            .room
            .iter_mut()
            .try_for_each(|room| room.add(bytes as u64));
        booked.map_err(|error| io::Error::new(io::ErrorKind::QuotaExceeded, error))?;
        self.pay(bytes)
    }
}

impl<S: Write> Write for Paced<S> {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        let bytes = self.stream.write(buffer)?;
        self.pay(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.stream.flush()
    }
}
