//! Carries out a plan from the bucket to the driver.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use nodeferry_sync::{Destination, Finish, Manner, Outcome, RelativePath, Space, Step};

use super::error::{Error, Result};
use super::parts::{Buffer, PART, PARTS_IN_MEMORY};
use super::plan::{Batch, Plan};
use super::record::Delivery;
use super::round::{ATTEMPTS, Round, unsettled};
use super::store::Object;

/// Objects have no mode, so a new file gets what the umask leaves. Asking the kernel for the umask
/// would change it for a moment under every other thread.
static NEW_FILE_MODE: LazyLock<u32> = LazyLock::new(|| {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let umask =
        status.lines().find_map(|line| u32::from_str_radix(line.strip_prefix("Umask:")?.trim(), 8).ok());
    0o666 & !umask.unwrap_or(0o022)
});

impl Round<'_> {
    pub(super) fn download(&self, plan: &Plan) -> Result<()> {
        let destination = self.destination()?;
        for group in plan.batches.iter().filter(|batch| batch.is_group) {
            apply(&destination, &Step::Stage { path: group.path.clone(), group: true })?;
        }
        self.delete_files(&destination, &plan.obstacles)?;
        let files = plan.batches.iter().flat_map(Batch::paths);
        let named = plan.batches.iter().filter(|batch| batch.is_group).map(|group| group.path.clone());
        for path in files.flat_map(RelativePath::ancestors).chain(named).collect::<BTreeSet<_>>() {
            self.tolerate(&path, apply(&destination, &Step::MakeFolder { path: path.clone(), mode: 0o777 }))?;
        }
        let fetch = |batch: &Batch, path: &RelativePath| self.fetch(&destination, path, batch.is_group);
        self.fly(plan, fetch, |group| {
            let whole = group
                .markers
                .iter()
                .try_fold(true, |whole, marker| Ok::<_, Error>(whole && fetch(group, marker)?))?;
            Ok(whole && apply(&destination, &Step::Publish(group.path.clone()))?)
        })?;
        self.delete_files(&destination, &plan.leftovers)?;
        Ok(destination.finish(&Finish::default())?)
    }

    pub(super) fn destination(&self) -> Result<Arc<Destination>> {
        let manner =
            Manner { single: self.survey.is_single(), durable: self.pass.options.fsync, ..Manner::default() };
        Ok(Destination::open(self.pass.driver, manner)?)
    }

    /// False if the object has vanished. A group takes only the versions that were listed together.
    fn fetch(&self, destination: &Arc<Destination>, path: &RelativePath, in_group: bool) -> Result<bool> {
        let key = self.survey.key(path)?;
        let _claim = self.pass.bucket.shared.claims.take(&key, self.workers)?;
        let mut latest = self.survey.objects.get(path).cloned();
        for _ in 0..if in_group { 1 } else { ATTEMPTS } {
            let Some(object) = latest else {
                self.warn(format!("{path} vanished before it was copied"));
                return Ok(false);
            };
            if let Some(delivery) = self.write(destination, path, &key, &object)? {
                self.count(delivery.size);
                self.record.set(path, Some(delivery))?;
                return Ok(true);
            }
            latest = self.workers.wait(self.store.head(&key))?;
        }
        Err(unsettled(path))
    }

    /// None if the object is no longer at that version.
    fn write(
        &self,
        destination: &Arc<Destination>,
        path: &RelativePath,
        key: &str,
        object: &Object,
    ) -> Result<Option<Delivery>> {
        let mode = self.file(path).map_or(*NEW_FILE_MODE, |old| old.status.mode);
        let mut room = self.pass.options.space.as_ref().map(Space::room);
        let old_size = self.file(path).map_or(0, |old| old.size() + Space::ENTRY);
        let growth = object.size.saturating_add(Space::ENTRY).saturating_sub(old_size);
        room.iter_mut().try_for_each(|room| room.add(growth))?;
        let mut hasher = blake3::Hasher::new();
        let mut received = Ok(true);
        let written = destination.writer().put(path, mode, object.modified.into(), |file: &mut File| {
            let mut parts = self.parts(key, object);
            loop {
                match self.workers.wait(parts.try_next()) {
                    Ok(Some(Some(part))) => {
                        hasher.update(&part);
                        file.write_all(&part)?;
                    }
                    Ok(None) => return Ok(()),
                    stopped => {
                        received = stopped.map(|_| false);
                        return Err(io::ErrorKind::Interrupted.into());
                    }
                }
            }
        });
        if !received? {
            return Ok(None);
        }
        let (version, hash) = (object.version.clone(), *hasher.finalize().as_bytes());
        Ok(Some(Delivery { version, size: object.size, hash, stamp: Some(written?), pruned: None }))
    }

    /// The object's content in order. A part is None if the object has changed.
    fn parts<'s>(&'s self, key: &'s str, object: &'s Object) -> BoxStream<'s, Result<Option<Buffer>>> {
        let starts = (0..object.size).step_by(PART as usize);
        let parts = stream::iter(starts)
            .map(move |start| self.part(key, object, start..object.size.min(start + PART)));
        parts.buffered(PARTS_IN_MEMORY.min(self.connections())).boxed()
    }

    async fn part(&self, key: &str, object: &Object, range: Range<u64>) -> Result<Option<Buffer>> {
        let length = range.end - range.start;
        let mut buffer = self.buffers.lend(length).await;
        let Some(mut body) = self.store.get(key, object, range).await? else { return Ok(None) };
        while let Some(bytes) = body.try_next().await? {
            if (buffer.len() + bytes.len()) as u64 > length {
                return Ok(None);
            }
            buffer.extend_from_slice(&bytes);
            self.pace(&bytes).await;
        }
        self.pass.progress.done_bytes.add(length);
        Ok((buffer.len() as u64 == length).then_some(buffer))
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
