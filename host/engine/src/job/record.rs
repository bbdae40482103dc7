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
use super::status::{HopState, HopStatus};
use crate::Result;
use crate::state::Record;

#[derive(Default, Serialize, Deserialize)]
struct JobRecord {
    holds: BTreeSet<Hold>,
    whole: Vec<String>,
    hops: Vec<HopStatus>,
}

impl Record for JobRecord {
    const VERSION: u32 = 1;
}

impl JobState {
    pub(super) fn recorded(record: &Path, plan: &Plan) -> Result<Self> {
        let JobRecord { holds, whole, hops } = JobRecord::read(record)?;
        let whole = whole.into_iter().filter(|folder| Location::driver(plan.root.join(folder)).is_folder());
        Ok(Self {
            past: hops.into_iter().map(|hop| (hop.lane.clone(), hop)).collect(),
            rules: Rules::new(holds, plan.depth_of_nodes())?,
            whole: whole.filter_map(|folder| RelativePath::new(folder).ok()).collect(),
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
        if self.context.mode == Mode::FlushBesideWatch {
            return;
        }
        let path = self.record.lock().await;
        let mut hops = self.hops();
        let record = {
            let state = self.state.lock();
            // A node that left in good order is not worth a later process's mention.
            hops.retain(|hop| hop.state != HopState::Left || state.lanes.contains_key(&hop.lane));
            let whole = state.whole.iter().filter_map(|folder| folder.as_path().to_str().map(str::to_owned));
            JobRecord { holds: state.rules.holds.clone(), whole: whole.collect(), hops }
        };
        let target = path.clone();
        if let Err(error) = async { spawn_blocking(move || record.write(&target)).await? }.await {
            tracing::warn!("{}: {error}", self.plan.name());
        }
    }
}
