//! The temporary files of a destination, inside its private folder.
//!
//! `tmp/` has a folder for each running pass, and `partial/` a file for each large transfer that
//! may be resumed. Each is locked while in use, so what can be locked is a leftover, however its
//! owner died. A lock on the private folder keeps one pass from tidying it away under another.

use std::fs::{File, Permissions};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use rustix::fs::{self, AtFlags, FlockOperation, Mode, OFlags};
use rustix::io::Errno;
use tempfile::TempDir;

use super::root::Root;
use super::team;
use super::tree::{self, Slot};
use crate::PRIVATE_FOLDER;

pub(super) const PRIVATE: &[u8] = PRIVATE_FOLDER.as_bytes();
const PASSES: &[u8] = b"tmp";
const PARTIALS: &[u8] = b"partial";
const LOCK: &[u8] = b"lock";
/// How long a transfer that was just given up may take to let go of its partial file.
const HANDOVER: Duration = Duration::from_secs(2);

pub(super) fn has_leftovers(root: &Root) -> bool {
    let Ok(private) = tree::open_folder(&root.folder, PRIVATE) else {
        return false;
    };
    let has = |name| matches!(tree::stat(&private, name), Ok(Some(_)));
    has(PASSES) || has(PARTIALS) || tree::names(&private).is_ok_and(|names| names.is_empty())
}

/// Opens the private folder, and holds its lock until the descriptor is dropped.
pub(super) fn lock_private(parent: impl AsFd) -> rustix::io::Result<OwnedFd> {
    for _ in 0..100 {
        let private = match team::make_shared_folder(&parent, PRIVATE) {
            Err(Errno::NOENT) => continue,
            opened => opened?,
        };
        // Some file systems have no locks. Passes that collide there fail, and tear nothing.
        let _ = fs::flock(&private, FlockOperation::LockExclusive);
        let locked = fs::fstat(&private)?.st_ino;
        if tree::stat(&parent, PRIVATE)?.is_some_and(|current| current.st_ino == locked) {
            return Ok(private);
        }
    }
    Err(Errno::NOENT)
}

/// Opens `name`, and locks it unless another descriptor has.
fn claim(folder: impl AsFd, name: &[u8], create: OFlags) -> rustix::io::Result<File> {
    let flags = OFlags::RDWR | OFlags::NOFOLLOW | OFlags::CLOEXEC | create;
    let file = fs::openat(folder, name, flags, Mode::from_raw_mode(0o600))?;
    match fs::flock(&file, FlockOperation::NonBlockingLockExclusive) {
        Err(Errno::WOULDBLOCK) => Err(Errno::WOULDBLOCK),
        _ => Ok(file.into()),
    }
}

fn tag_prefix(tag: u64) -> String {
    format!("{tag:016x}-")
}

/// Removes what dead passes left, and then every private folder that is empty.
pub(super) fn tidy(root: &Root, sweep_except: Option<&[u64]>) -> rustix::io::Result<()> {
    if tree::stat(&root.folder, PRIVATE)?.is_none() {
        return Ok(());
    }
    let private = lock_private(&root.folder)?;
    for kind in [PASSES, PARTIALS] {
        let Ok(folder) = tree::open_folder(&private, kind) else {
            continue;
        };
        for name in tree::names(&folder)? {
            let name = name.to_bytes();
            let claimed = match kind {
                PASSES => tree::open_folder(&folder, name)
                    .and_then(|pass| claim(pass, LOCK, OFlags::empty())),
                _ => claim(&folder, name, OFlags::empty()),
            };
            // An empty partial file has nothing to resume, and one with a second name was published.
            let is_spent = |file: &File| {
                fs::fstat(file).is_ok_and(|stat| stat.st_size == 0 || stat.st_nlink > 1)
            };
            let is_swept = |tags: &[u64]| {
                !tags
                    .iter()
                    .any(|&tag| name.starts_with(tag_prefix(tag).as_bytes()))
            };
            let unwanted = kind == PASSES
                || sweep_except.is_some_and(is_swept)
                || claimed.as_ref().is_ok_and(is_spent);
            // Closed first, since NFS keeps a name for a removed file while it is open. Whether another user's is in use
            // cannot be told.
            if !matches!(claimed.err(), Some(Errno::WOULDBLOCK | Errno::ACCESS)) && unwanted {
                let _ = tree::remove_all(folder.as_fd(), name);
            }
        }
        let _ = fs::unlinkat(&private, kind, AtFlags::REMOVEDIR);
    }
    let _ = fs::unlinkat(&root.folder, PRIVATE, AtFlags::REMOVEDIR);
    Ok(())
}

