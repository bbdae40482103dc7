//! Turns the pieces of a file into an object. It gets its key only once the source has vouched for all of it.

use std::ops::Range;
use std::sync::atomic::Ordering;
use std::time::{Instant, SystemTime};

use bytes::Bytes;
use nodeferry_sync::endpoint::Feed;
use nodeferry_sync::{Error, Header, Outcome, Piece, RelativePath, Result, Target};
use nodeferry_sync::{Keep, Reuse, Signature, Wanted};
use object_store::PutPayload;

use crate::client::{Metadata, Object, Version};
use crate::endpoint::{BucketEndpoint, outcome};
use crate::inventory::Stored;
use crate::layout::{self, Form};
use crate::multipart::Multipart;
use crate::multipart::is_refusal;
use crate::parts::cut_after;
use crate::parts::{Buffer, PART, cut};

/// A file on its way.
struct Incoming<'e> {
    endpoint: &'e BucketEndpoint,
    header: Header,
    path: RelativePath,
    key: String,
    /// None until the first piece, and for a file that goes in one request.
    multipart: Option<Multipart<'e>>,
    /// The parts that have not been begun.
    ranges: Box<dyn Iterator<Item = Range<u64>>>,
    /// The part that is being filled, and how many bytes it lacks.
    filling: Option<(Buffer, u64)>,
    /// For a log that has grown: how many bytes of its old object the source has yet to vouch for.
    unvouched: Option<u64>,
}

impl<'e> Incoming<'e> {
    fn begin(endpoint: &'e BucketEndpoint, path: &RelativePath, header: Header) -> Result<Self> {
        Ok(Self {
            endpoint,
            header,
            path: path.clone(),
            key: endpoint.prepare_key(&endpoint.inventory.prefix, path, Form::File)?,
            multipart: None,
            ranges: Box::new(cut(header.size)),
            filling: None,
            unvouched: None,
        })
    }

    fn metadata(&self) -> Metadata {
        Metadata::new(self.header.mode, self.header.modified)
    }

    /// Returns false if the object that it was to begin with has changed.
    fn add(&mut self, piece: &Piece<'_>) -> Result<bool> {
        match (piece, &mut self.unvouched) {
            (&Piece::Trusted { length }, None) if self.multipart.is_none() => {
                return self.begin_with_old_object(length);
            }
            (&Piece::Same { length }, Some(unvouched)) => {
                *unvouched = unvouched
                    .checked_sub(length.into())
                    .ok_or_else(wrong_size)?;
            }
            (&Piece::Data(data), None | Some(0)) => self.fill(Some(data), data.len() as u64)?,
            (&Piece::Hole { length }, None | Some(0)) => self.fill(None, length)?,
            // A hole where the old object has zeros.
            (Piece::Hole { .. }, Some(_)) => {
                return Err(Error::invalid("a sparse file cannot be appended to"));
            }
            _ => return Err(Error::protocol("it named a block that was not offered")),
        }
        Ok(true)
    }

    fn begin_with_old_object(&mut self, trusted: u64) -> Result<bool> {
        let endpoint = self.endpoint;
        let old = endpoint
            .object(&self.path, Form::File)
            .map(|stored| stored.object);
        let Some(old) = old.filter(|old| (trusted..=self.header.size).contains(&old.size)) else {
            return Ok(false);
        };
        self.unvouched = Some(old.size - trusted);
        let (copied, new) = cut_after(old.size, self.header.size);
        self.ranges = Box::new(new);
        let metadata = Metadata {
            copied: Some(old.size),
            ..self.metadata()
        };
        let multipart = self.multipart.insert(Multipart::begin(
            endpoint,
            &self.key,
            self.header.size,
            &metadata,
        )?);
        multipart.copy(
            &endpoint
                .connection
                .client(&endpoint.cancel)?
                .describe(&self.key, &old),
            copied,
        )
    }

