//! Works out what a pass copies, holds back and removes. It is the same in both directions.

use std::collections::{BTreeMap, HashMap};

use nodeferry_sync::{Change, ChangeKind, Entry, RelativePath, Stamp, Subtrees};
use parking_lot::Mutex;

use super::compare::Verdict;
use super::delivery::End;
use super::download::default_mode;
use super::error::{Error, Result};
use super::layout::Form;
use super::round::Round;
use super::survey::Stored;

const HASHING_THREADS: usize = 4;

#[derive(Default)]
pub(super) struct Plan {
    /// In the order of the scope.
    pub(super) batches: Vec<Batch>,
    /// What differs in each unfinished folder, and each file that must not replace its copy yet.
    pub(super) held: BTreeMap<RelativePath, Vec<RelativePath>>,
    /// What the destination has and the source lacks, to be removed before anything is copied:
    /// it is in a path's way.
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

/// What one end has to copy or to remove.
pub(super) type Paths<'a> = BTreeMap<&'a RelativePath, Form>;

impl Round<'_> {
    pub(super) fn plan(&self) -> Result<Plan> {
        self.survey.require_source(self.pass)?;
        let sources = self.sources();
        let named: Subtrees = self.pass.scope.groups.iter().cloned().collect();
        let mut plan = Plan::default();

        let mut folders: BTreeMap<RelativePath, Vec<(&RelativePath, Verdict)>> = BTreeMap::new();
        for (path, verdict) in self.compare_all(&sources)? {
            match self.folder_around(path, sources[path], &named) {
                Some(folder) => folders.entry(folder).or_default().push((path, verdict)),
                None if verdict != Verdict::Differs => {}
                None if self.is_being_rewritten(path) => {
                    _ = plan.held.insert(path.clone(), vec![path.clone()])
                }
                None => {
                    let files = vec![path.clone()];
                    plan.batches.push(Batch {
                        path: path.clone(),
                        is_group: false,
                        files,
                        markers: Vec::new(),
                    });
                }
            }
        }
        let mut unfinished = Vec::new();
        for (folder, members) in folders {
            if !self.plan_folder(&mut plan, folder.clone(), &members, &named) {
                unfinished.push(folder);
            }
        }
        self.plan_removals(&mut plan, &sources, &unfinished.into_iter().collect())?;
        self.order(&mut plan.batches);
        self.summary.lock().held = plan.held.keys().cloned().collect();
        Ok(plan)
    }

    /// Returns whether the folder is finished.
    fn plan_folder(
        &self,
        plan: &mut Plan,
        folder: RelativePath,
        members: &[(&RelativePath, Verdict)],
        named: &Subtrees,
    ) -> bool {
        let with = |wanted: fn(Verdict) -> bool| {
            members.iter().filter(move |(_, verdict)| wanted(*verdict)).map(|&(path, _)| path.clone())
        };
        let differing: Vec<_> = with(|verdict| verdict == Verdict::Differs).collect();
        let holds = &self.pass.scope.holds;
        let markers = holds.markers(&folder).filter_map(|name| folder.join(name.as_bytes()).ok());
        let markers: Vec<_> =
            markers.filter(|marker| members.iter().any(|(path, _)| *path == marker)).collect();
        let is_finished = (!markers.is_empty() || named.covers(&folder))
            && !differing.iter().any(|path| self.is_being_rewritten(path));
        if !is_finished {
            plan.held.extend((!differing.is_empty()).then_some((folder, differing)));
        } else if differing.is_empty() {
            self.summary.lock().groups.push(folder);
        } else {
            // A pruned group that has changed comes back whole.
            let files =
                with(|verdict| verdict != Verdict::Same).filter(|path| !markers.contains(path)).collect();
            plan.batches.push(Batch { path: folder, is_group: true, files, markers });
        }
        is_finished
    }

    /// The outermost folder at or above `path` that a hold or a group applies to.
    fn folder_around(&self, path: &RelativePath, form: Form, named: &Subtrees) -> Option<RelativePath> {
        let mut folders = path.ancestors().chain((form == Form::Folder).then(|| path.clone()));
        folders.find(|folder| named.covers(folder) || self.pass.scope.holds.matches(folder))
    }

    /// What the source has to copy. What cannot be copied is reported.
    fn sources(&self) -> Paths<'_> {
        let mut sources = self.present(self.pass.source());
        if self.pass.source() == End::Driver {
            for path in &self.survey.driver.survey.skipped {
                self.warn(format!("skipped {path}: it is a socket, a FIFO or a device"));
            }
            return sources;
        }
        // A bucket can have both a folder and a file or link of one name, and a disk cannot.
        let mut link: Option<&RelativePath> = None;
        for (path, stored) in &self.survey.objects {
            let mut inside = self.survey.objects_in(path).peekable();
            if link.is_some_and(|link| link.contains(path)) {
                sources.remove(path);
            } else if stored.form == Form::Folder || inside.peek().is_none() {
                continue;
            } else if stored.form == Form::Link
                && inside.all(|inner| inner.object.modified <= stored.object.modified)
            {
                self.warn(format!("skipped the objects in {path}: a link has taken that folder's place"));
                link = Some(path);
            } else {
                self.warn(format!("skipped the object {path}: there is a folder of the same name"));
                sources.remove(path);
            }
        }
        sources
    }

    /// The objects in the bucket, or what on the driver has or would have one.
    pub(super) fn present(&self, end: End) -> Paths<'_> {
        if end == End::Bucket {
            return self.survey.objects.iter().map(|(path, stored)| (path, stored.form)).collect();
        }
        let entries = self.survey.driver.entries().iter();
        let entries = entries.filter(|entry| self.needs_object(entry) && self.survey.covers(&entry.path));
        entries.map(|entry| (&entry.path, Form::of(entry))).collect()
    }

    /// A folder needs an object only if nothing else implies it, or if it is closed to someone.
    pub(super) fn needs_object(&self, entry: &Entry) -> bool {
        if !entry.is_folder() {
            return true;
        }
        let mode = entry.status.mode;
        let is_closed = mode & 0o755 != 0o755 && mode != default_mode(Form::Folder);
        let is_empty = self.survey.driver.subtree(&entry.path).len() == 1;
        is_closed || (is_empty && self.kept_on_driver(Some(&entry.path)).is_empty())
    }

    pub(super) fn compare_all<'p>(
        &self,
        paths: &Paths<'p>,
    ) -> Result<impl Iterator<Item = (&'p RelativePath, Verdict)> + use<'p>> {
        let verdicts: Vec<_> = paths.keys().map(|&path| (path, Mutex::new(Verdict::Differs))).collect();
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
        let Stored { form, object, .. } = self.survey.objects.get(path)?;
        let (kind, size) = match form {
            Form::File => (ChangeKind::File, object.size),
            Form::Link => (ChangeKind::Link, 0),
            Form::Folder => (ChangeKind::Folder, 0),
        };
        let stamp = Stamp(crc32fast::hash(object.version.as_str().as_bytes()).into());
        Some(Change { path: path.clone(), kind, size, modified: object.modified.into(), stamp })
    }
}
