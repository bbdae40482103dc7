//! The two ends of one hop, and the blocking calls on them: the only place where a job touches files.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use nodeferry_runtime::policy::Hop;
use nodeferry_sync::{
    Cancel, Change, Excludes, Incarnation, Ledger, Location, Pass, RelativePath, Side, Summary, Watcher,
};
use tokio::task::spawn_blocking;

use super::members::Member;
use crate::bucket::{self, Bucket, Direction};
use crate::node::{NodeError, NodeLink, tar, unless_cancelled};
use crate::staging::Staging;
use crate::work::Work;
use crate::{Host, Result};

#[derive(Clone)]
pub(super) struct Link {
    pub hop: Hop,
    pub driver: PathBuf,
    pub far: Far,
    pub host: Arc<Host>,
}

/// The end that is not the driver.
#[derive(Clone)]
pub(super) enum Far {
    Node { member: Arc<Member>, folder: PathBuf, ledger: Arc<LazyLedger> },
    Bucket(Bucket),
}

/// A destination's ledger, which on a node cannot be opened until the node is reached.
pub(super) struct LazyLedger {
    folder: PathBuf,
    opened: OnceLock<Ledger>,
}

impl LazyLedger {
    pub(super) fn new(folder: PathBuf) -> Arc<Self> {
        Arc::new(Self { folder, opened: OnceLock::new() })
    }

    pub(super) fn of(&self, destination: &Location) -> Result<&Ledger> {
        if let Some(ledger) = self.opened.get() {
            return Ok(ledger);
        }
        let ledger = Ledger::open(&self.folder, destination)?;
        Ok(self.opened.get_or_init(|| ledger))
    }
}

