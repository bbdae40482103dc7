//! What of a job's state outlasts its process.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use nodeferry_base::state::Record;
use nodeferry_sync::{Excludes, Patterns, Recognizer, RelativePath};
use serde::{Deserialize, Serialize};

use super::catalog::Catalog;
use super::controls::Controls;
use super::meter::Meter;
use super::rules::{Hold, Rules};
use super::series::Proof;
use super::sightings::Sightings;
use super::{JobState, Now};
use crate::orders::Prunes;
use crate::paths::Paths;
use crate::plan::Plan;
use crate::status::{HopState, HopStatus, Time};

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct JobRecord {
    pub(crate) holds: BTreeSet<Hold>,
    whole: Vec<String>,
    /// Those of `whole` that have more to show for it than having stood still.
    #[serde(default)]
    declared: BTreeSet<String>,
    #[serde(default)]
    source_found: bool,
    #[serde(default)]
    sightings: Sightings,
    hops: Vec<HopStatus>,
    #[serde(default)]
    pub(crate) patterns: Option<Patterns>,
    #[serde(default)]
    judge: Option<(String, serde_json::Value)>,
    #[serde(default)]
    departed: BTreeMap<String, Time>,
    #[serde(default)]
    pins: Vec<String>,
    /// With the name of the plugin whose it is.
    #[serde(default)]
    remembered: Option<(String, Vec<u8>)>,
}

impl Record for JobRecord {
    const VERSION: u32 = 1;
}

impl JobRecord {
    /// Forgets the folders that the driver no longer has, so that their names can be new again.
    pub(crate) fn retain_folders(&mut self, exists: impl Fn(&str) -> bool) {
        self.sightings.forget(|folder| !exists(folder));
        self.whole.retain(|folder| exists(folder));
    }
}

impl JobState {
    /// Picks up where the last process left off. `rules` are the record's holds, compiled.
    pub(crate) fn new(plan: Arc<Plan>, record: JobRecord, rules: Arc<Rules>) -> Self {
        let JobRecord {
            whole,
            declared,
            source_found,
            sightings,
            hops,
            patterns,
            judge,
            departed,
            pins,
            remembered,
            ..
        } = record;
        let memory = plan.options.memory.as_ref();
        // They compiled when they were stored.
        let recognizer = patterns.and_then(|it| {
            Recognizer::new(&it, memory)
                .ok()
                .map(|compiled| (it, compiled))
        });
        let mut controls = Controls::default();
        controls.pins = Excludes::new(pins).unwrap_or_default();
        controls.remembered = remembered;
        let with_proof = |folder: String| {
            let proof = if declared.contains(&folder) {
                Proof::Declared
            } else {
                Proof::Quiet
            };
            Some((RelativePath::new(folder).ok()?, proof))
        };
        Self {
            plan,
            lanes: BTreeMap::new(),
            current: BTreeMap::new(),
            source_found: source_found
                || hops
                    .iter()
                    .any(|hop| hop.lane.node.is_some() && hop.last_success.is_some()),
            past: hops
                .into_iter()
                .map(|hop| (hop.lane.clone(), hop))
                .collect(),
            rules,
            whole: whole.into_iter().filter_map(with_proof).collect(),
            sightings,
            recognizer,
            built_in_judge: judge,
            pending: BTreeMap::new(),
            gathering: BTreeSet::new(),
            flushes_waiting: 0,
            catalog: Catalog::default(),
            departed,
            controls,
            wants_changes: false,
            listing_error: None,
            unsettled: Paths::default(),
            prunes: Prunes::new(),
            sent: Meter::default(),
            ticks: 0,
            effects: Vec::new(),
        }
    }

    pub(crate) fn record(&self, now: Now) -> JobRecord {
        let mut hops = self.hops(now);
        // A node that left in good order is not worth a later process's mention.
        hops.retain(|hop| hop.state != HopState::Left || self.current.contains_key(&hop.lane));
        let names = |wanted: fn(Proof) -> bool| {
            let folders = self.whole.iter().filter(move |(_, proof)| wanted(**proof));
            folders.filter_map(|(folder, _)| folder.as_path().to_str().map(str::to_owned))
        };
        JobRecord {
            holds: self.rules.holds.clone(),
            whole: names(|_| true).collect(),
            declared: names(|proof| proof == Proof::Declared).collect(),
            source_found: self.source_found,
            sightings: self.sightings.clone(),
            patterns: self
                .recognizer
                .as_ref()
                .map(|(patterns, _)| patterns.clone()),
            judge: self.built_in_judge.clone(),
            departed: self.departed.clone(),
            pins: self.controls.pins.globs().to_vec(),
            remembered: self.controls.remembered.clone(),
            hops,
        }
    }
}
