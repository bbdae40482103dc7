//! Works out what a pass copies, holds back and removes. It is the same in both directions.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use nodeferry_sync::{Change, ChangeKind, Entry, Kind, RelativePath, Stamp, Subtrees};
use parking_lot::Mutex;

use super::compare::Verdict;
use super::error::{Error, Result};
use super::record::End;
use super::round::{Round, unholdable};

const HASHING_THREADS: usize = 4;

#[derive(Default)]
pub(super) struct Plan {
    /// In the order of the scope.
    pub(super) batches: Vec<Batch>,
    /// What differs in each unfinished folder.
    pub(super) held: BTreeMap<RelativePath, Vec<RelativePath>>,
    /// What the destination has and the source lacks, to be removed before anything is copied:
    /// it is in a path's way, or in a group.
    pub(super) obstacles: Vec<RelativePath>,
    /// The same, to be removed last.
    pub(super) leftovers: Vec<RelativePath>,
}

/// One file, or a finished folder.
pub(super) struct Batch {
    pub(super) path: RelativePath,
    pub(super) is_group: bool,
    /// What is to be copied, but for the markers.
    pub(super) files: Vec<RelativePath>,
    /// The files that say that the group is whole.
    pub(super) markers: Vec<RelativePath>,
}

impl Batch {
    pub(super) fn paths(&self) -> impl Iterator<Item = &RelativePath> {
        self.files.iter().chain(&self.markers)
    }
}

