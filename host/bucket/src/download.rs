//! Reads one version of an object, several parts at a time, from where an earlier attempt stopped.

use std::ops::Range;

use futures::{StreamExt, TryStreamExt, stream};
use nodeferry_base::Code;
use nodeferry_sync::{ErrorKind, Header, Order, Outcome, Piece, Result, Sending, Sink, Version};

use crate::client::{Answer, Client, Metadata};
use crate::endpoint::BucketEndpoint;
use crate::error::Error;
use crate::inventory::Stored;
use crate::layout::Form;
use crate::parts::{Buffer, PART};

impl BucketEndpoint {
    /// Gives `sink` the version that was listed, or abandons the file.
    pub(crate) fn download(&self, order: &Order, sink: &mut Sink<'_>) -> Result<()> {
        let Some(stored) = self.object(&order.path, Form::File) else {
            return sink(Piece::Abandon(Outcome::Vanished));
        };
        match self.send_listed(order, &stored, sink) {
            Ok(true) => return Ok(()),
            Ok(false) => {}
            // One that is archived, or under another key or policy, stops no other.
            Err(refusal)
                if refusal.kind() == ErrorKind::Store(Code::Denied) && !self.is_single() =>
            {
                let message = format!("cannot read \"{}\": {refusal}", order.path);
                return sink(Piece::Abandon(Outcome::Failed(
                    nodeferry_sync::Error::invalid(message),
                )));
            }
            Err(error) => return Err(error),
        }
        let exists = self.request(async |client| Ok(client.head(&stored.key).await?.is_some()))?;
        sink(Piece::Abandon(if exists {
            Outcome::Raced
        } else {
            Outcome::Vanished
        }))
    }

    /// Returns false if the object is no longer at that version.
    fn send_listed(&self, order: &Order, stored: &Stored, sink: &mut Sink<'_>) -> Result<bool> {
        let client = self.connection.client(&self.cancel)?;
        let size = stored.object.size;
        // An empty object has one part, for the sake of its metadata.
        let starts = (Sending::resumes_at(order, size)..size.max(1)).step_by(PART as usize);
        let parts = stream::iter(starts)
            .map(|start| self.part(&client, stored, start..size.min(start + PART)));
        let mut parts = parts.buffered(self.parts_at_once());
        let mut next = || self.connection.wait(&self.cancel, parts.try_next());

        let Some(Some((first, metadata))) = next()? else {
            return Ok(false);
        };
        let header = stored.header(order, &metadata);
        let mut sending = Sending::begin(order, header, sink)?;
        sending.send(&first)?;
        drop(first);
        while let Some(part) = next()? {
            let Some((bytes, _)) = part else {
                return Ok(false);
            };
            sending.send(&bytes)?;
        }
        sending
            .end(Version::from(&stored.entry(order.path.clone())))
            .map(|()| true)
    }

    /// None if the object has changed.
    pub(crate) async fn part(
        &self,
        client: &Client,
        stored: &Stored,
        range: Range<u64>,
    ) -> Result<Option<(Buffer, Metadata)>, Error> {
        let length = range.end - range.start;
        let mut buffer = self.connection.buffers.lend(length).await;
        let Some(Answer {
            mut body, metadata, ..
        }) = client.get(&stored.key, &stored.object, range).await?
        else {
            return Ok(None);
        };
        while let Some(bytes) = body.try_next().await? {
            if (buffer.len() + bytes.len()) as u64 > length {
                return Ok(None);
            }
            buffer.extend_from_slice(&bytes);
            if let Some(throttle) = &self.throttle {
                tokio::time::sleep(throttle.reserve(bytes.len() as u64)).await;
            }
        }
        Ok((buffer.len() as u64 == length).then_some((buffer, metadata)))
    }
}

impl Stored {
    pub(crate) fn header(&self, order: &Order, metadata: &Metadata) -> Header {
        Header {
            size: self.object.size,
            mode: metadata.mode.unwrap_or(order.usual_mode),
            modified: metadata.modified.unwrap_or(self.object.modified.into()),
            sparse: false,
            is_open: false,
        }
    }
}
