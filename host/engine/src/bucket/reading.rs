//! Reads a file that may be changing, and tells whether what was read is one state of it.

use std::io::{self, Read, Seek};

use nodeferry_sync::{Entry, Kind, SourceFile, Stamp, Status};

use super::delivery::{Author, Delivery};
use super::error::{Error, Result};
use super::layout::Form;
use super::round::Round;
use super::store::Version;
use super::workers::Workers;

const STEP: u64 = 256 << 10;

/// Bytes that the file held, from its start, at one moment.
pub(super) struct Content {
    pub(super) size: u64,
    pub(super) hash: [u8; 32],
    pub(super) mode: u32,
    /// A stamp that stands for these bytes, if one can be trusted to.
    pub(super) stamp: Option<Stamp>,
}

impl Content {
    /// Of a link or folder, with its [`inline_content`].
    pub(super) fn inline(entry: &Entry, bytes: &[u8]) -> Self {
        Self {
            size: bytes.len() as u64,
            hash: *blake3::hash(bytes).as_bytes(),
            mode: entry.status.mode,
            stamp: None,
        }
    }
}

/// What the object of a link or a folder holds. None for a file.
pub(super) fn inline_content(entry: &Entry) -> Option<&[u8]> {
    match &entry.kind {
        Kind::File => None,
        Kind::Link(target) => Some(target),
        Kind::Folder => Some(&[]),
    }
}

pub(super) struct Reading<'a> {
    entry: &'a Entry,
    workers: &'a Workers,
    /// Its size is as of when it was opened. What is appended later is left for the next pass.
    pub(super) source: SourceFile,
    hasher: blake3::Hasher,
}

impl Round<'_> {
    /// None if there is no longer a plain file there.
    pub(super) fn open<'a>(&'a self, entry: &'a Entry) -> Result<Option<Reading<'a>>> {
        let Some(root) = &self.survey.root else { return Ok(None) };
        let Some(source) = root.cursor().open_source(&entry.path)? else { return Ok(None) };
        Ok(Some(Reading { entry, workers: self.workers, source, hasher: blake3::Hasher::new() }))
    }

    /// The entry for the record, when both ends have `content`.
    pub(super) fn delivery(
        &self,
        content: Content,
        form: Form,
        version: Version,
        author: Author,
    ) -> Delivery {
        Delivery {
            form,
            version,
            size: content.size,
            hash: content.hash,
            mode: Some(content.mode),
            stamp: content.stamp,
            cached_in: Some(self.survey.driver.survey.mount),
            folder: self.survey.driver.survey.incarnation.folder,
            written_at: None,
            author,
            shadows: None,
            pruned: None,
        }
    }
}

impl Reading<'_> {
    /// Whether another file has taken the name since the scan. Only the inodes are compared.
    pub(super) fn is_another_file(&self) -> bool {
        let mut scanned = self.entry.status;
        scanned.size = self.source.status.size;
        scanned.mode = self.source.status.mode;
        scanned.modified = self.source.status.modified;
        scanned.copy_stamp() != self.source.status.copy_stamp()
    }

    /// Appends the next `length` bytes to `buffer`. False if the file has shrunk.
    pub(super) fn next(&mut self, length: u64, buffer: &mut Vec<u8>) -> Result<bool> {
        let (start, end) = (buffer.len(), buffer.len() + length as usize);
        while buffer.len() < end {
            self.workers.check()?;
            // In steps, so that the hash finds the bytes still in the processor's cache.
            let (at, step) = (buffer.len(), STEP.min((end - buffer.len()) as u64));
            let read = (&self.source.file)
                .take(step)
                .read_to_end(buffer)
                .map_err(|error| unreadable(self.entry, error))?;
            if read == 0 {
                break;
            }
            self.hasher.update(&buffer[at..]);
        }
        Ok(buffer.len() - start == length as usize)
    }

    /// Shows the whole file to `inspect`, and confirms it.
    pub(super) fn read_through(mut self, inspect: impl FnMut(&[u8])) -> Result<Option<Content>> {
        if self.stream(inspect)? { self.confirm() } else { Ok(None) }
    }

    /// Call after the last byte. None if what was read may be a mixture of old and new.
    pub(super) fn confirm(mut self) -> Result<Option<Content>> {
        let Status { size, mode, .. } = self.source.status;
        let hash = *self.hasher.finalize().as_bytes();
        let stamp = Status::of(&self.source.file).map_err(|error| unreadable(self.entry, error))?.stamp();
        if self.source.is_settled() && stamp == self.source.status.stamp() {
            return Ok(Some(Content { size, hash, mode, stamp: Some(stamp) }));
        }
        // Bytes that read the same twice were all there together, between the two readings.
        self.source.file.rewind().map_err(|error| unreadable(self.entry, error))?;
        self.hasher.reset();
        let same = self.stream(|_| {})? && self.hasher.finalize() == hash;
        Ok(same.then_some(Content { size, hash, mode, stamp: None }))
    }

    fn stream(&mut self, mut inspect: impl FnMut(&[u8])) -> Result<bool> {
        let mut buffer = Vec::with_capacity(STEP.min(self.source.status.size) as usize);
        for start in (0..self.source.status.size).step_by(STEP as usize) {
            buffer.clear();
            if !self.next(STEP.min(self.source.status.size - start), &mut buffer)? {
                return Ok(false);
            }
            inspect(&buffer);
        }
        Ok(true)
    }
}

fn unreadable(entry: &Entry, cause: io::Error) -> Error {
    nodeferry_sync::Error::disk("read", &entry.path, cause).into()
}
