//! Turns the pieces of a file into an object. It gets its key only once the source has vouched for all of it.

use std::ops::Range;
use std::time::{Instant, SystemTime};

use bytes::Bytes;
use nodeferry_sync::endpoint::Feed;
use nodeferry_sync::{Error, Header, Outcome, Piece, RelativePath, Result, Target};
use object_store::PutPayload;

use crate::client::{Metadata, Object, Version};
use crate::endpoint::{BucketEndpoint, outcome};
use crate::inventory::Stored;
use crate::layout::{self, Form};
use crate::multipart::Multipart;
use crate::parts::{Buffer, PART, cut};

/// A file on its way.
struct Incoming<'e> {
    endpoint: &'e BucketEndpoint,
    header: Header,
    key: String,
    /// None for a file that goes in one request.
    multipart: Option<Multipart<'e>>,
    /// The parts that have not been begun.
    ranges: Box<dyn Iterator<Item = Range<u64>>>,
    /// The part that is being filled, and how many bytes it lacks.
    filling: Option<(Buffer, u64)>,
}

impl<'e> Incoming<'e> {
    fn begin(endpoint: &'e BucketEndpoint, path: &RelativePath, header: Header) -> Result<Self> {
        let key = endpoint.prepare_key(&endpoint.inventory.prefix, path, Form::File)?;
        let metadata = Metadata::new(header.mode, header.modified);
        let multipart = (header.size > PART)
            .then(|| Multipart::begin(endpoint, &key, &metadata))
            .transpose()?;
        Ok(Self {
            endpoint,
            header,
            key,
            multipart,
            ranges: Box::new(cut(header.size)),
            filling: None,
        })
    }

    fn add(&mut self, piece: &Piece<'_>) -> Result<()> {
        let (data, length) = match *piece {
            Piece::Data(data) => (Some(data), data.len() as u64),
            Piece::Hole { length } => (None, length),
            _ => return Err(Error::protocol("it named a block that was not offered")),
        };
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

    fn end(mut self, path: &RelativePath, target: &Target) -> Result<Outcome> {
        if self.ranges.next().is_some()
            || self
                .filling
                .as_ref()
                .is_some_and(|(_, lacking)| *lacking > 0)
        {
            return Err(wrong_size());
        }
        let Self {
            endpoint,
            header,
            key,
            multipart,
            filling,
            ..
        } = self;
        endpoint.make_way_for_file(path, target.keep, &header)?;
        let version = match multipart {
            Some(multipart) => multipart.complete()?,
            None => {
                let bytes =
                    filling.map_or_else(Bytes::new, |(buffer, _)| Bytes::from_owner(buffer));
                endpoint.put(
                    &key,
                    bytes.into(),
                    &Metadata::new(header.mode, header.modified),
                )?
            }
        };
        let done = endpoint.note_written(path, key, Form::File, header.size, version);
        endpoint
            .remove_other_stand_ins(path, Form::File)
            .map(|()| done)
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
            let failed = |error| outcome(Err(error));
            match (piece, current.take()) {
                (Piece::Begin(header), None) => {
                    current = Some(match Incoming::begin(self, path, header) {
                        Ok(file) => Ok(file),
                        Err(error) => Err(failed(error)?),
                    });
                }
                (Piece::Abandon(abandoned), _) | (Piece::End { .. }, Some(Err(abandoned))) => {
                    outcomes.push(abandoned)
                }
                (Piece::End { .. }, Some(Ok(file))) => {
                    outcomes.push(outcome(file.end(path, target))?)
                }
                (piece, Some(Ok(mut file))) => {
                    current = Some(match file.add(&piece) {
                        Ok(()) => Ok(file),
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

    /// Whether another pass has written the path since this one listed it.
    fn is_overtaken(&self, target: &Target) -> bool {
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
