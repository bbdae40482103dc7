//! One pass between the driver and a bucket.

use std::path::Path;

use nodeferry_sync::{Cancel, Change, Options, Progress, RelativePath, Scope, Side, Summary};

use super::Bucket;
use super::error::Result;
use super::hop::Hop;
use super::record::End;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Upload,
    Download,
}

/// With `options.peers` set, as in a job, `delete` removes only what such passes have copied.
#[derive(Clone, Copy)]
pub struct Pass<'a> {
    pub bucket: &'a Bucket,
    /// A folder or a file on the driver.
    pub driver: &'a Path,
    pub direction: Direction,
    pub options: &'a Options,
    pub scope: &'a Scope,
    pub progress: &'a Progress,
    pub cancel: &'a Cancel,
}

impl Pass<'_> {
    /// Makes the destination hold what the source holds. If the source is a file, the destination
    /// names the file.
    pub fn run(&self) -> Result<Summary> {
        self.on_hop(|hop| {
            let plan = hop.plan()?;
            hop.forget_what_both_ends_pruned()?;
            match self.direction {
                Direction::Upload => hop.upload(&plan)?,
                Direction::Download => hop.download(&plan)?,
            }
            hop.salvage(&plan)?;
            hop.finish()
        })
    }

    /// What [`Self::run`] would copy or remove, and what is held back. A bucket has only files.
    pub fn outstanding(&self) -> Result<Vec<Change>> {
        self.on_hop(|hop| Ok(hop.changes(&hop.plan()?)))
    }

    /// Deletes `paths` on one side, and remembers it: the destination is not sent them again unless
    /// they change, and `delete` does not follow the source. The source loses only verified files.
    pub fn prune(&self, side: Side, paths: &[RelativePath]) -> Result<Summary> {
        let scope = Scope { paths: Some(paths.to_vec()), ..self.scope.clone() };
        let end = if side == Side::Source { self.source() } else { self.destination() };
        Pass { scope: &scope, ..*self }.on_hop(|hop| {
            hop.prune(end, &paths.iter().cloned().collect())?;
            hop.finish()
        })
    }

    pub(super) fn source(&self) -> End {
        if self.direction == Direction::Upload { End::Driver } else { End::Bucket }
    }

    pub(super) fn destination(&self) -> End {
        if self.direction == Direction::Upload { End::Bucket } else { End::Driver }
    }

    pub(super) fn on_hop<T>(&self, work: impl Fn(&Hop) -> Result<T>) -> Result<T> {
        self.bucket.connected(self.cancel, |store, workers| {
            let hop = Hop::survey(self, store, workers)?;
            let result = work(&hop);
            // What a failed pass did copy is not to be copied again.
            let saved = hop.record.save(self.options.fsync);
            result.and_then(|value| saved.map(|()| value))
        })
    }
}
