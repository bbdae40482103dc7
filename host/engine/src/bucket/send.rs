//! Sends one link, folder or file, whole or in parts.

use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use nodeferry_sync::{Entry, RelativePath};
use object_store::PutPayload;
use object_store::multipart::PartId;
use tokio::time::timeout;

use super::delivery::{Author, Delivery, End};
use super::error::Result;
use super::layout::{Address, Form};
use super::parts::{PART, PARTS_IN_MEMORY, cut};
use super::reading::{Content, Reading, inline_content};
use super::round::{ATTEMPTS, Round, unsettled};
use super::store::{Metadata, Version};
use super::survey::Stored;
use super::unfinished::Note;

const ABORT_TIMEOUT: Duration = Duration::from_secs(10);

/// What an object was given, and the version that it got.
type Sent = (Content, Version);

impl Round<'_> {
    /// False if the file has vanished, or is held back.
    pub(super) fn send(&self, path: &RelativePath) -> Result<bool> {
        let Some(entry) = self.survey.driver.get(path) else { return Ok(false) };
        let form = Form::of(entry);
        let address = self.survey.address(path, form)?;
        let key = &address.key;
        let claim = self.pass.bucket.shared.claims.take(key, self.workers)?;
        if claim.waited
            && let Some(found) = self.workers.wait(self.store.head(key))?
            && self.is_current(entry, &Stored { key: key.clone(), form, object: found.object })
        {
            self.pass.progress.done_files.add(1);
            self.pass.progress.done_bytes.add(entry.size());
            return Ok(true);
        }
        self.send_spelling(&address)?;
        let sent = match inline_content(entry) {
            Some(bytes) => Some(self.send_inline(key, entry, bytes)?),
            None => self.send_file(key, entry)?,
        };
        let Some((content, version)) = sent else { return Ok(false) };

        let mut delivery = self.delivery(content, form, version, Author::Us(End::Bucket));
        let is_large = delivery.size > PART;
        self.count(&delivery);
        self.record.change(path, |old| {
            delivery.shadows = old.filter(|_| form != Form::File).and_then(version_of_our_file);
            Some(delivery)
        })?;
        if is_large {
            self.record.save(false)?;
        }
        self.remove_other_stand_ins(path, key)?;
        Ok(true)
    }

    /// Spells out a hashed name, before the object that has it.
    pub(super) fn send_spelling(&self, address: &Address) -> Result<()> {
        let Some((key, name)) = &address.spelling else { return Ok(()) };
        self.workers.wait(self.store.put(key, name.clone().into(), &Metadata::default(), None)).map(drop)
    }

    /// Removes the link or folder that the path was before. A file's object is only shadowed.
    fn remove_other_stand_ins(&self, path: &RelativePath, key: &str) -> Result<()> {
        let others =
            self.survey.objects_at(path).filter(|other| other.key != key && other.form != Form::File);
        let keys: Vec<_> = others.map(|other| other.key.clone()).collect();
        if keys.is_empty() { Ok(()) } else { self.workers.wait(self.store.delete(&keys)) }
    }

    fn send_inline(&self, key: &str, entry: &Entry, bytes: &[u8]) -> Result<Sent> {
        let metadata = Metadata::new(&entry.status, self.record.writer());
        let version =
            self.workers.see_through(self.store.put(key, bytes.to_vec().into(), &metadata, None))?;
        Ok((Content::inline(entry, bytes), version))
    }

    fn send_file(&self, key: &str, file: &Entry) -> Result<Option<Sent>> {
        for _ in 0..ATTEMPTS {
            let Some(reading) = self.open(file)? else {
                self.note_vanished(&file.path);
                return Ok(None);
            };
            if !self.make_way(&file.path, key, &reading)? {
                self.summary.lock().held.push(file.path.clone());
                return Ok(None);
            }
            let metadata = Metadata::new(&reading.source.status, self.record.writer());
            let sent = match reading.source.status.size > PART {
                true => self.in_parts(key, &metadata, |id| self.fill(key, id, reading))?,
                false => self.send_whole(key, &metadata, reading)?,
            };
            if sent.is_some() {
                return Ok(sent);
            }
        }
        Err(unsettled(&file.path))
    }

    /// None if the file changed.
    fn send_whole(&self, key: &str, metadata: &Metadata, mut reading: Reading) -> Result<Option<Sent>> {
        let size = reading.source.status.size;
        let mut buffer = self.workers.wait(async { Ok(self.buffers.lend(size).await) })?;
        if !reading.next(size, &mut buffer)? {
            return Ok(None);
        }
        let Some(content) = reading.confirm()? else { return Ok(None) };
        let throttle = self.pass.options.throttle.clone();
        let is_throttled = throttle.is_some();
        let put = self.store.put(key, Bytes::from_owner(buffer).into(), metadata, throttle);
        // A request that is dropped may still take effect, after the next pass's.
        let version = if is_throttled { self.workers.wait(put) } else { self.workers.see_through(put) }?;
        self.pass.progress.done_bytes.add(content.size);
        Ok(Some((content, version)))
    }

    /// Begins an upload in parts, for `fill` to complete. Unless that gives something, no part is left.
    pub(super) fn in_parts<T>(
        &self,
        key: &str,
        metadata: &Metadata,
        fill: impl FnOnce(&str) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let id = self.workers.see_through(self.store.begin(key, metadata))?;
        let note = Note::write(&self.pass.bucket.notes(self.store), key, &id).inspect_err(|_| {
            self.abort(key, &id);
        })?;
        let sent = fill(&id);
        if matches!(sent, Ok(Some(_))) || self.abort(key, &id) {
            note.discard();
        }
        sent
    }

    /// None if the file changed.
    fn fill(&self, key: &str, id: &str, mut reading: Reading) -> Result<Option<Sent>> {
        let size = reading.source.status.size;
        let parts = self.workers.wait(self.send_parts(key, id, &mut reading))?;
        let counted: u64 = cut(size).take(parts.len()).map(|part| part.end - part.start).sum();
        let content = if counted == size { reading.confirm()? } else { None };
        let Some(content) = content else {
            self.pass.progress.done_bytes.subtract(counted);
            return Ok(None);
        };
        let version = self.workers.see_through(self.store.complete(key, id, parts))?;
        Ok(Some((content, version)))
    }

    /// Stops early if the file shrinks.
    async fn send_parts(&self, key: &str, id: &str, reading: &mut Reading<'_>) -> Result<Vec<PartId>> {
        let ranges = cut(reading.source.status.size);
        // Reading blocks only this worker: the parts in flight are moved by the runtime's threads.
        let payloads = stream::try_unfold((reading, ranges), |(reading, mut ranges)| async move {
            let Some(Range { start, end }) = ranges.next() else { return Ok(None) };
            let mut buffer = self.buffers.lend(end - start).await;
            let is_whole = reading.next(end - start, &mut buffer)?;
            Ok(is_whole.then(|| (PutPayload::from(Bytes::from_owner(buffer)), (reading, ranges))))
        });
        let puts = payloads.enumerate().map(|(index, payload): (_, Result<PutPayload>)| async move {
            let payload = payload?;
            let length = payload.content_length() as u64;
            let part =
                self.store.put_part(key, id, index, payload, self.pass.options.throttle.clone()).await?;
            self.pass.progress.done_bytes.add(length);
            Ok(part)
        });
        puts.buffered(PARTS_IN_MEMORY.min(self.connections())).try_collect().await
    }

    /// Removes the parts that a killed process or an outage left behind.
    pub(super) fn abort_orphans(&self) {
        for note in Note::orphans(&self.pass.bucket.notes(self.store)) {
            if self.abort(&note.upload.key, &note.upload.id) {
                note.discard();
            }
        }
    }

    /// Returns whether the upload is gone. It goes on even if the pass is cancelled.
    fn abort(&self, key: &str, id: &str) -> bool {
        let runtime = &self.pass.bucket.shared.runtime;
        let cause = match runtime.block_on(async { timeout(ABORT_TIMEOUT, self.store.abort(key, id)).await })
        {
            Ok(Ok(())) => return true,
            Ok(Err(error)) => error.to_string(),
            Err(_) => "the bucket did not answer".to_owned(),
        };
        tracing::warn!("the parts of {key} are still in the bucket, until the next upload to it: {cause}");
        false
    }
}

/// The version of the file's object that we wrote at a path, whether or not a link shadows it.
fn version_of_our_file(delivery: Delivery) -> Option<Version> {
    match (delivery.form, delivery.author) {
        (Form::File, Author::Us(End::Bucket)) => Some(delivery.version),
        _ => delivery.shadows,
    }
}
