//! Writes the archive that `tar.sh` unpacks: the source as `data`, and then an empty file `whole`.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nodeferry_sync::{Cursor, Entry, Kind, Listing, Location, Progress, Shape, Status};
use tar::{Builder, EntryType, Header};

/// Returns the size of the files as they were sent, which may not be as they were listed.
pub(super) fn pack(
    source: &Location,
    listing: &Listing,
    stream: impl Write,
    progress: &Progress,
) -> io::Result<u64> {
    let mut cursor = source.root().map_err(io::Error::other)?.cursor();
    let mut archive = Builder::new(stream);
    let mut bytes = 0;
    for entry in listing.entries() {
        let name = match listing.survey.shape {
            Shape::Folder => Path::new("data").join(entry.path.as_path()),
            _ => PathBuf::from("data"),
        };
        bytes += append(&mut archive, entry, &mut cursor, &name)
            .map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", entry.path)))?;
        progress.done_files.add((!entry.is_folder()).into());
        progress.done_bytes.add(entry.size());
    }
    archive.append_data(
        &mut header(EntryType::Regular, &Status::default()),
        "whole",
        io::empty(),
    )?;
    archive.into_inner()?.flush().map(|()| bytes)
}

fn append(
    archive: &mut Builder<impl Write>,
    entry: &Entry,
    cursor: &mut Cursor,
    name: &Path,
) -> io::Result<u64> {
    let status = &entry.status;
    match &entry.kind {
        Kind::Folder => {
            let mut header = header(EntryType::Directory, status);
            // Otherwise BusyBox could not fill it, and no shell could move it, unless run by root.
            header.set_mode(status.mode | 0o700);
            archive
                .append_data(&mut header, name, io::empty())
                .map(|()| 0)
        }
        Kind::Link(target) => {
            let target = target.as_bytes();
            let mut header = header(EntryType::Symlink, status);
            if header.set_link_name_literal(target).is_ok() {
                return archive
                    .append_data(&mut header, name, io::empty())
                    .map(|()| 0);
            }
            archive
                .append_link(&mut header, name, OsStr::from_bytes(target))
                .map(|()| 0)
        }
        Kind::File => append_file(archive, entry, cursor, name),
    }
}

/// Sends one version of the file, or fails. The listing may be old, so only the open file is believed.
fn append_file(
    archive: &mut Builder<impl Write>,
    entry: &Entry,
    cursor: &mut Cursor,
    name: &Path,
) -> io::Result<u64> {
    let changed = || io::Error::other("it changed while it was read; try again");
    let source = cursor
        .open_source(&entry.path)
        .map_err(io::Error::other)?
        .ok_or_else(changed)?;
    let is_settled = source.is_settled();
    let status = source.status;
    let file = source.file;
    let mut header = header(EntryType::Regular, &status);
    header.set_size(status.size);
    let mut sent = Hashed {
        content: (&file).take(status.size),
        hasher: blake3::Hasher::new(),
    };
    archive.append_data(&mut header, name, &mut sent)?;
    if sent.hasher.count() < status.size {
        return Err(changed());
    }
    if !is_settled || Status::of(&file)?.stamp() != status.stamp() {
        // If the same bytes come again, it has at most grown, as a log does, and they are a true prefix.
        (&file).rewind()?;
        if blake3::Hasher::new()
            .update_reader((&file).take(status.size))?
            .finalize()
            != sent.hasher.finalize()
        {
            return Err(changed());
        }
    }
    Ok(status.size)
}

struct Hashed<'a> {
    content: io::Take<&'a File>,
    hasher: blake3::Hasher,
}

impl Read for Hashed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.content.read(buffer)?;
        self.hasher.update(&buffer[..length]);
        Ok(length)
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

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use nodeferry_sync::{Excludes, Location};
    use tempfile::tempdir;

    use super::*;

    /// Calls `meddle` once, when the first `o` of a file's content has been read and written.
    struct Meddling<F> {
        archive: Vec<u8>,
        meddle: Option<F>,
    }

    impl<F: FnOnce()> Write for Meddling<F> {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            if let Some(meddle) = self.meddle.take_if(|_| bytes.starts_with(b"o")) {
                meddle();
            }
            self.archive.write(bytes)
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    /// What is sent of the file `source`, if things happen after its listing and during its reading.
    fn sent(
        source: &Path,
        after_listing: impl FnOnce(),
        midway: impl FnOnce(),
    ) -> io::Result<String> {
        let listing = Location::driver(source)
            .scan(None, &Excludes::default())
            .unwrap();
        after_listing();
        let mut stream = Meddling {
            archive: Vec::new(),
            meddle: Some(midway),
        };
        let bytes = pack(
            &Location::driver(source),
            &listing,
            &mut stream,
            &Progress::default(),
        )?;
        let mut archive = tar::Archive::new(&stream.archive[..]);
        let content = io::read_to_string(archive.entries()?.next().unwrap()?)?;
        assert_eq!(bytes, content.len() as u64);
        Ok(content)
    }

    #[test]
    fn file_replaced_since_the_listing_is_sent_whole() {
        let folder = tempdir().unwrap();
        let file = folder.path().join("file");
        let new = folder.path().join("new");
        for content in ["a much longer version", "a"] {
            fs::write(&file, "old").unwrap();
            fs::write(&new, content).unwrap();
            assert_eq!(
                sent(&file, || fs::rename(&new, &file).unwrap(), || ()).unwrap(),
                content
            );
        }
    }

    #[test]
    fn file_written_while_it_is_read_is_sent_only_if_it_merely_grew() {
        let folder = tempdir().unwrap();
        let file = folder.path().join("file");
        let old = "o".repeat(1 << 20);
        let rewritten = |content: String| {
            fs::write(&file, &old).unwrap();
            sent(&file, || (), || fs::write(&file, content).unwrap())
        };
        assert!(rewritten(old.clone() + "more").unwrap() == old);
        for length in [10, old.len(), old.len() + 10] {
            let error = rewritten("n".repeat(length)).map(drop).unwrap_err();
            assert_eq!(
                error.to_string(),
                "file: it changed while it was read; try again"
            );
        }
    }

    #[test]
    fn source_that_is_a_link_stands_for_its_file() {
        let folder = tempdir().unwrap();
        fs::write(folder.path().join("file"), "content").unwrap();
        symlink("file", folder.path().join("latest")).unwrap();
        assert_eq!(
            sent(&folder.path().join("latest"), || (), || ()).unwrap(),
            "content"
        );
    }
}
