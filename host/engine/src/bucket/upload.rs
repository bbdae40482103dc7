//! Carries out a plan from the driver to the bucket.

use nodeferry_sync::{Links, Listing, Purpose, RelativePath};

use super::delivery::{Author, End};
use super::error::{Error, Result};
use super::layout::Form;
use super::plan::{Batch, Plan};
use super::round::{Round, incomplete, unsettled};

impl Round<'_> {
    pub(super) fn upload(&self, plan: &Plan) -> Result<()> {
        self.abort_orphans();
        if self.pass.options.links == Links::Check && self.survey.selected.is_none() {
            for failure in self.pass.location().check_links(&self.survey.driver)? {
                self.fail(failure);
            }
        }
        self.upload_kept(&self.survey.driver.survey.private_folders)?;
        // A marker must not vouch for a folder that is being replaced.
        let markers = plan.batches.iter().flat_map(|batch| &batch.markers);
        let markers = markers.filter_map(|marker| self.survey.objects.get(marker));
        let keys: Vec<_> = markers.map(|marker| marker.key.clone()).collect();
        self.workers.wait(self.store.delete(&keys))?;

        for path in &plan.obstacles {
            self.keep_obstacle(path)?;
        }
        self.delete_objects(&plan.obstacles)?;
        self.fly(plan, |_, path| self.send(path), |group| self.send_markers(group))?;
        self.remove_needless_folders()
    }

    /// Sends them only if the files that went before are the whole of one state of the group.
    fn send_markers(&self, group: &Batch) -> Result<bool> {
        let folder = &group.path;
        let contents = |listing: &Listing| -> Vec<_> {
            let contents = listing.subtree(folder).iter().filter(|entry| !entry.is_folder());
            contents.map(|entry| (entry.path.clone(), entry.stamp())).collect()
        };
        let now =
            self.pass.location().scan(Some(std::slice::from_ref(folder)), &self.pass.options.excludes)?;
        if contents(&now) != contents(&self.survey.driver) {
            // A job's next pass takes it up, as when another node's shard has just come.
            let is_last_chance = self.pass.options.purpose == Purpose::Copy || self.pass.options.fsync;
            if is_last_chance {
                return Err(unsettled(folder));
            }
            self.summary.lock().held.push(folder.clone());
            return Ok(false);
        }
        if !now.survey.failures.is_empty() {
            return Err(incomplete(format!(
                "{folder} is not marked as finished in the bucket, since a part of it cannot be read; mend or exclude that part"
            )));
        }
        group.markers.iter().try_fold(true, |whole, marker| Ok(whole && self.send(marker)?))
    }

    /// Removes the objects of folders that are no longer empty. They do no harm, so an upload that has no
    /// right to delete leaves them.
    fn remove_needless_folders(&self) -> Result<()> {
        let has_object = |path: &RelativePath| match self.record.get(path) {
            Some(delivery) if delivery.author == Author::Us(End::Bucket) => delivery.form == Form::Folder,
            _ if self.pass.removes_only_its_own() => false,
            _ => self.survey.objects.get(path).is_some_and(|stored| stored.form == Form::Folder),
        };
        let folders = self.survey.driver.entries().iter().filter(|entry| entry.is_folder());
        let needless: Vec<_> =
            folders.filter(|folder| has_object(&folder.path) && !self.needs_object(folder)).collect();
        if needless.is_empty() || !self.all_arrived() {
            return Ok(());
        }
        let keys = needless.iter().map(|folder| Ok(self.survey.address(&folder.path, Form::Folder)?.key));
        match self.remove_keys(keys.collect::<Result<_>>()?) {
            Err(Error::Denied { .. } | Error::Request { .. }) => return Ok(()),
            removed => removed?,
        }
        needless.iter().try_for_each(|folder| self.record.set(&folder.path, None))
    }
}
