//! What a copy and a job both hand to a pass, and what its failure tells them.

use std::sync::Arc;

use nodeferry_base::Error;
use nodeferry_sync::{Cancel, Ledger, Location, Options, Pass, Progress, Scope, Summary};

/// All of a pass but its ends. It owns its parts, so that it can move to a blocking thread.
#[derive(Default)]
pub struct Work {
    pub options: Options,
    pub scope: Scope,
    pub progress: Arc<Progress>,
    pub cancel: Cancel,
}

impl Work {
    pub fn between<'a>(
        &'a self,
        source: &'a Location,
        destination: &'a Location,
        ledger: &'a Ledger,
    ) -> Pass<'a> {
        let Self {
            options,
            scope,
            progress,
            cancel,
        } = self;
        Pass {
            source,
            destination,
            ledger,
            options,
            scope,
            progress,
            cancel,
        }
    }
}

/// Returns what a pass that failed with `error` did copy.
pub fn copied_before(error: &Error) -> Summary {
    error
        .downcast_ref()
        .and_then(nodeferry_sync::Error::partial)
        .cloned()
        .unwrap_or_default()
}
