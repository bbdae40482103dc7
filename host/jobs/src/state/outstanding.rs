//! What one hop and node has yet to move, and which of it the policy has not heard of.

use std::collections::{BTreeMap, BTreeSet};

use nodeferry_sync::{Change, ChangeKind, RelativePath, is_log};

use super::moment::Moment;
use crate::paths::Paths;
use crate::status::{Backlog, Time};

/// With more than this to check after a pass, one whole scan is quicker.
const MOST_TO_RECHECK: usize = 1000;
/// The parts that a large backlog is sent in. Each may cost a scan of the whole source, so their number is fixed.
const SLICES: usize = 10;

#[derive(Debug)]
struct Waiting {
    change: Change,
    /// Since when something of it has been waiting.
    since: Time,
    /// The tick at which it last became news.
    learnt: u64,
}

#[derive(Debug, Default)]
pub(crate) struct Outstanding {
    changes: BTreeMap<RelativePath, Waiting>,
    untold: BTreeSet<RelativePath>,
    /// Folders that the policy took for finished because they stood still, and that still do.
    still: BTreeSet<RelativePath>,
}

impl Outstanding {
    /// Takes in what a look at `looked` found. A path that the watcher saw `touched` is news even
    /// if its stamp is the same, since two writes can share one tick of the clock.
    pub(crate) fn update(
        &mut self,
        looked: &Paths,
        found: Vec<Change>,
        touched: &Paths,
        began: Moment,
        ended: Moment,
    ) {
        // What the watcher has reported since the look began is newer than what that found.
        let mut before = self.take(looked, |waiting| waiting.learnt < began.tick);
        for change in found {
            let is_touched = matches!(touched, Paths::Only(paths) if paths.contains(&change.path));
            self.changes.extend(before.remove_entry(&change.path));
            if is_touched
                || self
                    .changes
                    .get(&change.path)
                    .is_none_or(|known| known.change != change)
            {
                self.add_news(change, ended);
            }
        }
    }

    /// Takes in files that the watcher saw written to.
    pub(crate) fn note_written(&mut self, files: Vec<Change>, moment: Moment) {
        files
            .into_iter()
            .for_each(|file| self.add_news(file, moment));
    }

    fn add_news(&mut self, change: Change, moment: Moment) {
        let since = self
            .changes
            .get(&change.path)
            .map_or(moment.now.wall, |known| known.since);
        self.untold.insert(change.path.clone());
        change
            .path
            .ancestors()
            .for_each(|folder| _ = self.still.remove(&folder));
        self.changes.insert(
            change.path.clone(),
            Waiting {
                change,
                since,
                learnt: moment.tick,
            },
        );
    }

    /// Drops what was known before a pass `began` that has sent all of `passed`.
    ///
    /// Returns what it may have cleared besides: the folders above, and what has become news since. A log needs no look: the policy
    /// hears of it, and the next pass clears it.
    pub(crate) fn clear(&mut self, passed: &Paths, began: Moment) -> Paths {
        self.take(passed, |waiting| waiting.learnt < began.tick);
        let mut doubtful: BTreeSet<_> = self
            .within(passed)
            .into_iter()
            .filter(|path| !is_log(path))
            .collect();
        if let Paths::Only(paths) = passed {
            doubtful.extend(
                paths
                    .iter()
                    .flat_map(RelativePath::ancestors)
                    .filter(|folder| self.changes.contains_key(folder)),
            );
        }
        Paths::Only(doubtful)
    }

    fn take(
        &mut self,
        paths: &Paths,
        is_taken: impl Fn(&Waiting) -> bool,
    ) -> BTreeMap<RelativePath, Waiting> {
        let mut chosen = self.within(paths);
        chosen.retain(|path| is_taken(&self.changes[path]));
        chosen
            .iter()
            .filter_map(|path| self.changes.remove_entry(path))
            .collect()
    }

    fn within(&self, paths: &Paths) -> Vec<RelativePath> {
        match paths {
            Paths::All => self.changes.keys().cloned().collect(),
            Paths::Only(folders) => folders
                .iter()
                .flat_map(|folder| self.inside(folder))
                .cloned()
                .collect(),
        }
    }

