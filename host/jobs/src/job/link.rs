//! The two ends of one hop, and the blocking calls on them: the only place where a job touches files.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use nodeferry_base::{Code, Result};
use nodeferry_bucket::Bucket;
use nodeferry_cluster::Host;
use nodeferry_cluster::node::{NodeError, NodeLink, tar, unless_cancelled};
use nodeferry_cluster::staging::Staging;
use nodeferry_cluster::work::Work;
use nodeferry_runtime::policy::Hop;
use nodeferry_sync::{
    Cancel, Change, Digest, Entry, Excludes, Incarnation, Ledger, Location, NodeIdentity, Options,
    PartEntry, Parts, Pass, RelativePath, Side, Stage, StagedFile, Summary, Watcher,
};
use tokio::task::spawn_blocking;

use super::hub::Hub;
use crate::members::Member;

#[derive(Clone)]
pub(super) struct Link {
    pub hop: Hop,
    pub hub: Hub,
    pub far: Far,
    pub ledger: Arc<LazyLedger>,
    pub host: Arc<Host>,
    /// What tar has fetched from a node where the agent cannot run. It then stands in for that node.
    pub fetched: Option<(Location, Arc<Staging>)>,
}

/// The end that is not the hub.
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
        if !self.hop.is_from_nodes() {
            return self.call(work, |pass| pass.run()).await;
        }
        match unless_cancelled(&work.cancel, self.for_round(&work)).await?? {
            Some(link) => link.call(work, |pass| pass.run()).await,
            None => Ok(None),
        }
    }

    /// Carries out the deletions that [`Self::run`] left.
    pub(super) async fn delete(&self, work: Work) -> Result<Option<Summary>> {
        self.call(work, |pass| pass.delete()).await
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
        self.call(work, |pass| pass.outstanding()).await
    }

    /// Records that `paths` are about to be pruned at the source by way of another hop.
    pub(super) async fn release(&self, work: Work, paths: Vec<RelativePath>) -> Result<Option<()>> {
        self.call(work, move |pass| pass.release(&paths)).await
    }

    pub(super) async fn prune(
        &self,
        work: Work,
        side: Side,
        paths: Vec<RelativePath>,
    ) -> Result<Option<Summary>> {
        self.call(work, move |pass| pass.prune(side, &paths)).await
    }

    /// Returns a link on which several calls see the same files. None if the source does not exist.
    pub(super) async fn for_round(&self, work: &Work) -> Result<Option<Self>> {
        match (self.far.reach(&work.cancel).await, &self.far) {
            (Err(error), Far::Node { member, folder }) if NodeError::unfit(&error).is_some() => {
                let _turn = self.host.budget().pass_turn().await;
                let cancel = CancelOnDrop(work.cancel.child());
                let work = &Work {
                    options: Options {
                        space: self.host.budget().space(),
                        ..work.options.clone()
                    },
                    cancel: cancel.0.clone(),
                    ..Work::default()
                };
                let staging = Staging::new(&self.host.state().staging()?)?;
                let copy = fetch(&member.link()?, folder, &staging, work).await?;
                Ok(copy.map(|copy| Self {
                    fetched: Some((copy, Arc::new(staging))),
                    ..self.clone()
                }))
            }
            (reached, _) => reached.map(|_| Some(self.clone())),
        }
    }

    pub(super) async fn parts(&self, work: Work) -> Result<Option<Parts>> {
        self.call(work, |pass| pass.parts()).await
    }

    /// `job` names the stage.
    pub(super) async fn stage(
        &self,
        work: Work,
        job: String,
        files: Vec<Entry>,
    ) -> Result<Option<(Vec<StagedFile>, Summary)>> {
        self.call(work, move |pass| {
            pass.stage(
                &Stage::new(pass.destination, &job)?,
                &Vec::from_iter(&files),
            )
        })
        .await
    }

    pub(super) async fn leave_out(
        &self,
        work: Work,
        files: Vec<(PartEntry, Option<Digest>)>,
    ) -> Result<Option<Summary>> {
        self.call(work, move |pass| {
            pass.leave_out(&Vec::from_iter(
                files.iter().map(|(file, hash)| (file, *hash)),
            ))
        })
        .await
    }

    /// Connects to the end that is not the hub.
    pub(super) async fn far_end(&self) -> Result<Location> {
        match &self.fetched {
            Some((copy, _)) => Ok(copy.clone()),
            None => self.far.reach(&Cancel::new()).await,
        }
    }

    fn member(&self) -> Option<&Member> {
        match &self.far {
            Far::Node { member, .. } => Some(member),
            Far::Bucket(_) => None,
        }
    }

    /// The id of its node. It is empty for a bucket.
    pub(super) fn name(&self) -> String {
        self.member()
            .map(|member| member.node.id.to_string())
            .unwrap_or_default()
    }

    pub(super) fn identity(&self) -> Option<NodeIdentity> {
        Some(self.member()?.link().ok()?.identity())
    }

    /// When its node was created, if the provider says.
    pub(super) fn created(&self) -> Option<SystemTime> {
        self.member()?.node.created
    }

    /// None for a bucket, which can only be polled.
    pub(super) async fn watch(&self, excludes: Excludes) -> Result<Option<Watcher>> {
        let source = match (&self.far, self.hop) {
            (_, Hop::BucketToDriver | Hop::BucketToNode) => return Ok(None),
            (Far::Node { member, folder, .. }, Hop::NodeToDriver | Hop::NodeToBucket) => {
                member.link()?.location(folder).await?
            }
            _ => Location::driver(&self.hub.path),
        };
        Ok(Some(
            spawn_blocking(move || source.watch(&excludes)).await??,
        ))
    }

    async fn call<T: Send + 'static>(
        &self,
        mut work: Work,
        call: impl FnOnce(&Pass<'_>) -> nodeferry_sync::Result<T> + Send + 'static,
    ) -> Result<Option<T>> {
        let Self {
            hop,
            hub,
            far,
            ledger,
            host,
            fetched,
        } = self.clone();
        work.cancel = work.cancel.child();
        work.options.space = host.budget().space();
        let _waiting = CancelOnDrop(work.cancel.clone());
        let far_end = match &fetched {
            Some((copy, _)) => {
                work.options.delete = false;
                work.options.throttle = None;
                copy.clone()
            }
            None => unless_cancelled(&work.cancel, far.reach(&work.cancel)).await??,
        };
        // Only now, so that nodes which cannot be reached keep no other waiting.
        let turn = unless_cancelled(&work.cancel, host.budget().pass_turn()).await?;
        let span = tracing::Span::current();
        let called = spawn_blocking(move || -> Result<T> {
            let _held = (fetched, turn);
            let hub = hub.location(&work.cancel)?;
            let is_pull = hop.is_from_nodes() || hop == Hop::BucketToDriver;
            let (source, destination) = if is_pull {
                (&far_end, &hub)
            } else {
                (&hub, &far_end)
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
