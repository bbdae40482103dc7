//! Moves a plan's files side by side, and seals each group as soon as its last file has arrived.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use nodeferry_sync::{ChangeKind, RelativePath};

use super::error::Result;
use super::plan::{Batch, Plan};
use super::round::Round;

/// A batch on its way.
struct Flight<'a> {
    batch: &'a Batch,
    remaining: AtomicUsize,
    is_whole: AtomicBool,
}

impl Round<'_> {
    /// `copy` returns whether the file arrived, and `seal` whether the group is whole. A group
    /// that lacks a file is not sealed. Its markers are left to `seal`.
    pub(super) fn fly(
        &self,
        plan: &Plan,
        copy: impl Fn(&Batch, &RelativePath) -> Result<bool> + Sync,
        seal: impl Fn(&Batch) -> Result<bool> + Sync,
    ) -> Result<()> {
        let progress = self.pass.progress;
        for file in plan
            .batches
            .iter()
            .flat_map(Batch::paths)
            .filter_map(|path| self.describe(self.pass.source(), path))
            .filter(|change| change.kind != ChangeKind::Folder)
        {
            progress.total_files.add(1);
            progress.total_bytes.add(file.size);
        }
        let flights: Vec<_> = plan.batches.iter().map(Flight::new).collect();
        let tasks: Vec<_> = flights.iter().flat_map(Flight::tasks).collect();
        self.workers.each(&tasks, self.connections(), |&(flight, file)| {
            let Flight { batch, remaining, is_whole } = flight;
            if let Some(path) = file
                && self.tolerate(path, copy(batch, path))? != Some(true)
            {
                is_whole.store(false, Ordering::SeqCst);
            }
            let is_last = remaining.fetch_sub(1, Ordering::SeqCst) == 1;
            let is_ready = is_last && batch.is_group && is_whole.load(Ordering::SeqCst);
            if is_ready && self.tolerate(&batch.path, seal(batch))? == Some(true) {
                self.summary.lock().groups.push(batch.path.clone());
            }
            Ok(())
        })
    }
}

impl<'a> Flight<'a> {
    fn new(batch: &'a Batch) -> Self {
        Self { batch, remaining: batch.files.len().max(1).into(), is_whole: true.into() }
    }

    /// One for each file. A group that lacks only its markers gets one with no file, to seal it.
    fn tasks(&self) -> impl Iterator<Item = (&Self, Option<&'a RelativePath>)> {
        (0..self.batch.files.len().max(1)).map(move |index| (self, self.batch.files.get(index)))
    }
}
