//! Locks on the files of the state folder.

use std::fs::File;
use std::io;

/// Waits for the lock, which holds across processes until the file is closed. NFS and Lustre can be mounted without
/// locks, and then the error says what to do.
pub fn lock_file(file: &File) -> io::Result<()> {
    file.lock().map_err(|cause| match cause.kind() {
        io::ErrorKind::Interrupted => cause,
        _ => io::Error::other(format!(
            "its file system gives no lock ({cause}). Set XDG_STATE_HOME to a folder on a local disk"
        )),
    })
}
