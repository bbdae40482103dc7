//! Keeps a job copying while its policy is failing.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::event::Event;
use super::pilot::PROBATION;
use super::running::Job;
use crate::Error;

/// While a policy keeps failing, the host copies everything this often.
const SLOW_TIMER: Duration = Duration::from_secs(30);

impl Job {
    pub(super) fn policy_failed(&self, error: &Error) {
        let mut state = self.state.lock();
        state.mailbox = None;
        let earlier = state.policy_failure.replace((error.to_string(), Instant::now()));
        drop(state);
        if earlier.is_none_or(|(message, time)| message != error.to_string() || time.elapsed() > PROBATION) {
            self.report(Event::PolicyFailed { job: self.plan.name().to_owned(), error: error.to_string() });
        }
        self.rescue_wanted.notify_one();
    }

    pub(super) fn policy_error(&self) -> Option<String> {
        self.state
            .lock()
            .policy_failure
            .clone()
            .filter(|(_, time)| time.elapsed() < PROBATION)
            .map(|(error, _)| error)
    }

    /// The slow timer. The holds still apply to what it copies.
    pub(super) async fn stand_in_for_policy(self: Arc<Self>) {
        loop {
            self.rescue_wanted.notified().await;
            while self.policy_error().is_some() {
                for hop in &self.plan.job.hops {
                    sleep(Duration::from_secs(2)).await;
                    self.lanes()
                        .iter()
                        .filter(|lane| lane.id.hop == *hop)
                        .for_each(|lane| lane.bulk.ask_for_everything());
                }
                sleep(SLOW_TIMER).await;
            }
        }
    }
}
