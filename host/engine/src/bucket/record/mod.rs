//! What is known to be the same on the driver and in the bucket.
//!
//! An entry counts only while the listing still shows the object at that version, so a record that
//! is lost or out of date costs time and nothing else. Processes share its file: each locks the
//! folder, and reads what the others have written before it writes.

mod file;

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nodeferry_sync::RelativePath;
use parking_lot::Mutex;

use self::file::{Condition, Position, UPDATES_PER_FRAME};
use super::delivery::{Author, Delivery};
use super::error::{Error, Result};

#[derive(Default)]
pub(super) struct Record {
    /// None keeps it in memory alone.
    file: Option<PathBuf>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// What the file holds.
    saved: HashMap<RelativePath, Delivery>,
    /// What this process has changed since. None forgets the path.
    unsaved: HashMap<RelativePath, Option<Delivery>>,
    /// How far the file has been read. None if it must be written afresh.
    position: Option<Position>,
    /// The number of updates in the file.
    logged: usize,
    was_damaged: bool,
}

impl Record {
    pub(super) fn open(file: PathBuf) -> Result<Self> {
        let record = Self { file: Some(file), state: Mutex::default() };
        record.refresh()?;
        Ok(record)
    }

    /// Tells the objects that passes with this record wrote from all others.
    pub(super) fn writer(&self) -> Option<String> {
        Some(blake3::hash(self.file.as_ref()?.as_os_str().as_bytes()).to_hex()[..16].to_owned())
    }

    pub(super) fn was_damaged(&self) -> bool {
        self.state.lock().was_damaged
    }

    /// Takes in what other processes have written.
    pub(super) fn refresh(&self) -> Result<()> {
        let Some(file) = &self.file else { return Ok(()) };
        let mut state = self.state.lock();
        let _lock = match lock_folder_of(file) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            locked => Some(locked.map_err(Error::disk("lock", file))?),
        };
        state.read(file)
    }

    pub(super) fn get(&self, path: &RelativePath) -> Option<Delivery> {
        self.state.lock().get(path).cloned()
    }

    /// The recorded paths that `wanted` accepts.
    pub(super) fn paths(&self, wanted: impl Fn(&RelativePath, &Delivery) -> bool) -> Vec<RelativePath> {
        let state = self.state.lock();
        state
            .entries()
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
        let delivery = change(state.get(path).cloned());
        if state.get(path) == delivery.as_ref() {
            return Ok(());
        }
        state.unsaved.insert(path.clone(), delivery);
        if state.unsaved.len() >= UPDATES_PER_FRAME { self.write(&mut state) } else { Ok(()) }
    }

    /// `durable` waits for the disk, also for what was saved earlier.
    pub(super) fn save(&self, durable: bool) -> Result<()> {
        self.write(&mut self.state.lock())?;
        let Some(file) = self.file.as_deref().filter(|file| durable && file.exists()) else { return Ok(()) };
        for path in [file, folder_of(file)] {
            File::open(path).and_then(|opened| opened.sync_all()).map_err(Error::disk("write", path))?;
        }
        Ok(())
    }

    fn write(&self, state: &mut State) -> Result<()> {
        let Some(file) = self.file.as_deref().filter(|_| !state.unsaved.is_empty()) else {
            state.commit();
            return Ok(());
        };
        fs::create_dir_all(folder_of(file)).map_err(Error::disk("write", file))?;
        let _lock = lock_folder_of(file).map_err(Error::disk("lock", file))?;
        state.read(file)?;
        state.write(file).map_err(Error::disk("write", file))
    }
}

impl State {
    fn get(&self, path: &RelativePath) -> Option<&Delivery> {
        self.unsaved.get(path).map_or_else(|| self.saved.get(path), Option::as_ref)
    }

    fn entries(&self) -> impl Iterator<Item = (&RelativePath, &Delivery)> {
        let saved = self.saved.iter().filter(|(path, _)| !self.unsaved.contains_key(path));
        saved.chain(self.unsaved.iter().filter_map(|(path, delivery)| Some((path, delivery.as_ref()?))))
    }

