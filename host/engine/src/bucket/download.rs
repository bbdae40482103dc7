//! Carries out a plan from the bucket to the driver.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use nodeferry_sync::{
    Destination, Finish, Manner, Outcome, Purpose, REPLACED_FOLDER, RelativePath, Space, Step, Timestamp,
};
use parking_lot::Mutex;

use super::delivery::{Author, Delivery, End};
use super::error::{Error, Result};
use super::layout::Form;
use super::parts::{Buffer, PART, PARTS_IN_MEMORY};
use super::plan::{Batch, Plan};
use super::reading::Content;
use super::round::{ATTEMPTS, Round, incomplete, unsettled};
use super::store::{Answer, Metadata};
use super::survey::{LONGEST_PATH, Stored};

/// What the umask leaves of a new file's or folder's mode. Asking the kernel for the umask would change
/// it for a moment under every other thread.
pub(super) fn default_mode(form: Form) -> u32 {
    static UMASK: LazyLock<u32> = LazyLock::new(|| {
        let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
        let umask =
            status.lines().find_map(|line| u32::from_str_radix(line.strip_prefix("Umask:")?.trim(), 8).ok());
        umask.unwrap_or(0o022)
    });
    match form {
        Form::File => 0o666 & !*UMASK,
        Form::Folder => 0o777 & !*UMASK,
        Form::Link => 0o777,
    }
}

/// An object's content in order. A part is None if the object has changed.
type Parts<'s> = BoxStream<'s, Result<Option<(Buffer, Metadata)>>>;

/// The driver's end of a download.
struct Target {
    destination: Arc<Destination>,
    /// The modes and times to give folders, once all that is in them is written.
    folders: Mutex<BTreeMap<RelativePath, (u32, Timestamp)>>,
}

