//! Gathers changes for a moment, then asks for them in two transfers: logs urgently, then the rest.

mod names;

use std::collections::{BTreeMap, BTreeSet};

use nodeferry_sdk::policy::{Change, Changes, Decision, Hop, Path, Transfer};
use nodeferry_sdk::{Instant, Interval, NodeId, Value, json};
use serde::{Deserialize, Serialize};

pub use crate::names::Names;

/// With this many bytes of paths there is no point in waiting for more, and the state stays small.
const MOST_BYTES: usize = 16 << 10;

/// A hop, and the node at one end of it.
pub type Lane = (Hop, Option<NodeId>);

/// The part of a policy's config that this library reads.
#[derive(Deserialize)]
#[serde(default)]
pub struct Settings {
    pub debounce: Interval,
    /// Longer, since a bucket cannot append: each upload of a growing log sends all of it.
    upload_debounce: Interval,
    logs: Names,
}

impl Default for Settings {
    fn default() -> Self {
        let logs = [
            "*.log",
            "*.out",
            "*.err",
            "*.txt",
            "*.csv",
            "*.json",
            "*.jsonl",
            "*tfevents*",
            "log",
            "stdout",
            "stderr",
        ];
        Self {
            debounce: Interval::from_millis(40),
            upload_debounce: Interval::from_secs(5),
            logs: Names::of(&logs),
        }
    }
}

impl Settings {
    /// The schema of a config that has these settings, and a policy's own `properties`.
    pub fn schema(mut properties: Value) -> Value {
        properties["debounce"] =
            Interval::schema("How long to gather changes before a pass. The default is 40ms.");
        properties["upload_debounce"] =
            Interval::schema("The same before an upload. The default is 5s.");
        properties["logs"] = Names::schema("The names of files that never wait behind bulk data.");
        json!({"type": "object", "additionalProperties": false, "properties": properties})
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Gathered {
    /// Set by the first change, and not moved by later ones: a writer that never pauses still flows.
    due: Instant,
    logs: BTreeSet<Path>,
    bulk: BTreeSet<Path>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Debounce {
    lanes: BTreeMap<Lane, Gathered>,
}

impl Debounce {
    /// Takes the changes that are `wanted`.
    pub fn gather(
        &mut self,
        settings: &Settings,
        now: Instant,
        batch: &Changes,
        wanted: impl Fn(&Change) -> bool,
    ) {
        let due = now
            + if batch.hop == Hop::DriverToBucket {
                settings.upload_debounce
            } else {
                settings.debounce
            };
        // A folder stands for all that is in it, so to name it would put its logs among the bulk.
        let parents: BTreeSet<_> = batch
            .changes
            .iter()
            .flat_map(|change| ancestors(&change.path))
            .collect();
        for change in batch
            .changes
            .iter()
            .filter(|change| !parents.contains(&*change.path) && wanted(change))
        {
            let lane = self
                .lanes
                .entry((batch.hop.clone(), batch.node.clone()))
                .or_insert_with(|| Gathered {
                    due,
                    ..Gathered::default()
                });
            let queue = if settings.logs.matches(&change.path) {
                &mut lane.logs
            } else {
                &mut lane.bulk
            };
            queue.insert(change.path.clone());
        }
    }

    /// Asks for what is gathered if its time has come, or else for a timer.
    pub fn release(&mut self, now: Instant, decision: &mut Decision) {
        let paths = self
            .lanes
            .values()
            .flat_map(|lane| lane.logs.iter().chain(&lane.bulk));
        let is_full = paths.map(String::len).sum::<usize>() > MOST_BYTES;
        let is_due = |_: &Lane, gathered: &mut Gathered| is_full || gathered.due <= now;
        for ((hop, node), Gathered { logs, bulk, .. }) in self.lanes.extract_if(.., is_due) {
            let transfer = Transfer::over(hop).node(node);
            if !logs.is_empty() {
                decision.act(transfer.clone().paths(logs).urgent());
            }
            if !bulk.is_empty() {
                decision.act(transfer.paths(bulk));
            }
        }
        self.lanes
            .values()
            .for_each(|gathered| decision.wake_by(gathered.due));
    }
}

/// The folders above a path, outermost first.
pub fn ancestors(path: &str) -> impl Iterator<Item = &str> {
    path.match_indices('/').map(|(slash, _)| &path[..slash])
}
