//! A sync policy. As it stands, it copies everything a little while after the first change. The
//! comments in sdk/wit/policy.wit describe every event and action.

use nodeferry_sdk::policy::{Decision, Event, Job, Policy, Transfer};
use nodeferry_sdk::{Description, Instant, Interval, Plugin, Result, describe, json};
use serde::{Deserialize, Serialize};

#[derive(Deserialize)]
struct Config {
    delay_seconds: Option<u64>,
}

/// All that is remembered between events. Keep it small: the host knows what is outstanding.
#[derive(Default, Serialize, Deserialize)]
struct State {
    due: Option<Instant>,
}

struct MyPolicy;

nodeferry_sdk::export_policy!(MyPolicy);

impl Plugin for MyPolicy {
    type Config = Config;

    fn describe() -> Description {
        describe!().wants_changes().schema(json!({
            "type": "object",
            "additionalProperties": false,
            "properties": {
                "delay_seconds": {
                    "description": "How long to gather changes. The default is 2.",
                    "type": "integer",
                    "minimum": 0,
                },
            },
        }))
    }
}

impl Policy for MyPolicy {
    type State = State;

    fn decide(
        job: &Job<Config>,
        state: &mut State,
        now: Instant,
        event: Event,
    ) -> Result<Decision> {
        if let Event::Changed(_) = event {
            state
                .due
                .get_or_insert(now + Interval::from_secs(job.config.delay_seconds.unwrap_or(2)));
        }
        let mut decision = Decision::default();
        match state.due {
            Some(due) if due <= now => {
                state.due = None;
                job.hops
                    .iter()
                    .for_each(|hop| decision.act(Transfer::over(hop.clone())));
            }
            // Each decision replaces the timer, so ask for it every time.
            Some(due) => decision.wake_by(due),
            None => {}
        }
        Ok(decision)
    }
}

#[cfg(test)]
mod tests {
    use nodeferry_sdk::policy::{Changes, Hop, Simulation};

    use super::*;

    #[test]
    fn copies_once_the_delay_is_over() -> Result<()> {
        let hop = Hop::DriverToBucket;
        let mut job = Simulation::<MyPolicy>::new(json!({"delay_seconds": 10}), [hop.clone()]);
        job.send(Event::Start)?;
        let changes = Changes {
            hop: hop.clone(),
            node: None,
            changes: vec![],
            more: false,
            extra: vec![],
        };
        job.send(Event::Changed(changes))?;
        assert_eq!(job.advance(Interval::from_secs(9))?, []);
        assert_eq!(
            job.advance(Interval::from_secs(1))?,
            [Transfer::over(hop).into()]
        );
        Ok(())
    }
}
