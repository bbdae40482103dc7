//! Scans the driver for its checkpoints, for the decisions that depend on which are whole.

use std::collections::BTreeSet;
use std::sync::Arc;

use nodeferry_base::{Error, Result};
use nodeferry_sync::Cancel;
use nodeferry_sync::{Arrival, RelativePath};
use tokio::task::spawn_blocking;

use super::Job;
use crate::paths::Paths;
use crate::state::series::{Checkpoint, Proof, Series};
use crate::state::sightings::mark;

impl Job {
    /// Returns every series that has a checkpoint `within`.
    pub(super) async fn series(&self, within: &Paths) -> Result<Vec<Series>> {
        self.load_catalog().await;
        let holds = self.read(|state, _| {
            state
                .rules()
                .in_root
                .clone()
                .with_checkpoints(state.recognizer(), Arrival::AsGroups)
        });
        let finished = self.read(|state, _| state.finished_folders());
        if holds.is_empty() && finished.is_empty() || within.is_empty() {
            return Ok(Vec::new());
        }
        let root = self.root.clone();
        let excludes = self.plan.options.excludes.clone();
        let paths = within.listed();
        let ledger = self.plan.gathers_parts().then(|| Arc::clone(&self.ledger));
        let found = spawn_blocking(move || {
            let root = root.location(&Cancel::new())?;
            let listing = root.scan(paths.as_deref(), &excludes)?;
            let found = holds.classify(&listing, &finished);
            let folders: Vec<_> = found.held.iter().chain(found.finished.iter()).collect();
            let parts = match ledger {
                Some(ledger) => ledger.of(&root)?.contributors(&listing, &folders)?,
                None => vec![BTreeSet::new(); folders.len()],
            };
            let describe = |(path, parts): (&RelativePath, BTreeSet<_>)| {
                let files = || {
                    listing
                        .subtree(path)
                        .iter()
                        .filter(|entry| !entry.is_folder())
                };
                Checkpoint {
                    path: path.clone(),
                    proof: if holds.is_marked(&listing, path) {
                        Proof::Declared
                    } else {
                        Proof::None
                    },
                    parts: parts.iter().map(|node| mark(node, 0)).collect(),
                    turn: 0,
                    is_file: listing.get(path).is_some_and(|entry| !entry.is_folder()),
                    record: None,
                    files: files().count(),
                    bytes: files().fold(0, |sum, file| sum.saturating_add(file.size())),
                    modified: files()
                        .map(|file| file.status.modified)
                        .max()
                        .unwrap_or_default(),
                }
            };
            Ok::<Vec<_>, Error>(folders.into_iter().zip(parts).map(describe).collect())
        })
        .await??;
        Ok(self.update(|state, _| state.series(found, within)))
    }
}