    /// None is zeros.
    fn fill(&mut self, data: Option<&[u8]>, length: u64) -> Result<()> {
        if self.multipart.is_none() && self.header.size > PART {
            self.multipart = Some(Multipart::begin(
                self.endpoint,
                &self.key,
                self.header.size,
                &self.metadata(),
            )?);
        }
        let mut done = 0;
        while done < length {
            let (buffer, lacking) = self.part_with_room()?;
            let count = (length - done).min(*lacking);
            match data {
                Some(data) => {
                    buffer.extend_from_slice(&data[done as usize..(done + count) as usize])
                }
                None => buffer.extend(std::iter::repeat_n(0, count as usize)),
            }
            *lacking -= count;
            done += count;
            if let Some(multipart) = &mut self.multipart
                && let Some((full, _)) = self.filling.take_if(|(_, lacking)| *lacking == 0)
            {
                multipart.send(full)?;
            }
        }
        Ok(())
    }

    fn part_with_room(&mut self) -> Result<&mut (Buffer, u64)> {
        let part = match self.filling.take().filter(|(_, lacking)| *lacking > 0) {
            Some(part) => part,
            None => {
                let Range { start, end } = self.ranges.next().ok_or_else(wrong_size)?;
                let connection = &self.endpoint.connection;
                let lent = async { Ok(connection.buffers.lend(end - start).await) };
                (connection.wait(&self.endpoint.cancel, lent)?, end - start)
            }
        };
        Ok(self.filling.insert(part))
    }

    fn end(mut self, target: &Target) -> Result<Outcome> {
        let is_short = self
            .filling
            .as_ref()
            .is_some_and(|(_, lacking)| *lacking > 0)
            || self.unvouched > Some(0);
        if is_short || self.ranges.next().is_some() {
            return Err(wrong_size());
        }
        let metadata = self.metadata();
        let Self {
            endpoint,
            header,
            path,
            key,
            multipart,
            filling,
            unvouched,
            ..
        } = self;
        // An object that only grows is a part of the new one.
        let keep = if unvouched.is_some() {
            Keep::IfLonger
        } else {
            target.keep
        };
        endpoint.replace(&path, &key, keep, &header, || match multipart {
            Some(multipart) => multipart.complete().map(Some),
            None => {
                let bytes =
                    filling.map_or_else(Bytes::new, |(buffer, _)| Bytes::from_owner(buffer));
                endpoint.put(&key, bytes.into(), &metadata).map(Some)
            }
        })
    }
}

fn wrong_size() -> Error {
    Error::protocol("a file's pieces do not add up to its size")
}

impl BucketEndpoint {
    pub(crate) fn upload(&self, targets: &[Target], feed: &mut Feed<'_>) -> Result<Vec<Outcome>> {
        // Before the source opens a file, so that a pass which waited here reads the newer version.
        let _claim = self.claim(targets.iter().map(|target| &target.path))?;
        if targets.iter().all(|target| self.is_overtaken(target)) {
            return Ok(vec![Outcome::Raced; targets.len()]);
        }
        let mut outcomes = Vec::new();
        // After a failure, the rest of the file is passed over.
        let mut current: Option<Result<Incoming<'_>, Outcome>> = None;
        feed(&mut |piece| {
            let target = targets
                .get(outcomes.len())
                .ok_or_else(|| Error::protocol("it sent a file too many"))?;
            let path = self.resolve(&target.path);
            let is_append = matches!(piece, Piece::Trusted { .. })
                || matches!(&current, Some(Ok(file)) if file.unvouched.is_some());
            let failed = |error| {
                if is_append && is_refusal(&error) {
                    self.connection.cannot_append.store(true, Ordering::Relaxed);
                    return Ok(Outcome::Raced);
                }
                outcome(Err(error))
            };
            match (piece, current.take()) {
                (Piece::Begin(header), None) => {
                    current = Some(match Incoming::begin(self, path, header) {
                        Ok(file) => Ok(file),
                        Err(error) => Err(failed(error)?),
                    });
                }
                (Piece::Abandon(Outcome::Done(_) | Outcome::Unchanged(_)), _) => {
                    return Err(Error::protocol("it vouched for a file"));
                }
                (Piece::Abandon(abandoned), file) => {
                    file.and_then(|file| file.ok()?.multipart)
                        .into_iter()
                        .for_each(Multipart::abandon);
                    outcomes.push(abandoned);
                }
                (Piece::End { .. }, Some(Err(stopped))) => outcomes.push(stopped),
                (Piece::End { .. }, Some(Ok(file))) => {
                    outcomes.push(file.end(target).or_else(failed)?)
                }
                (piece, Some(Ok(mut file))) => {
                    current = Some(match file.add(&piece) {
                        Ok(true) => Ok(file),
                        Ok(false) => Err(Outcome::Raced),
                        Err(error) => Err(failed(error)?),
                    });
                }
                (_, stopped @ Some(Err(_))) => current = stopped,
                (_, None) => return Err(Error::protocol("it sent a piece outside any file")),
            }
            Ok(())
        })?;
        Ok(outcomes)
    }

