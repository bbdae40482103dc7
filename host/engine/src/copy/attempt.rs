//! One try at a leg: chooses among a pass, a bucket and tar, by way of the driver where need be.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nodeferry_sync::{
    Cancel, Change, Kind, Ledger, Location, Options, Pass, Progress, Route, Scope, Summary,
};
use tokio::sync::{Mutex, OnceCell};
use tokio::task::spawn_blocking;

use super::end::{Access, End};
use super::target::Target;
use super::{Placement, Report};
use crate::bucket::{self, Bucket, Direction};
use crate::node::{tar, unless_cancelled};
use crate::staging::Staging;
use crate::{Error, Host, Result};

pub(super) struct Settings {
    pub(super) host: Arc<Host>,
    pub(super) placement: Placement,
    pub(super) options: Options,
    pub(super) scope: Scope,
    pub(super) dry_run: bool,
}

/// A source or destination as the user named it, which several legs may share.
pub(super) struct Side {
    pub(super) end: End,
    /// What a destination was before anything was copied. Asking again would make a second node
    /// copy into the folder that the first has just made.
    pub(super) before: OnceCell<Option<Kind>>,
    /// A source's copy on the driver, for a destination that cannot read it where it is.
    staged: OnceCell<Staged>,
    /// Where that copy is made. It outlasts an attempt, so that the next one resumes.
    staging: OnceCell<Arc<Staging>>,
    /// A destination's ledgers, by the target inside it.
    ledgers: Mutex<HashMap<String, Ledger>>,
}

impl Side {
    pub(super) fn new(end: End) -> Self {
        Self {
            end,
            before: OnceCell::new(),
            staged: OnceCell::new(),
            staging: OnceCell::new(),
            ledgers: Mutex::default(),
        }
    }

    /// Why the copy on the driver lacks some of the source, if it does.
    fn gaps(&self) -> Option<&Error> {
        self.staged.get()?.gaps.as_ref()
    }
}

struct Staged {
    path: PathBuf,
    gaps: Option<Error>,
    _staging: Arc<Staging>,
}

pub(super) struct Attempt<'a> {
    pub(super) source: &'a Side,
    pub(super) destination: &'a Side,
    pub(super) settings: &'a Settings,
    pub(super) progress: &'a Arc<Progress>,
    pub(super) cancel: &'a Cancel,
    pub(super) report: &'a mut Report,
}

/// What a blocking pass takes to its thread.
struct Work {
    options: Options,
    scope: Scope,
    dry_run: bool,
    progress: Arc<Progress>,
    cancel: Cancel,
}

impl<'a> Attempt<'a> {
    pub(super) async fn run(&mut self, target: &Target) -> Result<()> {
        let source = &self.source.end;
        let connect = futures::future::try_join(source.access(), target.end.access());
        let (from, to) = unless_cancelled(self.cancel, connect).await??;
        self.admit(&from)?;
        self.admit(&to)?;

        let outcome = match (from, to, &target.end) {
            (Access::Bucket(bucket), _, End::Driver(path)) => {
                self.work().with_bucket(bucket.clone(), path, Direction::Download).await
            }
            (from, Access::Passes(to), _) => {
                let from = match from {
                    Access::Passes(location) => target.source_link.apply(location),
                    Access::Tar { link, path, .. } => {
                        Location::driver(self.on_driver(from).await?).on_behalf_of(link.identity(), path)
                    }
                    Access::Bucket(_) => Location::driver(self.on_driver(from).await?),
                };
                let to = target.link.apply(to);
                self.work().pass(from, to.clone(), self.ledger(&target.end, to).await?).await
            }
            (from, Access::Bucket(bucket), _) => {
                let bucket = if let End::Driver(_) = source { bucket.clone() } else { bucket.unrecorded() };
                let source = self.on_driver(from).await?;
                self.work().with_bucket(bucket, source, Direction::Upload).await
            }
            (from, Access::Tar { link, path, .. }, _) => {
                let source = self.on_driver(from).await?;
                let sent =
                    tar::send(link, source, path, &self.settings.options, self.progress, self.cancel).await;
                sent.map(|summary| (summary, Vec::new()))
            }
        };
        match outcome {
            Ok((summary, changes)) => {
                self.report.changes = changes;
                self.record(summary);
                self.source.gaps().cloned().map_or(Ok(()), Err)
            }
            Err(error) => {
                self.record(partial(&error).cloned().unwrap_or_default());
                self.report.summary.warnings.extend(self.source.gaps().map(Error::to_string));
                Err(error)
            }
        }
    }

    /// Refuses what tar cannot do, and otherwise says that it is used.
    fn admit(&mut self, access: &Access<'_>) -> Result<()> {
        let Settings { options, dry_run, .. } = self.settings;
        match access {
            Access::Passes(_) => {}
            Access::Bucket(_) => _ = self.report.routes.insert("bucket"),
            Access::Tar { link, why, .. } => {
                let unfit = format!("{}: the agent cannot run there: {why}", link.name());
                let flags = [
                    ("--delete", options.delete),
                    ("--dry-run", *dry_run),
                    ("--route direct", options.route == Route::Direct),
                ];
                if let Some((flag, _)) = flags.iter().find(|(_, given)| *given) {
                    return Err(Error::failure(format!(
                        "{unfit}; tar can make a whole copy, but not with {flag}"
                    )));
                }
                tracing::warn!("{unfit}; making a whole copy with tar instead");
                self.report.routes.insert("tar");
            }
        }
        Ok(())
    }

