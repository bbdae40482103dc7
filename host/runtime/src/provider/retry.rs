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
    outage: Patience,
    throttling: Patience,
}

/// For one kind of failure. It runs from the first of them, however long the call took to get there.
struct Patience {
    length: Duration,
    first_failure: Option<Instant>,
    backoff: Duration,
}

impl Retries {
    pub(super) fn new(wall_time: Duration) -> Self {
        let patience = |length| Patience {
            length,
            first_failure: None,
            backoff: FIRST_WAIT,
        };
        Self {
            outage: patience(PATIENCE_WITH_AN_OUTAGE.min(wall_time)),
            throttling: patience(wall_time),
        }
    }

    /// Waits and returns true if the call is worth repeating.
    pub(super) async fn wait_after(&mut self, failure: &Failure) -> bool {
        let Some(wait) = self.wait(failure, Instant::now()) else {
            return false;
        };
        // Jitter keeps callers that were refused together from coming back together.
        let jitter = wait / 1024 * u32::from(random().unwrap_or_default() as u8);
        tracing::debug!("trying again in {wait:?}: {failure}");
        tokio::time::sleep(wait.saturating_add(jitter)).await;
        true
    }

    fn wait(&mut self, failure: &Failure, now: Instant) -> Option<Duration> {
        let patience = match failure.kind {
            ErrorKind::Unavailable => &mut self.outage,
            ErrorKind::Throttled => &mut self.throttling,
            _ => return None,
        };
        let elapsed = now - *patience.first_failure.get_or_insert(now);
        let wait = failure
            .retry_after
            .unwrap_or_default()
            .max(patience.backoff);
        patience.backoff = (patience.backoff * 2).min(LONGEST_WAIT);
        (elapsed.saturating_add(wait) <= patience.length).then_some(wait)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn waits(kind: ErrorKind, retry_after: Option<Duration>) -> Vec<u128> {
        let failure = Failure {
            retry_after,
            ..kind.because("")
        };
        let mut retries = Retries::new(Duration::from_secs(5));
        let mut now = Instant::now();
        let next = || retries.wait(&failure, now).inspect(|wait| now += *wait);
        std::iter::from_fn(next)
            .map(|wait| wait.as_millis())
            .collect()
    }

    #[test]
    fn an_outage_is_given_up_on_sooner_than_throttling() {
        assert_eq!(waits(ErrorKind::Unavailable, None), [100, 200, 400]);
        assert_eq!(
            waits(ErrorKind::Throttled, None),
            [100, 200, 400, 800, 1600]
        );
        assert!(waits(ErrorKind::Denied, None).is_empty());
    }

    #[test]
    fn the_backends_hint_is_kept_within_the_wall_time() {
        assert_eq!(
            waits(ErrorKind::Throttled, Some(Duration::from_secs(2))),
            [2000, 2000]
        );
        assert!(waits(ErrorKind::Throttled, Some(Duration::MAX)).is_empty());
    }

    #[test]
    fn patience_with_an_outage_runs_from_its_first_failure() {
        let mut retries = Retries::new(Duration::from_secs(300));
        let start = Instant::now();
        let mut wait = |kind: ErrorKind, seconds| {
            retries.wait(&kind.because(""), start + Duration::from_secs(seconds))
        };
        assert!((0..9).all(|seconds| wait(ErrorKind::Throttled, seconds).is_some()));
        assert_eq!(wait(ErrorKind::Unavailable, 30), Some(FIRST_WAIT));
        assert_eq!(wait(ErrorKind::Unavailable, 60), None);
    }
}
