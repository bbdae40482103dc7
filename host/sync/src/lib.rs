//! Scans, compares, sends and safely writes file trees. Shared by the host and the agent.
//!
//! A [`Pass`] makes one [`Location`] hold what another holds. Either may be on the driver, or on a
//! node behind an [`Agent`], whose other end is [`serve`]. Every call blocks.

mod agent;
mod cancel;
pub mod command;
mod disk;
mod entry;
mod error;
mod exclude;
#[doc(hidden)]
pub mod fuzzing;
mod holds;
#[cfg(test)]
mod hostile_node;
mod kept;
mod ledger;
mod links;
mod listing;
mod location;
mod pass;
mod path;
mod port;
mod report;
mod serve;
mod space;
mod throttle;
mod wire;

pub use agent::Agent;
pub use cancel::Cancel;
pub use disk::destination::{CONFLICTS_FOLDER, Destination, INCOMPLETE_FOLDER, REPLACED_FOLDER};
pub use disk::folder::{Draft, Folder, Walk};
pub use disk::incarnation::Incarnation;
pub use disk::jail::jail;
pub use disk::root::{Cursor, Root};
pub use disk::source::SourceFile;
pub use disk::watch::Touched;
pub use disk::writer::Writer;
pub use entry::{Entry, Kind, Stamp, Status, Timestamp};
pub use error::{Error, ErrorKind, Result, printable};
pub use exclude::Excludes;
pub use holds::{Classified, Holds};
pub use kept::{KeptVersion, is_log, kept_version_name};
pub use ledger::Ledger;
pub use links::Links;
pub use listing::{Listing, Shape, Survey};
pub use location::{Location, NodeIdentity, Watcher};
pub use pass::{Options, Pass, Purpose, Route, Scope, Side};
pub use path::{PRIVATE_FOLDER, RelativePath, Subtrees, is_private};
pub use report::{Change, ChangeKind, Counter, Progress, Routes, Summary};
pub use serve::serve;
pub use space::{Room, Space};
pub use throttle::Throttle;
pub use wire::channel::{Channel, Receiver, Sender};
pub use wire::message::{Finish, Manner, Outcome, Request, Step};

/// How many threads scan, and how many relays carry files. Two overlap waiting even on one core.
fn parallelism() -> usize {
    static CORES: std::sync::OnceLock<usize> = std::sync::OnceLock::new();
    *CORES.get_or_init(|| std::thread::available_parallelism().map_or(2, usize::from).clamp(2, 4))
}

fn random() -> std::io::Result<u64> {
    getrandom::u64().map_err(|error| std::io::Error::other(error.to_string()))
}

fn random_id() -> Result<u64> {
    random().map_err(|cause| Error::disk("read", "the system's random source", cause))
}

/// A thread's result. Its panic becomes the caller's.
fn join<T>(thread: std::thread::ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