    /// The source as a path on the driver, where it is first copied if it is elsewhere.
    async fn on_driver(&mut self, access: Access<'_>) -> Result<&'a Path> {
        let source = self.source;
        if let End::Driver(path) = &source.end {
            return Ok(path);
        }
        Ok(&source.staged.get_or_try_init(|| self.stage(access)).await?.path)
    }

    async fn stage(&mut self, access: Access<'_>) -> Result<Staged> {
        let Self { source, settings, .. } = *self;
        let new_staging = async || Staging::new(&settings.host.state().staging()?).map(Arc::new);
        let staging = match access {
            // It cannot resume, and unpacks only into an empty folder.
            Access::Tar { .. } => new_staging().await?,
            _ => Arc::clone(source.staging.get_or_try_init(new_staging).await?),
        };
        // `delete` drops what an earlier attempt brought, and the source has lost since.
        let options = Options { delete: true, fsync: false, peers: None, ..settings.options.clone() };
        let work = Work { options, dry_run: false, ..self.work() };
        let path = staging.path().join("copy").join(source.end.name().unwrap_or("contents".as_ref()));
        let outcome = match access {
            Access::Tar { link, path, .. } => {
                let path = tar::fetch(link, path, &staging, &work.options, self.cancel).await?;
                return Ok(Staged { path, gaps: None, _staging: staging });
            }
            Access::Bucket(bucket) => work.with_bucket(bucket.unrecorded(), &path, Direction::Download).await,
            Access::Passes(from) => work.pass(from, Location::driver(&path), Ledger::default()).await,
        };
        let (Summary { routes, warnings, .. }, gaps) = match outcome {
            Ok((summary, _)) => (summary, None),
            // A path that cannot be read stops no other.
            Err(error) if is_incomplete(&error) && path.is_dir() => {
                (partial(&error).cloned().unwrap_or_default(), Some(error))
            }
            Err(error) => return Err(error),
        };
        self.record(Summary { routes, warnings, ..Summary::default() });
        Ok(Staged { path, gaps, _staging: staging })
    }

    /// Has the ledger read in the background while a node connects, if it is plain which one is needed.
    pub(super) async fn preload_ledger(&self) {
        let end = &self.destination.end;
        if let (End::Node(..), End::Driver(path), Placement::Onto) =
            (&self.source.end, end, self.settings.placement)
            && path.is_dir()
            && let Ok(ledger) = self.ledger(end, Location::driver(path)).await
        {
            spawn_blocking(move || ledger.preload());
        }
    }

    async fn ledger(&self, target: &End, location: Location) -> Result<Ledger> {
        let mut ledgers = self.destination.ledgers.lock().await;
        if let Some(ledger) = ledgers.get(&target.to_string()) {
            return Ok(ledger.clone());
        }
        let Options { delete, peers, .. } = &self.settings.options;
        let ledger = match self.settings.host.state().ledgers() {
            Ok(folder) => spawn_blocking(move || Ledger::open(&folder, &location)).await??,
            // A plain copy works on a read-only home. It only has more to compare the next time.
            Err(_) if !delete && peers.is_none() => Ledger::default(),
            Err(error) => return Err(error),
        };
        ledgers.insert(target.to_string(), ledger.clone());
        Ok(ledger)
    }

    /// Ask once the source is staged: what a copy with gaps lacks may still exist, so nothing is deleted.
    fn work(&self) -> Work {
        let Settings { options, scope, dry_run, .. } = self.settings;
        Work {
            options: Options { delete: options.delete && self.source.gaps().is_none(), ..options.clone() },
            scope: scope.clone(),
            dry_run: *dry_run,
            progress: Arc::clone(self.progress),
            cancel: self.cancel.clone(),
        }
    }

    fn record(&mut self, summary: Summary) {
        self.report.routes.extend(summary.routes.direct.then_some("direct"));
        self.report.routes.extend(summary.routes.exec.then_some("exec"));
        self.report.summary.absorb(summary);
    }
}

fn pass_error(error: &Error) -> Option<&nodeferry_sync::Error> {
    match error.downcast_ref() {
        Some(bucket::Error::Sync(error)) => Some(error),
        _ => error.downcast_ref(),
    }
}

/// What a pass that failed did copy.
fn partial(error: &Error) -> Option<&Summary> {
    pass_error(error)?.partial()
}

fn is_incomplete(error: &Error) -> bool {
    pass_error(error).is_some_and(|error| error.kind() == nodeferry_sync::ErrorKind::Incomplete)
}

impl Work {
    async fn pass(self, from: Location, to: Location, ledger: Ledger) -> Result<(Summary, Vec<Change>)> {
        spawn_blocking(move || {
            let Self { options, scope, progress, cancel, dry_run } = &self;
            let pass =
                Pass { source: &from, destination: &to, ledger: &ledger, options, scope, progress, cancel };
            Ok(if *dry_run { (Summary::default(), pass.preview()?) } else { (pass.run()?, Vec::new()) })
        })
        .await?
    }

    async fn with_bucket(
        self,
        bucket: Bucket,
        driver: &Path,
        direction: Direction,
    ) -> Result<(Summary, Vec<Change>)> {
        let driver = driver.to_owned();
        spawn_blocking(move || {
            let Self { options, scope, progress, cancel, dry_run } = &self;
            let pass = bucket::Pass {
                bucket: &bucket,
                driver: &driver,
                direction,
                options,
                scope,
                progress,
                cancel,
            };
            Ok(if *dry_run { (Summary::default(), pass.outstanding()?) } else { (pass.run()?, Vec::new()) })
        })
        .await?
    }
}
