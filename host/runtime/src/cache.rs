//! Compiled code, kept on disk so that only a plugin's first use pays for compiling it.
//!
//! An entry is native code that the host will run. So it is taken only from a file that nobody but
//! this user can have written, and only if it is whole. The cache is never needed: on any fault the
//! plugin is compiled again.

use std::fs::{self, DirBuilder, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use wasmtime::Engine;
use wasmtime::component::Component;

/// Part of each entry's name, so that releases with different formats never read each other's.
const FORMAT: u32 = 1;
/// Beyond this, the oldest entries go. An author's every build makes a new one.
const MOST_BYTES: u64 = 512 << 20;

/// An entry is the serialized component, followed by a checksum of the entry's name and that.
pub(crate) struct Cache {
    folder: PathBuf,
    engine: Engine,
}

impl Cache {
    pub(crate) fn new(folder: PathBuf, engine: &Engine) -> Self {
        Self {
            folder,
            engine: engine.clone(),
        }
    }

    fn name(&self, digest: &str) -> String {
        let mut compatibility = DefaultHasher::new();
        self.engine
            .precompile_compatibility_hash()
            .hash(&mut compatibility);
        format!(
            "{}-{:016x}-v{FORMAT}.cwasm",
            digest.replace(':', "-"),
            compatibility.finish()
        )
    }

    pub(crate) fn get(&self, digest: &str) -> io::Result<Component> {
        let name = self.name(digest);
        let mut file = File::open(self.folder.join(&name))?;
        // Asked of the open file, which nobody can swap for another any more.
        let metadata = file.metadata()?;
        if metadata.uid() != rustix::process::geteuid().as_raw() || metadata.mode() & 0o022 != 0 {
            return Err(io::Error::other("another user can write the entry"));
        }
        let mut entry = Vec::new();
        file.read_to_end(&mut entry)?;
        match entry.split_last_chunk::<{ blake3::OUT_LEN }>() {
            Some((code, sum)) if checksum(&name, code) == *sum => {
                #[expect(unsafe_code)]
                // SAFETY: owner, mode and checksum show that `put` wrote these bytes, from the compiler.
                unsafe { Component::deserialize(&self.engine, code) }.map_err(io::Error::other)
            }
            _ => Err(io::Error::other("the entry is damaged")),
        }
    }

    pub(crate) fn put(&self, digest: &str, code: &[u8]) -> io::Result<()> {
        let name = self.name(digest);
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&self.folder)?;
        let mut file = tempfile::Builder::new()
            .suffix(".cwasm")
            .tempfile_in(&self.folder)?;
        file.write_all(code)?;
        file.write_all(checksum(&name, code).as_bytes())?;
        file.persist(self.folder.join(name))?;
        evict(&self.folder, MOST_BYTES)
    }
}

fn checksum(name: &str, code: &[u8]) -> blake3::Hash {
    blake3::Hasher::new()
        .update(name.as_bytes())
        .update(code)
        .finalize()
}

fn evict(folder: &Path, most_bytes: u64) -> io::Result<()> {
    let mut entries: Vec<_> = fs::read_dir(folder)?
        .filter_map(|entry| {
            entry
                .and_then(|entry| Ok((entry.path(), entry.metadata()?)))
                .ok()
        })
        .filter(|(path, _)| {
            path.extension()
                .is_some_and(|extension| extension == "cwasm")
        })
        .collect();
    entries.sort_by_key(|(_, metadata)| metadata.modified().ok());
    let mut total = 0;
    for (path, metadata) in entries.iter().rev() {
        total += metadata.len();
        if total > most_bytes {
            fs::remove_file(path)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use super::*;

    #[test]
    fn eviction_takes_the_oldest_entries_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let names = ["notes.txt", "old.cwasm", "newer.cwasm", "newest.cwasm"];
        for (age, name) in (0..).zip(names) {
            let file = File::create(folder.path().join(name)).unwrap();
            file.set_len(10).unwrap();
            file.set_modified(UNIX_EPOCH + Duration::from_secs(age))
                .unwrap();
        }
        evict(folder.path(), 25).unwrap();
        assert_eq!(
            names.map(|name| folder.path().join(name).exists()),
            [true, false, true, true]
        );
    }
}
