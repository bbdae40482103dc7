//! What the legs of a copy share about its source or its destination.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use nodeferry_base::{Error, Result};
use nodeferry_sync::{Kind, Ledger, Location, Options};
use tokio::sync::{Mutex, OnceCell};
use tokio::task::spawn_blocking;

use super::end::End;
use super::{Placement, Settings};
use crate::staging::Staging;

/// A source or destination as the user named it, which several legs may share.
pub(super) struct Side {
    pub(super) end: End,
    /// What a destination was before anything was copied. Asking again would make a second node
    /// copy into the folder that the first has just made.
    pub(super) before: OnceCell<Option<Kind>>,
    /// A source's copy on the driver, for a destination that cannot read it where it is.
    pub(super) staged: OnceCell<Staged>,
    /// Where that copy is made. It outlasts an attempt, so that the next one resumes.
    pub(super) staging: OnceCell<Arc<Staging>>,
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
    pub(super) fn gaps(&self) -> Option<&Error> {
        self.staged.get()?.gaps.as_ref()
    }

    /// The ledger of `target`, which is this destination or lies inside it.
    pub(super) async fn ledger(
        &self,
        target: &End,
        location: Location,
        settings: &Settings,
    ) -> Result<Ledger> {
        let mut ledgers = self.ledgers.lock().await;
        if let Some(ledger) = ledgers.get(&target.to_string()) {
            return Ok(ledger.clone());
        }
        let Options { delete, peers, .. } = &settings.options;
        let ledger = match settings.host.state().ledgers() {
            Ok(folder) => spawn_blocking(move || Ledger::open(&folder, &location)).await??,
            // A plain copy works on a read-only home. It only has more to compare the next time.
            Err(_) if !delete && peers.is_none() => Ledger::default(),
            Err(error) => return Err(error),
        };
        ledgers.insert(target.to_string(), ledger.clone());
        Ok(ledger)
    }

    /// Reads the ledger in the background, if it is plain already that this folder is the target.
    pub(super) async fn preload_ledger(&self, settings: &Settings) {
        if let (End::Driver(path), Placement::Onto) = (&self.end, settings.placement)
            && path.is_dir()
            && let Ok(ledger) = self
                .ledger(&self.end, Location::driver(path), settings)
                .await
        {
            spawn_blocking(move || ledger.preload());
        }
    }
}

pub(super) struct Staged {
    pub(super) path: PathBuf,
    pub(super) gaps: Option<Error>,
    pub(super) _staging: Arc<Staging>,
}
