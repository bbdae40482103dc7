//! Sends one file, whole or in parts.

use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use nodeferry_sync::RelativePath;
use object_store::PutPayload;
use object_store::multipart::PartId;
use tokio::time::timeout;

use super::error::Result;
use super::parts::{PART, PARTS_IN_MEMORY, cut};
use super::reading::Reading;
use super::record::Delivery;
use super::round::{ATTEMPTS, Round, unsettled};
use super::unfinished::Note;

const ABORT_TIMEOUT: Duration = Duration::from_secs(10);

impl Round<'_> {
    /// False if the file has vanished.
    pub(super) fn send(&self, path: &RelativePath) -> Result<bool> {
        let Some(file) = self.file(path) else { return Ok(false) };
        let key = self.survey.key(path)?;
        let claim = self.pass.bucket.shared.claims.take(&key, self.workers)?;
        if claim.waited
            && let Some(object) = self.workers.wait(self.store.head(&key))?
            && self.is_current(file, &object)
        {
            self.pass.progress.done_files.add(1);
            self.pass.progress.done_bytes.add(file.size());
            return Ok(true);
        }
        for _ in 0..ATTEMPTS {
            let Some(reading) = self.open(file)? else {
                self.warn(format!("{path} vanished before it was copied"));
                return Ok(false);
            };
            let in_parts = reading.size > PART;
            let sent =
                if in_parts { self.send_in_parts(&key, reading) } else { self.send_whole(&key, reading) };
            if let Some(delivery) = sent? {
                self.count(delivery.size);
                self.record.set(path, Some(delivery))?;
                if in_parts {
                    self.record.save(false)?;
                }
                return Ok(true);
            }
        }
        Err(unsettled(path))
    }

    /// None if the file changed.
    fn send_whole(&self, key: &str, mut reading: Reading) -> Result<Option<Delivery>> {
        let mut buffer = self.workers.wait(async { Ok(self.buffers.lend(reading.size).await) })?;
        if !reading.next(reading.size, &mut buffer)? {
            return Ok(None);
        }
        let Some(content) = reading.confirm()? else { return Ok(None) };
        let throttle = self.pass.options.throttle.clone();
        let is_throttled = throttle.is_some();
        let put = self.store.put(key, Bytes::from_owner(buffer).into(), throttle);
        // A request that is dropped may still take effect, after the next pass's.
        let version = if is_throttled { self.workers.wait(put) } else { self.workers.see_through(put) }?;
        self.pass.progress.done_bytes.add(content.size);
        Ok(Some(content.delivered_as(version)))
    }

    /// None if the file changed. Unless it succeeds, no part is left.
    fn send_in_parts(&self, key: &str, reading: Reading) -> Result<Option<Delivery>> {
        let id = self.workers.see_through(self.store.begin(key))?;
        let note = Note::write(&self.pass.bucket.notes(self.store), key, &id).inspect_err(|_| {
            self.abort(key, &id);
        })?;
        let sent = self.fill(key, &id, reading);
        if matches!(sent, Ok(Some(_))) || self.abort(key, &id) {
            note.discard();
        }
        sent
    }

    fn fill(&self, key: &str, id: &str, mut reading: Reading) -> Result<Option<Delivery>> {
        let size = reading.size;
        let parts = self.workers.wait(self.send_parts(key, id, &mut reading))?;
        let counted: u64 = cut(size).take(parts.len()).map(|part| part.end - part.start).sum();
        let content = if counted == size { reading.confirm()? } else { None };
        let Some(content) = content else {
            self.pass.progress.done_bytes.subtract(counted);
            return Ok(None);
        };
        let version = self.workers.see_through(self.store.complete(key, id, parts))?;
        Ok(Some(content.delivered_as(version)))
    }

    /// Stops early if the file shrinks.
    async fn send_parts(&self, key: &str, id: &str, reading: &mut Reading<'_>) -> Result<Vec<PartId>> {
        let ranges = cut(reading.size);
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
