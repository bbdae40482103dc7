//! Decides what the destination loses because the source lacks it, and when.

use std::io::ErrorKind::{NotADirectory, NotFound};

use nodeferry_sync::{ChangeKind, Finish, Purpose, RelativePath, Scope, Subtrees, is_log};

use super::Pass;
use super::delivery::End;
use super::error::Result;
use super::layout::Form;
use super::plan::{Batch, Paths, Plan};
use super::round::Round;

const DAMAGED: &str = "nothing was deleted: the record of earlier copies is damaged, so it no longer shows \
                       what was pruned on purpose; check with --dry-run, and run the command again";

impl Round<'_> {
    /// Fills in the plan's obstacles and leftovers. An `unfinished` folder loses nothing.
    pub(super) fn plan_removals(
        &self,
        plan: &mut Plan,
        sources: &Paths,
        unfinished: &Subtrees,
    ) -> Result<()> {
        let deletes = self.pass.options.delete && self.is_source_sound();
        for (path, form) in self.present(self.pass.destination()) {
            let is_obstacle = match fate(path, form, sources) {
                Fate::Stays => continue,
                Fate::InTheWay => true,
                Fate::Extra if self.is_superseded(plan, path) => true,
                Fate::Extra if deletes => false,
                Fate::Extra => continue,
            };
            let is_pruned =
                self.record.get(path).is_some_and(|delivery| delivery.pruned == Some(self.pass.source()));
            if is_pruned || unfinished.covers(path) || self.is_still_at_source(path, form) {
                continue;
            }
            let is_earlier_runs = self.pass.removes_only_its_own()
                && self.pass.destination() == End::Bucket
                && !self.is_from_this_folder(path);
            if is_earlier_runs && !is_obstacle {
                continue;
            }
            // A one-off copy replaces any link, as it overwrites any file.
            let is_anyones = !self.pass.removes_only_its_own() && (deletes || form == Form::Link);
            if is_anyones || self.is_ours(path)? {
                if is_obstacle { &mut plan.obstacles } else { &mut plan.leftovers }.push(path.clone());
            }
        }
        plan.leftovers = self.without_marked_folders(
            self.pass.destination(),
            std::mem::take(&mut plan.leftovers),
            sources,
        );
        Ok(())
    }

    /// Whether an earlier hop has set `path` aside, and the rest of its checkpoint is about to be replaced.
    fn is_superseded(&self, plan: &Plan, path: &RelativePath) -> bool {
        self.pass.options.purpose == Purpose::Job
            && self.pass.destination() == End::Bucket
            && plan.batches.iter().any(|batch| batch.is_group && batch.path.contains(path))
            && self.driver_keeps_versions_of(path)
    }

    /// A source that is empty or partly unreadable is more likely broken than cleared out.
    fn is_source_sound(&self) -> bool {
        let scan = &self.survey.driver.survey;
        match self.pass.source() {
            End::Driver => !scan.empty && scan.failures.is_empty(),
            End::Bucket => !self.survey.objects.is_empty() || self.survey.selected.is_some(),
        }
    }

    /// Asks the driver's disk, for what a scan passes over: a FIFO, what lies behind a link, and a file
    /// that has come since.
    fn is_still_at_source(&self, path: &RelativePath, form: Form) -> bool {
        if self.pass.source() == End::Bucket {
            return false;
        }
        let is_listed_folder =
            |path: &RelativePath| self.survey.driver.get(path).is_some_and(|entry| entry.is_folder());
        let Some(first) = path.ancestors().chain([path.clone()]).find(|step| !is_listed_folder(step)) else {
            return form == Form::Folder;
        };
        match self.pass.driver.join(first.as_path()).symlink_metadata() {
            Ok(found) if found.is_file() => first == *path,
            Ok(found) if found.is_dir() && first != *path => {
                self.pass.driver.join(path.as_path()).symlink_metadata().is_ok()
            }
            Ok(_) => true,
            Err(error) => !matches!(error.kind(), NotFound | NotADirectory),
        }
    }

    /// Deletes only once every copy of the pass has arrived. What is not deleted stays outstanding.
    pub(super) fn delete_leftovers(&self, plan: &Plan) -> Result<()> {
        let waits = self.pass.options.purpose != Purpose::Copy;
        if plan.leftovers.is_empty() || !self.all_arrived() || (waits && !self.summary.lock().held.is_empty())
        {
            return Ok(());
        }
        if !self.pass.removes_only_its_own() {
            // A job's entries lose their right one by one, but a one-off copy needs no entry to delete.
            if self.record.was_damaged() {
                self.warn(DAMAGED.to_owned());
                return Ok(());
            }
            return self.delete_now(&plan.leftovers);
        }
        // The copies took time, and an object may have changed since it was listed.
        let paths = if waits { None } else { self.pass.scope.paths.clone() };
        let scope = Scope { paths, ..self.pass.scope.clone() };
        let summary = Pass { scope: &scope, ..*self.pass }.in_round(|look| {
            let mut now = look.plan()?;
            if waits && !(now.held.is_empty() && now.batches.iter().all(|batch| look.is_minor(batch))) {
                return Ok(None);
            }
            now.leftovers.retain(|path| plan.leftovers.binary_search(path).is_ok());
            if now.leftovers.is_empty() {
                return Ok(None);
            }
            look.delete_now(&now.leftovers)?;
            look.finish().map(Some)
        })?;
        self.summary.lock().deleted += summary.map_or(0, |summary| summary.deleted);
        Ok(())
    }

    /// Whether a deletion need not wait for this: it has only logs that grew, and folders. The deletion
    /// itself may have emptied such a folder.
    fn is_minor(&self, batch: &Batch) -> bool {
        let is_minor = |path: &RelativePath| {
            let Some(new) = self.describe(self.pass.source(), path) else { return false };
            let old = self.describe(self.pass.destination(), path);
            new.kind == ChangeKind::Folder || (is_log(path) && old.is_some_and(|old| old.size < new.size))
        };
        !batch.files.is_empty() && batch.files.iter().all(is_minor)
    }

    fn delete_now(&self, paths: &[RelativePath]) -> Result<()> {
        self.record.refresh()?;
        let is_pruned =
            |path| self.record.get(path).is_some_and(|delivery| delivery.pruned == Some(self.pass.source()));
        let is_back = |path| {
            self.survey.objects.get(path).is_some_and(|stored| self.is_still_at_source(path, stored.form))
        };
        let paths =
            paths.iter().filter(|path| !is_pruned(path) && !is_back(path)).cloned().collect::<Vec<_>>();
        if self.pass.destination() == End::Bucket {
            return self.delete_objects(&paths);
        }
        let destination = self.destination()?;
        self.delete_files(&destination, &paths)?;
        Ok(destination.finish(&Finish::default())?)
    }
}