impl Round<'_> {
    pub(super) fn plan(&self) -> Result<Plan> {
        self.survey.require_source(self.pass)?;
        let sources = self.sources();
        let verdicts = self.compare_all(&sources)?;
        let named: Subtrees = self.pass.scope.groups.iter().cloned().collect();
        let mut plan = Plan::default();

        let mut folders: BTreeMap<RelativePath, Vec<(&RelativePath, Verdict)>> = BTreeMap::new();
        for (path, verdict) in verdicts {
            match self.folder_around(path, &named) {
                Some(folder) => folders.entry(folder).or_default().push((path, verdict)),
                None if verdict == Verdict::Differs => {
                    let files = vec![path.clone()];
                    plan.batches.push(Batch {
                        path: path.clone(),
                        is_group: false,
                        files,
                        markers: Vec::new(),
                    });
                }
                None => {}
            }
        }
        let mut extra = self.extra(&sources);
        for (folder, members) in folders {
            let surplus: Vec<_> =
                extra.range(&folder..).take_while(|path| folder.contains(path)).cloned().collect();
            surplus.iter().for_each(|path| _ = extra.remove(path));
            self.plan_folder(&mut plan, folder, &members, surplus, &named);
        }
        for path in extra {
            if is_in_the_way(&path, &sources) { &mut plan.obstacles } else { &mut plan.leftovers }.push(path);
        }
        self.order(&mut plan.batches);
        self.summary.lock().held = plan.held.keys().cloned().collect();
        Ok(plan)
    }

    fn plan_folder(
        &self,
        plan: &mut Plan,
        folder: RelativePath,
        members: &[(&RelativePath, Verdict)],
        surplus: Vec<RelativePath>,
        named: &Subtrees,
    ) {
        let with = |wanted: fn(Verdict) -> bool| {
            members.iter().filter(move |(_, verdict)| wanted(*verdict)).map(|&(path, _)| path.clone())
        };
        let differing: Vec<_> = with(|verdict| verdict == Verdict::Differs).collect();
        let holds = &self.pass.scope.holds;
        let markers = holds.markers(&folder).filter_map(|name| folder.join(name.as_bytes()).ok());
        let markers: Vec<_> =
            markers.filter(|marker| members.iter().any(|(path, _)| *path == marker)).collect();
        if markers.is_empty() && !named.covers(&folder) {
            plan.held.extend((!differing.is_empty()).then_some((folder, differing)));
        } else if differing.is_empty() && surplus.is_empty() {
            self.summary.lock().groups.push(folder);
        } else {
            // A pruned group that has changed comes back whole.
            let files =
                with(|verdict| verdict != Verdict::Same).filter(|path| !markers.contains(path)).collect();
            plan.obstacles.extend(surplus);
            plan.batches.push(Batch { path: folder, is_group: true, files, markers });
        }
    }

    /// The outermost folder above `path` that a hold or a group applies to.
    fn folder_around(&self, path: &RelativePath, named: &Subtrees) -> Option<RelativePath> {
        path.ancestors().find(|folder| named.covers(folder) || self.pass.scope.holds.matches(folder))
    }

    /// The source's files that the destination can hold. The others are reported.
    pub(super) fn sources(&self) -> BTreeSet<&RelativePath> {
        if self.pass.source() == End::Bucket {
            let fits = |path: &&RelativePath| {
                let clashes = self.survey.objects_in(path).next().is_some();
                if clashes {
                    self.warn(format!("skipped the object {path}: there is a folder of the same name"));
                }
                !clashes
            };
            return self.survey.objects.keys().filter(fits).collect();
        }
        for path in &self.survey.driver.survey.skipped {
            self.warn(format!("skipped {path}: it is a socket, a FIFO or a device"));
        }
        let fits = |entry: &&Entry| {
            match (&entry.kind, self.survey.key(&entry.path)) {
                (Kind::File, Err(Error::Name { reason, .. })) => self.warn(unholdable(&entry.path, &reason)),
                (Kind::File, _) => return true,
                (Kind::Link(_), _) => {
                    self.warn(format!("skipped {}: a bucket cannot hold a link", entry.path))
                }
                (Kind::Folder, _) => {}
            }
            false
        };
        self.survey.driver.entries().iter().filter(fits).map(|entry| &entry.path).collect()
    }

    pub(super) fn compare_all<'p>(
        &self,
        paths: &BTreeSet<&'p RelativePath>,
    ) -> Result<impl Iterator<Item = (&'p RelativePath, Verdict)> + use<'p>> {
        let verdicts: Vec<_> = paths.iter().map(|&path| (path, Mutex::new(Verdict::Differs))).collect();
        self.workers.each(&verdicts, HASHING_THREADS, |(path, verdict)| {
            match self.compare(path) {
                Ok(found) => *verdict.lock() = found,
                // If the driver's file cannot be read, copying it will say so or replace it.
                Err(Error::Sync(_)) => {}
                Err(error) => return Err(error),
            }
            Ok(())
        })?;
        Ok(verdicts.into_iter().map(|(path, verdict)| (path, verdict.into_inner())))
    }

    /// What the destination has beyond `sources`, and is to lose.
    fn extra(&self, sources: &BTreeSet<&RelativePath>) -> BTreeSet<RelativePath> {
        let (options, scan) = (self.pass.options, &self.survey.driver.survey);
        // A source that is empty or partly unreadable is more likely broken than cleared out.
        let is_sound = match self.pass.source() {
            End::Driver => !scan.empty && scan.failures.is_empty(),
            End::Bucket => !self.survey.objects.is_empty() || self.survey.selected.is_some(),
        };
        let goes = |path: &&RelativePath| {
            let delivery = self.record.get(path);
            let is_ours = delivery.is_some();
            let is_kept = delivery.is_some_and(|delivery| delivery.pruned == Some(self.pass.source()));
            let is_deleted = options.delete && is_sound && (is_ours || options.peers.is_none());
            !is_kept && (is_deleted || is_ours && is_in_the_way(path, sources))
        };
        let present = self.present(self.pass.destination());
        present.into_iter().filter(|path| !sources.contains(path)).filter(goes).cloned().collect()
    }

    /// All but folders at one end, in order.
    pub(super) fn present(&self, end: End) -> Vec<&RelativePath> {
        let entries = self.survey.driver.entries().iter();
        match end {
            End::Bucket => self.survey.objects.keys().collect(),
            End::Driver => entries.filter(|entry| !entry.is_folder()).map(|entry| &entry.path).collect(),
        }
    }

    fn order(&self, batches: &mut [Batch]) {
        let Some(paths) = &self.pass.scope.paths else { return };
        let ranks: HashMap<_, _> = paths.iter().enumerate().rev().map(|(rank, path)| (path, rank)).collect();
        batches.sort_by_cached_key(|batch| {
            let around = batch.path.ancestors().chain([batch.path.clone()]);
            around.filter_map(|path| ranks.get(&path).copied()).min().unwrap_or(usize::MAX)
        });
    }

    pub(super) fn changes(&self, plan: &Plan) -> Vec<Change> {
        let copies = plan.batches.iter().flat_map(Batch::paths).chain(plan.held.values().flatten());
        let copies = copies.filter_map(|path| self.describe(self.pass.source(), path));
        let removals = plan.obstacles.iter().chain(&plan.leftovers);
        let removals = removals.filter_map(|path| self.describe(self.pass.destination(), path));
        let removals = removals.map(|change| Change { kind: ChangeKind::Removed, size: 0, ..change });
        let mut changes: Vec<_> = copies.chain(removals).collect();
        changes.sort_by(|a, b| a.path.cmp(&b.path));
        changes
    }

    pub(super) fn describe(&self, end: End, path: &RelativePath) -> Option<Change> {
        if end == End::Driver {
            return self.survey.driver.get(path).map(Change::copy);
        }
        let object = self.survey.objects.get(path)?;
        let stamp = Stamp(crc32fast::hash(object.version.as_str().as_bytes()).into());
        Some(Change {
            path: path.clone(),
            kind: ChangeKind::File,
            size: object.size,
            modified: object.modified.into(),
            stamp,
        })
    }
}

/// Whether the source has a folder at `path`, or a file at one of its folders.
fn is_in_the_way(path: &RelativePath, sources: &BTreeSet<&RelativePath>) -> bool {
    sources.range::<&RelativePath, _>(path..).next().is_some_and(|next| path.contains(next))
        || path.ancestors().any(|folder| sources.contains(&folder))
}
