//! How much a job has sent, and how fast it is sending.

use std::time::Instant;

/// What was sent this long ago weighs 1/e in the rate.
const MEMORY_SECONDS: f64 = 60.0;

#[derive(Clone, Copy, Default)]
pub(crate) struct Meter {
    pub(crate) files: u64,
    pub(crate) bytes: u64,
    /// The rate as of the last pass.
    last: Option<(f64, Instant)>,
}

impl Meter {
    pub(crate) fn add(&mut self, files: u64, bytes: u64, now: Instant) {
        (self.files, self.bytes) = (
            self.files.saturating_add(files),
            self.bytes.saturating_add(bytes),
        );
        self.last = Some((self.rate(now) + bytes as f64 / MEMORY_SECONDS, now));
    }

    /// Bytes a second.
    pub(crate) fn rate(&self, now: Instant) -> f64 {
        self.last.map_or(0.0, |(rate, then)| {
            rate * (-(now - then).as_secs_f64() / MEMORY_SECONDS).exp()
        })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn rate_settles_on_a_steady_flow_and_fades_when_it_stops() {
        let mut meter = Meter::default();
        let start = Instant::now();
        let at = |second| start + Duration::from_secs(second);
        (1..=600).for_each(|second| meter.add(1, 1000, at(second)));
        assert_eq!((meter.files, meter.bytes), (600, 600_000));
        assert!((990.0..1010.0).contains(&meter.rate(at(600))));
        assert!(meter.rate(at(1200)) < 1.0);
    }
}
