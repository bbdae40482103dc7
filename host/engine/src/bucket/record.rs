//! What is known to be the same on the driver and in the bucket.
//!
//! An entry counts only while the listing still shows the object at that version, so a record that
//! is lost or out of date costs time and nothing else. Its file is a header and a log of checksummed
//! frames, rewritten when most of it is out of date.

use std::collections::HashMap;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use nodeferry_sync::{RelativePath, Stamp};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::error::{Error, Result};
use super::store::Version;

const MAGIC: &[u8] = b"nodeferry bucket record\n";
const FORMAT: u8 = 1;
/// A killed process loses at most this many updates.
const UPDATES_PER_FRAME: usize = 1000;

/// One end of a pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum End {
    Driver,
    Bucket,
}

/// A version of an object, and the content that it has.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Delivery {
    pub(super) version: Version,
    pub(super) size: u64,
    /// BLAKE3.
    pub(super) hash: [u8; 32],
    /// Of the driver's file with that content. None if it had changed too recently to trust.
    pub(super) stamp: Option<Stamp>,
    /// The end that lacks it on purpose.
    pub(super) pruned: Option<End>,
}

type Update = (RelativePath, Option<Delivery>);

#[derive(Default)]
pub(super) struct Record {
    /// None keeps it in memory alone.
    file: Option<PathBuf>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    deliveries: HashMap<RelativePath, Delivery>,
    unsaved: Vec<Update>,
    /// The updates in the file. None if it is missing or damaged, and must be written afresh.
    logged: Option<usize>,
}

impl Record {
    pub(super) fn open(file: PathBuf) -> Result<Self> {
        let bytes = match fs::read(&file) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            other => other.map_err(Error::disk("read", &file))?,
        };
        let state = match bytes.strip_prefix(MAGIC) {
            Some([FORMAT, frames @ ..]) => replay(frames),
            Some([format, ..]) if *format > FORMAT => return Err(Error::NewerRecord(file)),
            _ => State::default(),
        };
        Ok(Self { file: Some(file), state: Mutex::new(state) })
    }

    pub(super) fn get(&self, path: &RelativePath) -> Option<Delivery> {
        self.state.lock().deliveries.get(path).cloned()
    }

    /// The recorded paths that `wanted` accepts.
    pub(super) fn paths(&self, wanted: impl Fn(&RelativePath, &Delivery) -> bool) -> Vec<RelativePath> {
        let state = self.state.lock();
        state
            .deliveries
            .iter()
            .filter(|(path, delivery)| wanted(path, delivery))
            .map(|(path, _)| path.clone())
            .collect()
    }

    /// None forgets the path.
    pub(super) fn set(&self, path: &RelativePath, delivery: Option<Delivery>) -> Result<()> {
        self.change(path, |_| delivery)
    }

    /// Replaces the path's entry with what `change` makes of it, in one step.
    pub(super) fn change(
        &self,
        path: &RelativePath,
        change: impl FnOnce(Option<Delivery>) -> Option<Delivery>,
    ) -> Result<()> {
        let mut state = self.state.lock();
        let delivery = change(state.deliveries.get(path).cloned());
        if state.deliveries.get(path) == delivery.as_ref() {
            return Ok(());
        }
        state.apply((path.clone(), delivery.clone()));
        state.unsaved.push((path.clone(), delivery));
        if state.unsaved.len() >= UPDATES_PER_FRAME { self.write(&mut state, false) } else { Ok(()) }
    }

    /// `durable` waits for the disk.
    pub(super) fn save(&self, durable: bool) -> Result<()> {
        self.write(&mut self.state.lock(), durable)
    }

    fn write(&self, state: &mut State, durable: bool) -> Result<()> {
        let updates = std::mem::take(&mut state.unsaved);
        let Some(file) = self.file.as_deref().filter(|_| !updates.is_empty()) else { return Ok(()) };
        // Taken, so that after a failure the next write starts afresh.
        let logged = state.logged.take().map(|logged| logged + updates.len());
        let written = match logged.filter(|&logged| logged <= 2 * state.deliveries.len() + UPDATES_PER_FRAME)
        {
            Some(logged) if file.exists() => append(file, &updates, durable).map(|()| logged),
            _ => rewrite(file, &state.deliveries, durable).map(|()| state.deliveries.len()),
        };
        state.logged = Some(written.map_err(Error::disk("write", file))?);
        Ok(())
    }
}

