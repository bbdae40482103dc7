//! Takes the steps of a pass that need no file data: links, folders and removals.

use nodeferry_sync::{
    Error, Header, Keep, Outcome, REPLACED_FOLDER, RelativePath, Result, Stamp, Step, Subtrees,
    Timestamp, default_mode,
};

use crate::client::Metadata;
use crate::endpoint::{BucketEndpoint, outcome};
use crate::inventory::{Stored, Visible};
use crate::layout::{self, Form};

/// Objects, each with its path.
type Found = Vec<(RelativePath, Stored)>;

impl BucketEndpoint {
    pub(crate) fn take_steps(&self, steps: &[Step]) -> Result<Vec<Outcome>> {
        let removed: Subtrees = steps.iter().filter_map(removed_path).cloned().collect();
        let _claim = self.claim(steps.iter().filter_map(removed_path))?;
        if !removed.is_empty() {
            // The copies took time, and an object may have changed since it was listed.
            self.refresh(&removed)?;
        }
        let mut outcomes = Vec::with_capacity(steps.len());
        for run in steps.chunk_by(|a, b| removed_path(a).is_some() && removed_path(b).is_some()) {
            let mut doomed = Vec::new();
            for step in run {
                outcomes.push(outcome(self.take_step(step, &mut doomed))?);
            }
            self.delete_keys(&doomed)?;
        }
        Ok(outcomes)
    }

    /// A removal only adds its keys to `doomed`, so that one request deletes many.
    fn take_step(&self, step: &Step, doomed: &mut Vec<String>) -> Result<Outcome> {
        let done = |()| Outcome::Done(Stamp::NONE);
        match step {
            Step::MakeFolder { path, .. } => self.make_way_for_folder(path).map(done),
            Step::SealFolder {
                path,
                mode,
                modified,
                is_empty,
            } => self.seal(path, *mode, *modified, *is_empty).map(done),
            Step::Symlink {
                path,
                target,
                modified,
            } => self.link(self.resolve(path), target, *modified),
            Step::Remove { path, stamp } => Ok(self.remove(path, Some(*stamp), doomed)),
            Step::RemoveFolder(path) => Ok(self.remove(path, None, doomed)),
            Step::Preserve { path, folder } => self
                .keep_all(&self.find(path, |_, _| true), &folder.to_string())
                .map(done),
            Step::KeepReplaced(path) => self.keep_replaced(&self.find(path, |_, _| true)).map(done),
            Step::Stage { .. } | Step::Publish(_) | Step::Discard(_) | Step::HardLink { .. } => {
                Err(Error::protocol("a bucket has no renames and no hard links"))
            }
        }
    }

    /// Removes a file or link that still has `stamp`, or with None a folder that is empty.
    fn remove(
        &self,
        path: &RelativePath,
        stamp: Option<Stamp>,
        doomed: &mut Vec<String>,
    ) -> Outcome {
        let mut objects = self.inventory.objects();
        let visible = match (objects.visible(path), stamp) {
            (Visible::Nothing, _) => return Outcome::Unchanged(Stamp::NONE),
            (Visible::FileOrLink(stored), Some(stamp)) if stored.status().copy_stamp() == stamp => {
                stored.key.clone()
            }
            (Visible::Folder(Some(stored)), None)
                if objects.subtree(path).all(|(inner, _)| inner == path) =>
            {
                stored.key.clone()
            }
            _ => return Outcome::Raced,
        };
        // What it hid would come to light.
        let goes = |(_, stored): &(_, &Stored)| self.manner.mirrors || stored.key == visible;
        let gone: Vec<_> = objects
            .subtree(path)
            .filter(goes)
            .map(|(path, stored)| (path.clone(), stored.key.clone()))
            .collect();
        for (path, key) in gone {
            objects.remove(&path, &key);
            doomed.push(key);
        }
        Outcome::Done(Stamp::NONE)
    }

    fn link(&self, path: &RelativePath, target: &[u8], modified: Timestamp) -> Result<Outcome> {
        let _claim = self.claim([path].into_iter())?;
        if !self.manner.links_only_hide {
            self.clear(path, |_, stored| stored.form != Form::Link)?;
        }
        let done = self.put_stand_in(path, Form::Link, target, &Metadata::new(0o777, modified))?;
        self.remove_other_stand_ins(path, Form::Link).map(|()| done)
    }

    /// Gives a folder an object only if it needs one: to exist at all, or to stay closed to others.
    fn seal(
        &self,
        path: &RelativePath,
        mode: u32,
        modified: Timestamp,
        is_empty: Option<bool>,
    ) -> Result<()> {
        let is_closed = mode & 0o755 != 0o755 && mode != default_mode(true);
        if is_closed || is_empty == Some(true) {
            self.put_stand_in(path, Form::Folder, &[], &Metadata::new(mode, modified))
                .map(drop)
        } else if is_empty == Some(false) {
            self.delete(
                self.object(path, Form::Folder)
                    .map(|stored| (path.clone(), stored))
                    .into_iter()
                    .collect(),
            )
        } else {
            Ok(())
        }
    }

