//! What the host keeps on disk between runs, in folders that only its user can enter.

use std::fmt::Display;
use std::fs::{self, DirBuilder, File, Metadata, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::remedy::Remedy;

/// One user's state. Folders are made when they are first asked for, so that a command which keeps
/// nothing works on a read-only home.
#[derive(Clone, Debug)]
pub struct StateFolder {
    root: PathBuf,
}

impl StateFolder {
    pub fn new(root: PathBuf) -> Self {
        // What is kept is safe either way: `private_folder` insists on each folder that holds something.
        let _ = fs::metadata(&root).and_then(|metadata| shut_out_others(&root, &metadata));
        Self { root }
    }

    /// What each source last delivered. Clusters share it, since they may share a destination.
    pub fn ledgers(&self) -> Result<PathBuf> {
        private_folder(self.root.join("ledgers"))
    }

    /// What is known of buckets' contents.
    pub fn buckets(&self) -> Result<PathBuf> {
        private_folder(self.root.join("buckets"))
    }

    /// Holds the temporary copies that pass through the driver, and nothing else.
    pub fn staging(&self) -> Result<PathBuf> {
        private_folder(self.root.join("staging"))
    }

    /// Leads from each config file to the watch that runs it.
    pub fn watches(&self) -> Result<PathBuf> {
        private_folder(self.root.join("watches"))
    }

    /// Where a cluster's folder is or would be. `scope` tells apart clusters of one name.
    pub fn cluster_path(&self, name: &str, scope: &[String]) -> PathBuf {
        self.root.join("clusters").join(folder_name(name, scope))
    }

    /// Where the folders of the SSH hosts that outlast their nodes are or would be.
    pub fn ssh_hosts_path(&self) -> PathBuf {
        self.root.join("ssh")
    }
}

/// Short, because a socket's path may not be long.
pub fn folder_name(name: &str, scope: &[String]) -> String {
    let digest = blake3::hash(format!("{name}\n{}", scope.join("\n")).as_bytes()).to_hex();
    format!("{name:.20}-{:.12}", digest.as_str())
}

pub fn private_folder(path: PathBuf) -> Result<PathBuf> {
    let made = DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&path)
        .and_then(|()| fs::metadata(&path));
    let failed = |what: &str, error: io::Error| {
        let message = format!(
            "cannot make the state folder {}{what}: {error}",
            path.display()
        );
        Error::failure(message).with_remedy(Remedy::StateFolder)
    };
    let metadata = made.map_err(|error| failed("", error))?;
    shut_out_others(&path, &metadata).map_err(|error| failed(" private", error))?;
    Ok(path)
}

fn shut_out_others(folder: &Path, metadata: &Metadata) -> io::Result<()> {
    if metadata.uid() != rustix::process::geteuid().as_raw() {
        return Err(io::Error::other("it belongs to another user"));
    }
    match metadata.mode() & 0o077 {
        0 => Ok(()),
        others => fs::set_permissions(folder, Permissions::from_mode(metadata.mode() ^ others)),
    }
}

/// A read-only folder keeps even its owner from removing what is in it, so those are opened up.
pub fn remove_folder(folder: &Path) -> io::Result<()> {
    fs::remove_dir_all(folder).or_else(|_| {
        let mut read_only = vec![folder.to_owned()];
        while let Some(folder) = read_only.pop() {
            let _ = fs::set_permissions(&folder, Permissions::from_mode(0o700));
            let entries = fs::read_dir(folder).into_iter().flatten().flatten();
            let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
            read_only.extend(folders.map(|entry| entry.path()));
        }
        fs::remove_dir_all(folder)
    })
}

/// Waits for the lock at `path`, which holds across processes until the file is dropped.
pub fn lock(path: &Path) -> Result<File> {
    let file = File::options().create(true).append(true).open(path);
    file.and_then(|file| crate::lock_file(&file).map(|()| file))
        .map_err(|error| Error::io("lock", path, error))
}