impl Round<'_> {
    pub(super) fn download(&self, plan: &Plan) -> Result<()> {
        let target = Target { destination: self.destination()?, folders: Mutex::default() };
        let destination = &target.destination;
        let groups = plan.batches.iter().filter(|batch| batch.is_group).map(|group| group.path.clone());
        let paths: BTreeSet<_> = plan.batches.iter().flat_map(Batch::paths).collect();
        let mut folders: BTreeSet<_> = paths.iter().flat_map(|path| path.ancestors()).collect();
        folders.extend(groups.clone());
        folders.extend(
            paths
                .iter()
                .filter(|path| self.survey.objects[**path].form == Form::Folder)
                .map(|&path| path.clone()),
        );

        for path in groups {
            apply(destination, &Step::Stage { path, group: true })?;
        }
        if self.pass.removes_only_its_own() {
            self.keep_obstacles(destination, &paths, &folders)?;
        } else {
            self.delete_files(destination, &plan.obstacles)?;
        }
        for path in &folders {
            self.tolerate(path, apply(destination, &Step::MakeFolder { path: path.clone(), mode: 0o777 }))?;
        }
        let fetch = |batch: &Batch, path: &RelativePath| self.fetch(&target, path, batch.is_group);
        self.fly(plan, fetch, |group| {
            let whole = group
                .markers
                .iter()
                .try_fold(true, |whole, marker| Ok::<_, Error>(whole && fetch(group, marker)?))?;
            Ok(whole && apply(destination, &Step::Publish(group.path.clone()))?)
        })?;
        destination.take_replaced().iter().for_each(|path| self.warn_replaced(path));
        self.download_kept(destination)?;
        self.check_downloaded_links()?;
        for (path, &(mode, modified)) in target.folders.lock().iter().rev() {
            self.tolerate(
                path,
                apply(destination, &Step::SealFolder { path: path.clone(), mode, modified }),
            )?;
        }
        Ok(destination.finish(&Finish::default())?)
    }

    pub(super) fn destination(&self) -> Result<Arc<Destination>> {
        let manner = Manner {
            single: self.survey.is_single(),
            durable: self.pass.options.fsync,
            keeps_replaced: self.pass.options.purpose == Purpose::Results,
            ..Manner::default()
        };
        Ok(Destination::open(self.pass.driver, manner)?)
    }

    /// Keeps in `replaced/` whatever is about to give way to something of another kind.
    fn keep_obstacles(
        &self,
        destination: &Arc<Destination>,
        paths: &BTreeSet<&RelativePath>,
        folders: &BTreeSet<RelativePath>,
    ) -> Result<()> {
        for entry in self.survey.driver.entries() {
            let new_form = match &entry.path {
                path if folders.contains(path) => Form::Folder,
                path if paths.contains(path) => self.survey.objects[path].form,
                _ => continue,
            };
            if new_form != Form::of(entry) {
                let folder = RelativePath::new(REPLACED_FOLDER)?;
                apply(destination, &Step::Preserve { path: entry.path.clone(), folder })?;
                self.warn_replaced(&entry.path);
            }
        }
        Ok(())
    }

    /// False if the object has vanished. A group takes only the versions that were listed together.
    fn fetch(&self, target: &Target, path: &RelativePath, in_group: bool) -> Result<bool> {
        let listed = &self.survey.objects[path];
        let _claim = self.pass.bucket.shared.claims.take(&listed.key, self.workers)?;
        let mut stored = listed.clone();
        for _ in 0..if in_group { 1 } else { ATTEMPTS } {
            if let Some(content) = self.write(target, path, &stored)? {
                let written_at = Some(stored.object.written_at());
                let delivery =
                    self.delivery(content, stored.form, stored.object.version, Author::Us(End::Driver));
                self.count(&delivery);
                self.record.set(path, Some(Delivery { written_at, ..delivery }))?;
                return Ok(true);
            }
            match self.workers.wait(self.store.head(&stored.key))? {
                Some(found) => stored.object = found.object,
                None if in_group => break,
                None => {
                    self.note_vanished(path);
                    return Ok(false);
                }
            }
        }
        Err(unsettled(path))
    }

    /// None if the object is no longer at that version.
    fn write(&self, target: &Target, path: &RelativePath, stored: &Stored) -> Result<Option<Content>> {
        let size = stored.object.size;
        if stored.form != Form::File && size > LONGEST_PATH as u64 {
            return Err(incomplete(format!(
                "the object of {path} is too large for a link or folder; delete it"
            )));
        }
        let mut room = self.pass.options.space.as_ref().map(Space::room);
        let old_size = self.file(path).map_or(0, |old| old.size() + Space::ENTRY);
        let growth = size.saturating_add(Space::ENTRY).saturating_sub(old_size);
        room.iter_mut().try_for_each(|room| room.add(growth))?;

        let mut parts = self.parts(stored);
        let Some(Some((first, metadata))) = self.workers.wait(parts.try_next())? else { return Ok(None) };
        let old = self.survey.driver.get(path).filter(|old| Form::of(old) == stored.form);
        let mode = metadata.mode.or(old.map(|old| old.status.mode)).unwrap_or(default_mode(stored.form));
        let modified = metadata.modified.unwrap_or(stored.object.modified.into());
        let mut hasher = blake3::Hasher::new();
        hasher.update(&first);

        let stamp = match stored.form {
            Form::Folder => {
                target.folders.lock().insert(path.clone(), (mode, modified));
                None
            }
            Form::Link => {
                let step = Step::Symlink { path: path.clone(), target: first[..].into(), modified };
                apply(&target.destination, &step)?;
                None
            }
            Form::File => {
                let mut received = Ok(true);
                let written = target.destination.writer().put(path, mode, modified, |file: &mut File| {
                    file.write_all(&first)?;
                    drop(first);
                    self.write_rest(file, parts, &mut hasher, &mut received)
                });
                if !received? {
                    return Ok(None);
                }
                Some(written?)
            }
        };
        Ok(Some(Content { size, hash: *hasher.finalize().as_bytes(), mode, stamp }))
    }

    /// If the bucket fails, or the object has changed, this fails too, and `received` says which.
    fn write_rest(
        &self,
        file: &mut File,
        mut parts: Parts,
        hasher: &mut blake3::Hasher,
        received: &mut Result<bool>,
    ) -> io::Result<()> {
        loop {
            match self.workers.wait(parts.try_next()) {
                Ok(Some(Some((part, _)))) => {
                    hasher.update(&part);
                    file.write_all(&part)?;
                }
                Ok(None) => return Ok(()),
                stopped => {
                    *received = stopped.map(|_| false);
                    return Err(io::ErrorKind::Interrupted.into());
                }
            }
        }
    }

    /// An empty object has one part, for the sake of its metadata.
    fn parts<'s>(&'s self, stored: &'s Stored) -> Parts<'s> {
        let size = stored.object.size;
        let parts = stream::iter((0..size.max(1)).step_by(PART as usize)).map(move |start| async move {
            let part = self.part(stored, start..size.min(start + PART)).await?;
            if let Some((buffer, _)) = part.as_ref().filter(|_| stored.form == Form::File) {
                self.pass.progress.done_bytes.add(buffer.len() as u64);
            }
            Ok(part)
        });
        parts.buffered(PARTS_IN_MEMORY.min(self.connections())).boxed()
    }

    /// None if the object has changed.
    pub(super) async fn part(
        &self,
        stored: &Stored,
        range: Range<u64>,
    ) -> Result<Option<(Buffer, Metadata)>> {
        let length = range.end - range.start;
        let mut buffer = self.buffers.lend(length).await;
        let Some(Answer { mut body, metadata, .. }) =
            self.store.get(&stored.key, &stored.object, range).await?
        else {
            return Ok(None);
        };
        while let Some(bytes) = body.try_next().await? {
            if (buffer.len() + bytes.len()) as u64 > length {
                return Ok(None);
            }
            buffer.extend_from_slice(&bytes);
            self.pace(&bytes).await;
        }
        Ok((buffer.len() as u64 == length).then_some((buffer, metadata)))
    }

    async fn pace(&self, bytes: &Bytes) {
        if let Some(throttle) = &self.pass.options.throttle {
            tokio::time::sleep(throttle.reserve(bytes.len() as u64)).await;
        }
    }
}

/// Returns whether the step was taken: it is not if its path has changed meanwhile.
pub(super) fn apply(destination: &Arc<Destination>, step: &Step) -> Result<bool> {
    match destination.writer().apply(step) {
        Outcome::Failed(error) => Err(error.into()),
        outcome => Ok(matches!(outcome, Outcome::Done(_))),
    }
}
