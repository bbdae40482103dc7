//! What a job keeps on disk for the next process that runs it.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use nodeferry_sync::{Location, RelativePath};
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::plan::Plan;
use super::rules::{Hold, Rules};
use super::running::{Job, JobState, Mode};
use super::series::Proof;
use super::sightings::Sightings;
use super::status::{HopState, HopStatus};
use crate::Result;
use crate::state::Record;

#[derive(Default, Serialize, Deserialize)]
struct JobRecord {
    holds: BTreeSet<Hold>,
    whole: Vec<String>,
    /// Those of `whole` that have more to show for it than having stood still.
    #[serde(default)]
    declared: BTreeSet<String>,
    #[serde(default)]
    source_found: bool,
    #[serde(default)]
    sightings: Sightings,
    hops: Vec<HopStatus>,
}

impl Record for JobRecord {
    const VERSION: u32 = 1;
}

impl JobState {
    pub(super) fn recorded(record: &Path, plan: &Plan) -> Result<Self> {
        let JobRecord { holds, whole, declared, source_found, mut sightings, hops } =
            JobRecord::read(record)?;
        let exists = |folder: &str| Location::driver(plan.root.join(folder)).is_folder();
        sightings.forget(|folder| !exists(folder));
        let whole = whole.into_iter().filter(|folder| exists(folder));
        let with_proof = |folder: String| {
            let proof = if declared.contains(&folder) { Proof::Declared } else { Proof::Quiet };
            Some((RelativePath::new(folder).ok()?, proof))
        };
        Ok(Self {
            source_found: source_found
                || hops.iter().any(|hop| hop.lane.node.is_some() && hop.last_success.is_some()),
            past: hops.into_iter().map(|hop| (hop.lane.clone(), hop)).collect(),
            rules: Rules::new(holds, plan.depth_of_nodes())?,
            whole: whole.filter_map(with_proof).collect(),
            sightings,
            ..Self::default()
        })
    }
}

impl Job {
    pub(super) fn save_soon(&self) {
        self.save_wanted.notify_one();
    }

    pub(super) async fn keep_saved(self: Arc<Self>) {
        loop {
            self.save_wanted.notified().await;
            self.save().await;
            sleep(Duration::from_secs(2)).await;
        }
    }

    /// Copying matters more than the record of it, so a failure only warns.
    pub(super) async fn save(&self) {
        if let Err(error) = self.save_accounts().await {
            tracing::warn!("{}: {error}", self.plan.name());
        }
        if self.context.mode == Mode::FlushBesideWatch {
            return;
        }
        let path = self.record.lock().await;
        let mut hops = self.hops();
        let record = {
            let state = self.state.lock();
            // A node that left in good order is not worth a later process's mention.
            hops.retain(|hop| hop.state != HopState::Left || state.lanes.contains_key(&hop.lane));
            let names = |wanted: fn(Proof) -> bool| {
                let folders = state.whole.iter().filter(move |(_, proof)| wanted(**proof));
                folders.filter_map(|(folder, _)| folder.as_path().to_str().map(str::to_owned))
            };
            JobRecord {
                holds: state.rules.holds.clone(),
                whole: names(|_| true).collect(),
                declared: names(|proof| proof == Proof::Declared).collect(),
                source_found: state.source_found,
                sightings: state.sightings.clone(),
                hops,
            }
        };
        let target = path.clone();
        if let Err(error) = async { spawn_blocking(move || record.write(&target)).await? }.await {
            tracing::warn!("{}: {error}", self.plan.name());
        }
    }
}
