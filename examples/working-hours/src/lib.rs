//! A policy for a link that an office shares: from Monday to Friday, large files wait for the evening.
//!
//! It only sets a cap, and the host leaves out what is over it. A flush still copies everything, unless
//! the job sets `may_skip`.

use nodeferry_sdk::policy::{Decision, Event, Job, Policy, Transfer, controls};
use nodeferry_sdk::{Description, Instant, Interval, Plugin, Result, describe, json};
use serde::Deserialize;

const HOUR: u64 = 3_600_000;
const BETWEEN_PASSES: Interval = Interval::from_secs(60);

#[derive(Deserialize)]
struct Config {
    largest: u64,
    from: u64,
    until: u64,
    #[serde(default)]
    utc_offset: f64,
}

impl Config {
    fn is_working(&self, now: Instant) -> bool {
        let local = now.saturating_add_signed((self.utc_offset * HOUR as f64) as i64);
        let hour = local / HOUR % 24;
        // The first day of 1970 was a Thursday.
        let days_since_monday = (local / (24 * HOUR) + 3) % 7;
        days_since_monday < 5 && (self.from..self.until).contains(&hour)
    }
}

struct WorkingHours;

nodeferry_sdk::export_policy!(WorkingHours);

impl Plugin for WorkingHours {
    type Config = Config;

    fn describe() -> Description {
        let hour = |what: &str| json!({"description": what, "type": "integer", "minimum": 0, "maximum": 24});
        describe!().schema(json!({
            "type": "object",
            "additionalProperties": false,
            "required": ["largest", "from", "until"],
            "properties": {
                "largest": {"description": "The most bytes in a file during working hours.", "type": "integer", "minimum": 0},
                "from": hour("The hour at which work begins."),
                "until": hour("The hour at which it ends."),
                "utc_offset": {"description": "Hours ahead of UTC.", "type": "number", "minimum": -12, "maximum": 14},
            },
        }))
    }
}

impl Policy for WorkingHours {
    /// When the next pass is due.
    type State = Instant;

    fn decide(
        job: &Job<Config>,
        due: &mut Instant,
        now: Instant,
        event: Event,
    ) -> Result<Decision> {
        let config = &job.config;
        controls::cap(config.is_working(now).then_some(config.largest), None);

        let mut decision = Decision::default();
        if now >= *due || matches!(event, Event::NodeJoined(_)) {
            *due = now + BETWEEN_PASSES;
            job.hops
                .iter()
                .for_each(|hop| decision.act(Transfer::over(hop.clone())));
        }
        decision.wake_by(*due);
        Ok(decision)
    }
}

#[cfg(test)]
mod tests {
    use nodeferry_sdk::policy::{Hop, Simulation};

    use super::*;

    #[test]
    fn cap_holds_on_weekdays_from_morning_to_evening() -> Result<()> {
        let config = json!({"largest": 1000, "from": 9, "until": 18, "utc_offset": 2});
        let mut job = Simulation::<WorkingHours>::new(config, [Hop::NodeToDriver]);
        // It begins on a Wednesday at 00:13, local time.
        job.send(Event::Start)?;
        for (hours_later, cap) in [
            (8, None),
            (1, Some(1000)),
            (8, Some(1000)),
            (1, None),
            (40, Some(1000)),
            (24, None),
        ] {
            job.advance(Interval::from_secs(hours_later * 3600))?;
            assert_eq!(job.surroundings.largest_file, cap);
        }
        Ok(())
    }
}
