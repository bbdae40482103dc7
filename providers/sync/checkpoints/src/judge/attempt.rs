//! Picks the files of the latest attempt at a save.
//!
//! After a loss, ranks are dealt again, and the same step is saved again. Nodes then hold files of both
//! attempts, and a mixture would load without an error. Only their times tell them apart.

use std::collections::{BTreeMap, BTreeSet};

use nodeferry_sdk::policy::checkpoints::{Candidate, File, Part};
use nodeferry_sdk::policy::files;
use nodeferry_sdk::{Error, Instant, Interval};

use crate::names;

/// The ranks of one node finish within this many milliseconds of each other, and the time to write.
const NODE_SPREAD: u64 = 2_000;
/// The same for all nodes, of which one may be slow.
const CLUSTER_SPREAD: u64 = 120_000;
/// In bytes a millisecond: the slowest writing that is allowed for.
const SLOWEST_WRITE: u64 = 10_000;
/// How far the times of one node's files, and of two nodes', may be out of order.
const NODE_SLACK: u64 = 20;
const CLUSTER_SLACK: u64 = 1_000;

pub(super) type Found<'a> = (&'a Part, &'a File);

/// Why there is no declaration.
pub(super) enum Stop {
    Wait(String, Option<Instant>),
    Failed(Error),
}

impl Stop {
    pub(super) fn lacks(reason: impl Into<String>) -> Self {
        Self::Wait(reason.into(), None)
    }
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

pub(super) struct Attempt<'a> {
    pub(super) candidate: &'a Candidate,
    now: Instant,
    /// One version of each file, by its path in the checkpoint.
    files: BTreeMap<&'a str, Found<'a>>,
}

impl<'a> Attempt<'a> {
    /// Takes the newest version of each file. Where nodes hold copies of one, it takes one node's.
    pub(super) fn latest(candidate: &'a Candidate, now: Instant) -> Result<Self, Stop> {
        if let Some((part, file)) = candidate.files().find(|(_, file)| file.is_open) {
            let node = part.node.as_deref().unwrap_or_default();
            return Err(Stop::lacks(format!(
                "{node} is writing {}",
                names::name(&file.path)
            )));
        }
        let mut parts = Vec::from_iter(&candidate.parts);
        parts.sort_by_key(|part| part.files.iter().map(|file| file.modified).max());

        let mut files = BTreeMap::<_, Found<'_>>::new();
        for (part, file) in parts
            .into_iter()
            .rev()
            .flat_map(|part| part.files.iter().map(move |file| (part, file)))
        {
            let chosen = files.entry(inside(candidate, file)).or_insert((part, file));
            let is_later =
                file.is_new && !chosen.1.is_new || file.modified > chosen.1.modified + NODE_SPREAD;
            if is_later && file.modified > chosen.1.modified {
                *chosen = (part, file);
            }
        }
        if files.is_empty() {
            return Err(Stop::lacks("it is empty"));
        }
        Ok(Self {
            candidate,
            now,
            files,
        })
    }

