//! A token bucket that can go into debt, since what a plugin costs is known only once it has run.

use std::time::{Duration, Instant};

#[derive(Debug)]
pub struct TokenBucket {
    per_second: f64,
    most: f64,
    level: f64,
    filled_at: Instant,
}

impl TokenBucket {
    /// It starts full.
    pub fn new(per_second: f64, most: f64) -> Self {
        Self {
            per_second,
            most,
            level: most,
            filled_at: Instant::now(),
        }
    }

    /// What has been spent stays spent, so a larger bucket has more to give at once.
    pub fn resize(&mut self, per_second: f64, most: f64) {
        let level = most - (self.most - self.level).min(most - self.level.min(0.0));
        *self = Self {
            per_second,
            most,
            level,
            ..*self
        };
    }

    pub fn spend(&mut self, amount: f64, now: Instant) {
        self.fill(now);
        self.level -= amount;
    }

    /// How long until it holds `amount`. None if it does now.
    pub fn wait_for(&mut self, amount: f64, now: Instant) -> Option<Duration> {
        self.fill(now);
        let seconds = (amount - self.level) / self.per_second;
        (self.level < amount).then(|| Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
    }

    fn fill(&mut self, now: Instant) {
        let gained = now.saturating_duration_since(self.filled_at).as_secs_f64() * self.per_second;
        (self.level, self.filled_at) =
            (self.most.min(self.level + gained), now.max(self.filled_at));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn debt_is_paid_off_at_the_rate_and_idleness_saves_no_more_than_the_burst() {
        let mut bucket = TokenBucket::new(2.0, 10.0);
        let start = Instant::now() + 100 * SECOND;
        bucket.spend(14.0, start);
        assert_eq!(bucket.wait_for(0.0, start), Some(2 * SECOND));
        assert_eq!(bucket.wait_for(0.0, start + 2 * SECOND), None);
        assert_eq!(bucket.wait_for(1.0, start + 2 * SECOND), Some(SECOND / 2));
    }

    #[test]
    fn resizing_forgives_no_debt_and_makes_none() {
        let mut bucket = TokenBucket::new(1.0, 10.0);
        let now = Instant::now();
        bucket.spend(8.0, now);
        bucket.resize(1.0, 4.0);
        assert_eq!(bucket.wait_for(1.0, now), Some(SECOND));
        bucket.spend(3.0, now);
        bucket.resize(1.0, 4.0);
        assert_eq!(bucket.wait_for(0.0, now), Some(3 * SECOND));
        bucket.resize(1.0, 100.0);
        assert_eq!(bucket.wait_for(93.0, now), None);
    }
}
