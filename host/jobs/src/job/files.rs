//! Reads a job's files for its policy.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use async_trait::async_trait;
use nodeferry_base::{Error, Result};
use nodeferry_runtime::policy::JobPath;
use nodeferry_runtime::{ErrorKind, Failure, JobFiles, NodeId};
use nodeferry_sync::{Cancel, RelativePath};
use parking_lot::Mutex;
use tokio::task::spawn_blocking;

use super::Job;
use super::hub::Hub;
use super::link::Link;

pub(super) struct Files {
    of: Owner,
    failure: Mutex<Option<Error>>,
    has_missed: AtomicBool,
}

enum Owner {
    /// The driver's paths start at the job's root.
    Job(Weak<Job>),
    /// The driver's paths start at the folder that these share.
    Links(BTreeMap<Option<NodeId>, Link>),
}

impl Files {
    pub(super) fn of_job(job: &Arc<Job>) -> Arc<Self> {
        Self::new(Owner::Job(Arc::downgrade(job)))
    }

    pub(super) fn of_links(links: BTreeMap<Option<NodeId>, Link>) -> Arc<Self> {
        Self::new(Owner::Links(links))
    }

    fn new(of: Owner) -> Arc<Self> {
        Arc::new(Self {
            of,
            failure: Mutex::default(),
            has_missed: AtomicBool::new(false),
        })
    }

    /// Returns why a read has failed, if one has. That is no fault of the policy's.
    pub(super) fn take_failure(&self) -> Option<Error> {
        self.failure.lock().take()
    }

    /// Whether a file that the policy asked for was not there.
    pub(super) fn has_missed(&self) -> bool {
        self.has_missed.load(Ordering::Relaxed)
    }

    fn link(&self, node: &NodeId) -> Option<Link> {
        match &self.of {
            Owner::Links(links) => links.get(&Some(node.clone())).cloned(),
            Owner::Job(job) => job
                .upgrade()?
                .lanes()
                .iter()
                .find(|lane| lane.id.node.as_ref() == Some(node))
                .map(|lane| lane.link.clone()),
        }
    }

    fn hub(&self) -> Option<Hub> {
        match &self.of {
            Owner::Links(links) => links.values().next().map(|link| link.hub.clone()),
            Owner::Job(job) => job.upgrade().map(|job| job.root.clone()),
        }
    }

    async fn excerpt(
        &self,
        node: Option<&NodeId>,
        path: &JobPath,
        range: Range<u64>,
    ) -> Result<Option<Vec<u8>>> {
        let path = RelativePath::new(path.as_bytes())?;
        let folder = match node {
            Some(node) => futures::future::OptionFuture::from(
                self.link(node).map(async |link| link.far_end().await),
            )
            .await
            .transpose()?,
            None => {
                let hub = self.hub();
                spawn_blocking(move || hub.map(|hub| hub.location(&Cancel::new())).transpose())
                    .await??
            }
        };
        let Some(folder) = folder else {
            return Ok(None);
        };
        Ok(spawn_blocking(move || folder.excerpt(&path, range, &Cancel::new())).await??)
    }
}

#[async_trait]
impl JobFiles for Files {
    async fn read(
        &self,
        node: Option<&NodeId>,
        path: &JobPath,
        range: Range<u64>,
    ) -> Result<Option<Vec<u8>>, Failure> {
        match self.excerpt(node, path, range).await {
            Ok(found) => {
                self.has_missed.fetch_or(found.is_none(), Ordering::Relaxed);
                Ok(found)
            }
            Err(error) => {
                *self.failure.lock() = Some(error);
                // The cause may name what a plugin is not to learn.
                Err(Failure::new(
                    ErrorKind::Unavailable,
                    format!("{path} cannot be read now"),
                ))
            }
        }
    }
}
