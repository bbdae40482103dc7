//! The two ends of one hop, and the blocking calls on them: the only place where a job touches files.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use nodeferry_runtime::policy::Hop;
use nodeferry_sync::{
    Cancel, Change, ErrorKind, Excludes, Ledger, Location, Options, Pass, Progress, RelativePath, Scope,
    Side, Summary, Watcher,
};
use tokio::task::spawn_blocking;

use super::members::Member;
use crate::bucket::{self, Bucket, Direction};
use crate::node::{NodeError, NodeLink, tar, unless_cancelled};
use crate::staging::Staging;
use crate::{Error, Host, Result};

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

    fn of(&self, destination: &Location) -> Result<&Ledger> {
        if let Some(ledger) = self.opened.get() {
            return Ok(ledger);
        }
        let ledger = Ledger::open(&self.folder, destination)?;
        Ok(self.opened.get_or_init(|| ledger))
    }
}

/// What a call on a link covers, and how it goes about it.
pub(super) struct Work {
    pub options: Options,
    pub scope: Scope,
    pub cancel: Cancel,
}

enum Ready<'a> {
    Node(Pass<'a>),
    Bucket(bucket::Pass<'a>),
}

fn sync_error(error: &Error) -> Option<&nodeferry_sync::Error> {
    match error.downcast_ref() {
        Some(bucket::Error::Sync(error)) => Some(error),
        _ => error.downcast_ref(),
    }
}

/// What a pass that failed on some paths did with the others.
pub(super) fn partial(error: &Error) -> Summary {
    sync_error(error).and_then(|error| error.partial()).cloned().unwrap_or_default()
}

/// Whether a pass that failed did reach both ends, and copied all but some paths.
pub(super) fn is_of_some_paths(error: &Error) -> bool {
    sync_error(error).is_some_and(|error| error.kind() == ErrorKind::Incomplete)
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

    /// The same link, for one folder inside both of its ends.
    pub(super) fn within(&self, name: &str) -> Result<Self> {
        let mut link = Self { driver: self.driver.join(name), ..self.clone() };
        match &mut link.far {
            Far::Node { folder, .. } => folder.push(name),
            Far::Bucket(bucket) => *bucket = bucket.join(name)?,
        }
        Ok(link)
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
        work: Work,
        may_use_tar: bool,
        call: impl FnOnce(&Ready<'_>) -> Result<T> + Send + 'static,
    ) -> Result<Option<T>> {
        let Self { hop, driver, far, host } = self.clone();
        let Work { mut options, scope, cancel } = work;
        let cancel = cancel.child();
        let _waiting = CancelOnDrop(cancel.clone());
        let progress = Progress::default();
        options.space = host.budget().space();
        let called = match far {
            Far::Node { member, folder, ledger } => {
                let link = member.link()?;
                let location = unless_cancelled(&cancel, link.location(&folder)).await?;
                // Only now, so that nodes which cannot be reached keep no other waiting.
                let turn = unless_cancelled(&cancel, host.budget().pass_turn()).await?;
                let (node, staging) = match location {
                    Err(error) if may_use_tar && NodeError::unfit(&error).is_some() => {
                        let staging = Staging::new(&host.state().staging()?)?;
                        let Some(copy) = fetch(&link, &folder, &staging, &options, &cancel).await? else {
                            return Ok(None);
                        };
                        (options.delete, options.throttle) = (false, None);
                        (copy, Some(staging))
                    }
                    location => (location?, None),
                };
                spawn_blocking(move || {
                    let _held = (staging, turn);
                    let driver = Location::driver(&driver);
                    let (source, destination) =
                        if hop == Hop::NodeToDriver { (&node, &driver) } else { (&driver, &node) };
                    let ledger = ledger.of(destination)?;
                    let (options, scope, progress, cancel) = (&options, &scope, &progress, &cancel);
                    call(&Ready::Node(Pass { source, destination, ledger, options, scope, progress, cancel }))
                })
            }
            Far::Bucket(bucket) => {
                let turn = unless_cancelled(&cancel, host.budget().pass_turn()).await?;
                spawn_blocking(move || {
                    let _held = turn;
                    let direction =
                        if hop == Hop::DriverToBucket { Direction::Upload } else { Direction::Download };
                    let (bucket, driver) = (&bucket, &*driver);
                    let (options, scope, progress, cancel) = (&options, &scope, &progress, &cancel);
                    call(&Ready::Bucket(bucket::Pass {
                        bucket,
                        driver,
                        direction,
                        options,
                        scope,
                        progress,
                        cancel,
                    }))
                })
            }
        };
        match called.await? {
            Err(error)
                if sync_error(&error).is_some_and(|error| error.kind() == ErrorKind::SourceMissing) =>
            {
                Ok(None)
            }
            result => result.map(Some),
        }
    }
}

async fn fetch(
    link: &NodeLink,
    folder: &Path,
    staging: &Staging,
    options: &Options,
    cancel: &Cancel,
) -> Result<Option<Location>> {
    match tar::fetch(link, folder, staging, options, cancel).await {
        Err(error) if matches!(error.downcast_ref(), Some(NodeError::Missing(_))) => Ok(None),
        copy => Ok(Some(Location::driver(copy?).on_behalf_of(link.identity(), folder))),
    }
}
