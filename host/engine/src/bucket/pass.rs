//! One pass between the driver and a bucket.

use std::path::Path;

use nodeferry_sync::{Cancel, Change, Options, Progress, RelativePath, Scope, Side, Summary};

use super::Bucket;
use super::error::Result;
use super::record::End;
use super::round::Round;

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
        self.in_round(|round| {
            let plan = round.plan()?;
            round.forget_what_both_ends_pruned()?;
            match self.direction {
                Direction::Upload => round.upload(&plan)?,
                Direction::Download => round.download(&plan)?,
            }
            round.salvage(&plan)?;
            round.finish()
        })
    }

    /// What [`Self::run`] would copy or remove, and what is held back. A bucket has only files.
    pub fn outstanding(&self) -> Result<Vec<Change>> {
        self.in_round(|round| Ok(round.changes(&round.plan()?)))
    }

    /// The paths that are outstanding, and those that the destination cannot hold at all.
    pub(crate) fn uncopied(&self) -> Result<Vec<RelativePath>> {
        self.in_round(|round| {
            let outstanding = round.changes(&round.plan()?).into_iter().map(|change| change.path);
            let sources = round.sources();
            let skipped = round.present(self.source()).into_iter().filter(|path| !sources.contains(path));
            Ok(outstanding.chain(skipped.cloned()).collect())
        })
    }

    /// Records durably that the source is about to lose `paths` on purpose, so that `delete` does
    /// not follow it.
    pub(crate) fn keep_copies(&self, paths: &[RelativePath]) -> Result<()> {
        let scope = Scope { paths: Some(paths.to_vec()), ..self.scope.clone() };
        Pass { scope: &scope, ..*self }
            .in_round(|round| round.mark_pruned(self.source(), &paths.iter().cloned().collect()))
    }

    /// Deletes `paths` on one side, and remembers it: the destination is not sent them again unless
    /// they change, and `delete` does not follow the source. The source loses only verified files.
    pub fn prune(&self, side: Side, paths: &[RelativePath]) -> Result<Summary> {
        let scope = Scope { paths: Some(paths.to_vec()), ..self.scope.clone() };
        let end = if side == Side::Source { self.source() } else { self.destination() };
        Pass { scope: &scope, ..*self }.in_round(|round| {
            round.prune(end, &paths.iter().cloned().collect())?;
            round.finish()
        })
    }

    pub(super) fn source(&self) -> End {
        if self.direction == Direction::Upload { End::Driver } else { End::Bucket }
    }

    pub(super) fn destination(&self) -> End {
        if self.direction == Direction::Upload { End::Bucket } else { End::Driver }
    }

    pub(super) fn in_round<T>(&self, work: impl Fn(&Round) -> Result<T>) -> Result<T> {
        self.bucket.connected(self.cancel, |store, workers| {
            let round = Round::survey(self, store, workers)?;
            let result = work(&round);
            // What a failed pass did copy is not to be copied again.
            let saved = round.record.save(self.options.fsync);
            result.and_then(|value| saved.map(|()| value))
        })
    }
}
