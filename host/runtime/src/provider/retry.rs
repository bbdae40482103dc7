//! When to repeat a call.

use std::time::Duration;

use tokio::time::Instant;

use crate::capability::random;
use crate::error::{ErrorKind, Failure};

const FIRST_WAIT: Duration = Duration::from_millis(100);
const LONGEST_WAIT: Duration = Duration::from_secs(10);
/// Long enough to ride out a dropped connection; short enough that a user soon hears of an outage.
const PATIENCE_WITH_AN_OUTAGE: Duration = Duration::from_secs(1);

pub(super) fn may_pass(failure: &Failure) -> bool {
    matches!(failure.kind, ErrorKind::Throttled | ErrorKind::Unavailable)
}

pub(super) struct Retries {
    start: Instant,
    wall_time: Duration,
    backoff: Duration,
}

impl Retries {
    /// No repeat begins after `wall_time`.
    pub(super) fn new(wall_time: Duration) -> Self {
        Self { start: Instant::now(), wall_time, backoff: FIRST_WAIT }
    }

    /// Waits and returns true if the call is worth repeating.
    pub(super) async fn wait_after(&mut self, failure: &Failure) -> bool {
        let Some(wait) = self.wait(failure, self.start.elapsed()) else { return false };
        // Jitter keeps callers that were refused together from coming back together.
        let jitter = wait / 1024 * u32::from(random().unwrap_or_default() as u8);
        tracing::debug!("trying again in {wait:?}: {failure}");
        tokio::time::sleep(wait.saturating_add(jitter)).await;
        true
    }

    fn wait(&mut self, failure: &Failure, elapsed: Duration) -> Option<Duration> {
        let patience = match failure.kind {
            ErrorKind::Unavailable => PATIENCE_WITH_AN_OUTAGE.min(self.wall_time),
            _ => self.wall_time,
        };
        let wait = failure.retry_after.unwrap_or_default().max(self.backoff);
        self.backoff = (self.backoff * 2).min(LONGEST_WAIT);
        (may_pass(failure) && elapsed.saturating_add(wait) <= patience).then_some(wait)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn waits(kind: ErrorKind, retry_after: Option<Duration>) -> Vec<u128> {
        let failure = Failure { retry_after, ..kind.because("") };
        let (mut retries, mut elapsed) = (Retries::new(Duration::from_secs(5)), Duration::ZERO);
        let next = || retries.wait(&failure, elapsed).inspect(|wait| elapsed += *wait);
        std::iter::from_fn(next).map(|wait| wait.as_millis()).collect()
    }

    #[test]
    fn an_outage_is_given_up_on_sooner_than_throttling() {
        assert_eq!(waits(ErrorKind::Unavailable, None), [100, 200, 400]);
        assert_eq!(waits(ErrorKind::Throttled, None), [100, 200, 400, 800, 1600]);
        assert!(waits(ErrorKind::Denied, None).is_empty());
    }

    #[test]
    fn the_backends_hint_is_kept_within_the_wall_time() {
        assert_eq!(waits(ErrorKind::Throttled, Some(Duration::from_secs(2))), [2000, 2000]);
        assert!(waits(ErrorKind::Throttled, Some(Duration::MAX)).is_empty());
    }
}