    fn read(&mut self, file: &Path) -> Result<()> {
        let (condition, updates) = file::read(file, self.position)?;
        let mark = |saved: &HashMap<_, Delivery>, path: &RelativePath| saved.get(path)?.pruned;
        let marks_before: Vec<_> = self.unsaved.keys().map(|path| mark(&self.saved, path)).collect();

        if !matches!(condition, Condition::Continued(_)) {
            self.saved.clear();
            self.logged = 0;
        }
        self.logged += updates.len();
        self.apply(updates);
        self.position = match condition {
            Condition::Whole(end) | Condition::Continued(end) => Some(end),
            Condition::Missing | Condition::Damaged | Condition::FirstFormat => None,
        };

        // A mark that another process has just made must outlast this one's unsaved change.
        for ((path, delivery), before) in self.unsaved.iter_mut().zip(marks_before) {
            let now = mark(&self.saved, path);
            if let Some(delivery) = delivery.as_mut().filter(|_| now.is_some() && now != before) {
                delivery.pruned = now;
            }
        }
        if condition == Condition::Damaged {
            self.was_damaged = true;
            for delivery in self.saved.values_mut().filter(|delivery| delivery.author != Author::Other) {
                delivery.author = Author::Unconfirmed;
            }
        }
        Ok(())
    }

    /// Appends, unless most of the file is out of date.
    fn write(&mut self, file: &Path) -> io::Result<()> {
        let logged = self.logged + self.unsaved.len();
        let most = 2 * (self.saved.len() + self.unsaved.len()) + UPDATES_PER_FRAME;
        // Taken, so that after a failure the file is read again from its start.
        let (end, logged) = match self.position.take().filter(|_| logged <= most) {
            Some(end) => {
                let updates: Vec<_> = self.unsaved.iter().map(|(path, new)| (path, new.as_ref())).collect();
                (file::append(file, end, &updates)?, logged)
            }
            None => {
                let updates: Vec<_> = self.entries().map(|(path, delivery)| (path, Some(delivery))).collect();
                (file::rewrite(file, &updates)?, updates.len())
            }
        };
        self.position = Some(end);
        self.logged = logged;
        self.commit();
        Ok(())
    }

    fn commit(&mut self) {
        let updates = std::mem::take(&mut self.unsaved);
        self.apply(updates);
    }

    fn apply(&mut self, updates: impl IntoIterator<Item = file::Update>) {
        for (path, delivery) in updates {
            match delivery {
                Some(delivery) => self.saved.insert(path, delivery),
                None => self.saved.remove(&path),
            };
        }
    }
}

fn folder_of(file: &Path) -> &Path {
    file.parent().unwrap_or(file)
}

/// Locks the folder, since a rewrite replaces the file.
fn lock_folder_of(file: &Path) -> io::Result<File> {
    let folder = File::open(folder_of(file))?;
    folder.lock()?;
    Ok(folder)
}

#[cfg(test)]
mod tests {
    use nodeferry_sync::Stamp;

    use super::file::{FORMAT, MAGIC};
    use super::*;
    use crate::bucket::delivery::End;
    use crate::bucket::layout::Form;
    use crate::bucket::store::Version;

    fn path(name: &str) -> RelativePath {
        RelativePath::new(name).unwrap()
    }

    fn delivery(size: u64) -> Option<Delivery> {
        Some(Delivery {
            form: Form::File,
            version: Version::new("v"),
            size,
            hash: [7; 32],
            mode: Some(0o644),
            stamp: Some(Stamp(1)),
            cached_in: None,
            folder: None,
            written_at: None,
            author: Author::Us(End::Bucket),
            shadows: None,
            pruned: None,
        })
    }

    fn mark(record: &Record, name: &str) {
        record.change(&path(name), |old| Some(Delivery { pruned: Some(End::Driver), ..old? })).unwrap();
        record.save(true).unwrap();
    }

    fn may_delete(record: &Record, name: &str) -> bool {
        let delivery = record.get(&path(name));
        delivery
            .is_some_and(|delivery| delivery.author == Author::Us(End::Bucket) && delivery.pruned.is_none())
    }

    /// A record with a frame for `a`, one for `b`, and one that marks `a`. Also gives where each ends.
    fn three_frames(file: &Path) -> Vec<usize> {
        let record = Record::open(file.to_owned()).unwrap();
        let mut ends = Vec::new();
        for name in ["a", "b"] {
            record.set(&path(name), delivery(1)).unwrap();
            record.save(false).unwrap();
            ends.push(fs::read(file).unwrap().len());
        }
        mark(&record, "a");
        ends
    }

