//! Changes a kubeconfig file that kubectl and other nodeferry processes also use.
//!
//! There are two locks. kubectl's is the file `NAME.lock`, and is held only while writing: kubectl
//! fails at once if it finds it, and a killed process would leave it behind. nodeferry's own is held
//! for a whole renewal, and the kernel releases it.

use std::fs::{self, File, Metadata, OpenOptions, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

/// Longer than a renewal can take.
const TURN_DEADLINE: Duration = Duration::from_secs(90);
/// kubectl holds its lock for milliseconds.
const LOCK_DEADLINE: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(20);

pub(super) struct KubeconfigFile {
    /// With links resolved, so that they stay links.
    path: PathBuf,
    /// Beside the name that the user gave, which is where kubectl looks.
    kubectl_lock: PathBuf,
    _turn: File,
}

/// Removes its file when it is dropped.
struct Temporary<'a>(&'a Path);

impl Drop for Temporary<'_> {
    fn drop(&mut self) {
        _ = fs::remove_file(self.0);
    }
}

impl KubeconfigFile {
    /// Waits until no other nodeferry is renewing tokens in this file.
    pub(super) fn take_turn(named: &Path) -> Result<Self, String> {
        let path = named.canonicalize().map_err(unwritable)?;
        let turn = open_turn(&path).map_err(unwritable)?;
        let locked = wait_for(TURN_DEADLINE, || match turn.try_lock() {
            Ok(()) => Ok(true),
            Err(TryLockError::WouldBlock) => Ok(false),
            Err(TryLockError::Error(error)) => Err(error),
        });
        if !locked.map_err(unwritable)? {
            return Err("another nodeferry is still renewing them. Resume or end it".to_owned());
        }
        Ok(Self {
            path,
            kubectl_lock: named.with_added_extension("lock"),
            _turn: turn,
        })
    }

    pub(super) fn read(&self) -> Result<String, String> {
        fs::read_to_string(&self.path)
            .map_err(|error| format!("cannot read {}: {error}", self.path.display()))
    }

    /// Reads, changes and writes the file under kubectl's lock.
    pub(super) fn update(
        &self,
        change: impl FnOnce(&str) -> Result<String, String>,
    ) -> Result<(), String> {
        let _lock = self.lock()?;
        self.write(&change(&self.read()?)?).map_err(unwritable)
    }

    /// The same, but goes on if the lock stays taken. It is for tokens that exist nowhere else.
    pub(super) fn update_despite_lock(
        &self,
        change: impl FnOnce(&str) -> Result<String, String>,
    ) -> Result<(), String> {
        let _lock = self.lock().ok();
        self.write(&change(&self.read()?)?).map_err(unwritable)
    }

    fn lock(&self) -> Result<Temporary<'_>, String> {
        let locked = wait_for(LOCK_DEADLINE, || {
            match File::create_new(&self.kubectl_lock) {
                Ok(_) => Ok(true),
                Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
                Err(error) => Err(error),
            }
        });
        if !locked.map_err(unwritable)? {
            return Err(format!(
                "{} exists. If no kubectl is running, remove it",
                self.kubectl_lock.display()
            ));
        }
        Ok(Temporary(&self.kubectl_lock))
    }

    /// Replaces the file where it can, so that no reader and no crash sees a part of it.
    fn write(&self, text: &str) -> io::Result<()> {
        // Opening it first leaves a read-only file alone, even in a folder that can be written.
        let file = OpenOptions::new().write(true).open(&self.path)?;
        let metadata = file.metadata()?;
        if metadata.nlink() > 1 {
            return overwrite(&file, text);
        }
        match replace(&self.path, &metadata, text) {
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::StorageFull | ErrorKind::QuotaExceeded
                ) =>
            {
                Err(error)
            }
            // It is a mount point, or belongs to another user.
            Err(_) => overwrite(&file, text),
            Ok(()) => Ok(()),
        }
    }
}

fn unwritable(error: io::Error) -> String {
    format!("{error}. Make the file and its folder writable, or move it to where they are")
}

/// A hidden file of nodeferry's own beside the kubeconfig.
fn beside(path: &Path, purpose: &str) -> PathBuf {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    path.with_file_name(format!(".{name}.nodeferry-{purpose}"))
}

/// The file whose lock is a process's turn. It is never removed, since another may have it open.
fn open_turn(kubeconfig: &Path) -> io::Result<File> {
    let path = beside(kubeconfig, "lock");
    match create_like(&path, &fs::metadata(kubeconfig)?) {
        // It exists, or was made but could not be given to the kubeconfig's owner.
        Err(_) if path.exists() => OpenOptions::new().write(true).open(&path),
        created => created,
    }
}

/// Creates a file with the owner and mode of `model`, which its owner can write.
fn create_like(path: &Path, model: &Metadata) -> io::Result<File> {
    let file = OpenOptions::new()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(path)?;
    fchown(&file, Some(model.uid()), Some(model.gid()))?;
    file.set_permissions(fs::Permissions::from_mode(model.mode() | 0o200))?;
    Ok(file)
}

fn replace(path: &Path, metadata: &Metadata, text: &str) -> io::Result<()> {
    let next = beside(path, "next");
    // A killed process may have left it.
    _ = fs::remove_file(&next);
    let _cleanup = Temporary(&next);
    let mut file = create_like(&next, metadata)?;
    file.write_all(text.as_bytes())?;
    file.set_permissions(metadata.permissions())?;
    file.sync_all()?;
    fs::rename(&next, path)?;
    File::open(path.parent().unwrap_or(path))?.sync_all()
}

fn overwrite(file: &File, text: &str) -> io::Result<()> {
    // Empty lines claim the room first, so that a full disk leaves the old text valid.
    let length = file.metadata()?.len();
    let missing = (text.len() as u64).saturating_sub(length);
    file.write_all_at(&vec![b'\n'; missing as usize], length)?;
    file.write_all_at(text.as_bytes(), 0)?;
    file.set_len(text.len() as u64)?;
    file.sync_all()
}

/// False if `attempt` has not returned true in time.
fn wait_for(deadline: Duration, mut attempt: impl FnMut() -> io::Result<bool>) -> io::Result<bool> {
    let started = Instant::now();
    while !attempt()? {
        if started.elapsed() > deadline {
            return Ok(false);
        }
        thread::sleep(POLL);
    }
    Ok(true)
}
