//! Sees to it that a version is in `.nodeferry/replaced/` before its object gives way.

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use nodeferry_sync::{
    KeptVersion, PRIVATE_FOLDER, Purpose, REPLACED_FOLDER, RelativePath, is_log, kept_version_name,
};

use super::Direction;
use super::error::{Error, Result};
use super::layout::{self, Form};
use super::parts::{PARTS_IN_MEMORY, cut};
use super::reading::Reading;
use super::round::{Round, incomplete, unsettled};
use super::store::Metadata;
use super::survey::Stored;

/// The largest object that S3 copies in one request.
const LARGEST_COPY: u64 = 5 << 30;

impl Round<'_> {
    /// Whether `path` is in the middle of a save that must not replace its longer object yet.
    pub(super) fn is_being_rewritten(&self, path: &RelativePath) -> bool {
        if self.pass.direction == Direction::Download || self.pass.options.purpose != Purpose::Results {
            return false;
        }
        let (Some(file), Some(stored)) = (self.file(path), self.survey.objects.get(path)) else {
            return false;
        };
        stored.form == Form::File
            && file.size() < stored.object.size
            && matches!(self.open(file), Ok(Some(reading)) if must_wait(path, &reading))
    }

    /// Call before `reading` is written to `key`. False if it must not be, yet.
    pub(super) fn make_way(&self, path: &RelativePath, key: &str, reading: &Reading) -> Result<bool> {
        // Another pass may have written the object since it was listed.
        let listed =
            self.survey.objects_at(path).find(|stored| stored.key == key).map(|stored| stored.object.size);
        let Some(old_size) = listed.max(self.record.get(path).map(|delivery| delivery.size)) else {
            return Ok(true);
        };
        if reading.is_another_file() {
            // An earlier hop may have kept the old version after this pass looked for such.
            self.upload_kept(&path.ancestors().collect::<Vec<_>>())?;
        }
        if !*self.replaced_arrived.lock() {
            return Err(incomplete(format!(
                "{path} does not replace its object until all of {PRIVATE_FOLDER}/{REPLACED_FOLDER}/ is in the bucket"
            )));
        }
        let new_size = reading.source.status.size;
        let is_shorter = new_size < old_size;
        match self.pass.options.purpose {
            Purpose::Copy => {}
            Purpose::Results if is_shorter && must_wait(path, reading) => return Ok(false),
            // It is an earlier run's, or someone else's, and the driver has kept nothing of it.
            _ if !self.is_from_this_folder(path) => self.keep_if_longer(path, key, None)?,
            Purpose::Results if is_shorter => self.keep_if_longer(path, key, Some(new_size))?,
            Purpose::Job if is_shorter && !self.driver_keeps_versions_of(path) => {
                self.keep_if_longer(path, key, Some(new_size))?
            }
            Purpose::Results | Purpose::Job => {}
        }
        Ok(true)
    }

    /// Keeps a result that is about to be removed, because it is in another path's way.
    pub(super) fn keep_obstacle(&self, path: &RelativePath) -> Result<()> {
        let purpose = self.pass.options.purpose;
        let is_kept =
            purpose == Purpose::Job && self.is_from_this_folder(path) && *self.replaced_arrived.lock();
        if purpose == Purpose::Copy || is_kept {
            return Ok(());
        }
        let mut files = self.survey.objects_at(path).filter(|stored| stored.form == Form::File);
        files.try_for_each(|stored| self.keep_if_longer(path, &stored.key, None))
    }

    pub(super) fn warn_replaced(&self, path: &RelativePath) {
        self.warn(format!(
            "the earlier version of \"{path}\" is kept in {PRIVATE_FOLDER}/{REPLACED_FOLDER}/"
        ));
    }

    /// With no `new_size`, keeps the object whatever its size.
    fn keep_if_longer(&self, path: &RelativePath, key: &str, new_size: Option<u64>) -> Result<()> {
        let found = self.workers.wait(self.store.head(key))?;
        let Some(old) = found.filter(|old| Some(old.object.size) > new_size) else { return Ok(()) };
        let url = &self.pass.bucket.url;
        let (prefix, kept) = match url.file_name().filter(|_| self.survey.is_single()) {
            Some(name) => (url.parent().prefix(), RelativePath::new(name)?),
            None => (url.prefix(), path.clone()),
        };
        let prefix = format!("{prefix}{PRIVATE_FOLDER}/{REPLACED_FOLDER}/");
        let address = |name: &[u8]| {
            let path = kept.parent().map_or_else(|| RelativePath::new(name), |parent| parent.join(name))?;
            layout::address(&prefix, &path, Form::File)
        };

        let mut is_kept_already = false;
        let name = kept_version_name(kept.name(), |name| {
            let taken = self.workers.wait(self.store.head(&address(name)?.key))?.map(|taken| taken.object);
            is_kept_already |= taken.as_ref().is_some_and(|taken| taken.version == old.object.version);
            Ok::<_, Error>(taken.map(|taken| KeptVersion { size: taken.size, kept_at: taken.modified }))
        })?;
        if !is_kept_already {
            let address = address(&name)?;
            self.send_spelling(&address)?;
            let from = Stored { key: key.to_owned(), form: Form::File, object: old.object };
            self.copy_object(path, &from, &old.metadata, &address.key)?;
        }
        self.warn_replaced(path);
        Ok(())
    }

    /// On the server, or by way of the driver's memory if it is too large for that.
    fn copy_object(&self, path: &RelativePath, from: &Stored, metadata: &Metadata, to: &str) -> Result<()> {
        if from.object.size <= LARGEST_COPY {
            return self.workers.wait(self.store.copy(&from.key, to));
        }
        let copied = self.in_parts(to, metadata, |id| {
            let parts = stream::iter(cut(from.object.size).enumerate()).map(|(index, range)| async move {
                let (buffer, _) = self.part(from, range).await?.ok_or_else(|| unsettled(path))?;
                let throttle = self.pass.options.throttle.clone();
                self.store.put_part(to, id, index, Bytes::from_owner(buffer).into(), throttle).await
            });
            let parts =
                self.workers.wait(parts.buffered(PARTS_IN_MEMORY.min(self.connections())).try_collect())?;
            self.workers.see_through(self.store.complete(to, id, parts)).map(Some)
        });
        copied.map(drop)
    }
}

/// For a file that is shorter than its object.
fn must_wait(path: &RelativePath, reading: &Reading) -> bool {
    !is_log(path) && reading.source.is_open_for_writing()
}
