//! What the steps of one pass share.

use std::sync::Arc;

use nodeferry_sync::{Entry, ErrorKind, RelativePath, Summary};
use parking_lot::Mutex;

use super::Pass;
use super::delivery::Delivery;
use super::error::{Error, Result};
use super::layout::Form;
use super::parts::Buffers;
use super::record::Record;
use super::store::Store;
use super::survey::Survey;
use super::workers::Workers;

/// Requests in flight. A distant bucket needs many, since each small file waits a round trip.
const CONNECTIONS: usize = 32;
/// Under a bandwidth limit, more would each move so slowly that the server would drop them.
const THROTTLED_CONNECTIONS: usize = 2;

/// How often a file that changes while it is copied is tried.
pub(super) const ATTEMPTS: usize = 3;

pub(super) struct Round<'a> {
    pub(super) pass: &'a Pass<'a>,
    pub(super) store: &'a Store,
    pub(super) workers: &'a Workers,
    pub(super) record: Arc<Record>,
    pub(super) survey: Survey,
    pub(super) buffers: Buffers,
    pub(super) summary: Mutex<Summary>,
    /// What was gone from the source when its turn came.
    pub(super) vanished: Mutex<Vec<RelativePath>>,
    /// Whether all that the driver keeps in `replaced/` has reached the bucket. Locked while it is sent.
    pub(super) replaced_arrived: Mutex<bool>,
    failures: Mutex<Vec<nodeferry_sync::Error>>,
}

impl<'a> Round<'a> {
    pub(super) fn survey(pass: &'a Pass<'a>, store: &'a Store, workers: &'a Workers) -> Result<Self> {
        let record = pass.bucket.record(store, pass.driver)?;
        let mut survey = Survey::take(pass, store, workers)?;
        // After the survey: another process marks a path as pruned before it removes it.
        record.refresh()?;
        let summary = Summary { warnings: std::mem::take(&mut survey.warnings), ..Summary::default() };
        let failures = Mutex::new(survey.driver.survey.failures.clone());
        Ok(Self {
            pass,
            store,
            workers,
            record,
            survey,
            buffers: Buffers::new(),
            summary: summary.into(),
            vanished: Mutex::default(),
            replaced_arrived: Mutex::new(true),
            failures,
        })
    }

    pub(super) fn connections(&self) -> usize {
        if self.pass.options.throttle.is_some() { THROTTLED_CONNECTIONS } else { CONNECTIONS }
    }

    /// The driver's plain file at `path`.
    pub(super) fn file(&self, path: &RelativePath) -> Option<&Entry> {
        self.survey.driver.get(path).filter(|entry| entry.is_file())
    }

    pub(super) fn warn(&self, warning: String) {
        self.summary.lock().warnings.push(warning);
    }

    pub(super) fn note_vanished(&self, path: &RelativePath) {
        self.warn(format!("{path} vanished before it was copied"));
        self.vanished.lock().push(path.clone());
    }

    pub(super) fn fail(&self, failure: nodeferry_sync::Error) {
        self.failures.lock().push(failure);
    }

    /// Whether every copy so far has arrived, and the scan can have missed none.
    pub(super) fn all_arrived(&self) -> bool {
        !self.survey.driver.survey.shifted
            && self.failures.lock().is_empty()
            && self.vanished.lock().is_empty()
    }

    /// Counts a file or link that has arrived.
    pub(super) fn count(&self, delivery: &Delivery) {
        let size = match delivery.form {
            Form::File => delivery.size,
            Form::Link => 0,
            Form::Folder => return,
        };
        self.pass.progress.done_files.add(1);
        let mut summary = self.summary.lock();
        summary.files += 1;
        summary.bytes += size;
        summary.data_bytes += size;
        summary.wire_bytes += size;
    }

    /// Notes a fault of one path, so that the others go on. Any other fault ends the pass.
    pub(super) fn tolerate<T>(&self, path: &RelativePath, result: Result<T>) -> Result<Option<T>> {
        match result {
            Ok(value) => return Ok(Some(value)),
            Err(Error::Name { reason, .. }) => self.fail(refused(path, &reason)),
            Err(Error::Sync(error))
                if matches!(error.kind(), ErrorKind::Disk | ErrorKind::Missing | ErrorKind::Incomplete) =>
            {
                self.fail(error);
            }
            Err(error) => return Err(error),
        }
        Ok(None)
    }

    pub(super) fn finish(&self) -> Result<Summary> {
        let summary = std::mem::take(&mut *self.summary.lock());
        match &self.failures.lock()[..] {
            [] => Ok(summary),
            failures => Err(nodeferry_sync::Error::incomplete(failures, summary).into()),
        }
    }
}

fn refused(path: &RelativePath, reason: &str) -> nodeferry_sync::Error {
    let message = format!("the bucket cannot hold the name {path}: {reason}; rename or exclude it");
    nodeferry_sync::Error::new(ErrorKind::Incomplete, message)
}

/// For a file or folder that would not keep still.
pub(super) fn unsettled(path: &RelativePath) -> Error {
    incomplete(format!("{path} changed while it was being copied; try again once it is at rest"))
}

/// A fault of one path, which stops no other.
pub(super) fn incomplete(message: String) -> Error {
    nodeferry_sync::Error::new(ErrorKind::Incomplete, message).into()
}