    fn put_stand_in(
        &self,
        path: &RelativePath,
        form: Form,
        content: &[u8],
        metadata: &Metadata,
    ) -> Result<Outcome> {
        let key = self.prepare_key(&self.inventory.prefix, path, form)?;
        let version = self.put(&key, content.to_vec().into(), metadata)?;
        Ok(self.note_written(path, key, form, content.len() as u64, version))
    }

    fn make_way_for_folder(&self, path: &RelativePath) -> Result<()> {
        let is_taken = matches!(
            self.inventory.objects().visible(path),
            Visible::FileOrLink(_)
        );
        if is_taken {
            self.clear(path, |_, _| true)
        } else {
            Ok(())
        }
    }

    /// Keeps the object that a file is about to replace, if `keep` says so, and removes a folder of its name.
    pub(crate) fn make_way_for_file(
        &self,
        path: &RelativePath,
        keep: Keep,
        new: &Header,
    ) -> Result<()> {
        if let Some(old) = self
            .object(path, Form::File)
            .filter(|_| self.manner.keeps_replaced)
        {
            let is_visible = matches!(self.inventory.objects().visible(path), Visible::FileOrLink(it) if it.key == old.key);
            if !is_visible || keep.applies(old.object.size, new) {
                self.keep_replaced(&[(path.clone(), old)])?;
            }
        }
        self.clear(path, |inner, _| inner != path)
    }

    /// Removes the link or folder that the path was before it got an object of `form`.
    pub(crate) fn remove_other_stand_ins(&self, path: &RelativePath, form: Form) -> Result<()> {
        self.delete(self.find(path, |inner, stored| {
            inner == path && ![form, Form::File].contains(&stored.form)
        }))
    }

    /// Removes the chosen objects at and in `path`. The pass has judged only what is visible, so those
    /// that a link hides are kept first.
    fn clear(
        &self,
        path: &RelativePath,
        is_chosen: impl Fn(&RelativePath, &Stored) -> bool,
    ) -> Result<()> {
        let found = self.find(path, is_chosen);
        let is_link = matches!(self.inventory.objects().visible(path), Visible::FileOrLink(it) if it.form == Form::Link);
        if is_link && !self.manner.mirrors {
            let hidden: Found = found
                .iter()
                .filter(|(inner, stored)| inner != path || stored.form == Form::File)
                .cloned()
                .collect();
            self.keep_replaced(&hidden)?;
        }
        self.delete(found)
    }

    fn keep_replaced(&self, objects: &[(RelativePath, Stored)]) -> Result<()> {
        self.keep_all(objects, REPLACED_FOLDER)?;
        self.inventory
            .note_replaced(self.session, objects.iter().map(|(path, _)| path.clone()));
        Ok(())
    }

    fn find(
        &self,
        path: &RelativePath,
        is_chosen: impl Fn(&RelativePath, &Stored) -> bool,
    ) -> Found {
        let objects = self.inventory.objects();
        let chosen = objects
            .subtree(self.resolve(path))
            .filter(|(inner, stored)| is_chosen(inner, stored));
        chosen
            .map(|(inner, stored)| (inner.clone(), stored.clone()))
            .collect()
    }

    fn delete(&self, found: Found) -> Result<()> {
        self.delete_keys(
            &found
                .iter()
                .map(|(_, stored)| stored.key.clone())
                .collect::<Vec<_>>(),
        )?;
        let mut objects = self.inventory.objects();
        found
            .iter()
            .for_each(|(path, stored)| objects.remove(path, &stored.key));
        Ok(())
    }

    /// Also deletes what spells out their names, unless another object of the path still needs that.
    fn delete_keys(&self, keys: &[String]) -> Result<()> {
        if keys.is_empty() {
            return Ok(());
        }
        self.commit(async |client| {
            client.delete(keys).await?;
            for spelling in keys.iter().filter_map(|key| layout::spelling_key(key)) {
                let mut is_needed = false;
                for key in layout::keys_spelled_by(&spelling) {
                    is_needed |= client.head(&key).await?.is_some();
                }
                if !is_needed {
                    client.delete(&[spelling]).await?;
                }
            }
            Ok(())
        })
    }
}

fn removed_path(step: &Step) -> Option<&RelativePath> {
    match step {
        Step::Remove { path, .. } | Step::RemoveFolder(path) => Some(path),
        _ => None,
    }
}
