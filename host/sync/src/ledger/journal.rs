//! The ledger's file: a header, then batches of edits. Several processes may share it.
//!
//! The header is a magic string, a `u16` version, a random `u64` generation, which changes when the
//! file is rewritten, the `u64` length that the file is known to have reached, and the CRC-32 of
//! those. A batch is its `u32` length, its CRC-32, and postcard edits.
//!
//! A torn batch beyond the known length ends the journal, and forgetting it costs a comparison by
//! hash. Anything missing before that length may have been the word that a copy is the only one, so
//! the records that are left lose their right to delete.
//!
//! Version 1 has the same edits, and a header that ends after the generation. It is rewritten on opening.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::book::Book;

const MAGIC: &[u8; 16] = b"nodeferry-ledger";
const VERSION: u16 = 2;
const HEADER: u64 = 38;
const HEADER_OF_VERSION_1: u64 = 26;

struct Header {
    generation: u64,
    /// None in version 1.
    known_length: Option<u64>,
}

pub(super) struct Journal {
    pub(super) path: PathBuf,
    generation: u64,
    /// How much of the file the book holds.
    offset: u64,
}

impl Journal {
    pub(super) fn new(path: PathBuf) -> Self {
        Self {
            path,
            generation: 0,
            offset: 0,
        }
    }

    /// Locks the file until the result is dropped, and brings `book` up to date with it.
    pub(super) fn catch_up(&mut self, book: &mut Book) -> io::Result<File> {
        loop {
            let file = lock(&self.path)?;
            if self.read(&file, book)? {
                return Ok(file);
            }
            self.rewrite(book)?;
        }
    }

    /// Returns whether the file is fit to be added to.
    fn read(&mut self, file: &File, book: &mut Book) -> io::Result<bool> {
        let header = match read_header(file)? {
            Some(header) => header,
            None => {
                file.set_len(0)?;
                Header::new(HEADER)?.write(file)?
            }
        };
        let length = file.metadata()?.len();
        if header.generation != self.generation || length < self.offset {
            book.clear();
            self.generation = header.generation;
            self.offset = if header.known_length.is_some() {
                HEADER
            } else {
                HEADER_OF_VERSION_1
            };
        }

        let mut reader = BufReader::new(file);
        reader.seek(SeekFrom::Start(self.offset))?;
        while self.offset < length
            && let Some(batch) = read_batch(&mut reader)?
        {
            book.make_room(batch.len());
            let mut rest = &batch[..];
            while !rest.is_empty() {
                let (edit, after) = postcard::take_from_bytes(rest).map_err(io::Error::other)?;
                book.replay(edit);
                rest = after;
            }
            self.offset += 8 + batch.len() as u64;
        }

        let is_damaged = self.offset < header.known_length.unwrap_or(length);
        if is_damaged {
            book.note_damage();
        } else if self.offset < length {
            file.set_len(self.offset)?;
        }
        Ok(!is_damaged && header.known_length.is_some())
    }

    /// `file` is the result of [`Self::catch_up`].
    pub(super) fn save(&mut self, file: &File, book: &mut Book) -> io::Result<()> {
        let (edits, durable) = book.take_unsaved();
        if edits.is_empty() {
            return Ok(());
        }
        // If this fails, the book is ahead of the file, and is read afresh next time.
        let generation = std::mem::take(&mut self.generation);
        if book.is_mostly_dead() {
            return self.rewrite(book);
        }
        self.offset += write_batch(file, self.offset, &edits)?;
        if durable {
            // The edits first: a header that reached the disk without them would look like damage.
            file.sync_data()?;
            Header {
                generation,
                known_length: Some(self.offset),
            }
            .write(file)?;
        }
        self.generation = generation;
        Ok(())
    }

    fn rewrite(&mut self, book: &mut Book) -> io::Result<()> {
        self.generation = 0;
        let temporary = self.path.with_extension("new");
        let file = File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(&temporary)?;
        let length = HEADER + write_batch(&file, HEADER, &book.snapshot())?;
        let header = Header::new(length)?.write(&file)?;
        file.sync_data()?;
        fs::rename(temporary, &self.path)?;
        self.path
            .parent()
            .map_or(Ok(()), |folder| File::open(folder)?.sync_all())?;
        (self.generation, self.offset, book.edits) = (header.generation, length, book.live_edits());
        Ok(())
    }
}

impl Header {
    fn new(known_length: u64) -> io::Result<Self> {
        Ok(Self {
            generation: crate::random::number()?.max(1),
            known_length: Some(known_length),
        })
    }

    fn encode(&self) -> Vec<u8> {
        let known_length = self.known_length.unwrap_or_default();
        let mut bytes = [
            &MAGIC[..],
            &VERSION.to_le_bytes(),
            &self.generation.to_le_bytes(),
            &known_length.to_le_bytes(),
        ]
        .concat();
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        bytes
    }

    fn write(self, file: &File) -> io::Result<Self> {
        file.write_all_at(&self.encode(), 0).map(|()| self)
    }
}

fn lock(path: &Path) -> io::Result<File> {
    loop {
        let file = File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .mode(0o600)
            .open(path)?;
        nodeferry_base::lock_file(&file)?;
        // While this waited, the file may have been compacted or removed.
        if fs::metadata(path).ok().map(|current| current.ino()) == Some(file.metadata()?.ino()) {
            return Ok(file);
        }
    }
}

/// None if the file is new, or its header is damaged. An empty ledger deletes nothing either.
fn read_header(file: &File) -> io::Result<Option<Header>> {
    let mut bytes = Vec::new();
    file.take(HEADER).read_to_end(&mut bytes)?;
    let Some((&version, fields)) = bytes
        .strip_prefix(MAGIC)
        .and_then(<[u8]>::split_first_chunk)
    else {
        return Ok(None);
    };
    let numbers: Vec<_> = fields
        .as_chunks()
        .0
        .iter()
        .map(|&number| u64::from_le_bytes(number))
        .collect();
    Ok(match (u16::from_le_bytes(version), &numbers[..]) {
        (1, &[generation, ..]) => Some(Header {
            generation,
            known_length: None,
        }),
        (VERSION, &[generation, length]) => Some(Header {
            generation,
            known_length: Some(length),
        })
        .filter(|header| header.encode() == bytes),
        (..=VERSION, _) => None,
        (newer, _) => {
            return Err(io::Error::other(format!(
                "it has format version {newer}, and this nodeferry reads up to version {VERSION}; upgrade \
                 nodeferry, or remove that file"
            )));
        }
    })
}

/// None if it is torn.
fn read_batch(reader: &mut impl Read) -> io::Result<Option<Vec<u8>>> {
    let mut header = [[0; 4]; 2];
    match reader.read_exact(header.as_flattened_mut()) {
        Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => return Ok(None),
        read => read?,
    }
    let [length, checksum] = header.map(u32::from_le_bytes);
    let mut batch = Vec::new();
    reader.take(length.into()).read_to_end(&mut batch)?;
    Ok(
        (length > 0 && batch.len() == length as usize && crc32fast::hash(&batch) == checksum)
            .then_some(batch),
    )
}

/// Returns the bytes written.
fn write_batch(file: &File, offset: u64, edits: &[u8]) -> io::Result<u64> {
    let length = u32::try_from(edits.len()).map_err(io::Error::other)?;
    file.write_all_at(
        [length, crc32fast::hash(edits)]
            .map(u32::to_le_bytes)
            .as_flattened(),
        offset,
    )?;
    file.write_all_at(edits, offset + 8)?;
    Ok(8 + u64::from(length))
}
