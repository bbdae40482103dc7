//! Orders the checkpoints on the driver by step, and tells which are whole. No I/O happens here.
//!
//! Times play no part: an evaluator touches old checkpoints, and clocks step.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use nodeferry_cluster::checkpoints::{Committed, State, series_name, step};
use nodeferry_sync::{RelativePath, Timestamp};

use super::sightings::Mark;

/// What says that a node's part of a checkpoint is complete.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Proof {
    /// A marker, a hint, or a policy that does not go by pauses.
    Declared,
    /// Only that it stood still, as a crashed save does too.
    Quiet,
    None,
}

/// A checkpoint on the driver.
#[derive(Clone, Debug)]
pub(crate) struct Checkpoint {
    pub(crate) path: RelativePath,
    pub(crate) proof: Proof,
    /// The nodes that have sent a part of it.
    pub(crate) parts: BTreeSet<Mark>,
    /// Higher if it appeared later: see [`sightings`](super::sightings).
    pub(crate) turn: u64,
    pub(crate) files: usize,
    pub(crate) bytes: u64,
    pub(crate) modified: Timestamp,
    pub(crate) is_file: bool,
    /// Its commit, which has settled all that is guessed here of one without.
    pub(crate) record: Option<Arc<Committed>>,
}

impl Checkpoint {
    fn series(&self) -> String {
        self.record
            .as_ref()
            .map_or_else(|| series_name(&self.path), |it| it.save.series.clone())
    }

