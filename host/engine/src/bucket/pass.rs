//! One pass between the driver and a bucket.

use std::path::Path;

use nodeferry_sync::{
    Cancel, Change, Location, Options, Progress, Purpose, RelativePath, Scope, Side, Summary,
};

use super::Bucket;
use super::delivery::End;
use super::error::Result;
use super::round::Round;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Upload,
    Download,
}

/// In a job, or with `options.peers` set, `delete` removes only what passes between these ends wrote.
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
        if self.direction == Direction::Upload && (self.scope.salvage || self.options.fsync) {
            return self.run_past_renames();
        }
        self.in_round(|round| {
            round.copy()?;
            round.finish()
        })
    }

    /// What [`Self::run`] would copy or remove, and what is held back. In a job's upload, a version in
    /// `.nodeferry/` counts as a change of the path that it is a version of.
    pub fn outstanding(&self) -> Result<Vec<Change>> {
        self.in_round(|round| {
            let mut changes = round.changes(&round.plan()?);
            if self.direction == Direction::Upload && self.options.purpose != Purpose::Copy {
                changes.extend(round.kept_changes()?);
                changes.sort_by(|a, b| a.path.cmp(&b.path));
                changes.dedup_by(|later, earlier| later.path == earlier.path);
            }
            Ok(changes)
        })
    }

    /// The paths of what is outstanding.
    pub(crate) fn uncopied(&self) -> Result<Vec<RelativePath>> {
        Ok(self.outstanding()?.into_iter().map(|change| change.path).collect())
    }

    /// Records durably that the source is about to lose `paths` on purpose, so that `delete` does
    /// not follow it.
    pub(crate) fn keep_copies(&self, paths: &[RelativePath]) -> Result<()> {
        let scope = Scope { paths: Some(paths.to_vec()), ..self.scope.clone() };
        Pass { scope: &scope, ..*self }
            .in_round(|round| round.mark_pruned(self.source(), &paths.iter().cloned().collect()))
    }

    /// Deletes `paths` on one side, and remembers it: the destination is not sent them again unless
    /// they change, and `delete` does not follow the source. The source loses only what has a
    /// verified copy, and the destination only what these passes wrote and nobody has changed since.
    pub fn prune(&self, side: Side, paths: &[RelativePath]) -> Result<Summary> {
        let scope = Scope { paths: Some(paths.to_vec()), ..self.scope.clone() };
        let end = if side == Side::Source { self.source() } else { self.destination() };
        Pass { scope: &scope, ..*self }.in_round(|round| {
            round.prune(end, &paths.iter().cloned().collect())?;
            round.finish()
        })
    }

    pub(super) fn removes_only_its_own(&self) -> bool {
        self.options.purpose != Purpose::Copy || self.options.peers.is_some()
    }

    /// The driver's end. Links are followed only in a source.
    pub(super) fn location(&self) -> Location {
        match self.direction {
            Direction::Upload => Location::driver(self.driver).following(self.options.links),
            Direction::Download => Location::driver(self.driver),
        }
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

impl Round<'_> {
    pub(super) fn copy(&self) -> Result<()> {
        let plan = self.plan()?;
        self.forget_what_both_ends_pruned()?;
        match self.pass.direction {
            Direction::Upload => self.upload(&plan)?,
            Direction::Download => self.download(&plan)?,
        }
        self.salvage(&plan)?;
        self.delete_leftovers(&plan)
    }
}
