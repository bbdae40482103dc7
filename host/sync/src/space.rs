//! A limit on the disk that some folders on the driver may take together.
//!
//! Writers book what they are about to add. Nobody reports what is deleted or replaced: the folders
//! are measured again before a booking is refused, and whenever the last measure has grown old.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::disk::usage::measure;
use crate::{Error, ErrorKind, Result};

const TRUSTED_FOR: Duration = Duration::from_secs(60);
/// A writer that keeps being refused gets one part in this many of a core for measuring.
const MEASURING_SHARE: u32 = 10;
/// A measure as quick as this is always worth taking again.
const QUICK: Duration = Duration::from_millis(50);

#[derive(Debug)]
pub struct Space {
    folders: Mutex<Vec<PathBuf>>,
    limit: AtomicU64,
    elsewhere: AtomicU64,
    tally: Mutex<Tally>,
    /// When the last measure ended, and how long it took. Held while measuring.
    measured: Mutex<Option<(Instant, Duration)>>,
}

#[derive(Debug, Default)]
struct Tally {
    found: Option<u64>,
    /// By writers that have finished since the last measure began.
    written: u64,
    /// By writers that are still at work.
    booked: u64,
}

impl Space {
    /// What a file, folder or link costs besides its contents, so that empty ones are not free.
    pub const ENTRY: u64 = 4096;

    pub fn new(folders: Vec<PathBuf>, limit: u64) -> Arc<Self> {
        let (elsewhere, tally, measured) = Default::default();
        Arc::new(Self {
            folders: folders.into(),
            limit: limit.into(),
            elsewhere,
            tally,
            measured,
        })
    }

    pub fn set(&self, folders: Vec<PathBuf>, limit: u64) {
        *self.folders.lock() = folders;
        self.limit.store(limit, Relaxed);
    }

    /// Counts `bytes` that are kept outside the folders, in place of the last such number.
    pub fn set_elsewhere(&self, bytes: u64) {
        self.elsewhere.store(bytes, Relaxed);
    }

    /// As far as is known without looking. None until something has been booked.
    pub fn used(&self) -> Option<u64> {
        let tally = self.tally.lock();
        tally.found.map(|_| self.total(&tally))
    }

    /// An empty booking.
    pub fn room(self: &Arc<Self>) -> Room {
        Room {
            space: Arc::clone(self),
            booked: 0,
        }
    }

    fn total(
        &self,
        Tally {
            found,
            written,
            booked,
        }: &Tally,
    ) -> u64 {
        [found.unwrap_or(0), *written, *booked]
            .into_iter()
            .fold(self.elsewhere.load(Relaxed), u64::saturating_add)
    }

    fn try_book(&self, bytes: u64) -> bool {
        let mut tally = self.tally.lock();
        let fits = self.total(&tally).saturating_add(bytes) <= self.limit.load(Relaxed);
        tally.booked += if fits { bytes } else { 0 };
        fits
    }

    fn measure_unless(&self, is_recent: impl Fn(Duration, Duration) -> bool) {
        let mut measured = self.measured.lock();
        if measured.is_some_and(|(ended, took)| is_recent(ended.elapsed(), took)) {
            return;
        }
        let began = Instant::now();
        let seen = self.tally.lock().written;
        let folders = self.folders.lock().clone();
        let found = folders
            .iter()
            .map(|folder| measure(folder))
            .fold(0, u64::saturating_add);
        let mut tally = self.tally.lock();
        (tally.found, tally.written) = (Some(found), tally.written - seen);
        *measured = Some((Instant::now(), began.elapsed()));
    }
}

/// Disk that is set aside for one writer. Keep it until the writing has ended.
#[derive(Debug)]
pub struct Room {
    space: Arc<Space>,
    booked: u64,
}

impl Room {
    /// Books `bytes` more, once all that was booked before is written. Blocks.
    pub fn add(&mut self, bytes: u64) -> Result<()> {
        self.settle();
        if bytes == 0 {
            return Ok(());
        }
        let space = &self.space;
        space.measure_unless(|age, _| age < TRUSTED_FOR);
        if !space.try_book(bytes) {
            space.measure_unless(|age, took| took > QUICK && age < took * MEASURING_SHARE);
            if !space.try_book(bytes) {
                // It has no figure that changes, so that a retry's failure is known for a repeat.
                let message = format!(
                    "over the quota `disk`: this does not fit in what is left of {} bytes. Delete some files, \
                     or ask the operator for more",
                    space.limit.load(Relaxed)
                );
                return Err(Error::new(ErrorKind::OverQuota, message));
            }
        }
        self.booked = bytes;
        Ok(())
    }

    /// The next measure finds these bytes on the disk, and must not count them twice.
    fn settle(&mut self) {
        let mut tally = self.space.tally.lock();
        let bytes = std::mem::take(&mut self.booked);
        tally.booked -= bytes;
        tally.written = tally.written.saturating_add(bytes);
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        self.settle();
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn writers_at_work_share_the_limit_with_what_is_on_disk() {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("deep")).unwrap();
        fs::write(folder.path().join("deep/file"), [0; 1000]).unwrap();
        let space = Space::new(vec![folder.path().into()], 2 * Space::ENTRY + 2000);
        let mut first = space.room();
        let mut second = space.room();
        first.add(600).unwrap();
        assert_eq!(second.add(401).unwrap_err().kind(), ErrorKind::OverQuota);
        second.add(400).unwrap();
    }
}
