//! Unpacks an archive that a node sent, into a folder that is empty and private. The node is untrusted.
//!
//! One rule keeps every write inside: a member is created anew, in a folder that this same archive
//! made. So no path leads through a link, and nothing is overwritten.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use md5::{Digest, Md5};
use nodeferry_sync::{RelativePath, is_log, is_private};
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, utimensat};
use tar::{Archive, Entry, EntryType};

/// What `tar.sh` prints after an archive that tar finished without an error.
const TRAILER: &[u8] = b"whole\n";

/// The most bytes that may describe one member, or pad the archive. Headers are held in memory.
const MAX_HEADER: u64 = 1 << 20;

const BLOCK: usize = 64 << 10;

#[derive(Debug, Default)]
pub(super) struct Unpacked {
    /// Sockets, FIFOs and devices.
    pub skipped: Vec<PathBuf>,
    /// Files that differ from the node's by now, and so may be a mixture of two versions.
    pub changed: Vec<RelativePath>,
}

/// Unpacks `stream` into `root`, and waits for nothing after its trailer. After an error, `root` is
/// fit only to be removed.
pub(super) fn unpack(stream: impl Read, root: &Path) -> io::Result<Unpacked> {
    let allowance = Cell::new(MAX_HEADER);
    let mut archive = Archive::new(Metered {
        stream,
        allowance: &allowance,
    });
    let mut tree = Tree {
        root,
        folders: BTreeMap::new(),
        files: BTreeSet::new(),
        found: Unpacked::default(),
    };
    for entry in archive.entries()? {
        let mut entry = entry?;
        allowance.set(entry.size());
        let name = entry.path_bytes().into_owned();
        tree.add(&name, &mut entry).map_err(|error| {
            io::Error::new(
                error.kind(),
                format!("{:?}: {error}", OsStr::from_bytes(&name)),
            )
        })?;
        allowance.set(MAX_HEADER);
    }
    let mut rest = BufReader::new(archive.into_inner());
    while let Some((name, hash)) = next_hash(&mut rest)? {
        tree.compare(&name, &hash)?;
        allowance.set(MAX_HEADER);
    }

    // Deepest first, and last of all, since a folder may be read-only.
    for (folder, attributes) in tree.folders.iter().rev() {
        attributes.apply(&File::open(root.join(folder))?)?;
    }
    Ok(tree.found)
}

/// The next name and MD5 that follow the archive and its padding, or none at the trailer.
fn next_hash(stream: &mut impl BufRead) -> io::Result<Option<(Vec<u8>, Vec<u8>)>> {
    let mut line = Vec::new();
    stream.read_until(b'\n', &mut line)?;
    line.retain(|&byte| byte != 0);
    if line == TRAILER {
        return Ok(None);
    }
    let (hash, rest) = line.split_at(line.len().min(32));
    let mut name = match rest {
        b"  -\n" => Vec::new(),
        [b' ', b' ', name @ .., b'\n'] => return Ok(Some((name.to_vec(), hash.to_vec()))),
        _ => return Err(refusal("the archive is followed by other data")),
    };
    stream.read_until(0, &mut name)?;
    name.pop();
    Ok(Some((name, hash.to_vec())))
}

struct Tree<'a> {
    root: &'a Path,
    folders: BTreeMap<PathBuf, Attributes>,
    /// Those that have not been compared.
    files: BTreeSet<PathBuf>,
    found: Unpacked,
}