    /// A pass that `began` then has sent these. What is still outstanding of them, as of a log that
    /// never stops growing, was written since.
    pub(crate) fn sent(&mut self, paths: &Paths, held: &[RelativePath], began: Time) {
        let renew = |(path, Waiting { since, .. }): (&RelativePath, &mut Waiting)| {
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
    pub(crate) fn oldest(&self) -> Option<Time> {
        self.files().map(|file| file.since).min()
    }

    fn files(&self) -> impl Iterator<Item = &Waiting> + Clone {
        self.changes
            .values()
            .filter(|Waiting { change, .. }| change.kind != ChangeKind::Folder)
    }

    /// Where to look to learn what a pass over `passed` has cleared.
    pub(crate) fn affected_by(&self, passed: &Paths) -> Paths {
        match passed {
            Paths::All if self.changes.len() > MOST_TO_RECHECK => Paths::All,
            Paths::All => self.changes.keys().cloned().collect(),
            Paths::Only(paths) => {
                let moved = paths
                    .iter()
                    .filter(|path| self.inside(path).next().is_some())
                    .cloned();
                let made = paths.iter().flat_map(RelativePath::ancestors);
                moved
                    .chain(made.filter(|folder| self.changes.contains_key(folder)))
                    .collect()
            }
        }
    }

    /// Cuts it into parts that share no path, if it has more than `most` changes. A part names the outermost folders that
    /// it has to itself.
    pub(crate) fn slices(&self, most: usize) -> Vec<Paths> {
        if self.changes.len() <= most {
            return Vec::new();
        }
        let paths: Vec<_> = self.changes.keys().collect();
        let length = paths.len().div_ceil(SLICES);
        let slice = |(number, part): (usize, &[&RelativePath])| {
            let start = number * length;
            let neighbours = [paths[..start].last(), paths.get(start + length)];
            let is_own = |folder: &RelativePath| {
                !neighbours
                    .iter()
                    .flatten()
                    .any(|other| folder.contains(other))
            };
            let mut named = BTreeSet::<RelativePath>::new();
            for &path in part {
                if !named.last().is_some_and(|last| last.contains(path)) {
                    named.extend(path.ancestors().chain([path.clone()]).find(is_own));
                }
            }
            (1..=Paths::MOST)
                .contains(&named.len())
                .then_some(Paths::Only(named))
        };
        paths.chunks(length).enumerate().filter_map(slice).collect()
    }

    /// Notes the policy's belief that a folder stands still, unless there is news that it has not heard.
    pub(crate) fn believe_still(&mut self, folder: &RelativePath) {
        if self
            .untold
            .range(folder..)
            .next()
            .is_none_or(|path| !folder.contains(path))
        {
            self.still.insert(folder.clone());
        }
    }

    pub(crate) fn is_still(&self, folder: &RelativePath) -> bool {
        self.still.contains(folder)
    }

    pub(crate) fn forget_stillness(&mut self, folder: &RelativePath) {
        self.still.remove(folder);
    }

    pub(crate) fn retell(&mut self, paths: &Paths) {
        self.untold.extend(
            self.changes
                .keys()
                .filter(|path| paths.covers(path))
                .cloned(),
        );
    }

    pub(crate) fn retell_removals(&mut self) {
        let removals = self
            .changes
            .values()
            .filter(|Waiting { change, .. }| change.kind == ChangeKind::Removed);
        self.untold
            .extend(removals.map(|Waiting { change, .. }| change.path.clone()));
    }

    pub(crate) fn has_removals(&self) -> bool {
        self.changes
            .values()
            .any(|Waiting { change, .. }| change.kind == ChangeKind::Removed)
    }

    pub(crate) fn has_only_removals_and_logs(&self) -> bool {
        self.files().all(|Waiting { change, .. }| {
            change.kind == ChangeKind::Removed || is_log(&change.path)
        })
    }

    pub(crate) fn has_untold(&self) -> bool {
        !self.untold.is_empty()
    }

    pub(crate) fn changes(&self) -> impl Iterator<Item = &Change> {
        self.changes.values().map(|waiting| &waiting.change)
    }

    pub(crate) fn bytes_within(&self, path: &RelativePath) -> u64 {
        self.inside(path)
            .map(|path| self.changes[path].change.size)
            .fold(0, u64::saturating_add)
    }

    pub(crate) fn untold(&self) -> impl Iterator<Item = &Change> {
        self.untold
            .iter()
            .filter_map(|path| Some(&self.changes.get(path)?.change))
    }

    pub(crate) fn mark_told(&mut self, path: &RelativePath) {
        self.untold.remove(path);
    }

    pub(crate) fn take_untold(&mut self) -> Vec<Change> {
        let untold = std::mem::take(&mut self.untold);
        untold
            .iter()
            .filter_map(|path| self.changes.get(path))
            .map(|Waiting { change, .. }| change.clone())
            .collect()
    }

    pub(crate) fn backlog(&self) -> Backlog {
        let files = self.files().map(|Waiting { change, .. }| change);
        Backlog {
            files: files.clone().count() as u64,
            bytes: files
                .clone()
                .fold(0, |sum, change| sum.saturating_add(change.size)),
            paths: files
                .take(Backlog::MOST_PATHS)
                .map(|change| change.path.to_string())
                .collect(),
        }
    }

    fn inside<'a>(&'a self, folder: &'a RelativePath) -> impl Iterator<Item = &'a RelativePath> {
        self.changes
            .range(folder..)
            .map(|(path, _)| path)
            .take_while(|path| folder.contains(path))
    }
}

#[cfg(test)]
mod tests {
    use nodeferry_sync::{Stamp, Timestamp};

    use super::*;
    use crate::paths::tests::{only, path};
    use crate::state::Now;

    fn file(name: &str, size: u64) -> Change {
        Change {
            path: path(name),
            kind: ChangeKind::File,
            size,
            modified: Timestamp::default(),
            stamp: Stamp(size),
        }
    }

    impl Outstanding {
        /// A look that began after all that is known.
        fn look(&mut self, looked: &Paths, found: Vec<Change>, touched: &Paths) {
            let tick = self
                .changes
                .values()
                .map(|waiting| waiting.learnt)
                .max()
                .unwrap_or(0)
                + 1;
            let moment = Moment {
                tick,
                now: Now {
                    wall: Time::now(),
                    steady: std::time::Instant::now(),
                },
            };
            self.update(looked, found, touched, moment, moment);
        }
    }

    fn told(changes: Vec<Change>) -> Outstanding {
        let mut outstanding = Outstanding::default();
        outstanding.look(&Paths::All, changes.clone(), &Paths::All);
        assert_eq!(outstanding.take_untold(), changes);
        outstanding
    }

    #[test]
    fn look_replaces_only_what_it_covered() {
        let mut outstanding = told(vec![file("a/x", 1), file("a/y", 2), file("ab", 4)]);
        outstanding.look(&only(&["a"]), vec![file("a/y", 8)], &only(&[]));
        assert_eq!(
            outstanding.backlog(),
            Backlog {
                files: 2,
                bytes: 12,
                paths: vec!["a/y".into(), "ab".into()]
            }
        );
        assert_eq!(outstanding.take_untold(), [file("a/y", 8)]);
    }

    #[test]
    fn growing_file_is_only_as_late_as_its_last_pass_unless_it_was_held() {
        let mut outstanding = told(vec![file("ckpt/x", 1), file("log", 1)]);
        let first_seen = outstanding.oldest().unwrap();
        let later = Time(first_seen.0 + std::time::Duration::from_secs(9));
        outstanding.sent(&Paths::All, &[path("ckpt")], later);
        outstanding.look(
            &Paths::All,
            vec![file("ckpt/x", 2), file("log", 2)],
            &Paths::All,
        );
        assert_eq!(outstanding.oldest(), Some(first_seen));
        outstanding.look(&only(&["ckpt"]), Vec::new(), &only(&[]));
        assert_eq!(outstanding.oldest(), Some(later));
    }

    #[test]
    fn polling_does_not_keep_a_held_folder_from_going_quiet() {
        let mut outstanding = told(vec![file("ckpt/x", 1)]);
        outstanding.look(&Paths::All, vec![file("ckpt/x", 1)], &Paths::All);
        assert!(!outstanding.has_untold());
    }

    #[test]
    fn folder_stands_still_only_until_there_is_news_in_it() {
        let mut outstanding = told(vec![file("ckpt/x", 1)]);
        let folder = path("ckpt");
        outstanding.believe_still(&folder);
        outstanding.look(
            &Paths::All,
            vec![file("ckpt/x", 1), file("log", 1)],
            &Paths::All,
        );
        assert!(outstanding.is_still(&folder));
        outstanding.look(&only(&["ckpt"]), vec![file("ckpt/x", 2)], &only(&[]));
        assert!(!outstanding.is_still(&folder));
        outstanding.believe_still(&folder);
        assert!(!outstanding.is_still(&folder));
    }

    #[test]
    fn large_backlog_is_cut_into_slices_that_have_each_file_once() {
        let mut changes = vec![file("runs", 0)];
        for trial in 0..23 {
            changes.push(file(&format!("runs/{trial:02}"), 0));
            changes.extend((0..9).map(|n| file(&format!("runs/{trial:02}/{n}"), 1)));
        }
        let outstanding = told(changes.clone());
        assert_eq!(outstanding.slices(changes.len()), []);

        let slices = outstanding.slices(changes.len() - 1);
        assert_eq!(slices.len(), SLICES);
        assert_eq!(
            slices[0],
            only(&["runs/00", "runs/01", "runs/02/0", "runs/02/1"])
        );
        for file in changes.iter().filter(|change| change.size > 0) {
            let covering = slices.iter().filter(|slice| slice.covers(&file.path));
            assert_eq!(covering.count(), 1, "{}", file.path);
        }
    }

    #[test]
    fn write_within_one_clock_tick_is_news() {
        let mut outstanding = told(vec![file("loss", 4)]);
        outstanding.look(&only(&["loss"]), vec![file("loss", 4)], &only(&["loss"]));
        assert_eq!(outstanding.take_untold(), [file("loss", 4)]);
    }

    #[test]
    fn new_policy_hears_of_everything_that_is_still_outstanding() {
        let mut outstanding = told(vec![file("a", 1), file("b", 1)]);
        outstanding.retell(&Paths::All);
        outstanding.look(&only(&["a"]), Vec::new(), &only(&[]));
        assert_eq!(outstanding.take_untold(), [file("b", 1)]);
    }

    #[test]
    fn pass_is_followed_by_a_look_at_what_it_moved_and_the_folders_that_it_made() {
        let outstanding = told(vec![
            file("new", 0),
            file("new/x", 1),
            file("old/y", 1),
            file("old/z", 1),
        ]);
        let affected = outstanding.affected_by(&only(&["new/x", "old/y", "clean"]));
        assert_eq!(affected, only(&["new", "new/x", "old/y"]));
    }
}