    pub(super) fn files(&self) -> impl Iterator<Item = Found<'a>> + Clone {
        self.files.values().copied()
    }

    pub(super) fn get(&self, name: &str) -> Option<Found<'a>> {
        self.files.get(name).copied()
    }

    pub(super) fn require(&self, name: &str) -> Result<Found<'a>, Stop> {
        self.get(name)
            .ok_or_else(|| Stop::lacks(format!("no node has {name}")))
    }

    /// Returns the paths in the checkpoint that pass `test`.
    pub(super) fn names(&self, test: impl Fn(&str) -> bool) -> Vec<&'a str> {
        self.files
            .keys()
            .copied()
            .filter(|name| test(name))
            .collect()
    }

    pub(super) fn has(&self, test: impl Fn(&str) -> bool) -> bool {
        self.files.keys().any(|name| test(name))
    }

    pub(super) fn leave_out(&mut self, name: &str) {
        self.files.remove(name);
    }

    /// Takes the very newest version of `name`. For a file that one rank writes, any other is an earlier attempt's.
    pub(super) fn take_newest(&mut self, name: &'a str) {
        let versions = self
            .candidate
            .files()
            .filter(|(_, file)| inside(self.candidate, file) == name);
        self.files.extend(
            versions
                .max_by_key(|(_, file)| file.modified)
                .map(|found| (name, found)),
        );
    }

    /// How many nodes have a part, a copy included.
    pub(super) fn nodes(&self) -> usize {
        self.candidate
            .parts
            .iter()
            .filter(|part| !part.files.is_empty())
            .count()
    }

    /// Whether it only adds files to what is committed.
    pub(super) fn only_adds(&self) -> bool {
        let old = self.files().filter(|(_, file)| !file.is_new).count();
        self.candidate
            .committed
            .as_ref()
            .is_some_and(|committed| old >= committed.files as usize)
    }

    /// Whether it leaves nine tenths of what is committed as it is, as an evaluator's notes do.
    pub(super) fn only_amends(&self) -> bool {
        let bytes = |is_new| {
            self.files()
                .filter(|(_, file)| file.is_new == is_new)
                .fold(0u64, |sum, (_, file)| sum.saturating_add(file.size))
        };
        self.only_adds() || bytes(true) < bytes(false) / 10
    }

    pub(super) fn is_hinted(&self) -> bool {
        self.files()
            .all(|(part, file)| part.is_hinted || !file.is_new)
    }

    /// Waits until no file has changed for `time`.
    pub(super) fn stand_still(&self, time: Interval) -> Result<(), Stop> {
        let last = self
            .files()
            .map(|(_, file)| file.modified)
            .max()
            .unwrap_or(0);
        // A time in the future is not of a write.
        if last + time > self.now && last <= self.now + CLUSTER_SLACK {
            return Err(Stop::Wait(
                "it has only just stopped changing".to_owned(),
                Some(last + time),
            ));
        }
        Ok(())
    }

    /// Requires that `marker` was written after each of `names`. If not, the step is being saved again.
    pub(super) fn require_last(&self, marker: &str, names: &[&str]) -> Result<(), Stop> {
        let (writer, written) = self.require(marker)?;
        for name in names {
            let (part, file) = self.require(name)?;
            let slack = if part.node == writer.node {
                NODE_SLACK
            } else {
                CLUSTER_SLACK
            };
            let is_saved_again =
                file.is_new && !written.is_new && self.candidate.committed.is_some();
            if (is_saved_again || file.modified > written.modified + slack) && !part.is_hinted {
                return Err(Stop::lacks(format!("{name} is newer than {marker}")));
            }
        }
        Ok(())
    }

    /// Requires that DeepSpeed's `latest`, beside the checkpoint, has come as far as this one.
    pub(super) fn require_pointer(&self) -> Result<(), Stop> {
        let path = &self.candidate.path;
        let step = |name: &str| {
            names::number_after(name.trim_start_matches(|c: char| !c.is_ascii_digit()), "")
        };
        for part in &self.candidate.parts {
            let text = files::read(part.node.as_deref(), &names::beside(path, "latest"), 0, 256)
                .unwrap_or_default();
            let named = String::from_utf8_lossy(&text);
            if part.is_hinted
                || named.trim() == names::name(path)
                || step(&named) > step(names::name(path))
            {
                return Ok(());
            }
        }
        Err(Stop::lacks("`latest` does not name it"))
    }

    /// Returns those of `shards` that are left from an earlier attempt. Ranks write theirs at the same time.
    pub(super) fn stale(&self, shards: &[&'a str]) -> BTreeSet<&'a str> {
        let found = || {
            shards
                .iter()
                .filter_map(|name| Some((*name, self.get(name)?)))
        };
        let mut by_node = BTreeMap::<_, (Instant, u64)>::new();
        for (_, (part, file)) in found() {
            let (last, bytes) = by_node.entry(&part.node).or_default();
            *last = file.modified.max(*last);
            *bytes = bytes.saturating_add(file.size);
        }
        let last = by_node.values().map(|(last, _)| *last).max().unwrap_or(0);
        let most_bytes = by_node.values().map(|(_, bytes)| *bytes).max().unwrap_or(0);
        // No save spans the creation of a node that took part in it.
        let births = found()
            .filter_map(|(_, (part, file))| part.since.filter(|since| *since <= file.modified));
        let last_birth = births.max().unwrap_or(0);
        let has_news = found().any(|(_, (_, file))| file.is_new);

        let is_stale = |(part, file): Found<'_>| {
            let (last_of_node, bytes) = by_node[&part.node];
            let was_replaced = has_news && !file.is_new && !self.only_adds();
            let is_far_apart = file.modified + NODE_SPREAD + bytes / SLOWEST_WRITE < last_of_node
                || file.modified + CLUSTER_SPREAD + most_bytes / SLOWEST_WRITE < last;
            was_replaced
                || !part.is_hinted && (is_far_apart || file.modified + CLUSTER_SLACK < last_birth)
        };
        found()
            .filter(|(_, found)| is_stale(*found))
            .map(|(name, _)| name)
            .collect()
    }
}

/// Returns a file's path in its checkpoint. It is empty if the file is the checkpoint.
pub(super) fn inside<'a>(candidate: &Candidate, file: &'a File) -> &'a str {
    file.path
        .get(candidate.path.len() + 1..)
        .unwrap_or_default()
}