/// What the source's paths make of one of the destination's.
#[derive(Debug, PartialEq, Eq)]
enum Fate {
    /// It is a source's copy, or is about to be replaced by one.
    Stays,
    /// The source has a folder in its place, or a file in the place of one of its folders.
    InTheWay,
    Extra,
}

fn fate(path: &RelativePath, form: Form, sources: &Paths) -> Fate {
    let mut from_here = sources.range::<&RelativePath, _>(path..);
    let source = from_here.next().filter(|(next, _)| path.contains(next));
    match source {
        Some((next, new)) if *next == path && *new != Form::Folder => Fate::Stays,
        Some(_) if form == Form::Folder => Fate::Stays,
        Some(_) => Fate::InTheWay,
        None if path.ancestors().any(|above| sources.get(&above).is_some_and(|new| *new != Form::Folder)) => {
            Fate::InTheWay
        }
        None => Fate::Extra,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fate_follows_from_what_the_source_has_at_above_and_below_a_path() {
        let path = |name: &str| RelativePath::new(name).unwrap();
        let sources =
            [("empty", Form::Folder), ("file", Form::File), ("full/x", Form::File), ("link", Form::Link)]
                .map(|(name, form)| (path(name), form));
        let sources = sources.iter().map(|(path, form)| (path, *form)).collect();
        for (name, form, expected) in [
            ("link", Form::File, Fate::Stays),
            ("full", Form::Folder, Fate::Stays),
            ("full", Form::Link, Fate::InTheWay),
            ("empty", Form::File, Fate::InTheWay),
            ("file/x", Form::File, Fate::InTheWay),
            ("empty/x", Form::File, Fate::Extra),
            ("ful", Form::File, Fate::Extra),
        ] {
            assert_eq!(fate(&path(name), form, &sources), expected, "{name} {form:?}");
        }
    }
}