    /// Opens `bytes` as a record, adds `c`, and opens it again.
    fn reopened(file: &Path, bytes: &[u8]) -> Record {
        fs::write(file, bytes).unwrap();
        let record = Record::open(file.to_owned()).unwrap();
        assert!(!may_delete(&record, "a"));
        record.set(&path("c"), delivery(3)).unwrap();
        record.save(false).unwrap();
        Record::open(file.to_owned()).unwrap()
    }

    #[test]
    fn record_cut_at_any_byte_keeps_its_whole_frames_but_not_its_right_to_delete() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("record");
        let ends = three_frames(&file);
        let whole = fs::read(&file).unwrap();
        for cut in 0..=whole.len() {
            let record = reopened(&file, &whole[..cut]);
            let kept = ["a", "b", "c"].map(|name| record.get(&path(name)).is_some());
            assert_eq!(kept, [cut >= ends[0], cut >= ends[1], true], "cut at {cut}");
            let rights = ["a", "b", "c"].map(|name| may_delete(&record, name));
            assert_eq!(rights, [false, cut == whole.len(), true], "cut at {cut}");
        }
    }

    #[test]
    fn record_with_any_bit_flipped_opens_without_its_right_to_delete() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("record");
        three_frames(&file);
        let whole = fs::read(&file).unwrap();
        for bit in 0..whole.len() * 8 {
            let mut damaged = whole.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            let record = reopened(&file, &damaged);
            assert_eq!(
                ["a", "b", "c"].map(|name| may_delete(&record, name)),
                [false, false, true],
                "bit {bit}"
            );
        }
    }

    #[test]
    fn append_that_never_finished_is_no_damage() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("record");
        three_frames(&file);
        let record = reopened(&file, &[fs::read(&file).unwrap(), vec![9; 500]].concat());
        assert!(may_delete(&record, "b") && may_delete(&record, "c"));
    }

    #[test]
    fn mark_by_another_process_is_seen_and_outlasts_unsaved_changes_and_rewrites() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("record");
        let ours = Record::open(file.clone()).unwrap();
        ours.set(&path("a"), delivery(1)).unwrap();
        ours.set(&path("b"), delivery(1)).unwrap();
        ours.save(false).unwrap();
        ours.set(&path("b"), delivery(2)).unwrap();

        let theirs = Record::open(file.clone()).unwrap();
        mark(&theirs, "a");
        mark(&theirs, "b");
        ours.refresh().unwrap();
        assert!(!may_delete(&ours, "a") && !may_delete(&ours, "b"));
        for size in 0..2 * UPDATES_PER_FRAME as u64 {
            ours.set(&path("log"), delivery(size)).unwrap();
            ours.save(false).unwrap();
        }
        theirs.refresh().unwrap();
        assert_eq!(["a", "b", "log"].map(|name| may_delete(&theirs, name)), [false, false, true]);
    }

    #[test]
    fn file_stays_small_while_one_path_keeps_changing() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("record");
        let record = Record::open(file.clone()).unwrap();
        for size in 0..10_000 {
            record.set(&path("log"), delivery(size)).unwrap();
            record.save(false).unwrap();
        }
        assert!(fs::metadata(&file).unwrap().len() < 100_000);
        assert_eq!(Record::open(file).unwrap().get(&path("log")), delivery(9_999));
    }

    #[test]
    fn record_of_the_first_release_is_read() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, include_bytes!("../../../../../tests/fixtures/0.1/bucket-record")).unwrap();
        let kept = Record::open(file.path().to_owned()).unwrap().get(&path("shared.txt")).unwrap();
        assert_eq!((kept.size, kept.hash), (7, *blake3::hash(b"second\n").as_bytes()));
        assert_eq!(kept.author, Author::Unconfirmed);
    }

    #[test]
    fn newer_format_is_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, [MAGIC, &[FORMAT + 1]].concat()).unwrap();
        assert!(matches!(Record::open(file.path().to_owned()), Err(Error::NewerRecord(_))));
    }
}
