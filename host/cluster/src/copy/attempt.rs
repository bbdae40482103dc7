//! One try at a leg: a pass, or tar by way of the driver.

use std::path::Path;
use std::sync::Arc;

use nodeferry_base::{Code, Error, Result};
use nodeferry_bucket::Bucket;
use nodeferry_sync::Seat;
use nodeferry_sync::{
    Cancel, Change, Charge, Ledger, Links, Location, Options, Progress, Route, Summary,
};
use tokio::task::spawn_blocking;

use super::end::{Access, End};
use super::side::{Side, Staged};
use super::target::Target;
use super::{Report, Settings};
use crate::node::{tar, unless_cancelled};
use crate::staging::Staging;
use crate::work::{Work, copied_before};

pub(super) struct Attempt<'a> {
    pub(super) source: &'a Side,
    pub(super) destination: &'a Side,
    pub(super) settings: &'a Settings,
    pub(super) progress: &'a Arc<Progress>,
    pub(super) cancel: &'a Cancel,
    pub(super) report: &'a mut Report,
    /// If other legs send the same source to other nodes.
    pub(super) seat: Option<Seat>,
}

impl<'a> Attempt<'a> {
    pub(super) async fn run(&mut self, target: &Target) -> Result<()> {
        let source = &self.source.end;
        let connect = futures::future::try_join(source.access(), target.end.access());
        let (from, to) = unless_cancelled(self.cancel, connect).await??;
        self.admit(&from)?;
        self.admit(&to)?;
        if let (Access::Bucket(from), Access::Bucket(to)) = (&from, &to) {
            check_apart(from, to, &self.settings.options)?;
        }

        let outcome = match (from, to) {
            (from, Access::Passes(to) | Access::Bucket(to)) => self.pass(from, to, target).await,
            (from, Access::Tar { link, path, .. }) => {
                let source = self.on_driver(from).await?;
                let sent = tar::send(
                    link,
                    source,
                    path,
                    &self.work().options,
                    self.progress,
                    self.cancel,
                )
                .await;
                sent.map(|summary| Done {
                    summary,
                    ..Done::default()
                })
            }
        };
        match outcome {
            Ok(Done {
                summary,
                changes,
                charge,
            }) => {
                self.report.charge = charge;
                self.report.changes = changes;
                self.record(summary);
                self.source.gaps().cloned().map_or(Ok(()), Err)
            }
            Err(error) => {
                self.record(copied_before(&error));
                self.report
                    .summary
                    .warnings
                    .extend(self.source.gaps().map(Error::to_string));
                Err(error)
            }
        }
    }

    async fn pass(&mut self, from: Access<'_>, to: Location, target: &Target) -> Result<Done> {
        // Release 0.1 kept a record only of copies between the driver and a bucket.
        let bucket = match (&self.source.end, &target.end) {
            (End::Bucket(bucket), End::Driver(_)) | (End::Driver(_), End::Bucket(bucket)) => {
                Some(bucket.clone())
            }
            _ => None,
        };
        let from = match from {
            Access::Passes(location) | Access::Bucket(location) => target
                .source_link
                .apply(location)
                .following(self.settings.options.links),
            Access::Tar { link, path, .. } => {
                Location::driver(self.on_driver(from).await?).on_behalf_of(link.identity(), path)
            }
        };
        let to = target.link.apply(to);
        let ledger = self
            .destination
            .ledger(&target.end, to.clone(), self.settings)
            .await?;
        let mut work = self.work();
        work.options.fanout = self.seat.take();
        work.scope.single = target
            .single
            .clone()
            .filter(|_| self.report.reconnections == 0);
        between(work, [from, to], ledger, bucket, self.settings.dry_run).await
    }

