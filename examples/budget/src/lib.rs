//! A policy for links where each pass costs money: it bounds what a lost node can take with it, in
//! bytes and in time, and otherwise copies as seldom as it can.

use std::collections::BTreeMap;

use nodeferry_sdk::policy::{Decision, Event, Hop, Job, Path, Policy, Transfer};
use nodeferry_sdk::{Description, Instant, Interval, NodeId, Plugin, Result, describe, json};
use serde::{Deserialize, Serialize};

/// A policy's state must stay small, so this many changed files are over budget too.
const MOST_FILES: usize = 200;

#[derive(Deserialize)]
struct Config {
    bytes: u64,
    age: Interval,
}

#[derive(Serialize, Deserialize)]
struct AtRisk {
    due: Instant,
    sizes: BTreeMap<Path, u64>,
}

struct Budget;

impl Plugin for Budget {
    type Config = Config;

    fn describe() -> Description {
        describe!().wants_changes().schema(json!({
            "type": "object",
            "additionalProperties": false,
            "required": ["bytes", "age"],
            "properties": {
                "bytes": {"type": "integer", "minimum": 1, "description": "Copy when the changed files are this large."},
                "age": Interval::schema("Copy when a change has waited this long."),
            },
        }))
    }
}

impl Policy for Budget {
    type State = BTreeMap<(Hop, Option<NodeId>), AtRisk>;

    fn decide(
        job: &Job<Config>,
        state: &mut Self::State,
        now: Instant,
        event: Event,
    ) -> Result<Decision> {
        if let Event::Changed(batch) = event {
            let fresh = AtRisk {
                due: now + job.config.age,
                sizes: BTreeMap::new(),
            };
            let at_risk = state.entry((batch.hop, batch.node)).or_insert(fresh);
            at_risk.sizes.extend(
                batch
                    .changes
                    .into_iter()
                    .map(|change| (change.path, change.size)),
            );
        }
        let mut decision = Decision::default();
        state.retain(|(hop, node), at_risk| {
            let bytes = at_risk
                .sizes
                .values()
                .fold(0u64, |sum, size| sum.saturating_add(*size));
            let waits =
                now < at_risk.due && bytes < job.config.bytes && at_risk.sizes.len() < MOST_FILES;
            if waits {
                decision.wake_by(at_risk.due);
            } else {
                decision.act(Transfer::over(hop.clone()).node(node.clone()));
            }
            waits
        });
        Ok(decision)
    }
}

nodeferry_sdk::export_policy!(Budget);

#[cfg(test)]
mod tests {
    use nodeferry_sdk::policy::{Change, ChangeKind, Changes, Simulation};

    use super::*;

    fn job() -> Simulation<Budget> {
        Simulation::new(json!({"bytes": 1000, "age": "1m"}), [Hop::DriverToBucket])
    }

    fn changed(path: &str, size: u64) -> Event {
        let changes = vec![Change {
            path: path.into(),
            kind: ChangeKind::File,
            size,
            modified: 0,
            extra: vec![],
        }];
        Event::Changed(Changes {
            hop: Hop::DriverToBucket,
            node: None,
            changes,
            more: false,
            extra: vec![],
        })
    }

    #[test]
    fn file_that_changes_twice_counts_once() -> Result<()> {
        let mut job = job();
        assert_eq!(job.send(changed("a", 600))?, []);
        assert_eq!(job.send(changed("a", 700))?, []);
        assert_eq!(
            job.send(changed("b", 300))?,
            [Transfer::over(Hop::DriverToBucket).into()]
        );
        Ok(())
    }

    #[test]
    fn small_change_goes_when_it_is_old_enough() -> Result<()> {
        let mut job = job();
        job.send(changed("a", 1))?;
        assert_eq!(job.advance(Interval::from_secs(59))?, []);
        assert_eq!(
            job.advance(Interval::from_secs(1))?,
            [Transfer::over(Hop::DriverToBucket).into()]
        );
        Ok(())
    }
}
