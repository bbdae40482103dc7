//! The two ends of one hop, and the blocking calls on them: the only place where a job touches files.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use nodeferry_base::{Code, Result};
use nodeferry_bucket::Bucket;
use nodeferry_cluster::Host;
use nodeferry_cluster::node::{NodeError, NodeLink, tar, unless_cancelled};
use nodeferry_cluster::staging::Staging;
use nodeferry_cluster::work::Work;
use nodeferry_runtime::policy::Hop;
use nodeferry_sync::{
    Cancel, Change, Excludes, Incarnation, Ledger, Location, Pass, RelativePath, Side, Summary,
    Watcher,
};
use tokio::task::spawn_blocking;

use crate::members::Member;

#[derive(Clone)]
pub(super) struct Link {
    pub hop: Hop,
    pub driver: PathBuf,
    pub far: Far,
    pub ledger: Arc<LazyLedger>,
    pub host: Arc<Host>,
}

/// The end that is not the driver.
#[derive(Clone)]
pub(super) enum Far {
    Node {
        member: Arc<Member>,
        folder: PathBuf,
    },
    Bucket(Bucket),
}

/// A destination's ledger, which cannot be opened until a node or a bucket is reached.
pub(super) struct LazyLedger {
    folder: PathBuf,
    opened: OnceLock<Ledger>,
}

impl LazyLedger {
    pub(super) fn new(folder: PathBuf) -> Arc<Self> {
        Arc::new(Self {
            folder,
            opened: OnceLock::new(),
        })
    }

    pub(super) fn of(&self, destination: &Location) -> Result<&Ledger> {
        if let Some(ledger) = self.opened.get() {
            return Ok(ledger);
        }
        let ledger = Ledger::open(&self.folder, destination)?;
        Ok(self.opened.get_or_init(|| ledger))
    }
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
        self.call(work, self.hop == Hop::NodeToDriver, |pass| pass.run())
            .await
    }

    /// Carries out the deletions that [`Self::run`] left.
    pub(super) async fn delete(&self, work: Work) -> Result<Option<Summary>> {
        self.call(work, false, |pass| pass.delete()).await
    }

    /// Which life of a node's folder this is. None for a bucket, and where the agent cannot run.
    pub(super) async fn incarnation(&self) -> Result<Option<Incarnation>> {
        let Far::Node { member, folder, .. } = &self.far else {
            return Ok(None);
        };
        let location = match member.link()?.location(folder).await {
            Err(error) if NodeError::unfit(&error).is_some() => return Ok(None),
            location => location?,
        };
        let waiting = CancelOnDrop(Cancel::new());
        let cancel = waiting.0.clone();
        Ok(Some(
            spawn_blocking(move || location.incarnation(&cancel)).await??,
        ))
    }

    pub(super) async fn outstanding(&self, work: Work) -> Result<Option<Vec<Change>>> {
        self.call(work, false, |pass| pass.outstanding()).await
    }

    /// Records that `paths` are about to be pruned at the source by way of another hop.
    pub(super) async fn release(&self, work: Work, paths: Vec<RelativePath>) -> Result<Option<()>> {
        self.call(work, false, move |pass| pass.release(&paths))
            .await
    }

    pub(super) async fn prune(
        &self,
        work: Work,
        side: Side,
        paths: Vec<RelativePath>,
    ) -> Result<Option<Summary>> {
        self.call(work, false, move |pass| pass.prune(side, &paths))
            .await
    }

    /// None for a bucket, which can only be polled.
    pub(super) async fn watch(&self, excludes: Excludes) -> Result<Option<Watcher>> {
        let source = match (&self.far, self.hop) {
            (_, Hop::BucketToDriver) => return Ok(None),
            (Far::Node { member, folder, .. }, Hop::NodeToDriver) => {
                member.link()?.location(folder).await?
            }
            _ => Location::driver(&self.driver),
        };
        Ok(Some(
            spawn_blocking(move || source.watch(&excludes)).await??,
        ))
    }

    /// With `may_use_tar`, a node where the agent cannot run is fetched whole, and read from that copy.
    async fn call<T: Send + 'static>(
        &self,
        mut work: Work,
        may_use_tar: bool,
        call: impl FnOnce(&Pass<'_>) -> nodeferry_sync::Result<T> + Send + 'static,
    ) -> Result<Option<T>> {
        let Self {
            hop,
            driver,
            far,
            ledger,
            host,
        } = self.clone();
        work.cancel = work.cancel.child();
        work.options.space = host.budget().space();
        let _waiting = CancelOnDrop(work.cancel.clone());
        let reached = unless_cancelled(&work.cancel, far.reach(&work.cancel)).await?;
        // Only now, so that nodes which cannot be reached keep no other waiting.
        let turn = unless_cancelled(&work.cancel, host.budget().pass_turn()).await?;
        let (far_end, staging) = match (reached, &far) {
            (Err(error), Far::Node { member, folder })
                if may_use_tar && NodeError::unfit(&error).is_some() =>
            {
                let staging = Staging::new(&host.state().staging()?)?;
                let Some(copy) = fetch(&member.link()?, folder, &staging, &work).await? else {
                    return Ok(None);
                };
                work.options.delete = false;
                work.options.throttle = None;
                (copy, Some(staging))
            }
            (reached, _) => (reached?, None),
        };
        let span = tracing::Span::current();
        let called = spawn_blocking(move || -> Result<T> {
            let _held = (staging, turn);
            let driver = Location::driver(&driver);
            let is_pull = matches!(hop, Hop::NodeToDriver | Hop::BucketToDriver);
            let (source, destination) = if is_pull {
                (&far_end, &driver)
            } else {
                (&driver, &far_end)
            };
            let pass = work.between(source, destination, ledger.of(destination)?);
            if let Far::Bucket(bucket) = &far {
                bucket.import_record(&pass)?;
            }
            let answer = call(&pass);
            span.in_scope(|| {
                tracing::debug!(
                    "{hop}: scanned and planned {} times",
                    pass.progress.scans.get()
                )
            });
            Ok(answer?)
        });
        match called.await? {
            Err(error) if error.code() == Code::SourceMissing => Ok(None),
            result => result.map(Some),
        }
    }
}

impl Far {
    async fn reach(&self, cancel: &Cancel) -> Result<Location> {
        match self {
            Self::Node { member, folder } => member.link()?.location(folder).await,
            Self::Bucket(bucket) => {
                let bucket = bucket.clone();
                let cancel = cancel.clone();
                Ok(spawn_blocking(move || bucket.location(&cancel)).await??)
            }
        }
    }
}

async fn fetch(
    link: &NodeLink,
    folder: &Path,
    staging: &Staging,
    work: &Work,
) -> Result<Option<Location>> {
    match tar::fetch(link, folder, staging, &work.options, &work.cancel).await {
        Err(error) if matches!(error.downcast_ref(), Some(NodeError::Missing(_))) => Ok(None),
        copy => Ok(Some(
            Location::driver(copy?).on_behalf_of(link.identity(), folder),
        )),
    }
}
