//! Keeps a job copying while its policy is failing.

use std::sync::Arc;
use std::time::{Duration, Instant};

use nodeferry_base::Error;
use tokio::time::sleep;

use super::Job;
use super::policy_session::PROBATION;
use crate::event::Event;
use crate::state::JobState;

/// While a policy keeps failing, the host copies everything this often.
const SLOW_TIMER: Duration = Duration::from_secs(30);

impl Job {
    pub(super) fn policy_failed(&self, error: &Error) {
        self.mailbox.lock().sender = None;
        self.update(JobState::policy_failed);
        self.report_policy_failure(error);
    }

    pub(super) fn report_policy_failure(&self, error: &Error) {
        let mut mailbox = self.mailbox.lock();
        let earlier = mailbox.failure.replace((error.to_string(), Instant::now()));
        drop(mailbox);
        if earlier.is_none_or(|(message, time)| {
            message != error.to_string() || time.elapsed() > PROBATION
        }) {
            self.report(Event::PolicyFailed {
                job: self.plan.name().to_owned(),
                error: error.to_string(),
            });
        }
        self.policy_failed.notify_one();
    }

    pub(super) fn policy_error(&self) -> Option<String> {
        self.mailbox
            .lock()
            .failure
            .clone()
            .filter(|(_, time)| time.elapsed() < PROBATION)
            .map(|(error, _)| error)
    }

    /// The slow timer. The holds still apply to what it copies.
    pub(super) async fn stand_in_for_policy(self: Arc<Self>) {
        loop {
            self.policy_failed.notified().await;
            while self.policy_error().is_some() {
                for hop in &self.plan.job.hops {
                    sleep(Duration::from_secs(2)).await;
                    for lane in self.lanes().iter().filter(|lane| lane.id.hop == *hop) {
                        self.update(|state, _| state.request_everything(lane.key));
                    }
                }
                sleep(SLOW_TIMER).await;
            }
        }
    }
}
