//! Which checkpoints `keep` lets go. Only settled folders count, so those that stay are on every hop.

use std::collections::BTreeMap;

use nodeferry_sdk::log;
use nodeferry_sdk::policy::{Decision, Job, Prune, SettledFolder};

use crate::config::Config;

/// How many newer checkpoints a series has.
#[derive(Default)]
struct Newer {
    whole: usize,
    unproven: usize,
}

/// `folders` come in the order of their steps.
pub(crate) fn prune_older(job: &Job<Config>, folders: Vec<SettledFolder>, decision: &mut Decision) {
    let Some(keep) = job.config.keep else { return };
    let mut series = BTreeMap::<String, Newer>::new();
    let mut older = Vec::new();
    for folder in folders.into_iter().rev().filter(|folder| folder.finished) {
        let Some(name) = series_of(&folder.path) else {
            continue;
        };
        let newer = series.entry(name).or_default();
        // A save that crashed stands still too, so it never takes the place of one that is whole.
        let counts_unproven = folder.is_unproven() && job.config.trusts_quiet();
        let is_spare = newer.whole + if counts_unproven { newer.unproven } else { 0 } >= keep;
        if folder.is_unproven() {
            newer.unproven += 1;
        } else {
            newer.whole += 1;
        }
        older.extend(is_spare.then_some(folder.path));
    }
    if !job.config.trusts_quiet()
        && series
            .values()
            .any(|it| it.whole == 0 && it.unproven == keep + 1)
    {
        log::warn(
            "`keep` prunes nothing, because no checkpoint has a marker. Set `marker` to the file that is \
             written last, or set `quiet` to count folders that stand still",
        );
    }
    if !older.is_empty() {
        decision.act(Prune::new(job.may_prune.clone(), older.into_iter().rev()));
    }
}

/// The name without its numbers. None if it has no step, as `checkpoint-best` has not.
fn series_of(path: &str) -> Option<String> {
    let name = path.rsplit('/').next()?;
    let words = name.replace(|character: char| character.is_ascii_digit(), "");
    (words != name).then_some(words)
}