/// One pass's own folder. Once this is dropped, [`tidy`] removes it.
pub(super) struct Scratch {
    folder: Arc<OwnedFd>,
    /// Mirrors the destination, for the folders that are built out of sight.
    pub(super) stage: Arc<Root>,
    next: AtomicU64,
    _lock: File,
    /// The folder that holds the private folder.
    home: OwnedFd,
    /// Stands in for a root that cannot be written, though folders in it can.
    _elsewhere: Option<TempDir>,
}

impl Scratch {
    pub(super) fn create(root: &Root) -> io::Result<Self> {
        let refusal = match Self::create_in(root.folder.try_clone()?, root, None) {
            Err(refusal)
                if matches!(
                    Errno::from_io_error(&refusal),
                    Some(Errno::ACCESS | Errno::ROFS)
                ) =>
            {
                refusal
            }
            created => return created,
        };
        let elsewhere = || {
            let mut builder = tempfile::Builder::new();
            builder
                .prefix(".nodeferry-")
                .permissions(Permissions::from_mode(0o700));
            let folder = builder.tempdir()?;
            Self::create_in(File::open(&folder)?.into(), root, Some(folder))
        };
        elsewhere().map_err(|_| refusal)
    }

    pub(super) fn lock_private(&self) -> rustix::io::Result<OwnedFd> {
        lock_private(&self.home)
    }

    fn create_in(home: OwnedFd, root: &Root, elsewhere: Option<TempDir>) -> io::Result<Self> {
        let passes_lock = lock_private(&home)?;
        let passes = team::make_shared_folder(&passes_lock, PASSES)?;
        let name = format!("{:016x}", crate::random::number()?);
        fs::mkdirat(&passes, &name, Mode::RWXU)?;
        let folder = tree::open_folder(&passes, name.as_bytes())?;
        let lock = claim(&folder, LOCK, OFlags::CREATE)?;
        let stage = root.mirror(tree::make_folders(&folder, b"stage")?);
        Ok(Self {
            folder: Arc::new(folder),
            stage,
            next: AtomicU64::new(0),
            _lock: lock,
            home,
            _elsewhere: elsewhere,
        })
    }

    /// A name that is free in this folder.
    pub(super) fn spare(&self) -> Spare {
        let name = self
            .next
            .fetch_add(1, Ordering::Relaxed)
            .to_string()
            .into_bytes();
        Spare {
            folder: self.folder.clone(),
            name,
        }
    }
}

/// A temporary name.
pub(super) struct Spare {
    folder: Arc<OwnedFd>,
    name: Vec<u8>,
}

impl Spare {
    pub(super) fn slot(&self) -> Slot<'_> {
        (self.folder.as_fd(), &self.name)
    }

    pub(super) fn remove(&self) {
        let _ = tree::remove_all(self.folder.as_fd(), &self.name);
    }
}

/// A file that is being received.
pub(super) struct Temporary {
    pub(super) file: File,
    pub(super) name: Spare,
    /// Whether it is a partial file, which outlives its pass.
    pub(super) resumable: bool,
}

impl Temporary {
    pub(super) fn new(scratch: &Scratch) -> io::Result<Self> {
        let name = scratch.spare();
        Ok(Self {
            file: tree::create_file(&name.folder, &name.name)?,
            name,
            resumable: false,
        })
    }

    /// Opens or makes the partial file for `key`. None if another transfer keeps it, or the root cannot be written.
    pub(super) fn partial(root: &Root, tag: u64, key: &[u8]) -> io::Result<Option<Self>> {
        let name = (tag_prefix(tag) + &blake3::hash(key).to_hex()[..32]).into_bytes();
        let started = Instant::now();
        while started.elapsed() < HANDOVER {
            let private = match lock_private(&root.folder) {
                Err(Errno::ACCESS | Errno::ROFS) => return Ok(None),
                locked => locked?,
            };
            let folder = team::make_shared_folder(&private, PARTIALS)?;
            match claim(&folder, &name, OFlags::CREATE) {
                // With a second name it is somebody's finished file, and must not be written.
                Ok(file) if fs::fstat(&file)?.st_nlink == 1 => {
                    return Ok(Some(Self {
                        file,
                        name: Spare {
                            folder: Arc::new(folder),
                            name,
                        },
                        resumable: true,
                    }));
                }
                Err(Errno::WOULDBLOCK) => {
                    drop(private);
                    std::thread::sleep(Duration::from_millis(2));
                }
                // It is another user's.
                Err(Errno::ACCESS) => return Ok(None),
                _ => tree::remove_all(folder.as_fd(), &name)?,
            }
        }
        Ok(None)
    }
}