    fn step(&self) -> Vec<u64> {
        self.record
            .as_ref()
            .map_or_else(|| step(self.path.name()), |it| it.save.step.clone())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Wholeness {
    /// Fewer nodes have sent a part of it than of the one before.
    LacksPart,
    Unfinished,
    /// It stood still, and is no smaller than the one before.
    Unproven,
    Whole,
}

/// Checkpoints of one folder and one run, whose names differ only in their numbers.
#[derive(Default)]
pub(crate) struct Series {
    /// Lowest step first.
    pub(crate) members: Vec<(Checkpoint, Wholeness)>,
    /// 0 for the run that has come furthest.
    pub(crate) run: usize,
}

impl Series {
    pub(crate) fn group(checkpoints: Vec<Checkpoint>) -> Vec<Self> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for checkpoint in checkpoints {
            groups
                .entry((checkpoint.path.parent(), checkpoint.series()))
                .or_default()
                .push(checkpoint);
        }
        groups
            .into_values()
            .map(Self::judge)
            .flat_map(Self::into_runs)
            .collect()
    }

    fn judge(mut members: Vec<Checkpoint>) -> Self {
        members.sort_by_cached_key(Checkpoint::step);
        let mut series = Self::default();
        for checkpoint in members {
            let wholeness = series.wholeness_of_next(&checkpoint);
            series.members.push((checkpoint, wholeness));
        }
        series
    }

    /// A checkpoint that appeared after one of a higher step is of a run that started over. Neither
    /// takes the other's place, until the new run has passed the old.
    fn into_runs(self) -> Vec<Self> {
        let mut runs = Vec::<Self>::new();
        for member in self.members.into_iter().rev() {
            let follows = |run: &Self| {
                run.members
                    .first()
                    .is_some_and(|(top, _)| top.turn >= member.0.turn)
            };
            match runs.iter_mut().find(|run| follows(run)) {
                Some(run) => run.members.push(member),
                None => runs.push(Self {
                    members: vec![member],
                    run: runs.len(),
                }),
            }
        }
        runs.iter_mut().for_each(|run| run.members.reverse());
        runs
    }

    fn wholeness_of_next(&self, next: &Checkpoint) -> Wholeness {
        match next.record.as_ref().map(|it| it.save.state) {
            Some(State::Whole) => return Wholeness::Whole,
            Some(State::Unproven) => return Wholeness::Unproven,
            None => {}
        }
        let model = self
            .members
            .iter()
            .rfind(|(_, wholeness)| *wholeness >= Wholeness::Unproven)
            .map(|(it, _)| it);
        // One node's part may be missing for any reason. Only when the same nodes save again, and about as
        // much, has the run gone on without it.
        let goes_on_without = |model: &Checkpoint| {
            let repeats = self
                .members
                .last()
                .is_some_and(|(before, _)| before.parts == next.parts);
            repeats && next.bytes >= model.bytes - model.bytes / model.parts.len() as u64 / 2
        };
        let lacks_part = model
            .is_some_and(|model| next.parts.len() < model.parts.len() && !goes_on_without(model));
        let is_smaller = model
            .is_some_and(|before| next.files < before.files || next.bytes < before.bytes / 10 * 9);
        match next.proof {
            _ if lacks_part => Wholeness::LacksPart,
            Proof::Declared => Wholeness::Whole,
            Proof::Quiet if !is_smaller => Wholeness::Unproven,
            Proof::Quiet | Proof::None => Wholeness::Unfinished,
        }
    }

    /// The newest of those that are most nearly whole.
    fn last_good(&self) -> Option<&Checkpoint> {
        self.members
            .iter()
            .max_by_key(|(_, wholeness)| *wholeness)
            .map(|(checkpoint, _)| checkpoint)
    }

    /// The newest good one with the most parts. Sizes only suggest that later ones make do with fewer.
    fn last_widest(&self) -> Option<&Checkpoint> {
        let good = self
            .members
            .iter()
            .filter(|(_, wholeness)| *wholeness >= Wholeness::Unproven);
        good.map(|(checkpoint, _)| checkpoint)
            .max_by_key(|checkpoint| checkpoint.parts.len())
    }

    /// Those that lack a part, although a later one has come.
    pub(crate) fn left_partial(&self) -> impl Iterator<Item = &Checkpoint> {
        let earlier = self.members.iter().rev().skip(1);
        earlier
            .filter(|(_, wholeness)| *wholeness == Wholeness::LacksPart)
            .map(|(checkpoint, _)| checkpoint)
    }

    fn good_steps(&self) -> impl Iterator<Item = Vec<u64>> {
        let good = self
            .members
            .iter()
            .filter(|(_, wholeness)| *wholeness >= Wholeness::Unproven);
        good.map(|(checkpoint, _)| checkpoint.step())
    }

    pub(crate) fn awaits_part(&self) -> bool {
        self.members
            .last()
            .is_some_and(|(_, wholeness)| *wholeness == Wholeness::LacksPart)
    }
}

/// The checkpoints that no policy may prune: the last good one of each series, and its last widest.
///
/// Where each node has a folder of its own, `depth` names below the root, a checkpoint may be
/// sharded over the series of one name. So each of those also keeps the step of every other's last
/// good one, and the last step that all living nodes have.
pub(crate) fn spared(
    all: &[Series],
    depth: usize,
    is_living: impl Fn(&RelativePath) -> bool,
) -> Vec<&RelativePath> {
    let mut alike = BTreeMap::<_, Vec<_>>::new();
    for series in all {
        let Some(last @ Checkpoint { path, .. }) = series.last_good() else {
            continue;
        };
        let folders: Vec<_> = path
            .as_path()
            .parent()
            .into_iter()
            .flatten()
            .skip(depth)
            .collect();
        alike
            .entry((folders, last.series()))
            .or_default()
            .push((series, last));
    }
    let mut spared: Vec<_> = all
        .iter()
        .filter_map(Series::last_widest)
        .map(|it| &it.path)
        .collect();
    for group in alike.into_values() {
        let mut steps: BTreeSet<_> = group.iter().map(|(_, last)| last.step()).collect();
        let mut of_living = BTreeMap::<_, BTreeSet<_>>::new();
        for (series, last) in group
            .iter()
            .filter(|(_, last)| depth > 0 && is_living(&last.path))
        {
            of_living
                .entry(last.path.parent())
                .or_default()
                .extend(series.good_steps());
        }
        let common = of_living.into_values().reduce(|common, own| &common & &own);
        steps.extend(common.and_then(|mut common| common.pop_last()));
        let members = group.iter().flat_map(|(series, _)| &series.members);
        let needed = members.filter(|(checkpoint, _)| steps.contains(&checkpoint.step()));
        spared.extend(needed.map(|(checkpoint, _)| &checkpoint.path));
    }
    spared
}

#[cfg(test)]
mod tests {
    use super::Wholeness::*;
    use super::*;
    use crate::paths::tests::path;

    fn checkpoint(name: &str, proof: Proof, parts: &str, bytes: u64) -> Checkpoint {
        Checkpoint {
            is_file: false,
            record: None,
            path: path(name),
            proof,
            parts: parts.chars().map(Mark::from).collect(),
            turn: 0,
            files: 1,
            bytes,
            modified: Timestamp::default(),
        }
    }

    fn one_series(saves: &[(Proof, &str, u64)]) -> Series {
        let numbered = saves
            .iter()
            .enumerate()
            .map(|(step, &(proof, parts, bytes))| {
                checkpoint(&format!("ckpt_{step}"), proof, parts, bytes)
            });
        Series::group(numbered.collect()).remove(0)
    }

