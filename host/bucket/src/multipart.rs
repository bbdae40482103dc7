//! An upload in parts. No reader sees it before it is completed, and no part outlasts one that is not.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use nodeferry_sync::Result;
use object_store::multipart::PartId;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use crate::client::{Client, Metadata, Version};
use crate::endpoint::BucketEndpoint;
use crate::error::Error;
use crate::parts::Buffer;
use crate::unfinished::Note;

const ABORT_TIMEOUT: Duration = Duration::from_secs(10);

/// Dropping it aborts the upload.
pub(crate) struct Multipart<'e> {
    endpoint: &'e BucketEndpoint,
    client: Arc<Client>,
    key: String,
    id: String,
    note: Option<Note>,
    is_complete: bool,
    sent: Vec<PartId>,
    in_flight: VecDeque<JoinHandle<Result<PartId, Error>>>,
}

impl<'e> Multipart<'e> {
    pub(crate) fn begin(
        endpoint: &'e BucketEndpoint,
        key: &str,
        metadata: &Metadata,
    ) -> Result<Self> {
        let id = endpoint.commit(async |client| client.begin(key, metadata).await)?;
        let mut upload = Self {
            endpoint,
            client: endpoint.connection.client(&nodeferry_sync::Cancel::new())?,
            key: key.to_owned(),
            id,
            note: None,
            is_complete: false,
            sent: Vec::new(),
            in_flight: VecDeque::new(),
        };
        upload.note = Some(Note::write(
            &endpoint.notes(&upload.client),
            key,
            &upload.id,
        )?);
        Ok(upload)
    }

    /// Starts to send the next part, and returns before it has arrived.
    pub(crate) fn send(&mut self, part: Buffer) -> Result<()> {
        self.wait_until_at_most(self.endpoint.parts_at_once() - 1)?;
        let index = self.sent.len() + self.in_flight.len();
        let client = Arc::clone(&self.client);
        let key = self.key.clone();
        let id = self.id.clone();
        let throttle = self.endpoint.throttle.clone();
        let put = async move {
            client
                .put_part(&key, &id, index, Bytes::from_owner(part).into(), throttle)
                .await
        };
        self.in_flight
            .push_back(self.endpoint.connection.runtime.spawn(put));
        Ok(())
    }

    pub(crate) fn complete(mut self) -> Result<Version> {
        self.wait_until_at_most(0)?;
        let version = self.endpoint.commit(async |client| {
            client
                .complete(&self.key, &self.id, self.sent.clone())
                .await
        })?;
        self.is_complete = true;
        Ok(version)
    }

    fn wait_until_at_most(&mut self, most: usize) -> Result<()> {
        while self.in_flight.len() > most {
            let oldest = async { (&mut self.in_flight[0]).await.map_err(Error::Task)? };
            self.sent.push(
                self.endpoint
                    .connection
                    .wait(&self.endpoint.cancel, oldest)?,
            );
            self.in_flight.pop_front();
        }
        Ok(())
    }
}

impl Drop for Multipart<'_> {
    fn drop(&mut self) {
        self.in_flight.iter().for_each(JoinHandle::abort);
        if self.is_complete || self.endpoint.abort(&self.client, &self.key, &self.id) {
            self.note.take().into_iter().for_each(Note::discard);
        }
    }
}

impl BucketEndpoint {
    pub(crate) fn has_orphans(&self) -> Result<bool> {
        Ok(
            Note::orphans(&self.notes(&*self.connection.client(&self.cancel)?))
                .next()
                .is_some(),
        )
    }

    /// Removes the parts that a killed process or an outage left behind.
    pub(crate) fn abort_orphans(&self) -> Result<()> {
        let client = self.connection.client(&self.cancel)?;
        for note in Note::orphans(&self.notes(&client)) {
            if self.cancel.is_cancelled() || !self.abort(&client, &note.upload.key, &note.upload.id)
            {
                break;
            }
            note.discard();
        }
        Ok(())
    }

    /// Returns the folder for the notes of this bucket's unfinished uploads.
    fn notes(&self, client: &Client) -> PathBuf {
        self.connection
            .state("uploads", &[client.address().as_bytes()])
    }

    /// Returns whether the upload is gone. It goes on even if the pass is cancelled.
    fn abort(&self, client: &Client, key: &str, id: &str) -> bool {
        let cause = match self
            .connection
            .runtime
            .block_on(async { timeout(ABORT_TIMEOUT, client.abort(key, id)).await })
        {
            Ok(Ok(())) => return true,
            Ok(Err(error)) => error.to_string(),
            Err(_) => "the bucket did not answer".to_owned(),
        };
        tracing::warn!(
            "the parts of {key} are still in the bucket, until the next upload to it: {cause}"
        );
        false
    }
}
