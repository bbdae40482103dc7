//! One source into one destination, starting again when a connection is lost.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nodeferry_base::jittered;
use nodeferry_base::{Error, ErrorKind, Result};
use nodeferry_sync::Fanout;
use nodeferry_sync::{Cancel, Change, Charge, Progress, Summary};

use super::Settings;
use super::attempt::Attempt;
use super::end::End;
use super::side::Side;
use super::target::Target;
use super::wildcard;
use crate::node::unless_cancelled;

/// How often a leg starts again after losing a connection.
const MAX_RECONNECTIONS: u32 = 20;

/// How long a lost node is waited for: enough for an API server or a container to restart.
const OUTAGE: Duration = Duration::from_secs(60);

const FIRST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// What a leg did. It may have copied some files even if it failed.
#[derive(Default)]
pub struct Report {
    /// The node that tells this leg from the others.
    pub node: Option<String>,
    pub summary: Summary,
    /// What carried files: `direct`, `exec`, `peer`, `signed`, `tar` or `bucket`.
    pub routes: BTreeSet<&'static str>,
    /// What a dry run would have changed.
    pub changes: Vec<Change>,
    /// The memory that `changes` count for.
    pub charge: Option<Charge>,
    pub reconnections: u32,
    pub error: Option<Error>,
}

pub struct Leg {
    pub(super) node: Option<String>,
    pub(super) source: Result<Arc<Side>>,
    pub(super) destination: Result<Arc<Side>>,
    pub(super) settings: Arc<Settings>,
    pub(super) progress: Arc<Progress>,
}

impl Leg {
    pub fn progress(&self) -> Arc<Progress> {
        Arc::clone(&self.progress)
    }

    pub(super) async fn run(self, cancel: &Cancel) -> Report {
        let mut report = Report {
            node: self.node.clone(),
            ..Report::default()
        };
        report.error = self.persist(&mut report, cancel).await.err();
        report
    }

    async fn persist(&self, report: &mut Report, cancel: &Cancel) -> Result<()> {
        let source = self.source.clone()?;
        let destination = self.destination.clone()?;
        let Self {
            settings, progress, ..
        } = self;
        let _turn = unless_cancelled(cancel, settings.host.budget().pass_turn()).await?;
        let expanded = unless_cancelled(cancel, wildcard::expand(&source.end, settings)).await??;
        let (source, settings) = &expanded.unwrap_or((source, Arc::clone(settings)));
        if let End::Node(..) = source.end {
            // Connecting takes long enough to hide this.
            destination.preload_ledger(settings).await;
        }
        let mut attempt = Attempt {
            source,
            destination: &destination,
            settings,
            progress,
            cancel,
            report,
            seat: settings.fanout.as_ref().map(Fanout::seat),
        };
        // A node that cannot be reached in the first place fails at once.
        let target =
            unless_cancelled(cancel, Target::choose(&source.end, &destination, settings)).await??;
        loop {
            match attempt.run(&target).await {
                Err(error)
                    if is_loss(&error) && attempt.report.reconnections < MAX_RECONNECTIONS =>
                {
                    cancel.check()?;
                    tracing::warn!("{error}; connecting again, to resume");
                    attempt.report.reconnections += 1;
                }
                result => return result,
            }
            unless_cancelled(cancel, outlast_outage(&source.end, &target.end)).await??;
        }
    }
}

async fn outlast_outage(source: &End, destination: &End) -> Result<()> {
    let deadline = Instant::now() + OUTAGE;
    let mut pause = FIRST_PAUSE;
    loop {
        tokio::time::sleep(jittered(pause)).await;
        pause = LONGEST_PAUSE.min(pause * 2);
        match futures::try_join!(source.access(), destination.access()).map(drop) {
            Err(error) if may_pass(&error) && Instant::now() < deadline => {}
            result => return result,
        }
    }
}

fn is_loss(error: &Error) -> bool {
    match error.downcast_ref::<nodeferry_sync::Error>() {
        Some(error) => error.is_connection_lost(),
        None => error.kind() == ErrorKind::Unavailable,
    }
}

/// A node that is gone stays gone. But an API server that has just restarted refuses all sorts of
/// requests for a moment, and a container that is stopping fails in all sorts of ways.
fn may_pass(error: &Error) -> bool {
    !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Usage)
}