    fn marked(saves: &[(&str, u64)]) -> Vec<Wholeness> {
        let saves: Vec<_> = saves
            .iter()
            .map(|&(parts, bytes)| (Proof::Declared, parts, bytes))
            .collect();
        one_series(&saves)
            .members
            .into_iter()
            .map(|(_, wholeness)| wholeness)
            .collect()
    }

    #[test]
    fn names_are_ordered_by_step_within_their_series() {
        let names = [
            "c-10",
            "c-9",
            "c-best",
            "c-",
            "t/c-1",
            "l0.9_step5",
            "l0.1_step20",
            "epoch2_step1",
            "epoch1_step9",
        ];
        let all = names.map(|name| checkpoint(name, Proof::Declared, "a", 1));
        let names_in = |series: Series| {
            series
                .members
                .iter()
                .map(|(it, _)| it.path.to_string())
                .collect::<Vec<_>>()
                .join(" ")
        };
        let found: Vec<_> = Series::group(all.into())
            .into_iter()
            .map(names_in)
            .collect();
        assert_eq!(
            found,
            [
                "c-",
                "c-9 c-10",
                "c-best",
                "epoch1_step9 epoch2_step1",
                "l0.9_step5 l0.1_step20",
                "t/c-1"
            ]
        );
    }

    #[test]
    fn epoch_comes_before_a_loss_in_the_same_name() {
        assert!(step(b"c-loss0.91-epoch1") < step(b"c-loss0.21-epoch4"));
    }

    #[test]
    fn node_that_has_not_begun_or_is_lost_is_not_one_with_nothing_to_send() {
        assert_eq!(marked(&[("ab", 1000), ("a", 2000)]), [Whole, LacksPart]);
        assert_eq!(
            marked(&[("ab", 1000), ("a", 500), ("a", 500)]),
            [Whole, LacksPart, LacksPart]
        );
        assert_eq!(
            marked(&[("ab", 1000), ("a", 1000), ("b", 1000)]),
            [Whole, LacksPart, LacksPart]
        );
    }

    #[test]
    fn series_goes_on_with_other_nodes_or_with_fewer_that_hold_it_all() {
        assert_eq!(marked(&[("a", 1000), ("b", 1000)]), [Whole, Whole]);
        assert_eq!(
            marked(&[("ab", 1000), ("a", 500), ("ac", 1000)]),
            [Whole, LacksPart, Whole]
        );
        assert_eq!(
            marked(&[("abc", 999), ("ab", 990), ("ab", 990)]),
            [Whole, LacksPart, Whole]
        );
    }

    #[test]
    fn last_checkpoint_of_all_the_nodes_outlasts_those_of_fewer() {
        let saves = ["abc", "abc", "ab", "ab", "ab"].map(|parts| (Proof::Declared, parts, 999));
        let all = [one_series(&saves)];
        let names: BTreeSet<_> = spared(&all, 0, |_| true)
            .into_iter()
            .map(ToString::to_string)
            .collect();
        assert_eq!(Vec::from_iter(names), ["ckpt_1", "ckpt_4"]);
    }

    #[test]
    fn run_that_started_over_stays_apart_until_it_has_passed_the_old_one() {
        let runs = |saves: &[(u32, u64)]| -> Vec<Vec<String>> {
            let save = |&(step, turn)| Checkpoint {
                turn,
                ..checkpoint(&format!("c{step}"), Proof::Declared, "a", 1)
            };
            let names = |series: Series| {
                series
                    .members
                    .iter()
                    .map(|(it, _)| it.path.to_string())
                    .collect()
            };
            Series::group(saves.iter().map(save).collect())
                .into_iter()
                .map(names)
                .collect()
        };
        assert_eq!(
            runs(&[(80, 1), (90, 1), (10, 2), (20, 3)]),
            [["c80", "c90"], ["c10", "c20"]]
        );
        assert_eq!(
            runs(&[(90, 1), (70, 2), (100, 3)]),
            [["c70", "c90", "c100"]]
        );
    }

    #[test]
    fn crashed_save_that_went_quiet_is_never_the_last_good_one() {
        let last_good = |saves: &[_]| one_series(saves).last_good().unwrap().path.to_string();
        assert_eq!(
            last_good(&[(Proof::Declared, "a", 1000), (Proof::Quiet, "a", 1000)]),
            "ckpt_0"
        );
        assert_eq!(
            last_good(&[(Proof::Quiet, "a", 1000), (Proof::Quiet, "a", 400)]),
            "ckpt_0"
        );
        assert_eq!(
            last_good(&[(Proof::Quiet, "a", 1000), (Proof::Quiet, "a", 1000)]),
            "ckpt_1"
        );
    }
}
