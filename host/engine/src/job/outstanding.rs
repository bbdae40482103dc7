//! What one hop and node has yet to move, and which of it the policy has not heard of.

use std::collections::{BTreeMap, BTreeSet};

use nodeferry_sync::{Change, ChangeKind, RelativePath, is_log};

use super::paths::Paths;
use super::status::{Backlog, Time};

/// With more than this to check after a pass, one whole scan is quicker.
const MOST_TO_RECHECK: usize = 1000;

#[derive(Debug, Default)]
pub(super) struct Outstanding {
    /// Each with the time since which something of it has been waiting.
    changes: BTreeMap<RelativePath, (Change, Time)>,
    untold: BTreeSet<RelativePath>,
    /// Folders that the policy took for finished because they stood still, and that still do.
    still: BTreeSet<RelativePath>,
}

impl Outstanding {
    /// Takes in what a look at `looked` found. A path that the watcher saw `touched` is news even
    /// if its stamp is the same, since two writes can share one tick of the clock.
    pub(super) fn update(&mut self, looked: &Paths, found: Vec<Change>, touched: &Paths) {
        let before: BTreeMap<_, _> = match looked {
            Paths::All => std::mem::take(&mut self.changes),
            Paths::Only(folders) => {
                let paths: Vec<_> = folders.iter().flat_map(|folder| self.inside(folder)).cloned().collect();
                paths.iter().filter_map(|path| self.changes.remove_entry(path)).collect()
            }
        };
        let now = Time::now();
        for change in found {
            let known = before.get(&change.path).or_else(|| self.changes.get(&change.path));
            let (known, since) = known.map_or((None, now), |(known, since)| (Some(known), *since));
            if known != Some(&change) || matches!(touched, Paths::Only(paths) if paths.contains(&change.path))
            {
                self.untold.insert(change.path.clone());
                change.path.ancestors().for_each(|folder| _ = self.still.remove(&folder));
            }
            self.changes.insert(change.path.clone(), (change, since));
        }
    }

    /// A pass that `began` then has sent these. What is still outstanding of them, as of a log that
    /// never stops growing, was written since.
    pub(super) fn sent(&mut self, paths: &Paths, held: &[RelativePath], began: Time) {
        let renew = |(path, (_, since)): (&RelativePath, &mut (Change, Time))| {
            if !held.iter().any(|folder| folder.contains(path)) {
                *since = began.max(*since);
            }
        };
        match paths {
            Paths::All => self.changes.iter_mut().for_each(renew),
            Paths::Only(folders) => folders.iter().for_each(|folder| {
                self.changes
                    .range_mut(folder..)
                    .take_while(|(path, _)| folder.contains(path))
                    .for_each(renew);
            }),
        }
    }

    /// Since when the file that has waited longest has been waiting.
    pub(super) fn oldest(&self) -> Option<Time> {
        self.files().map(|(_, since)| *since).min()
    }

    fn files(&self) -> impl Iterator<Item = &(Change, Time)> + Clone {
        self.changes.values().filter(|(change, _)| change.kind != ChangeKind::Folder)
    }

    /// Where to look to learn what a pass over `passed` has cleared.
    pub(super) fn affected_by(&self, passed: &Paths) -> Paths {
        match passed {
            Paths::All if self.changes.len() > MOST_TO_RECHECK => Paths::All,
            Paths::All => self.changes.keys().cloned().collect(),
            Paths::Only(paths) => {
                let moved = paths.iter().filter(|path| self.inside(path).next().is_some()).cloned();
                let made = paths.iter().flat_map(RelativePath::ancestors);
                moved.chain(made.filter(|folder| self.changes.contains_key(folder))).collect()
            }
        }
    }

    /// Notes the policy's belief that a folder stands still, unless there is news that it has not heard.
    pub(super) fn believe_still(&mut self, folder: &RelativePath) {
        if self.untold.range(folder..).next().is_none_or(|path| !folder.contains(path)) {
            self.still.insert(folder.clone());
        }
    }

    pub(super) fn is_still(&self, folder: &RelativePath) -> bool {
        self.still.contains(folder)
    }

    pub(super) fn forget_stillness(&mut self, folder: &RelativePath) {
        self.still.remove(folder);
    }

    pub(super) fn retell(&mut self, paths: &Paths) {
        self.untold.extend(self.changes.keys().filter(|path| paths.covers(path)).cloned());
    }

    pub(super) fn retell_removals(&mut self) {
        let removals = self.changes.values().filter(|(change, _)| change.kind == ChangeKind::Removed);
        self.untold.extend(removals.map(|(change, _)| change.path.clone()));
    }

    pub(super) fn has_removals(&self) -> bool {
        self.changes.values().any(|(change, _)| change.kind == ChangeKind::Removed)
    }

    pub(super) fn has_only_removals_and_logs(&self) -> bool {
        self.files().all(|(change, _)| change.kind == ChangeKind::Removed || is_log(&change.path))
    }

