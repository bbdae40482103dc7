//! Writes a job's record, for the next process that runs it.

use std::sync::Arc;
use std::time::Duration;

use nodeferry_base::state::Record;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::{Job, Mode};
use crate::state::JobState;

const REST: Duration = Duration::from_secs(2);

impl Job {
    pub(super) async fn keep_saved(self: Arc<Self>) {
        loop {
            self.save_wanted.notified().await;
            self.save().await;
            sleep(REST).await;
        }
    }

    /// Copying matters more than the record of it, so a failure only warns.
    pub(crate) async fn save(&self) {
        if let Err(error) = self.save_accounts().await {
            tracing::warn!("{}: {error}", self.plan.name());
        }
        if self.context.mode == Mode::FlushBesideWatch {
            return;
        }
        let turn = self.record.lock().await;
        let file = turn.clone();
        let record = self.read(JobState::record);
        if let Err(error) = async { spawn_blocking(move || record.write(&file)).await? }.await {
            tracing::warn!("{}: {error}", self.plan.name());
        }
    }
}
