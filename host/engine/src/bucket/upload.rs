//! Carries out a plan from the driver to the bucket.

use nodeferry_sync::{ErrorKind, Listing, Location};

use super::error::Result;
use super::plan::{Batch, Plan};
use super::round::{Round, unsettled};

impl Round<'_> {
    pub(super) fn upload(&self, plan: &Plan) -> Result<()> {
        self.abort_orphans();
        // A marker must not vouch for a folder that is being replaced.
        let markers = plan.batches.iter().flat_map(|batch| &batch.markers);
        self.remove_objects(markers.filter(|marker| self.survey.objects.contains_key(marker)))?;
        self.delete_objects(&plan.obstacles)?;
        self.fly(plan, |_, path| self.send(path), |group| self.send_markers(group))?;
        self.delete_objects(&plan.leftovers)
    }

    /// Sends them only if the files that went before are the whole of one state of the group.
    fn send_markers(&self, group: &Batch) -> Result<bool> {
        let folder = &group.path;
        let files = |listing: &Listing| -> Vec<_> {
            let files = listing.subtree(folder).iter().filter(|entry| entry.is_file());
            files.map(|file| (file.path.clone(), file.stamp())).collect()
        };
        let planned = files(&self.survey.driver);
        let driver = Location::driver(self.pass.driver);
        let now = driver.scan(Some(std::slice::from_ref(folder)), &self.pass.options.excludes)?;
        if files(&now) != planned {
            return Err(unsettled(folder));
        }
        if planned.iter().any(|(path, _)| self.survey.key(path).is_err()) || !now.survey.failures.is_empty() {
            let message = format!(
                "{folder} is not marked as finished in the bucket, since a part of it is missing; rename or exclude that part"
            );
            return Err(nodeferry_sync::Error::new(ErrorKind::Incomplete, message).into());
        }
        group.markers.iter().try_fold(true, |whole, marker| Ok(whole && self.send(marker)?))
    }
}
