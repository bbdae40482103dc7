//! The record's file: a header, and a log of checksummed frames.
//!
//! The header states how long the log is, so a file that is cut at the end of a frame is seen to be
//! damaged too. Bytes beyond that length are an append that never finished, and are ignored.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use nodeferry_sync::{RelativePath, Stamp};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::bucket::delivery::{Author, Delivery, End};
use crate::bucket::error::{Error, Result};
use crate::bucket::layout::Form;
use crate::bucket::store::Version;

pub(super) const MAGIC: &[u8] = b"nodeferry bucket record\n";
pub(super) const FORMAT: u8 = 2;
/// The magic, the format, a [`Position`], and its checksum. A later format must checksum these bytes in
/// another way, or it is taken for a damaged file.
const HEADER: usize = MAGIC.len() + 1 + 8 + 8 + 4;
/// A killed process loses at most this many updates.
pub(super) const UPDATES_PER_FRAME: usize = 1000;

/// None forgets the path.
pub(super) type Update = (RelativePath, Option<Delivery>);

/// The end of one log.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Position {
    /// New each time that the file is rewritten.
    generation: u64,
    length: u64,
}

impl Position {
    fn header(self) -> Vec<u8> {
        let fields = [self.generation.to_le_bytes(), self.length.to_le_bytes()].concat();
        [MAGIC, &[FORMAT], &fields, &crc32fast::hash(&fields).to_le_bytes()].concat()
    }

    /// Checks only the fields' own checksum.
    fn read(header: &[u8]) -> Option<Self> {
        let (generation, rest) = header.get(MAGIC.len() + 1..)?.split_first_chunk()?;
        let length = u64::from_le_bytes(*rest.first_chunk()?);
        let position = Self { generation: u64::from_le_bytes(*generation), length };
        (position.header()[MAGIC.len() + 1..] == header[MAGIC.len() + 1..]).then_some(position)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Condition {
    Missing,
    /// The updates are the whole log.
    Whole(Position),
    /// The updates follow those that the reader knew.
    Continued(Position),
    /// The updates are the start of the log.
    Damaged,
    /// The first format has no length, so it cannot show that it is whole.
    FirstFormat,
}

/// Reads what has been written since `known`.
pub(super) fn read(path: &Path, known: Option<Position>) -> Result<(Condition, Vec<Update>)> {
    let unreadable = |cause| Error::disk("read", path)(cause);
    let mut file = match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok((Condition::Missing, Vec::new())),
        other => other.map_err(unreadable)?,
    };
    let mut header = Vec::new();
    (&file).take(HEADER as u64).read_to_end(&mut header).map_err(unreadable)?;
    let size = file.metadata().map_err(unreadable)?.len();

    match (header.strip_prefix(MAGIC), Position::read(&header)) {
        (Some([FORMAT, ..]), Some(end)) => {
            let known = known.filter(|known| known.generation == end.generation);
            let known = known.filter(|known| known.length <= end.length && end.length <= size);
            let start = known.map_or(HEADER as u64, |known| known.length);
            let mut frames = vec![0; end.length.min(size).saturating_sub(start) as usize];
            file.read_exact_at(&mut frames, start).map_err(unreadable)?;
            let (updates, is_intact) = read_frames(&frames);
            match (is_intact && end.length <= size, known) {
                (true, Some(_)) => Ok((Condition::Continued(end), updates)),
                (true, None) => Ok((Condition::Whole(end), updates)),
                (false, Some(_)) => read(path, None),
                (false, None) => Ok((Condition::Damaged, updates)),
            }
        }
        (Some([1, start @ ..]), _) => {
            let mut frames = start.to_vec();
            file.read_to_end(&mut frames).map_err(unreadable)?;
            let (updates, is_intact) = read_frames::<(RelativePath, Option<FirstDelivery>)>(&frames);
            let updates = updates.into_iter().map(|(path, first)| (path, first.map(upgrade))).collect();
            Ok((if is_intact { Condition::FirstFormat } else { Condition::Damaged }, updates))
        }
        // With this format's checksum in place, it is the format's number that is damaged.
        (Some([format, ..]), None) if *format > FORMAT => Err(Error::NewerRecord(path.to_owned())),
        _ => Ok((Condition::Damaged, Vec::new())),
    }
}

type FirstDelivery = (Version, u64, [u8; 32], Option<Stamp>, Option<End>);

fn upgrade((version, size, hash, stamp, pruned): FirstDelivery) -> Delivery {
    Delivery {
        form: Form::File,
        version,
        size,
        hash,
        mode: None,
        stamp,
        cached_in: Some(Stamp::default()),
        folder: None,
        written_at: None,
        author: Author::Unconfirmed,
        shadows: None,
        pruned,
    }
}

/// The updates up to the first damaged frame, and whether there is none.
fn read_frames<T: DeserializeOwned>(mut frames: &[u8]) -> (Vec<T>, bool) {
    let mut updates = Vec::new();
    while !frames.is_empty() {
        let Some((more, rest)) = read_frame(frames) else { return (updates, false) };
        updates.extend(more);
        frames = rest;
    }
    (updates, true)
}

fn read_frame<T: DeserializeOwned>(bytes: &[u8]) -> Option<(Vec<T>, &[u8])> {
    let ((checksum, body), rest) = postcard::take_from_bytes::<(u32, &[u8])>(bytes).ok()?;
    if crc32fast::hash(body) != checksum {
        return None;
    }
    Some((postcard::from_bytes(body).ok()?, rest))
}

fn frames(updates: &[impl Serialize]) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    for updates in updates.chunks(UPDATES_PER_FRAME) {
        let body = postcard::to_stdvec(updates).map_err(io::Error::other)?;
        bytes.extend(postcard::to_stdvec(&(crc32fast::hash(&body), body.len())).map_err(io::Error::other)?);
        bytes.extend(body);
    }
    Ok(bytes)
}

pub(super) fn append(
    path: &Path,
    end: Position,
    updates: &[(&RelativePath, Option<&Delivery>)],
) -> io::Result<Position> {
    let file = File::options().write(true).open(path)?;
    let frames = frames(updates)?;
    file.write_all_at(&frames, end.length)?;
    let end = Position { length: end.length + frames.len() as u64, ..end };
    file.write_all_at(&end.header(), 0)?;
    Ok(end)
}

pub(super) fn rewrite(path: &Path, updates: &[(&RelativePath, Option<&Delivery>)]) -> io::Result<Position> {
    let frames = frames(updates)?;
    let generation = getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?;
    let end = Position { generation, length: (HEADER + frames.len()) as u64 };
    let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    file.write_all(&end.header())?;
    file.write_all(&frames)?;
    // A power cut must not take the marks that the old file had.
    if updates.iter().any(|(_, delivery)| delivery.is_some_and(|delivery| delivery.pruned.is_some())) {
        file.as_file().sync_data()?;
    }
    file.persist(path)?;
    Ok(end)
}
