//! Reads a file that may be changing, and tells whether what was read is one state of it.

use std::fs::File;
use std::io::{self, Read, Seek};

use nodeferry_sync::{Entry, SourceFile, Stamp, Status};

use super::error::{Error, Result};
use super::record::Delivery;
use super::round::Round;
use super::store::Version;
use super::workers::Workers;

const STEP: u64 = 256 << 10;

/// Bytes that the file held, from its start, at one moment.
pub(super) struct Content {
    pub(super) size: u64,
    pub(super) hash: [u8; 32],
    /// A stamp that stands for these bytes, if one can be trusted to.
    pub(super) stamp: Option<Stamp>,
}

impl Content {
    pub(super) fn delivered_as(self, version: Version) -> Delivery {
        Delivery { version, size: self.size, hash: self.hash, stamp: self.stamp, pruned: None }
    }
}

pub(super) struct Reading<'a> {
    entry: &'a Entry,
    workers: &'a Workers,
    file: File,
    /// When it was opened. What is appended later is left for the next pass.
    pub(super) size: u64,
    hasher: blake3::Hasher,
}

impl Round<'_> {
    /// None if there is no longer a plain file there.
    pub(super) fn open<'a>(&'a self, entry: &'a Entry) -> Result<Option<Reading<'a>>> {
        let Some(root) = &self.survey.root else { return Ok(None) };
        let Some(SourceFile { file, status: Status { size, .. }, .. }) =
            root.cursor().open_source(&entry.path)?
        else {
            return Ok(None);
        };
        Ok(Some(Reading { entry, workers: self.workers, file, size, hasher: blake3::Hasher::new() }))
    }
}

impl Reading<'_> {
    /// Appends the next `length` bytes to `buffer`. False if the file has shrunk.
    pub(super) fn next(&mut self, length: u64, buffer: &mut Vec<u8>) -> Result<bool> {
        let (start, end) = (buffer.len(), buffer.len() + length as usize);
        while buffer.len() < end {
            self.workers.check()?;
            // In steps, so that the hash finds the bytes still in the processor's cache.
            let (at, step) = (buffer.len(), STEP.min((end - buffer.len()) as u64));
            let read =
                (&self.file).take(step).read_to_end(buffer).map_err(|error| unreadable(self.entry, error))?;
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
        let (size, hash) = (self.size, *self.hasher.finalize().as_bytes());
        let stamp = Status::of(&self.file).map_err(|error| unreadable(self.entry, error))?.stamp();
        if self.entry.settled && stamp == self.entry.stamp() {
            return Ok(Some(Content { size, hash, stamp: Some(stamp) }));
        }
        // Bytes that read the same twice were all there together, between the two readings.
        self.file.rewind().map_err(|error| unreadable(self.entry, error))?;
        self.hasher.reset();
        let same = self.stream(|_| {})? && self.hasher.finalize() == hash;
        Ok(same.then_some(Content { size, hash, stamp: None }))
    }

    fn stream(&mut self, mut inspect: impl FnMut(&[u8])) -> Result<bool> {
        let mut buffer = Vec::with_capacity(STEP.min(self.size) as usize);
        for start in (0..self.size).step_by(STEP as usize) {
            buffer.clear();
            if !self.next(STEP.min(self.size - start), &mut buffer)? {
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