impl State {
    fn apply(&mut self, (path, delivery): Update) {
        match delivery {
            Some(delivery) => self.deliveries.insert(path, delivery),
            None => self.deliveries.remove(&path),
        };
    }
}

fn replay(mut frames: &[u8]) -> State {
    let (mut state, mut logged) = (State::default(), 0);
    while !frames.is_empty() {
        let Some((updates, rest)) = read_frame(frames) else { return state };
        logged += updates.len();
        updates.into_iter().for_each(|update| state.apply(update));
        frames = rest;
    }
    State { logged: Some(logged), ..state }
}

fn read_frame(bytes: &[u8]) -> Option<(Vec<Update>, &[u8])> {
    let ((checksum, body), rest) = postcard::take_from_bytes::<(u32, &[u8])>(bytes).ok()?;
    (crc32fast::hash(body) == checksum).then(|| Some((postcard::from_bytes(body).ok()?, rest)))?
}

fn frame(updates: &[impl Serialize]) -> io::Result<Vec<u8>> {
    let body = postcard::to_stdvec(updates).map_err(io::Error::other)?;
    let head = postcard::to_stdvec(&(crc32fast::hash(&body), body.len())).map_err(io::Error::other)?;
    Ok([head, body].concat())
}

/// One write in append mode, so that frames from two processes do not interleave.
fn append(path: &Path, updates: &[Update], durable: bool) -> io::Result<()> {
    let mut file = OpenOptions::new().append(true).open(path)?;
    file.write_all(&frame(updates)?)?;
    if durable { file.sync_data() } else { Ok(()) }
}

fn rewrite(path: &Path, deliveries: &HashMap<RelativePath, Delivery>, durable: bool) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&[MAGIC, &[FORMAT]].concat())?;
    let updates: Vec<_> = deliveries.iter().map(|(path, delivery)| (path, Some(delivery))).collect();
    for updates in updates.chunks(UPDATES_PER_FRAME) {
        file.write_all(&frame(updates)?)?;
    }
    let must_last = durable || deliveries.values().any(|delivery| delivery.pruned.is_some());
    if must_last {
        file.as_file().sync_data()?;
    }
    file.persist(path)?;
    if must_last { File::open(folder)?.sync_all() } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn path(name: &str) -> RelativePath {
        RelativePath::new(name).unwrap()
    }

    fn delivery(size: u64) -> Option<Delivery> {
        Some(Delivery {
            version: Version::new("v"),
            size,
            hash: [7; 32],
            stamp: Some(Stamp(1)),
            pruned: None,
        })
    }

    #[test]
    fn record_cut_at_any_byte_keeps_its_whole_frames_and_takes_more() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("record");
        let record = Record::open(file.clone()).unwrap();
        let mut ends = Vec::new();
        for name in ["a", "b"] {
            record.set(&path(name), delivery(1)).unwrap();
            record.save(false).unwrap();
            ends.push(fs::read(&file).unwrap().len());
        }
        let whole = fs::read(&file).unwrap();
        for cut in 0..=whole.len() {
            fs::write(&file, &whole[..cut]).unwrap();
            let record = Record::open(file.clone()).unwrap();
            record.set(&path("c"), delivery(3)).unwrap();
            record.save(false).unwrap();
            let record = Record::open(file.clone()).unwrap();
            let kept = ["a", "b", "c"].map(|name| record.get(&path(name)).is_some());
            assert_eq!(kept, [cut >= ends[0], cut >= ends[1], true], "cut at {cut}");
        }
    }

    #[test]
    fn file_stays_small_while_one_path_keeps_changing() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("record");
        let record = Record::open(file.clone()).unwrap();
        for size in 0..10_000 {
            record.set(&path("log"), delivery(size)).unwrap();
        }
        record.save(false).unwrap();
        assert!(fs::metadata(&file).unwrap().len() < 100_000);
        assert_eq!(Record::open(file).unwrap().get(&path("log")), delivery(9_999));
    }

    #[test]
    fn record_of_the_first_release_is_read() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, include_bytes!("../../../../tests/fixtures/0.1/bucket-record")).unwrap();
        let kept = Record::open(file.path().to_owned()).unwrap().get(&path("shared.txt")).unwrap();
        assert_eq!((kept.size, kept.hash), (7, *blake3::hash(b"second\n").as_bytes()));
    }

    #[test]
    fn newer_format_is_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, [MAGIC, &[FORMAT + 1]].concat()).unwrap();
        assert!(matches!(Record::open(file.path().to_owned()), Err(Error::NewerRecord(_))));
    }
}