    pub(super) fn has_untold(&self) -> bool {
        !self.untold.is_empty()
    }

    pub(super) fn take_untold(&mut self) -> Vec<Change> {
        let untold = std::mem::take(&mut self.untold);
        untold.iter().filter_map(|path| self.changes.get(path)).map(|(change, _)| change.clone()).collect()
    }

    pub(super) fn backlog(&self) -> Backlog {
        let files = self.files().map(|(change, _)| change);
        Backlog {
            files: files.clone().count() as u64,
            bytes: files.clone().fold(0, |sum, change| sum.saturating_add(change.size)),
            paths: files.take(Backlog::MOST_PATHS).map(|change| change.path.to_string()).collect(),
        }
    }

    fn inside<'a>(&'a self, folder: &'a RelativePath) -> impl Iterator<Item = &'a RelativePath> {
        self.changes.range(folder..).map(|(path, _)| path).take_while(|path| folder.contains(path))
    }
}

#[cfg(test)]
mod tests {
    use nodeferry_sync::{Stamp, Timestamp};

    use super::super::paths::tests::{only, path};
    use super::*;

    fn file(name: &str, size: u64) -> Change {
        Change {
            path: path(name),
            kind: ChangeKind::File,
            size,
            modified: Timestamp::default(),
            stamp: Stamp(size),
        }
    }

    fn told(changes: Vec<Change>) -> Outstanding {
        let mut outstanding = Outstanding::default();
        outstanding.update(&Paths::All, changes.clone(), &Paths::All);
        assert_eq!(outstanding.take_untold(), changes);
        outstanding
    }

    #[test]
    fn look_replaces_only_what_it_covered() {
        let mut outstanding = told(vec![file("a/x", 1), file("a/y", 2), file("ab", 4)]);
        outstanding.update(&only(&["a"]), vec![file("a/y", 8)], &only(&[]));
        assert_eq!(
            outstanding.backlog(),
            Backlog { files: 2, bytes: 12, paths: vec!["a/y".into(), "ab".into()] }
        );
        assert_eq!(outstanding.take_untold(), [file("a/y", 8)]);
    }

    #[test]
    fn growing_file_is_only_as_late_as_its_last_pass_unless_it_was_held() {
        let mut outstanding = told(vec![file("ckpt/x", 1), file("log", 1)]);
        let first_seen = outstanding.oldest().unwrap();
        let later = Time(first_seen.0 + std::time::Duration::from_secs(9));
        outstanding.sent(&Paths::All, &[path("ckpt")], later);
        outstanding.update(&Paths::All, vec![file("ckpt/x", 2), file("log", 2)], &Paths::All);
        assert_eq!(outstanding.oldest(), Some(first_seen));
        outstanding.update(&only(&["ckpt"]), Vec::new(), &only(&[]));
        assert_eq!(outstanding.oldest(), Some(later));
    }

    #[test]
    fn polling_does_not_keep_a_held_folder_from_going_quiet() {
        let mut outstanding = told(vec![file("ckpt/x", 1)]);
        outstanding.update(&Paths::All, vec![file("ckpt/x", 1)], &Paths::All);
        assert!(!outstanding.has_untold());
    }

    #[test]
    fn folder_stands_still_only_until_there_is_news_in_it() {
        let (mut outstanding, folder) = (told(vec![file("ckpt/x", 1)]), path("ckpt"));
        outstanding.believe_still(&folder);
        outstanding.update(&Paths::All, vec![file("ckpt/x", 1), file("log", 1)], &Paths::All);
        assert!(outstanding.is_still(&folder));
        outstanding.update(&only(&["ckpt"]), vec![file("ckpt/x", 2)], &only(&[]));
        assert!(!outstanding.is_still(&folder));
        outstanding.believe_still(&folder);
        assert!(!outstanding.is_still(&folder));
    }

    #[test]
    fn write_within_one_clock_tick_is_news() {
        let mut outstanding = told(vec![file("loss", 4)]);
        outstanding.update(&only(&["loss"]), vec![file("loss", 4)], &only(&["loss"]));
        assert_eq!(outstanding.take_untold(), [file("loss", 4)]);
    }

    #[test]
    fn new_policy_hears_of_everything_that_is_still_outstanding() {
        let mut outstanding = told(vec![file("a", 1), file("b", 1)]);
        outstanding.retell(&Paths::All);
        outstanding.update(&only(&["a"]), Vec::new(), &only(&[]));
        assert_eq!(outstanding.take_untold(), [file("b", 1)]);
    }

    #[test]
    fn pass_is_followed_by_a_look_at_what_it_moved_and_the_folders_that_it_made() {
        let outstanding = told(vec![file("new", 0), file("new/x", 1), file("old/y", 1), file("old/z", 1)]);
        let affected = outstanding.affected_by(&only(&["new/x", "old/y", "clean"]));
        assert_eq!(affected, only(&["new", "new/x", "old/y"]));
    }
}
