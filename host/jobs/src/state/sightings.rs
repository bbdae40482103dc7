//! Remembers in what order checkpoints appeared at their source. No I/O happens here.
//!
//! A run that starts over writes low steps after high ones. Only that order tells its checkpoints
//! from old ones, since times cannot be trusted.

use std::collections::{BTreeMap, BTreeSet};

use nodeferry_sync::{NodeIdentity, RelativePath};
use serde::{Deserialize, Serialize};

const MOST_REMEMBERED: usize = 2048;

/// Stands for a node, or for one life of it, in few bytes.
pub(crate) type Mark = u32;

pub(crate) fn mark(NodeIdentity { name, instance }: &NodeIdentity, restarts: u32) -> Mark {
    let hash = blake3::hash(format!("{name} {instance} {restarts}").as_bytes());
    Mark::from_le_bytes(std::array::from_fn(|index| hash.as_bytes()[index]))
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Sightings {
    turns: u64,
    checkpoints: BTreeMap<String, Sighting>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Sighting {
    /// When a source last showed it for the first time.
    turn: u64,
    sources: BTreeSet<Mark>,
    /// The nodes whose parts the driver has had. A ledger that is damaged forgets them.
    parts: BTreeSet<Mark>,
    is_home: bool,
}

/// What showed a checkpoint at its source.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sight {
    /// A look, which finds only what is outstanding.
    Look,
    /// A pass, which also names checkpoints that have been home for long.
    Pass,
}

impl Sightings {
    pub(crate) fn is_empty(&self) -> bool {
        self.checkpoints.is_empty()
    }

    /// Notes what one look at `source` found. Those are all of one age, as far as anyone can tell.
    pub(crate) fn saw(&mut self, sight: Sight, source: Mark, checkpoints: BTreeSet<RelativePath>) {
        self.turns += 1;
        for path in checkpoints {
            let sighting = self.checkpoints.entry(path.to_string()).or_default();
            if (sight == Sight::Look || !sighting.is_home) && sighting.sources.insert(source) {
                sighting.turn = self.turns;
            }
        }
        if self.checkpoints.len() > MOST_REMEMBERED {
            let mut turns: Vec<_> = self
                .checkpoints
                .values()
                .map(|sighting| sighting.turn)
                .collect();
            let (_, &mut oldest, _) =
                turns.select_nth_unstable(self.checkpoints.len() - MOST_REMEMBERED);
            self.checkpoints
                .retain(|_, sighting| sighting.turn >= oldest);
        }
    }

    /// Notes that the driver has these `parts` of a checkpoint. Returns its turn, and all the parts
    /// that it is known to have.
    pub(crate) fn found_home(
        &mut self,
        path: &RelativePath,
        parts: BTreeSet<Mark>,
    ) -> (u64, BTreeSet<Mark>) {
        let sighting = self.checkpoints.entry(path.to_string()).or_default();
        sighting.is_home = true;
        if parts.len() >= sighting.parts.len() {
            sighting.parts = parts;
        }
        (sighting.turn, sighting.parts.clone())
    }

    /// Forgets those that were on the driver and have gone, so that their names can be new again.
    pub(crate) fn forget(&mut self, is_gone: impl Fn(&str) -> bool) {
        self.checkpoints
            .retain(|path, sighting| !(sighting.is_home && is_gone(path)));
    }

    /// For a checkpoint that was pruned from its sources: if one shows it again, it has been saved again.
    pub(crate) fn left_sources(&mut self, path: &RelativePath) {
        if let Some(sighting) = self.checkpoints.get_mut(&path.to_string()) {
            sighting.sources.clear();
        }
    }
}
