//! The ledger's file: a header, then batches of edits. Several processes may share it.
//!
//! The header is a magic string, a `u16` version and a random `u64` generation, which changes when
//! the file is compacted. A batch is its `u32` length, its CRC-32, and postcard edits. A torn batch
//! ends the journal: forgetting costs a comparison by hash, and never causes a deletion.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::book::Book;

const MAGIC: &[u8; 16] = b"nodeferry-ledger";
const VERSION: u16 = 1;
const HEADER: u64 = 26;

pub(super) struct Journal {
    pub(super) path: PathBuf,
    generation: u64,
    /// How much of the file the book holds.
    offset: u64,
}

impl Journal {
    pub(super) fn new(path: PathBuf) -> Self {
        Self { path, generation: 0, offset: 0 }
    }

    /// Locks the file until the result is dropped, and brings `book` up to date with it.
    pub(super) fn catch_up(&mut self, book: &mut Book) -> io::Result<File> {
        let file = lock(&self.path)?;
        let generation = match read_header(&file)? {
            Some(generation) => generation,
            None => write_header(&file)?,
        };
        if generation != self.generation {
            book.clear();
            (self.generation, self.offset) = (generation, HEADER);
        }

        let mut reader = BufReader::new(&file);
        reader.seek(SeekFrom::Start(self.offset))?;
        let length = file.metadata()?.len();
        while self.offset < length {
            let Some(batch) = read_batch(&mut reader)? else {
                file.set_len(self.offset)?;
                break;
            };
            book.make_room(batch.len());
            let mut rest = &batch[..];
            while !rest.is_empty() {
                let (edit, after) = postcard::take_from_bytes(rest).map_err(io::Error::other)?;
                book.replay(edit);
                rest = after;
            }
            self.offset += 8 + batch.len() as u64;
        }
        Ok(file)
    }

    /// `file` is the result of [`Self::catch_up`].
    pub(super) fn save(&mut self, file: &File, book: &mut Book, durable: bool) -> io::Result<()> {
        let edits = std::mem::take(&mut book.unsaved);
        if edits.is_empty() {
            return Ok(());
        }
        // If this fails, the book is ahead of the file, and is read afresh next time.
        let generation = std::mem::take(&mut self.generation);
        if book.is_mostly_dead() {
            return self.compact(book);
        }
        self.offset += write_batch(file, self.offset, &edits)?;
        self.generation = generation;
        if durable { file.sync_data() } else { Ok(()) }
    }

    fn compact(&mut self, book: &mut Book) -> io::Result<()> {
        let temporary = self.path.with_extension("new");
        let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&temporary)?;
        let generation = write_header(&file)?;
        let offset = HEADER + write_batch(&file, HEADER, &book.snapshot())?;
        file.sync_data()?;
        fs::rename(temporary, &self.path)?;
        (self.generation, self.offset, book.edits) = (generation, offset, book.live_edits());
        Ok(())
    }
}

fn lock(path: &Path) -> io::Result<File> {
    loop {
        let file =
            File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)?;
        file.lock()?;
        // While this waited, the file may have been compacted or removed.
        if fs::metadata(path).ok().map(|current| current.ino()) == Some(file.metadata()?.ino()) {
            return Ok(file);
        }
    }
}

/// The generation. None if the file is new, or its header never reached the disk.
fn read_header(file: &File) -> io::Result<Option<u64>> {
    let (mut magic, mut version, mut generation) = ([0; 16], [0; 2], [0; 8]);
    let mut reader = file;
    let read = [&mut magic[..], &mut version, &mut generation]
        .into_iter()
        .try_for_each(|part| reader.read_exact(part));
    match read {
        Err(cause) if cause.kind() != io::ErrorKind::UnexpectedEof => Err(cause),
        Ok(()) if magic == *MAGIC => match u16::from_le_bytes(version) {
            VERSION => Ok(Some(u64::from_le_bytes(generation))),
            newer => Err(io::Error::other(format!(
                "it has format version {newer}, and this nodeferry reads version {VERSION}; upgrade nodeferry"
            ))),
        },
        _ => Ok(None),
    }
}

fn write_header(file: &File) -> io::Result<u64> {
    let generation = crate::random()?.max(1);
    file.set_len(0)?;
    file.write_all_at(&[&MAGIC[..], &VERSION.to_le_bytes(), &generation.to_le_bytes()].concat(), 0)?;
    Ok(generation)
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
    Ok((length > 0 && batch.len() == length as usize && crc32fast::hash(&batch) == checksum).then_some(batch))
}

/// Returns the bytes written.
fn write_batch(file: &File, offset: u64, edits: &[u8]) -> io::Result<u64> {
    let length = u32::try_from(edits.len()).map_err(io::Error::other)?;
    file.write_all_at([length, crc32fast::hash(edits)].map(u32::to_le_bytes).as_flattened(), offset)?;
    file.write_all_at(edits, offset + 8)?;
    Ok(8 + u64::from(length))
}