    /// Returns the end of a log's object, so that only what it has gained is sent. Of other files, nothing is reused.
    pub(crate) fn signature(&self, wanted: &Wanted) -> Result<Signature> {
        let unknown = Signature::empty_for(wanted.size);
        let can_append = self.connection.client(&self.cancel)?.copies_parts()
            && !self.connection.cannot_append.load(Ordering::Relaxed);
        // Only the last part of an upload may be small.
        let old = self
            .object(&wanted.path, Form::File)
            .filter(|old| can_append && old.object.size >= PART);
        let (Reuse::Old { trusted }, Some(old)) = (&wanted.reuse, old) else {
            return Ok(unknown);
        };
        if !(1..=PART).contains(&old.object.size.saturating_sub(*trusted)) {
            return Ok(unknown);
        }
        let end =
            self.request(async |client| self.part(client, &old, *trusted..old.object.size).await)?;
        Ok(end.map_or(unknown, |(end, _)| {
            Signature::of_end(wanted, *trusted, &end)
        }))
    }

    /// Has `write` make the object at `key`, once what is in its way has been kept or removed. It gives None if its source
    /// has changed.
    pub(crate) fn replace(
        &self,
        path: &RelativePath,
        key: &str,
        keep: Keep,
        header: &Header,
        write: impl FnOnce() -> Result<Option<Version>>,
    ) -> Result<Outcome> {
        self.make_way_for_file(path, keep, header)?;
        let Some(version) = write()? else {
            return Ok(Outcome::Raced);
        };
        let done = self.note_written(path, key.to_owned(), Form::File, header.size, version);
        self.remove_other_stand_ins(path, Form::File).map(|()| done)
    }

    /// Whether another pass has written the path since this one listed it.
    pub(crate) fn is_overtaken(&self, target: &Target) -> bool {
        let written = self
            .object(&target.path, Form::File)
            .filter(|stored| stored.written.is_some());
        written
            .zip(target.replaces)
            .is_some_and(|(stored, expected)| stored.status().copy_stamp() != expected)
    }

    /// Returns the key for `path` under `prefix`. If that has a hash for a name, spells the name out first.
    pub(crate) fn prepare_key(
        &self,
        prefix: &str,
        path: &RelativePath,
        form: Form,
    ) -> Result<String> {
        let address = layout::address(prefix, path, form)?;
        if let Some((key, name)) = address.spelling {
            self.put(&key, name.into(), &Metadata::default())?;
        }
        Ok(address.key)
    }

    pub(crate) fn put(&self, key: &str, bytes: PutPayload, metadata: &Metadata) -> Result<Version> {
        let put = async |client: &crate::client::Client| {
            client
                .put(key, bytes.clone(), metadata, self.throttle.clone())
                .await
        };
        // A throttled request may take far longer than a cancelled pass should wait.
        if self.throttle.is_some() {
            self.request(put)
        } else {
            self.commit(put)
        }
    }

    pub(crate) fn note_written(
        &self,
        path: &RelativePath,
        key: String,
        form: Form,
        size: u64,
        version: Version,
    ) -> Outcome {
        let object = Object {
            size,
            version,
            modified: SystemTime::now(),
        };
        let stored = Stored {
            key,
            form,
            object,
            written: Some(Instant::now()),
        };
        let stamp = stored.status().copy_stamp();
        self.inventory.objects().insert(path.clone(), stored);
        Outcome::Done(stamp)
    }
}
