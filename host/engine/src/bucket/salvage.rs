//! Unfinished folders, which a flush copies to `.nodeferry/incomplete/` at the destination.

use nodeferry_sync::{INCOMPLETE_FOLDER, Location, Options, PRIVATE_FOLDER, RelativePath, Scope};

use super::error::Result;
use super::plan::Plan;
use super::round::Round;
use super::{Direction, Pass};

impl Round<'_> {
    pub(super) fn salvage(&self, plan: &Plan) -> Result<()> {
        let is_flush = self.pass.scope.salvage;
        if self.survey.is_single() || !(is_flush || plan.batches.iter().any(|batch| batch.is_group)) {
            return Ok(());
        }
        let folder = format!("{PRIVATE_FOLDER}/{INCOMPLETE_FOLDER}");
        let (bucket, driver) = (self.pass.bucket.join(&folder)?, self.pass.driver.join(&folder));
        let options = Options { delete: false, ..self.pass.options.clone() };
        let aside = Pass {
            bucket: &bucket,
            driver: &driver,
            options: &options,
            scope: &Scope::default(),
            ..*self.pass
        };
        if is_flush && !plan.held.is_empty() {
            self.copy_held(plan, aside)?;
        }
        if self.pass.direction == Direction::Upload {
            // What an earlier hop has salvaged.
            if is_flush && Location::driver(&driver).is_folder() {
                self.run_beside(aside)?;
            }
            self.discard_superseded(aside)?;
        }
        Ok(())
    }

    fn copy_held(&self, plan: &Plan, aside: Pass) -> Result<()> {
        let scope = &only(plan.held.keys().cloned().collect());
        self.run_beside(match self.pass.direction {
            Direction::Upload => Pass { driver: self.pass.driver, scope, ..aside },
            Direction::Download => Pass { bucket: self.pass.bucket, scope, ..aside },
        })
    }

    /// A folder that has since arrived whole needs no unfinished copy.
    fn discard_superseded(&self, aside: Pass) -> Result<()> {
        let whole = self.summary.lock().groups.clone();
        if whole.is_empty() || !self.workers.wait(self.store.has_any(&aside.bucket.url.prefix()))? {
            return Ok(());
        }
        Pass { scope: &only(whole), ..aside }.in_round(|round| {
            let stale = round.survey.objects.keys().filter(|path| round.file(path).is_none());
            round.delete_objects(&stale.cloned().collect::<Vec<_>>())
        })
    }

    fn run_beside(&self, pass: Pass) -> Result<()> {
        pass.run().map(|summary| self.summary.lock().absorb(summary))
    }
}

fn only(paths: Vec<RelativePath>) -> Scope {
    Scope { paths: Some(paths), ..Scope::default() }
}
