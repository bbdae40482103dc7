//! One try at a leg: chooses among a pass, a bucket and tar, by way of the driver where need be.

use std::path::Path;
use std::sync::Arc;

use nodeferry_sync::{Cancel, Change, Ledger, Links, Location, Options, Progress, Route, Summary};
use tokio::task::spawn_blocking;

use super::end::{Access, End};
use super::side::{Side, Staged};
use super::target::Target;
use super::{Report, Settings};
use crate::bucket::{Bucket, Direction};
use crate::node::{tar, unless_cancelled};
use crate::staging::Staging;
use crate::work::Work;
use crate::{Error, Result};

pub(super) struct Attempt<'a> {
    pub(super) source: &'a Side,
    pub(super) destination: &'a Side,
    pub(super) settings: &'a Settings,
    pub(super) progress: &'a Arc<Progress>,
    pub(super) cancel: &'a Cancel,
    pub(super) report: &'a mut Report,
}

impl<'a> Attempt<'a> {
    pub(super) async fn run(&mut self, target: &Target) -> Result<()> {
        let (source, dry_run) = (&self.source.end, self.settings.dry_run);
        let connect = futures::future::try_join(source.access(), target.end.access());
        let (from, to) = unless_cancelled(self.cancel, connect).await??;
        self.admit(&from)?;
        self.admit(&to)?;

        let links = self.settings.options.links;
        let outcome = match (from, to, &target.end) {
            (Access::Bucket(bucket), _, End::Driver(path)) => {
                with_bucket(self.work(), bucket.clone(), path, Direction::Download, dry_run).await
            }
            (from, Access::Passes(to), _) => {
                let from = match from {
                    Access::Passes(location) => target.source_link.apply(location).following(links),
                    Access::Tar { link, path, .. } => {
                        Location::driver(self.on_driver(from).await?).on_behalf_of(link.identity(), path)
                    }
                    Access::Bucket(_) => Location::driver(self.on_driver(from).await?),
                };
                let to = target.link.apply(to);
                let ledger = self.destination.ledger(&target.end, to.clone(), self.settings).await?;
                between(self.work(), from, to, ledger, dry_run).await
            }
            (from, Access::Bucket(bucket), _) => {
                let bucket = if let End::Driver(_) = source { bucket.clone() } else { bucket.unrecorded() };
                let source = self.on_driver(from).await?;
                with_bucket(self.work(), bucket, source, Direction::Upload, dry_run).await
            }
            (from, Access::Tar { link, path, .. }, _) => {
                let source = self.on_driver(from).await?;
                let sent =
                    tar::send(link, source, path, &self.work().options, self.progress, self.cancel).await;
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
                self.record(error.partial());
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
        let mut work = self.work();
        work.options = Options { delete: true, fsync: false, peers: None, ..work.options };
        let path = staging.path().join("copy").join(source.end.name().unwrap_or("contents".as_ref()));
        let outcome = match access {
            Access::Tar { link, path, .. } => {
                let copy = tar::fetch(link, path, &staging, &work.options, self.cancel).await?;
                let location = Location::driver(&copy).on_behalf_of(link.identity(), path);
                let gaps = spawn_blocking(move || check_links(&location, &work.options)).await?.err();
                return Ok(Staged { path: copy, gaps, _staging: staging });
            }
            Access::Bucket(bucket) => {
                with_bucket(work, bucket.unrecorded(), &path, Direction::Download, false).await
            }
            Access::Passes(from) => {
                let from = from.following(work.options.links);
                between(work, from, Location::driver(&path), Ledger::default(), false).await
            }
        };
        let (Summary { routes, warnings, .. }, gaps) = match outcome {
            Ok((summary, _)) => (summary, None),
            // A path that cannot be read stops no other.
            Err(error) if error.is_incomplete() && path.is_dir() => (error.partial(), Some(error)),
            Err(error) => return Err(error),
        };
        self.record(Summary { routes, warnings, ..Summary::default() });
        Ok(Staged { path, gaps, _staging: staging })
    }

    /// Ask once the source is staged: what a copy with gaps lacks may still exist, so nothing is deleted.
    fn work(&self) -> Work {
        let Settings { options, scope, .. } = self.settings;
        let delete = options.delete && self.source.gaps().is_none();
        // Links were dealt with where they came from. Those of a node or a bucket are never followed here.
        let links = if self.source.staged.initialized() { Links::Keep } else { options.links };
        Work {
            options: Options { delete, links, ..options.clone() },
            scope: scope.clone(),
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

/// Fails if `options` ask for it and a copy of `source` would have links that lead nowhere.
fn check_links(source: &Location, options: &Options) -> Result<()> {
    if options.links != Links::Check {
        return Ok(());
    }
    match &source.check_links(&source.scan(None, &options.excludes)?)?[..] {
        [] => Ok(()),
        dangling => Err(nodeferry_sync::Error::incomplete(dangling, Summary::default()).into()),
    }
}

/// What a pass did, or in a dry run what it would change.
type Done = (Summary, Vec<Change>);

async fn between(work: Work, from: Location, to: Location, ledger: Ledger, dry_run: bool) -> Result<Done> {
    spawn_blocking(move || {
        let pass = work.between(&from, &to, &ledger);
        Ok(if dry_run { (Summary::default(), pass.preview()?) } else { (pass.run()?, Vec::new()) })
    })
    .await?
}

async fn with_bucket(
    work: Work,
    bucket: Bucket,
    driver: &Path,
    direction: Direction,
    dry_run: bool,
) -> Result<Done> {
    let driver = driver.to_owned();
    spawn_blocking(move || {
        let pass = work.with_bucket(&bucket, &driver, direction);
        Ok(if dry_run { (Summary::default(), pass.outstanding()?) } else { (pass.run()?, Vec::new()) })
    })
    .await?
}
