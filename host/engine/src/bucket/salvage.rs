//! What is still held, which a flush copies to `.nodeferry/incomplete/` at the destination.

use std::collections::BTreeMap;

use nodeferry_sync::{
    INCOMPLETE_FOLDER, Location, Options, PRIVATE_FOLDER, Purpose, RelativePath, Scope, Subtrees,
};

use super::error::Result;
use super::kept::KeptFolder;
use super::plan::Plan;
use super::round::Round;
use super::{Bucket, Direction, Pass};

impl Round<'_> {
    pub(super) fn salvage(&self, plan: &Plan) -> Result<()> {
        let held = self.summary.lock().held.clone();
        if self.pass.scope.salvage && !held.is_empty() {
            self.copy_held(held.clone())?;
        }
        if self.pass.direction == Direction::Upload && !self.survey.is_single() && self.all_arrived() {
            self.discard_superseded(plan, &held)?;
        }
        Ok(())
    }

    fn copy_held(&self, held: Vec<RelativePath>) -> Result<()> {
        // Not as results: an unfinished copy replaces an earlier one at once.
        let options = Options { delete: false, purpose: Purpose::Job, ..self.pass.options.clone() };
        let scope = Scope { takes_unfinished: true, ..only(held) };
        let pass = Pass { options: &options, scope: &scope, ..*self.pass };
        if self.survey.is_single() {
            let url = &self.pass.bucket.url;
            let name =
                format!("{PRIVATE_FOLDER}/{INCOMPLETE_FOLDER}/{}", url.file_name().unwrap_or_default());
            let bucket = Bucket { url: url.parent().join(&name)?, ..self.pass.bucket.clone() };
            return self.take_in(Pass { bucket: &bucket, ..pass }.run()).map(drop);
        }
        let folder = KeptFolder { parent: None, name: INCOMPLETE_FOLDER };
        let bucket = folder.in_bucket(self.pass)?;
        let driver = folder.on_driver(self.pass);
        let pass = match self.pass.direction {
            Direction::Upload => Pass { bucket: &bucket, ..pass },
            Direction::Download => Pass { driver: &driver, ..pass },
        };
        self.take_in(pass.run()).map(drop)
    }

    /// What has since arrived whole needs no unfinished copy. A group may have one in any folder above it.
    fn discard_superseded(&self, plan: &Plan, held: &[RelativePath]) -> Result<()> {
        let mut whole = BTreeMap::<Option<RelativePath>, Vec<RelativePath>>::new();
        let files = plan
            .batches
            .iter()
            .filter(|batch| self.file(&batch.path).is_some() && !held.contains(&batch.path));
        whole.entry(None).or_default().extend(files.map(|batch| batch.path.clone()));
        for group in self.summary.lock().groups.clone() {
            for parent in group.ancestors() {
                let inside = RelativePath::new(&group.as_bytes()[parent.as_bytes().len() + 1..])?;
                whole.entry(Some(parent)).or_default().push(inside);
            }
            whole.entry(None).or_default().push(group);
        }
        for (parent, paths) in whole.into_iter().filter(|(_, paths)| !paths.is_empty()) {
            self.discard(&KeptFolder { parent, name: INCOMPLETE_FOLDER }, &paths.into_iter().collect())?;
        }
        Ok(())
    }

    /// Removes the objects of `paths` in `folder` that we wrote, unless the driver still keeps them there.
    fn discard(&self, folder: &KeptFolder, paths: &Subtrees) -> Result<()> {
        let Ok(bucket) = folder.in_bucket(self.pass) else { return Ok(()) };
        let kept = folder.on_driver(self.pass);
        let options = self.options_beside();
        // They came from the driver's own unfinished copy, or from a flush of the root.
        for driver in [kept.as_path()].into_iter().chain(folder.parent.is_none().then_some(self.pass.driver))
        {
            let mut stale = bucket.record(self.store, driver)?.paths(|path, _| paths.covers(path));
            stale.retain(|path| {
                matches!(Location::driver(kept.join(path.as_path())).unfollowed().kind(), Ok(None))
            });
            if stale.is_empty() {
                continue;
            }
            stale.sort();
            let scope = only(stale.clone());
            Pass { bucket: &bucket, driver, options: &options, scope: &scope, ..*self.pass }.in_round(
                |round| {
                    let ours = stale.iter().filter(|path| matches!(round.is_ours(path), Ok(true)));
                    round.delete_objects(&ours.cloned().collect::<Vec<_>>())?;
                    stale.iter().try_for_each(|path| round.record.set(path, None))
                },
            )?;
        }
        Ok(())
    }
}

fn only(paths: Vec<RelativePath>) -> Scope {
    Scope { paths: Some(paths), ..Scope::default() }
}