enum Ready<'a> {
    Node(Pass<'a>),
    Bucket(bucket::Pass<'a>),
}

/// Stops the blocking call when nobody waits for it any more.
struct CancelOnDrop(Cancel);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

/// Each call gives none if the source does not exist, which for a job is no failure.
impl Link {
    pub(super) async fn run(&self, work: Work) -> Result<Option<Summary>> {
        self.call(work, self.hop == Hop::NodeToDriver, |ready| match ready {
            Ready::Node(pass) => Ok(pass.run()?),
            Ready::Bucket(pass) => Ok(pass.run()?),
        })
        .await
    }

    /// Carries out the deletions that [`Self::run`] left. A bucket's pass leaves none.
    pub(super) async fn delete(&self, work: Work) -> Result<Option<Summary>> {
        self.call(work, false, |ready| match ready {
            Ready::Node(pass) => Ok(pass.delete()?),
            Ready::Bucket(_) => Ok(Summary::default()),
        })
        .await
    }

    /// Which life of a node's folder this is. None for a bucket, and where the agent cannot run.
    pub(super) async fn incarnation(&self) -> Result<Option<Incarnation>> {
        let Far::Node { member, folder, .. } = &self.far else { return Ok(None) };
        let location = match member.link()?.location(folder).await {
            Err(error) if NodeError::unfit(&error).is_some() => return Ok(None),
            location => location?,
        };
        let waiting = CancelOnDrop(Cancel::new());
        let cancel = waiting.0.clone();
        Ok(Some(spawn_blocking(move || location.incarnation(&cancel)).await??))
    }

    pub(super) async fn outstanding(&self, work: Work) -> Result<Option<Vec<Change>>> {
        self.call(work, false, |ready| match ready {
            Ready::Node(pass) => Ok(pass.outstanding()?),
            Ready::Bucket(pass) => Ok(pass.outstanding()?),
        })
        .await
    }

    /// What is outstanding, and what a bucket skips and so will never hold.
    pub(super) async fn uncopied(&self, work: Work) -> Result<Option<Vec<RelativePath>>> {
        self.call(work, false, |ready| match ready {
            Ready::Node(pass) => Ok(pass.outstanding()?.into_iter().map(|change| change.path).collect()),
            Ready::Bucket(pass) => Ok(pass.uncopied()?),
        })
        .await
    }

    /// Tells a bucket that `paths` are about to be pruned at its source by way of another hop.
    pub(super) async fn keep_copies(&self, work: Work, paths: Vec<RelativePath>) -> Result<Option<()>> {
        self.call(work, false, move |ready| match ready {
            Ready::Node(_) => Ok(()),
            Ready::Bucket(pass) => Ok(pass.keep_copies(&paths)?),
        })
        .await
    }

    pub(super) async fn prune(
        &self,
        work: Work,
        side: Side,
        paths: Vec<RelativePath>,
    ) -> Result<Option<Summary>> {
        self.call(work, false, move |ready| match ready {
            Ready::Node(pass) => Ok(pass.prune(side, &paths)?),
            Ready::Bucket(pass) => Ok(pass.prune(side, &paths)?),
        })
        .await
    }

    /// None for a bucket, which can only be polled.
    pub(super) async fn watch(&self, excludes: Excludes) -> Result<Option<Watcher>> {
        let source = match (&self.far, self.hop) {
            (_, Hop::BucketToDriver) => return Ok(None),
            (Far::Node { member, folder, .. }, Hop::NodeToDriver) => member.link()?.location(folder).await?,
            _ => Location::driver(&self.driver),
        };
        Ok(Some(spawn_blocking(move || source.watch(&excludes)).await??))
    }

    /// With `may_use_tar`, a node where the agent cannot run is fetched whole, and read from that copy.
    async fn call<T: Send + 'static>(
        &self,
        mut work: Work,
        may_use_tar: bool,
        call: impl FnOnce(&Ready<'_>) -> Result<T> + Send + 'static,
    ) -> Result<Option<T>> {
        let Self { hop, driver, far, host } = self.clone();
        work.cancel = work.cancel.child();
        work.options.space = host.budget().space();
        let _waiting = CancelOnDrop(work.cancel.clone());
        let called = match far {
            Far::Node { member, folder, ledger } => {
                let link = member.link()?;
                let location = unless_cancelled(&work.cancel, link.location(&folder)).await?;
                // Only now, so that nodes which cannot be reached keep no other waiting.
                let turn = unless_cancelled(&work.cancel, host.budget().pass_turn()).await?;
                let (node, staging) = match location {
                    Err(error) if may_use_tar && NodeError::unfit(&error).is_some() => {
                        let staging = Staging::new(&host.state().staging()?)?;
                        let Some(copy) = fetch(&link, &folder, &staging, &work).await? else {
                            return Ok(None);
                        };
                        (work.options.delete, work.options.throttle) = (false, None);
                        (copy, Some(staging))
                    }
                    location => (location?, None),
                };
                spawn_blocking(move || {
                    let _held = (staging, turn);
                    let driver = Location::driver(&driver);
                    let (source, destination) =
                        if hop == Hop::NodeToDriver { (&node, &driver) } else { (&driver, &node) };
                    call(&Ready::Node(work.between(source, destination, ledger.of(destination)?)))
                })
            }
            Far::Bucket(bucket) => {
                let turn = unless_cancelled(&work.cancel, host.budget().pass_turn()).await?;
                spawn_blocking(move || {
                    let _held = turn;
                    let direction =
                        if hop == Hop::DriverToBucket { Direction::Upload } else { Direction::Download };
                    call(&Ready::Bucket(work.with_bucket(&bucket, &driver, direction)))
                })
            }
        };
        match called.await? {
            Err(error) if error.is_source_missing() => Ok(None),
            result => result.map(Some),
        }
    }
}

async fn fetch(link: &NodeLink, folder: &Path, staging: &Staging, work: &Work) -> Result<Option<Location>> {
    match tar::fetch(link, folder, staging, &work.options, &work.cancel).await {
        Err(error) if matches!(error.downcast_ref(), Some(NodeError::Missing(_))) => Ok(None),
        copy => Ok(Some(Location::driver(copy?).on_behalf_of(link.identity(), folder))),
    }
}
