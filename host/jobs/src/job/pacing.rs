//! How soon a policy is woken, whatever it asks for.

use std::time::Duration;

const SHORTEST_WAIT: Duration = Duration::from_millis(10);
const LONGEST_FORCED_WAIT: Duration = Duration::from_secs(1);
/// A policy that only ever answers its own timer gets about one part in this many of a core.
const IDLE_SHARE: u32 = 20;

/// Keeps a chain of timers from burning the host. A timer set in answer to news is never delayed.
#[derive(Debug, Default)]
pub(super) struct Pacing {
    /// Timers in a row that asked for the next one at once.
    eager: u32,
}

impl Pacing {
    /// The wait for a timer that was set, in a call that took `spent`, in answer to a timer.
    pub(super) fn after_timer(&mut self, asked: Duration, spent: Duration) -> Duration {
        self.eager = if asked < SHORTEST_WAIT {
            self.eager.saturating_add(1)
        } else {
            0
        };
        let forced = SHORTEST_WAIT
            .saturating_mul(2u32.saturating_pow(self.eager))
            .min(LONGEST_FORCED_WAIT);
        asked.max(forced).max(spent.saturating_mul(IDLE_SHARE))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    #[test]
    fn reasonable_timer_is_left_alone() {
        let mut pacing = Pacing::default();
        assert!((0..100).all(|_| pacing.after_timer(50 * MS, MS) == 50 * MS));
    }

    #[test]
    fn policy_that_wakes_at_once_forever_is_slowed_to_once_a_second() {
        let mut pacing = Pacing::default();
        let waits: Vec<_> = (0..50)
            .map(|_| pacing.after_timer(Duration::ZERO, Duration::ZERO))
            .collect();
        assert_eq!(
            (waits[0], waits[6], waits[49]),
            (20 * MS, 1000 * MS, 1000 * MS)
        );
        assert_eq!(pacing.after_timer(50 * MS, MS), 50 * MS);
    }

    #[test]
    fn costly_timer_waits_in_proportion() {
        assert_eq!(
            Pacing::default().after_timer(50 * MS, 900 * MS),
            18_000 * MS
        );
    }
}
