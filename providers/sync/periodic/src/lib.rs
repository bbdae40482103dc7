//! Copies everything on a timer. The host watches no folder for it.

use std::collections::BTreeMap;

use nodeferry_sdk::policy::{Decision, Event, Hop, Job, Policy, Transfer};
use nodeferry_sdk::{Description, Error, Instant, Interval, Plugin, Result, describe, json};
use serde::Deserialize;

const DEFAULT_EVERY: Interval = Interval::from_secs(300);

#[derive(Deserialize)]
struct Config {
    every: Option<Interval>,
    upload_every: Option<Interval>,
}

impl Config {
    fn interval(&self, hop: &Hop) -> Result<Interval> {
        let own = self.upload_every.filter(|_| *hop == Hop::DriverToBucket);
        Some(own.or(self.every).unwrap_or(DEFAULT_EVERY))
            .filter(|interval| interval.as_millis() > 0)
            .ok_or_else(|| {
                Error::invalid_config(
                    "an interval cannot be zero; the `live` policy copies at once",
                )
            })
    }
}

struct Periodic;

impl Plugin for Periodic {
    type Config = Config;

    fn describe() -> Description {
        describe!().schema(json!({
            "type": "object",
            "additionalProperties": false,
            "properties": {
                "every": Interval::schema("The time between passes. The default is 5m."),
                "upload_every": Interval::schema(
                    "The time between uploads. Without it, an upload also follows each pass that brings files."
                ),
            },
        }))
    }
}

impl Policy for Periodic {
    /// When each hop is next due.
    type State = BTreeMap<Hop, Instant>;

    fn decide(
        job: &Job<Config>,
        due: &mut Self::State,
        now: Instant,
        event: Event,
    ) -> Result<Decision> {
        let mut decision = Decision::default();
        for hop in &job.hops {
            let has_nodes = matches!(hop, Hop::NodeToDriver | Hop::DriverToNode);
            let next = now + job.config.interval(hop)?;
            // A node's first pass is when it joins, which every node does after `start`.
            let due = due
                .entry(hop.clone())
                .or_insert(if has_nodes { next } else { now });
            let pass = Transfer::over(hop.clone());
            match &event {
                _ if *due <= now => {
                    *due = next;
                    decision.act(pass);
                }
                Event::NodeJoined(node) if has_nodes => decision.act(pass.node(node.clone())),
                Event::PassFinished(pull)
                    if *hop == Hop::DriverToBucket
                        && job.config.upload_every.is_none()
                        && pull.hop == Hop::NodeToDriver
                        && pull.files > 0 =>
                {
                    decision.act(pass);
                }
                _ => {}
            }
            decision.wake_by(*due);
        }
        Ok(decision)
    }
}

nodeferry_sdk::export_policy!(Periodic);

#[cfg(test)]
mod tests {
    use nodeferry_sdk::Value;
    use nodeferry_sdk::policy::{Action, Pass, Simulation};

    use super::*;

    fn started(config: Value) -> Simulation<Periodic> {
        let mut job = Simulation::new(config, [Hop::NodeToDriver, Hop::DriverToBucket]);
        assert_eq!(job.send(Event::Start).unwrap(), [upload()]);
        job
    }

    fn pull() -> Action {
        Transfer::over(Hop::NodeToDriver).into()
    }

    fn upload() -> Action {
        Transfer::over(Hop::DriverToBucket).into()
    }

    fn pulled(files: u64) -> Event {
        let (hop, node) = (Hop::NodeToDriver, Some("a".into()));
        let (groups, extra) = (Vec::new(), Vec::new());
        Event::PassFinished(Pass {
            hop,
            node,
            paths: None,
            groups,
            files,
            bytes: 0,
            error: None,
            extra,
        })
    }

    #[test]
    fn default_is_every_five_minutes() {
        let mut job = started(json!({}));
        assert_eq!(job.advance(Interval::from_secs(299)).unwrap(), []);
        assert_eq!(
            job.advance(Interval::from_secs(1)).unwrap(),
            [pull(), upload()]
        );
    }

    #[test]
    fn each_hop_keeps_its_own_interval() {
        let mut job = started(json!({"every": "10s", "upload_every": "25s"}));
        assert_eq!(job.send(pulled(3)).unwrap(), []);
        assert_eq!(
            job.advance(Interval::from_secs(30)).unwrap(),
            [pull(), pull(), upload(), pull()]
        );
    }

    #[test]
    fn node_is_copied_when_it_joins_and_the_timer_stays() {
        let mut job = started(json!({"every": 60}));
        let due = job.wake_at();
        job.advance(Interval::from_secs(30)).unwrap();
        let first = Transfer::over(Hop::NodeToDriver).node("a".to_owned());
        assert_eq!(
            job.send(Event::NodeJoined("a".into())).unwrap(),
            [first.into()]
        );
        assert_eq!(job.wake_at(), due);
    }

    #[test]
    fn upload_without_an_interval_follows_a_pull_that_brought_files() {
        let mut job = started(json!({}));
        assert_eq!(job.send(pulled(0)).unwrap(), []);
        assert_eq!(job.send(pulled(1)).unwrap(), [upload()]);
    }

    #[test]
    fn zero_interval_is_refused_at_the_start() {
        let mut job = Simulation::<Periodic>::new(json!({"every": "0s"}), [Hop::NodeToDriver]);
        assert!(
            job.send(Event::Start)
                .unwrap_err()
                .message
                .contains("cannot be zero")
        );
    }
}