/// A small JSON file that is replaced whole.
pub trait Record: Default + Serialize + DeserializeOwned {
    const VERSION: u32;

    /// The default if there is no file.
    fn read(path: &Path) -> Result<Self> {
        let bytes = match fs::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Self::default()),
            read => read.map_err(|error| Error::io("read", path, error))?,
        };
        Self::decode(&bytes, path.display())
    }

    /// `shown` says where the bytes are from.
    fn decode(bytes: &[u8], shown: impl Display) -> Result<Self> {
        let damaged = |error| {
            Error::failure(format!(
                "{shown} is damaged ({error}). Restore or remove it"
            ))
        };
        let Versioned {
            version,
            record: NoFields {},
        } = serde_json::from_slice(bytes).map_err(damaged)?;
        if version > Self::VERSION {
            return Err(Error::failure(format!(
                "{shown} was written by a newer nodeferry, in format {version}. Upgrade nodeferry"
            )));
        }
        serde_json::from_slice(bytes).map_err(damaged)
    }

    fn encode(&self) -> serde_json::Result<Vec<u8>> {
        serde_json::to_vec(&Versioned {
            version: Self::VERSION,
            record: self,
        })
    }

    /// Changes the record, alone among all processes. One that stays the same is not written.
    fn update<T>(path: &Path, change: impl FnOnce(&mut Self) -> T) -> Result<T> {
        let _alone = lock(&path.with_extension("lock"))?;
        let mut record = Self::read(path)?;
        let before = record.encode().ok();
        let result = change(&mut record);
        if record.encode().ok() != before {
            record.write(path)?;
        }
        Ok(result)
    }

    /// After a crash, the file holds either the old record or the new.
    fn write(&self, path: &Path) -> Result<()> {
        let replace = || -> io::Result<()> {
            let folder = path.parent().unwrap_or(Path::new("."));
            let mut file = tempfile::NamedTempFile::new_in(folder)?;
            file.write_all(&self.encode()?)?;
            file.as_file().sync_all()?;
            file.persist(path)?;
            File::open(folder)?.sync_all()
        };
        replace().map_err(|error| Error::io("write", path, error))
    }
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    record: T,
}

#[derive(Deserialize)]
struct NoFields {}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
    struct Count {
        count: u32,
    }

    impl Record for Count {
        const VERSION: u32 = 1;
    }

    #[test]
    fn record_reads_back_and_a_newer_format_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("count.json");
        assert_eq!(Count::read(&path).unwrap(), Count::default());
        Count { count: 3 }.write(&path).unwrap();
        assert_eq!(Count::read(&path).unwrap(), Count { count: 3 });
        fs::write(&path, r#"{"version": 2, "count": "three"}"#).unwrap();
        assert!(
            Count::read(&path)
                .unwrap_err()
                .to_string()
                .contains("newer nodeferry")
        );
    }

    #[test]
    fn only_the_user_can_enter_a_state_folder() {
        let folder = tempfile::tempdir().unwrap();
        let ledgers = StateFolder::new(folder.path().join("nodeferry"))
            .ledgers()
            .unwrap();
        for made in [&ledgers, ledgers.parent().unwrap()] {
            assert_eq!(fs::metadata(made).unwrap().mode() & 0o777, 0o700);
        }
    }

    #[test]
    fn state_folder_that_others_could_enter_is_closed() {
        let root = tempfile::tempdir().unwrap();
        let folders = [root.path().to_owned(), root.path().join("ledgers")];
        for folder in &folders {
            fs::create_dir_all(folder).unwrap();
            fs::set_permissions(folder, Permissions::from_mode(0o755)).unwrap();
        }
        StateFolder::new(root.path().to_owned()).ledgers().unwrap();
        assert_eq!(
            folders.map(|folder| fs::metadata(folder).unwrap().mode() & 0o777),
            [0o700; 2]
        );
    }
}
