//! Files that come and go by a node's signed requests, or by the store's own copy.

use std::ops::Range;

use nodeferry_sync::endpoint::{
    Bypass, Download, PartUpload, SignedRequest, StoredObject, Uploader,
};
use nodeferry_sync::{Digest, Error, Header, Order, Outcome, RelativePath, Result, Target};

use crate::client::{Metadata, Version};
use crate::endpoint::{BucketEndpoint, outcome};
use crate::layout::Form;
use crate::multipart::{Multipart, is_refusal};
use crate::parts::{PART, cut};

/// A larger object is copied in parts, side by side. That also gives it the ETag that an upload would.
const LARGEST_SINGLE_COPY: u64 = PART;

impl Bypass for BucketEndpoint {
    fn sign_download(&mut self, single: bool, order: &Order) -> Result<Result<Download, Outcome>> {
        self.set_single(single)?;
        let Some(stored) = self.object(&order.path, Form::File) else {
            return Ok(Err(Outcome::Vanished));
        };
        let metadata = match self.head(&stored.key)? {
            Some((now, metadata)) if now.version == stored.object.version => metadata,
            Some(_) => return Ok(Err(Outcome::Raced)),
            None => return Ok(Err(Outcome::Vanished)),
        };
        let request =
            self.request(async |client| client.sign_get(&stored.key, &stored.object).await);
        Ok(Ok(Download {
            header: stored.header(order, &metadata),
            request: request.map_err(closing_the_way)?,
        }))
    }

    fn upload_from(&mut self, target: &Target, uploader: &mut dyn Uploader) -> Result<Outcome> {
        self.write_one(target, |path, key| {
            let header = match uploader.open()? {
                Ok(header) => header,
                Err(abandoned) => return Ok(abandoned),
            };
            let mut multipart = Multipart::begin(
                self,
                key,
                header.size,
                &Metadata::new(header.mode, header.modified),
            )?;
            let parts: Vec<_> = cut(header.size).collect();
            multipart.expect(parts.len());
            if let Err(abandoned) = uploader.send(&Signed {
                multipart: &multipart,
                parts,
            })? {
                multipart.abandon();
                return Ok(abandoned);
            }
            // The node may have sent its parts to some other server.
            self.replace(path, key, target.keep, &header, || {
                multipart.complete().map(Some).map_err(closing_the_way)
            })
        })
    }

    fn source_of_copy(
        &mut self,
        single: bool,
        path: &RelativePath,
    ) -> Result<Option<StoredObject>> {
        self.set_single(single)?;
        let Some(stored) = self.object(path, Form::File) else {
            return Ok(None);
        };
        let head = (stored.object.size > LARGEST_SINGLE_COPY)
            .then(|| self.head(&stored.key))
            .transpose()?;
        Ok(Some(StoredObject {
            metadata: head
                .flatten()
                .map(|(_, metadata)| (metadata.mode, metadata.modified)),
            ..self
                .connection
                .client(&self.cancel)?
                .describe(&stored.key, &stored.object)
        }))
    }

    fn copy_from(&mut self, target: &Target, source: &StoredObject) -> Result<Outcome> {
        let client = self.connection.client(&self.cancel)?;
        if source.server != client.server() {
            return Err(Error::unreachable("the buckets are on different servers"));
        }
        let header = Header {
            size: source.size,
            mode: 0,
            modified: Default::default(),
            sparse: false,
            is_open: false,
        };
        let copy = |key: &str| match source.metadata.filter(|_| client.copies_parts()) {
            Some((mode, modified)) => self.copy_in_parts(
                source,
                Metadata {
                    mode,
                    modified,
                    copied: None,
                },
                key,
            ),
            None => self.commit(async |client| client.copy_from(source, key, None).await),
        };
        self.write_one(target, |path, key| {
            self.replace(path, key, target.keep, &header, || {
                copy(key).map_err(closing_the_way)
            })
        })
    }
}

impl BucketEndpoint {
    /// Calls `write` with the target's path and key, while no other pass may write it.
    fn write_one(
        &self,
        target: &Target,
        write: impl FnOnce(&RelativePath, &str) -> Result<Outcome>,
    ) -> Result<Outcome> {
        let _claim = self.claim([&target.path].into_iter())?;
        if self.is_overtaken(target) {
            return Ok(Outcome::Raced);
        }
        let path = self.resolve(&target.path);
        outcome(
            self.prepare_key(&self.inventory.prefix, path, Form::File)
                .and_then(|key| write(path, &key)),
        )
    }

    /// None if the source has changed.
    pub(crate) fn copy_in_parts(
        &self,
        source: &StoredObject,
        metadata: Metadata,
        key: &str,
    ) -> Result<Option<Version>> {
        let mut copy = Multipart::begin(
            self,
            key,
            source.size,
            &Metadata {
                copied: None,
                ..metadata
            },
        )?;
        copy.copy(source, cut(source.size).collect())?
            .then(|| copy.complete())
            .transpose()
    }
}

/// A refusal may be of this way alone. If it is not, it shows again when the host carries the file.
fn closing_the_way(error: Error) -> Error {
    if is_refusal(&error) {
        Error::unreachable(error)
    } else {
        error
    }
}

struct Signed<'a> {
    multipart: &'a Multipart<'a>,
    parts: Vec<Range<u64>>,
}

impl PartUpload for Signed<'_> {
    fn parts(&self) -> &[Range<u64>] {
        &self.parts
    }

    fn sign(&self, index: usize, md5: Digest) -> Result<Option<SignedRequest>> {
        let Range { start, end } = self.parts[index];
        self.multipart
            .sign(index, end - start, md5)
            .map_err(closing_the_way)
    }

    fn sent(&self, index: usize, md5: Digest, tag: String) {
        self.multipart.sent(index, md5, tag);
    }
}