    /// Refuses what tar cannot do, and otherwise says that it is used.
    fn admit(&mut self, access: &Access<'_>) -> Result<()> {
        let Settings {
            options, dry_run, ..
        } = self.settings;
        match access {
            Access::Passes(_) => {}
            Access::Bucket(..) => _ = self.report.routes.insert("bucket"),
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
        Ok(&source
            .staged
            .get_or_try_init(|| self.stage(access))
            .await?
            .path)
    }

    async fn stage(&mut self, access: Access<'_>) -> Result<Staged> {
        let Self {
            source, settings, ..
        } = *self;
        let new_staging = async || Staging::new(&settings.host.state().staging()?).map(Arc::new);
        let staging = match access {
            // It cannot resume, and unpacks only into an empty folder.
            Access::Tar { .. } => new_staging().await?,
            _ => Arc::clone(source.staging.get_or_try_init(new_staging).await?),
        };
        // `delete` drops what an earlier attempt brought, and the source has lost since.
        let mut work = self.work();
        work.options = Options {
            delete: true,
            fsync: false,
            peers: None,
            ..work.options
        };
        let path = staging
            .path()
            .join("copy")
            .join(source.end.name().unwrap_or("contents".as_ref()));
        let outcome = match access {
            Access::Tar { link, path, .. } => {
                let copy = tar::fetch(link, path, &staging, &work.options, self.cancel).await?;
                let location = Location::driver(&copy).on_behalf_of(link.identity(), path);
                let gaps = spawn_blocking(move || check_links(&location, &work.options))
                    .await?
                    .err();
                return Ok(Staged {
                    path: copy,
                    gaps,
                    _staging: staging,
                });
            }
            Access::Passes(from) | Access::Bucket(from) => {
                let from = from.following(work.options.links);
                between(
                    work,
                    [from, Location::driver(&path)],
                    Ledger::default(),
                    None,
                    false,
                )
                .await
            }
        };
        let (
            Summary {
                routes, warnings, ..
            },
            gaps,
        ) = match outcome {
            Ok(done) => (done.summary, None),
            // A path that cannot be read stops no other.
            Err(error) if error.code() == Code::Incomplete && path.is_dir() => {
                (copied_before(&error), Some(error))
            }
            Err(error) => return Err(error),
        };
        self.record(Summary {
            routes,
            warnings,
            ..Summary::default()
        });
        Ok(Staged {
            path,
            gaps,
            _staging: staging,
        })
    }

    /// Ask once the source is staged: what a copy with gaps lacks may still exist, so nothing is deleted.
    fn work(&self) -> Work {
        let Settings { options, scope, .. } = self.settings;
        let delete = options.delete && self.source.gaps().is_none();
        // Links were dealt with where they came from. Those of a node or a bucket are never followed here.
        let links = if self.source.staged.initialized() {
            Links::Keep
        } else {
            options.links
        };
        Work {
            options: Options {
                delete,
                links,
                ..options.clone()
            },
            scope: scope.clone(),
            progress: Arc::clone(self.progress),
            cancel: self.cancel.clone(),
        }
    }

    fn record(&mut self, summary: Summary) {
        self.report.routes.extend(summary.routes.names());
        self.report.summary.absorb(summary);
    }
}

/// Refuses two places in one store of which one would copy or delete the other. A pass cannot tell,
/// since a store has no inodes.
fn check_apart(from: &Location, to: &Location, options: &Options) -> Result<()> {
    for (inner, outer, is_danger) in [(to, from, true), (from, to, options.delete)] {
        let path = inner
            .inside(outer)
            .filter(|path| !options.excludes.covers(path, true));
        if let Some(path) = path.filter(|_| is_danger) {
            return Err(nodeferry_sync::Error::nested(inner, outer, &path).into());
        }
    }
    Ok(())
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

/// Returns about what a change takes until it has been sent: in the report, in the account and as JSON.
fn reply_size(change: &Change) -> usize {
    256 + 2 * change.path.as_bytes().len() + 3 * change.path.to_string().len()
}

/// What a pass did, or in a dry run what it would change.
#[derive(Default)]
struct Done {
    summary: Summary,
    changes: Vec<Change>,
    charge: Option<Charge>,
}

/// `bucket` is one of the ends, if it may have a record of copies to or from the other.
async fn between(
    work: Work,
    [from, to]: [Location; 2],
    ledger: Ledger,
    bucket: Option<Bucket>,
    dry_run: bool,
) -> Result<Done> {
    spawn_blocking(move || {
        let pass = work.between(&from, &to, &ledger);
        bucket
            .iter()
            .try_for_each(|bucket| bucket.import_record(&pass))?;
        if !dry_run {
            return Ok(Done {
                summary: pass.run()?,
                ..Done::default()
            });
        }
        let changes = pass.dry_run()?;
        let bytes = changes.iter().map(reply_size).sum();
        let charge = work
            .options
            .memory
            .as_ref()
            .map(|memory| memory.charge(bytes))
            .transpose()?;
        Ok(Done {
            changes,
            charge,
            ..Done::default()
        })
    })
    .await?
}
