//! Unfinished folders, which a flush copies to `.nodeferry/incomplete/` at the destination.

use nodeferry_sync::{INCOMPLETE_FOLDER, Options, PRIVATE_FOLDER, RelativePath, Scope};

use super::error::Result;
use super::hop::Hop;
use super::plan::Plan;
use super::{Direction, Pass};

impl Hop<'_> {
    pub(super) fn salvage(&self, plan: &Plan) -> Result<()> {
        let is_flush = self.pass.scope.salvage;
        if self.survey.is_single() || !(is_flush || plan.batches.iter().any(|batch| batch.is_group)) {
            return Ok(());
        }
        let folder = format!("{PRIVATE_FOLDER}/{INCOMPLETE_FOLDER}");
        let (bucket, driver) = (self.pass.bucket.join(&folder)?, self.pass.driver.join(&folder));
        let options = Options { delete: false, ..self.pass.options.clone() };
        let only = |paths: Vec<RelativePath>| Scope { paths: Some(paths), ..Scope::default() };
        let (everything, held) = (Scope::default(), only(plan.held.keys().cloned().collect()));
        let aside =
            Pass { bucket: &bucket, driver: &driver, options: &options, scope: &everything, ..*self.pass };
        let run = |pass: Pass| pass.run().map(|summary| self.summary.lock().absorb(summary));

        if is_flush && !plan.held.is_empty() {
            run(match self.pass.direction {
                Direction::Upload => Pass { driver: self.pass.driver, scope: &held, ..aside },
                Direction::Download => Pass { bucket: self.pass.bucket, scope: &held, ..aside },
            })?;
        }
        if self.pass.direction == Direction::Download {
            return Ok(());
        }
        if is_flush && driver.is_dir() {
            run(aside)?;
        }

        // A folder that has since arrived whole needs no unfinished copy.
        let whole = self.summary.lock().groups.clone();
        if whole.is_empty() || !self.workers.wait(self.store.has_any(&bucket.url.prefix()))? {
            return Ok(());
        }
        Pass { scope: &only(whole), ..aside }.on_hop(|hop| {
            let stale = hop.survey.objects.keys().filter(|path| hop.file(path).is_none());
            hop.delete_objects(&stale.cloned().collect::<Vec<_>>())
        })
    }
}
