//! Writes the archive that `tar.sh` unpacks: the source as `data`, and then an empty file `whole`.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nodeferry_sync::{Entry, Kind, Listing, Progress, Shape, Status};
use rustix::fs::{Mode, OFlags};
use tar::{Builder, EntryType, Header};

pub(super) fn pack(
    source: &Path,
    listing: &Listing,
    stream: impl Write,
    progress: &Progress,
) -> io::Result<()> {
    let mut archive = Builder::new(stream);
    for entry in listing.entries() {
        let (path, name) = match listing.survey.shape {
            Shape::Folder => {
                (source.join(entry.path.as_path()), Path::new("data").join(entry.path.as_path()))
            }
            _ => (source.into(), PathBuf::from("data")),
        };
        append(&mut archive, entry, &path, &name)
            .map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", entry.path)))?;
        progress.done_files.add((!entry.is_folder()).into());
        progress.done_bytes.add(entry.size());
    }
    archive.append_data(&mut header(EntryType::Regular, &Status::default()), "whole", io::empty())?;
    archive.into_inner()?.flush()
}

fn append(archive: &mut Builder<impl Write>, entry: &Entry, path: &Path, name: &Path) -> io::Result<()> {
    let status = &entry.status;
    match &entry.kind {
        Kind::Folder => {
            let mut header = header(EntryType::Directory, status);
            // Otherwise BusyBox could not fill it, and no shell could move it, unless run by root.
            header.set_mode(status.mode | 0o700);
            archive.append_data(&mut header, name, io::empty())
        }
        Kind::Link(target) => {
            let mut header = header(EntryType::Symlink, status);
            if header.set_link_name_literal(target).is_ok() {
                return archive.append_data(&mut header, name, io::empty());
            }
            archive.append_link(&mut header, name, OsStr::from_bytes(target))
        }
        Kind::File => {
            let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
            let mut content = File::from(rustix::fs::open(path, flags, Mode::empty())?).take(status.size);
            let mut header = header(EntryType::Regular, status);
            header.set_size(status.size);
            archive.append_data(&mut header, name, &mut content)?;
            let now = Status::from(&rustix::fs::fstat(content.get_ref())?);
            // A log that has grown is sent as it was. Anything else could be a mixture of two versions.
            if content.limit() > 0 || (now.stamp() != status.stamp() && now.size <= status.size) {
                return Err(io::Error::other("it changed while it was read; try again"));
            }
            Ok(())
        }
    }
}

/// GNU's format, since BusyBox takes a PAX member of over 8 GiB for an empty one.
fn header(kind: EntryType, status: &Status) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(status.mode);
    header.set_mtime(status.modified.seconds.try_into().unwrap_or(0));
    header.set_uid(0);
    header.set_gid(0);
    header.set_size(0);
    header
}
