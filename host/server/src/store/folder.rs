//! The database's files: making them, claiming them for one server, and copying them.

use std::fs::{DirBuilder, File, TryLockError};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nodeferry_base::{Error, ErrorKind, Result};
use rusqlite::{Connection, OpenFlags};

use super::fault::Fault;
use super::rows::known_tenants;
use super::{KnownTenants, schema};

const DATABASE: &str = "state.db";
/// How long a write waits for another process's.
const PATIENCE: Duration = Duration::from_secs(5);

/// Makes the folder if need be, and waits for the lock under which its database is set up: SQLite
/// does not wait for another process that is turning on the write-ahead log.
pub(super) fn prepare(folder: &Path) -> Result<(PathBuf, File)> {
    let made = DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(folder)
        .and_then(|()| File::open(folder));
    let lock = made.and_then(|lock| lock.lock().map(|()| lock));
    let lock = lock.map_err(|error| Error::io("use the state folder", folder, error))?;
    let path = folder.join(DATABASE);
    // SQLite would make it readable by all. Closing a database that is in use would drop its locks.
    if !path.exists() {
        check_is_new(folder)?;
        private_file(&path)?;
    }
    Ok((path, lock))
}

/// A blank server would run none of the jobs that tenants count on, and say nothing of it.
fn check_is_new(folder: &Path) -> Result<()> {
    let is_filled = |name: &&str| {
        folder
            .join(name)
            .read_dir()
            .is_ok_and(|mut names| names.next().is_some())
    };
    let Some(name) = ["files", "tenants"].into_iter().find(is_filled) else {
        return Ok(());
    };
    Err(Error::usage(format!(
        "{} has tenants' {name}/ but no {DATABASE}. Restore it from a backup or, to start with no clusters and \
         no tokens, make an empty file of that name",
        folder.display()
    )))
}

/// Returns the tenants that a server would find in the folder, or why none could start there. It changes
/// nothing, and so migrates nothing.
pub(crate) fn inspect(folder: &Path) -> Result<KnownTenants> {
    if let Some(file) = folder
        .ancestors()
        .find(|above| above.exists())
        .filter(|above| !above.is_dir())
    {
        return Err(Error::usage(format!(
            "{} is not a folder. Check --state",
            file.display()
        )));
    }
    let path = folder.join(DATABASE);
    if !path.exists() {
        check_is_new(folder)?;
        return Ok(KnownTenants::default());
    }
    let read = |connection: Connection| {
        if connection.table_exists(None, "tenants")? {
            known_tenants(&connection)
        } else {
            Ok(KnownTenants::default())
        }
    };
    let connection = Connection::open_with_flags(&path, rusqlite::OpenFlags::SQLITE_OPEN_READ_ONLY);
    connection
        .map_err(Fault::from)
        .and_then(read)
        .map_err(|fault| fault.of(&path))
}

/// The database of a folder that must have one already.
pub(super) fn existing(folder: &Path) -> Result<PathBuf> {
    Some(folder.join(DATABASE))
        .filter(|path| path.is_file())
        .ok_or_else(|| {
            Error::usage(format!(
                "{} holds no server's state. Check --state",
                folder.display()
            ))
        })
}

/// The right to serve from a folder. It ends with the process.
pub(super) fn claim(folder: &Path) -> Result<File> {
    let path = folder.join("server.lock");
    let file = private_file(&path)?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => Err(Error::new(
            ErrorKind::Conflict,
            format!(
                "another server is using {}. Stop it, or give this one another --state",
                folder.display()
            ),
        )),
        Err(TryLockError::Error(error)) => Err(Error::io("lock", &path, error)),
    }
}

fn private_file(path: &Path) -> Result<File> {
    let file = File::options()
        .create(true)
        .append(true)
        .mode(0o600)
        .open(path);
    file.map_err(|error| Error::io("make", path, error))
}

/// Refuses a database that this release cannot read.
pub(super) fn connect(path: &Path) -> Result<Connection, Fault> {
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let connection = Connection::open_with_flags(path, flags)?;
    connection.busy_timeout(PATIENCE)?;
    schema::pending(&connection, schema::MIGRATIONS)?;
    Ok(connection)
}

/// Writes the database, as it is at one moment, to a new file. A server may be running meanwhile.
/// To restore it, name it `state.db` in an empty state folder.
pub async fn back_up(folder: &Path, destination: &Path) -> Result<()> {
    let source = existing(folder)?;
    let destination = destination.to_owned();
    tokio::task::spawn_blocking(move || copy(&source, &destination)).await?
}

fn copy(source: &Path, destination: &Path) -> Result<()> {
    let unwritable = |error| Error::io("write the backup", destination, error);
    // Replacing a file might be replacing the database itself, or the only good backup.
    if destination.symlink_metadata().is_ok() {
        return Err(Error::usage(format!(
            "{} exists already. Name a new file",
            destination.display()
        )));
    }
    let absolute = std::path::absolute(destination).map_err(unwritable)?;
    let beside = absolute.parent().unwrap_or(&absolute);
    let draft = tempfile::NamedTempFile::new_in(beside).map_err(unwritable)?;
    let vacuum = |connection: Connection| {
        let name = draft.path().as_os_str().as_encoded_bytes();
        connection.execute("VACUUM INTO CAST(? AS TEXT)", [name])?;
        // The copy will not hear of revocations to come.
        let suspend = "UPDATE tokens SET record = json_set(record, '$.suspended', json('true'))";
        Ok(connect(draft.path())?.execute(suspend, [])?)
    };
    connect(source)
        .and_then(vacuum)
        .map_err(|fault| fault.of(source))?;
    draft.as_file().sync_all().map_err(unwritable)?;
    draft
        .persist_noclobber(destination)
        .map_err(|failure| unwritable(failure.error))?;
    File::open(beside)
        .and_then(|folder| folder.sync_all())
        .map_err(unwritable)
}
