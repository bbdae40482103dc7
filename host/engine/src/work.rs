//! What a copy and a job both hand to a pass, and what its failure tells them.

use std::path::Path;
use std::sync::Arc;

use nodeferry_sync::{Cancel, ErrorKind, Ledger, Location, Options, Pass, Progress, Scope, Summary};

use crate::Error;
use crate::bucket::{self, Bucket, Direction};

/// All of a pass but its ends. It owns its parts, so that it can move to a blocking thread.
#[derive(Default)]
pub(crate) struct Work {
    pub options: Options,
    pub scope: Scope,
    pub progress: Arc<Progress>,
    pub cancel: Cancel,
}

impl Work {
    pub(crate) fn between<'a>(
        &'a self,
        source: &'a Location,
        destination: &'a Location,
        ledger: &'a Ledger,
    ) -> Pass<'a> {
        let Self { options, scope, progress, cancel } = self;
        Pass { source, destination, ledger, options, scope, progress, cancel }
    }

    pub(crate) fn with_bucket<'a>(
        &'a self,
        bucket: &'a Bucket,
        driver: &'a Path,
        direction: Direction,
    ) -> bucket::Pass<'a> {
        let Self { options, scope, progress, cancel } = self;
        bucket::Pass { bucket, driver, direction, options, scope, progress, cancel }
    }
}

impl Error {
    /// What a pass that failed did copy.
    pub(crate) fn partial(&self) -> Summary {
        self.of_pass().and_then(|error| error.partial()).cloned().unwrap_or_default()
    }

    /// Whether a pass reached both ends, and copied all but some paths.
    pub(crate) fn is_incomplete(&self) -> bool {
        self.of_pass().is_some_and(|error| error.kind() == ErrorKind::Incomplete)
    }

    pub(crate) fn is_source_missing(&self) -> bool {
        self.of_pass().is_some_and(|error| error.kind() == ErrorKind::SourceMissing)
    }

    fn of_pass(&self) -> Option<&nodeferry_sync::Error> {
        match self.downcast_ref() {
            Some(bucket::Error::Sync(error)) => Some(error),
            _ => self.downcast_ref(),
        }
    }
}
