//! Finds out whether some process has a file open for writing.
//!
//! Such a file may be half saved, and if it is mapped it can change while its times stay the same.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::file_system::FileSystem;
use crate::wire::message::Certainty;
use crate::{Status, Timestamp};

/// How long a search of `/proc` may serve for a file that it cannot vouch for.
const SEARCH_LIFETIME: Duration = Duration::from_secs(1);

/// How far the stamp of `file`, which was opened at `opened`, can be trusted to change with its content.
pub(super) fn certainty(
    file: &File,
    status: &Status,
    opened: Timestamp,
    on: FileSystem,
) -> Certainty {
    let lease = match on {
        FileSystem::Local | FileSystem::Overlay => has_writer(file),
        // NFS and SMB refuse a lease for reasons of their own.
        FileSystem::Shared | FileSystem::Virtual => None,
    };
    match lease {
        Some(true) => Certainty::Open,
        _ if !status.is_settled(opened) => Certainty::Recent,
        Some(false) if on == FileSystem::Local => Certainty::Settled,
        _ => Search::recent(status),
    }
}

/// Whether the file is open for writing just now. It may cost a search, so it is for rare decisions.
pub(super) fn is_open_now(file: &File, status: &Status, on: FileSystem) -> bool {
    let lease = if on == FileSystem::Shared {
        None
    } else {
        has_writer(file)
    };
    lease.unwrap_or_else(|| Search::run().inodes.contains(&status.inode))
}

/// The kernel refuses a read lease exactly when a file is open for writing. None if it will not say,
/// as for another user's file.
#[expect(unsafe_code, reason = "neither std nor rustix offers leases")]
fn has_writer(file: &File) -> Option<bool> {
    const F_SETSIG: libc::c_int = 10;
    // SAFETY: the descriptor is open, and each of these commands takes a plain number.
    let fcntl = |command, number: libc::c_int| match unsafe {
        libc::fcntl(file.as_raw_fd(), command, number)
    } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    };
    // A writer that comes while the lease is held raises a signal, and the default one would kill us.
    fcntl(F_SETSIG, libc::SIGURG).ok()?;
    match fcntl(libc::F_SETLEASE, libc::F_RDLCK) {
        Ok(()) => fcntl(libc::F_SETLEASE, libc::F_UNLCK).ok().map(|()| false),
        Err(refusal) => (refusal.kind() == io::ErrorKind::WouldBlock).then_some(true),
    }
}

/// The files that the processes in sight had open or mapped for writing, at one time.
struct Search {
    inodes: HashSet<u64>,
    began: Timestamp,
    ended: Instant,
}

impl Search {
    /// Judges by the last search where it can. A writer that came after it has changed the file's
    /// times, or will when it first writes.
    fn recent(status: &Status) -> Certainty {
        static LAST: Mutex<Option<Search>> = Mutex::new(None);
        let mut last = LAST.lock();
        last.take_if(|old| {
            old.judge(status) != Certainty::Settled && old.ended.elapsed() > SEARCH_LIFETIME
        });
        last.get_or_insert_with(Self::run).judge(status)
    }

    fn judge(&self, status: &Status) -> Certainty {
        if self.inodes.contains(&status.inode) {
            Certainty::Open
        } else if status.is_settled(self.began) {
            Certainty::Settled
        } else {
            Certainty::Recent
        }
    }

    fn run() -> Self {
        let began = Timestamp::now();
        let mut inodes = HashSet::new();
        for process in entries(Path::new("/proc")) {
            if !process
                .file_name()
                .as_encoded_bytes()
                .iter()
                .all(u8::is_ascii_digit)
            {
                continue;
            }
            inodes.extend(
                text(&process.path().join("maps"))
                    .lines()
                    .filter_map(mapped_for_writing),
            );
            let descriptors = entries(&process.path().join("fdinfo"));
            inodes.extend(
                descriptors.filter_map(|descriptor| open_for_writing(&text(&descriptor.path()))),
            );
        }
        Self {
            inodes,
            began,
            ended: Instant::now(),
        }
    }
}

fn entries(folder: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

/// Empty for a process that has ended, or is another user's.
fn text(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

/// The inode in a line of `maps`, if writes to that memory reach the file.
fn mapped_for_writing(line: &str) -> Option<u64> {
    let mut fields = line.split_whitespace();
    let [_, b'w', _, b's'] = fields.nth(1)?.as_bytes() else {
        return None;
    };
    fields.nth(2)?.parse().ok()
}

/// The inode in an `fdinfo`, if that descriptor can write.
fn open_for_writing(info: &str) -> Option<u64> {
    let field = |name| {
        info.lines()
            .find_map(|line| line.strip_prefix(name))
            .map(str::trim)
    };
    let flags = i32::from_str_radix(field("flags:")?, 8).ok()?;
    field("ino:")
        .filter(|_| flags & libc::O_ACCMODE != libc::O_RDONLY)?
        .parse()
        .ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lease_and_search_each_see_a_writer_and_no_reader() {
        for on in [FileSystem::Local, FileSystem::Shared] {
            let (writer, path) = tempfile::NamedTempFile::new().unwrap().into_parts();
            let reader = File::open(&path).unwrap();
            let status = Status::of(&reader).unwrap();
            assert!(is_open_now(&reader, &status, on), "{on:?}");
            drop(writer);
            assert!(!is_open_now(&reader, &status, on), "{on:?}");
        }
    }

    #[test]
    fn only_a_shared_and_writable_mapping_counts() {
        let line = |access| format!("7f00-7f10 {access} 00000000 fe:00 4711      /out/a b.npy");
        assert_eq!(
            ["rw-s", "rw-p", "r--s"].map(|access| mapped_for_writing(&line(access))),
            [Some(4711), None, None]
        );
    }
}