impl Tree<'_> {
    fn compare(&mut self, name: &[u8], hash: &[u8]) -> io::Result<()> {
        let name = name.strip_prefix(b"./").unwrap_or(name);
        // A private name is no relative path, and was not unpacked.
        let Ok(relative) = RelativePath::new(name) else {
            return Ok(());
        };
        // A log only grows, so any first part of it is true.
        if is_log(&relative) || !self.files.remove(relative.as_path()) {
            return Ok(());
        }
        let mut file =
            BufReader::with_capacity(BLOCK, File::open(self.root.join(relative.as_path()))?);
        let mut own = Md5::new();
        while let block @ [_, ..] = file.fill_buf()? {
            own.update(block);
            let length = block.len();
            file.consume(length);
        }
        if format!("{:032x}", u128::from_be_bytes(own.finalize().into())).as_bytes() != hash {
            self.found.changed.push(relative);
        }
        Ok(())
    }

    fn add(&mut self, name: &[u8], entry: &mut Entry<'_, impl Read>) -> io::Result<()> {
        let attributes = Attributes::of(entry.header())?;
        let kind = entry.header().entry_type();
        if kind.is_dir() && matches!(name, b"." | b"./") {
            self.folders.insert(PathBuf::new(), attributes);
            return Ok(());
        }
        if name.split(|&byte| byte == b'/').any(is_private) {
            // Never synced. A sparse member is left unread, as it could claim to hold endless zeros.
            return if kind.is_file() {
                io::copy(entry, &mut io::sink()).map(drop)
            } else {
                Ok(())
            };
        }
        let relative = self.confine(name)?;
        let path = self.root.join(&relative);
        let target = entry.link_name_bytes().unwrap_or_default().into_owned();
        match kind {
            EntryType::Directory => {
                fs::create_dir(path)?;
                self.folders.insert(relative, attributes);
            }
            EntryType::Regular | EntryType::Continuous => {
                let file = File::create_new(path)?;
                write_sparsely(entry, &file)?;
                attributes.apply(&file)?;
                self.files.insert(relative);
            }
            EntryType::Symlink => {
                symlink(OsStr::from_bytes(&target), &path)?;
                attributes.apply_to_link(&path)?;
            }
            // On Linux this links to a symbolic link itself, never to what it points at.
            EntryType::Link => fs::hard_link(self.root.join(self.confine(&target)?), path)?,
            EntryType::Fifo | EntryType::Char | EntryType::Block => {
                self.found.skipped.push(relative)
            }
            other => {
                return Err(refusal(format!(
                    "members of type {other:?} are not supported"
                )));
            }
        }
        Ok(())
    }

    fn confine(&self, name: &[u8]) -> io::Result<PathBuf> {
        let name = name.strip_prefix(b"./").unwrap_or(name);
        let name = name.strip_suffix(b"/").unwrap_or(name);
        let path = RelativePath::new(name)
            .map_err(refusal)?
            .as_path()
            .to_owned();
        match path.parent() {
            Some(parent) if parent.as_os_str().is_empty() || self.folders.contains_key(parent) => {
                Ok(path)
            }
            _ => Err(refusal("it is not inside a folder of the archive")),
        }
    }
}

struct Attributes {
    permissions: Permissions,
    modified: Duration,
}

impl Attributes {
    fn of(header: &tar::Header) -> io::Result<Self> {
        Ok(Self {
            permissions: Permissions::from_mode(header.mode()? & 0o777),
            // A time before 1970 reads as an enormous one.
            modified: Duration::from_secs(
                Some(header.mtime()?)
                    .filter(|time| time >> 40 == 0)
                    .unwrap_or(0),
            ),
        })
    }

    fn apply(&self, file: &File) -> io::Result<()> {
        file.set_modified(SystemTime::UNIX_EPOCH + self.modified)?;
        file.set_permissions(self.permissions.clone())
    }

    fn apply_to_link(&self, path: &Path) -> io::Result<()> {
        let time = Timespec::try_from(self.modified).map_err(refusal)?;
        let times = Timestamps {
            last_access: time,
            last_modification: time,
        };
        Ok(utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
    }
}

fn write_sparsely(content: &mut impl Read, file: &File) -> io::Result<()> {
    let mut block = Vec::with_capacity(BLOCK);
    let mut offset = 0;
    while content
        .by_ref()
        .take(BLOCK as u64)
        .read_to_end(&mut block)?
        > 0
    {
        if block.iter().any(|&byte| byte != 0) {
            file.write_all_at(&block, offset)?;
        }
        offset += block.len() as u64;
        block.clear();
    }
    file.set_len(offset)
}

/// Bounds what the tar library reads, and makes the stream's end an error: the library would take it
/// for the end of the archive, or of a file.
struct Metered<'a, R> {
    stream: R,
    allowance: &'a Cell<u64>,
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.stream.read(buffer)?;
        if length == 0 && !buffer.is_empty() {
            return Err(io::Error::new(
                io::ErrorKind::UnexpectedEof,
                "the archive was cut short",
            ));
        }
        let left = self.allowance.get().checked_sub(length as u64);
        self.allowance
            .set(left.ok_or_else(|| refusal(format!("a header is over {MAX_HEADER} bytes")))?);
        Ok(length)
    }
}

fn refusal(why: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why.to_string())
}
