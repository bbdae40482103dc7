//! The checkpoints that have yet to cross one hop from one node.
//!
//! The host decides whether a folder has its marker, at the moment of the pass. So a plain transfer
//! is always safe to ask for, and only a quiet folder needs our word that it is finished.

use std::collections::BTreeMap;

use debounce::Lane;
use nodeferry_sdk::policy::{Decision, Pass, Path, Transfer};
use nodeferry_sdk::{Instant, Interval};
use serde::{Deserialize, Serialize};

#[derive(Default, Serialize, Deserialize)]
struct Checkpoint {
    /// Of its newest file, by the source's clock.
    modified: Instant,
    /// When to try a plain transfer.
    try_at: Option<Instant>,
    /// When it will have been quiet for long enough.
    quiet_at: Option<Instant>,
}

impl Checkpoint {
    fn due(&self) -> Option<Instant> {
        self.try_at.into_iter().chain(self.quiet_at).min()
    }
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Backlog {
    waiting: BTreeMap<Path, Checkpoint>,
    /// One at a time, so that a checkpoint that finishes later can still overtake older ones.
    moving: Option<Path>,
}

impl Backlog {
    pub fn changed(
        &mut self,
        folder: &str,
        modified: Instant,
        try_at: Instant,
        quiet_at: Option<Instant>,
    ) {
        let checkpoint = self.waiting.entry(folder.to_owned()).or_default();
        *checkpoint = Checkpoint {
            modified: modified.max(checkpoint.modified),
            try_at: Some(try_at),
            quiet_at,
        };
    }

    /// Makes a folder that is known to be finished due by `time`.
    pub fn hasten(&mut self, folder: &str, time: Instant) {
        if let Some(checkpoint) = self.waiting.get_mut(folder) {
            checkpoint.try_at = Some(time);
        }
    }

    /// A failed pass counts too: the host repeats it, and it must not hold up the others.
    pub fn ended(&mut self, pass: &Pass) {
        self.moving.take_if(|folder| {
            pass.paths
                .as_ref()
                .is_none_or(|paths| paths.contains(folder))
        });
        for folder in &pass.groups {
            if self
                .waiting
                .get(folder)
                .is_some_and(|checkpoint| checkpoint.try_at.is_none())
            {
                self.waiting.remove(folder);
            }
        }
    }

    /// Asks for the newest checkpoint that is due, or else for a timer.
    pub fn advance(&mut self, (hop, node): &Lane, now: Instant, decision: &mut Decision) {
        if self.moving.is_some() {
            return;
        }
        let due = self
            .waiting
            .iter_mut()
            .filter(|(_, checkpoint)| checkpoint.due().is_some_and(|due| due <= now));
        if let Some((folder, checkpoint)) =
            due.max_by_key(|(folder, found)| age(found.modified, folder))
        {
            let is_quiet = checkpoint.quiet_at.take_if(|time| *time <= now).is_some();
            checkpoint.try_at = None;
            let transfer = Transfer::over(hop.clone()).node(node.clone());
            decision.act(if is_quiet {
                transfer.groups([folder])
            } else {
                transfer.paths([folder])
            });
            self.moving = Some(folder.clone());
            self.waiting
                .retain(|_, checkpoint| checkpoint.due().is_some());
        } else if let Some(time) = self.waiting.values().filter_map(Checkpoint::due).min() {
            decision.wake_by(time);
        }
    }

    /// The folders whose files are older than `quiet`. A flush cannot wait to see them stay so.
    pub fn take_quiet(&mut self, quiet: Interval, now: Instant) -> Vec<Path> {
        let is_quiet = |found: &Checkpoint| {
            found.modified + quiet <= now || found.quiet_at.is_some_and(|at| at <= now)
        };
        self.waiting
            .extract_if(.., |_, checkpoint| is_quiet(checkpoint))
            .map(|(folder, _)| folder)
            .collect()
    }

    /// About what it takes of the policy's state.
    pub fn bytes(&self) -> usize {
        self.waiting.keys().map(|folder| folder.len() + 24).sum()
    }

    /// Hands the older half to the host's queue, where they lose only their place in the order.
    pub fn spill(
        &mut self,
        (hop, node): &Lane,
        quiet: Option<Interval>,
        now: Instant,
        decision: &mut Decision,
    ) {
        let mut older: Vec<_> = self
            .waiting
            .iter()
            .map(|(folder, found)| (found.modified, folder.clone()))
            .collect();
        older.sort();
        older.truncate(older.len().div_ceil(2));
        let (mut quiet_ones, mut others) = (Vec::new(), Vec::new());
        for (modified, folder) in older {
            self.waiting.remove(&folder);
            if quiet.is_some_and(|quiet| modified + quiet <= now) {
                &mut quiet_ones
            } else {
                &mut others
            }
            .push(folder);
        }
        let transfer = Transfer::over(hop.clone()).node(node.clone());
        decision.act(transfer.clone().groups(quiet_ones));
        decision.act(transfer.paths(others));
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty() && self.moving.is_none()
    }
}

/// Sorts checkpoints oldest first. Within one tick of the clock, `ckpt_9` comes before `ckpt_10`.
fn age(modified: Instant, path: &str) -> (Instant, usize, String) {
    (modified, path.len(), path.to_owned())
}
