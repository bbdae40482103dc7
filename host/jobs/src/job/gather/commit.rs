//! Makes the records of checkpoints whose files have reached the stage, and commits them. Every call blocks.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use nodeferry_base::state::Record;
use nodeferry_base::{Error, Result};
use nodeferry_cluster::checkpoints::{Committed, Save, SavedFile, Saves, State, series_name, step};
use nodeferry_runtime::policy::JobPath;
use nodeferry_runtime::policy::checkpoints::{Candidate, Declaration};
use nodeferry_sync::Holds;
use nodeferry_sync::{
    Assembly, Cancel, Digest, Entry, Excludes, Listing, Location, PRIVATE_FOLDER, PartEntry,
    RECORDS_FOLDER, RelativePath, Stage, StagedFile, Standing, Summary, Timestamp,
};

use super::candidate::Source;
use crate::job::link::Link;
use crate::state::LaneKey;
use crate::state::gathering::Subject;
use crate::state::ruling::{chosen, saves_again};

const MOST_RECORD_BYTES: u64 = 256 << 20;

/// A checkpoint that the policy and the host have both called complete.
pub(super) struct Ready {
    subject: Subject,
    declaration: Declaration,
    /// None if it is outdated, and nothing of it is to be committed.
    state: Option<State>,
    /// Those that have a part of it.
    sources: Vec<Arc<Source>>,
    /// Its files. Each that is not home comes with the lane to take it from.
    files: BTreeMap<RelativePath, Option<(LaneKey, Entry)>>,
    nodes: Vec<String>,
    is_saved_again: bool,
}

/// What came of some checkpoints that were ready. Paths are the root's.
#[derive(Default)]
pub(super) struct Done {
    /// Each with its commit, if it needed one.
    pub(super) home: Vec<(RelativePath, Option<Committed>)>,
    /// Some file of these was no longer the one that had been judged.
    pub(super) changed: Vec<RelativePath>,
    pub(super) sent: BTreeMap<LaneKey, Summary>,
    /// The files that each node has, and that are not the committed ones. Each comes with the hash of the
    /// committed one, if that is as long.
    pub(super) left_out: BTreeMap<LaneKey, Vec<(PartEntry, Option<Digest>)>>,
}

/// What one commit is to do.
struct Draft<'a> {
    ready: &'a Ready,
    staged: Vec<(LaneKey, &'a StagedFile)>,
    dropped: Vec<RelativePath>,
    record: Saves,
}

impl Ready {
    pub(super) fn new(
        subject: &Subject,
        candidate: &Candidate,
        declaration: Declaration,
        state: Option<State>,
        sources: &[Arc<Source>],
    ) -> Self {
        let sources: Vec<_> = sources
            .iter()
            .filter(|source| !source.entries(subject).is_empty())
            .cloned()
            .collect();
        let by_node: HashMap<_, _> = sources
            .iter()
            .map(|source| (&source.lane.id.node, source))
            .collect();
        let mut files = BTreeMap::new();
        let mut nodes = Vec::new();
        for (part, file) in chosen(candidate, &declaration).filter(|_| state.is_some()) {
            let Ok(path) = RelativePath::new(file.path.as_bytes()) else {
                continue;
            };
            let new = by_node.get(&part.node).and_then(|source| {
                let found = source.parts.within(&path).first()?;
                (found.standing != Standing::Home).then(|| (source.lane.key, found.entry.clone()))
            });
            nodes.extend(
                part.node
                    .as_ref()
                    .filter(|_| file.is_new || subject.committed.is_none())
                    .map(ToString::to_string),
            );
            files.insert(path, new);
        }
        let news = chosen(candidate, &declaration).filter(|(_, file)| file.is_new);
        Self {
            is_saved_again: saves_again(subject, news.map(|(_, file)| file.path.as_bytes())),
            subject: subject.clone(),
            declaration,
            state,
            sources,
            files,
            nodes,
        }
    }

    pub(super) fn new_files_of(&self, lane: LaneKey) -> impl Iterator<Item = &Entry> {
        self.files
            .values()
            .flatten()
            .filter(move |(key, _)| *key == lane)
            .map(|(_, entry)| entry)
    }

    /// Whether a commit would change anything.
    fn has_news(&self) -> bool {
        let mut entries = self
            .sources
            .iter()
            .flat_map(|source| source.entries(&self.subject));
        let has_new_folder = entries.any(|it| it.entry.is_folder() && it.standing == Standing::New);
        self.state.is_some() && (has_new_folder || self.files.values().any(Option::is_some))
    }

    /// None if a file is not where the round found it: in the stage, or on the driver already.
    fn draft<'a>(
        &'a self,
        state: State,
        destination: &Location,
        live: &Listing,
        staged: &HashMap<(LaneKey, &RelativePath), &'a StagedFile>,
    ) -> Result<Option<Draft<'a>>> {
        let path = &self.subject.path;
        let mut record = read_record(destination, path)?;
        let mut draft_staged = Vec::new();
        let mut files = Vec::new();
        for (file, new) in &self.files {
            let saved = if let Some((lane, _)) = new {
                let Some(&arrived) = staged.get(&(*lane, file)) else {
                    return Ok(None);
                };
                draft_staged.push((*lane, arrived));
                SavedFile::new(path, &arrived.entry, arrived.hash)
            } else {
                let Some(entry) = live.get(file) else {
                    return Ok(None);
                };
                self.describe_live(destination, entry, &record)?
            };
            files.push(saved);
        }

        let old = self.subject.committed.as_ref().map(|it| &it.save);
        let mut nodes = self.nodes.clone();
        nodes.extend(
            old.filter(|_| !self.is_saved_again)
                .into_iter()
                .flat_map(|save| save.nodes.clone()),
        );
        nodes.sort();
        nodes.dedup();
        let old_paths = old
            .into_iter()
            .flat_map(|save| &save.files)
            .filter_map(|file| file.within(path));
        let dropped = old_paths
            .filter(|file| {
                !self.files.contains_key(file) && live.get(file).is_some_and(|it| !it.is_folder())
            })
            .collect();
        let Declaration {
            series,
            step: declared,
            refers_to,
            is_pointer,
            note,
            ..
        } = self.declaration.clone();
        let name_of = |other: &JobPath| other.encode().rsplit('/').next().map(str::to_owned);
        record.add(Save {
            series: series.unwrap_or_else(|| series_name(path)),
            step: declared.unwrap_or_else(|| step(path.name())),
            state,
            committed: Timestamp::now().as_millis(),
            nodes,
            files,
            refers_to: refers_to.iter().filter_map(name_of).collect(),
            is_pointer,
            note,
        });
        Ok(Some(Draft {
            ready: self,
            staged: draft_staged,
            dropped,
            record,
        }))
    }

    /// Describes a file that is at the destination already. It is hashed only if the record does not know it.
    fn describe_live(
        &self,
        destination: &Location,
        entry: &Entry,
        record: &Saves,
    ) -> Result<SavedFile> {
        let checkpoint = &self.subject.path;
        let unhashed = SavedFile::new(checkpoint, entry, None);
        let is_it = |file: &&SavedFile| file.path == unhashed.path && file.fits(entry);
        let has_copy = |source: &&Arc<Source>| {
            source
                .parts
                .within(&entry.path)
                .first()
                .is_some_and(|it| it.standing == Standing::Home)
        };
        // An object has the time of its upload, and a store cannot hash it. A node that has the same file can.
        let (known, holder) = if destination.is_store() {
            let holder = self
                .sources
                .iter()
                .find(has_copy)
                .map(|source| &source.location);
            let committed = self.subject.committed.iter().flat_map(|it| &it.save.files);
            (
                committed.filter(|_| holder.is_none()).find(is_it),
                holder.unwrap_or(destination),
            )
        } else {
            (
                record
                    .saves
                    .iter()
                    .flat_map(|save| &save.files)
                    .filter(is_it)
                    .find(|file| file.has_time_of(entry)),
                destination,
            )
        };
        if let Some(known) = known {
            return Ok(known.clone());
        }
        let hash = holder
            .hash_files(&[(entry.path.clone(), entry.size())], &Cancel::new())?
            .pop()
            .flatten();
        Ok(SavedFile::new(checkpoint, entry, hash))
    }

    /// Notes each file of a node that `save` has not taken, or has put another in the place of.
    fn note_left_out(&self, save: Option<&Save>, done: &mut Done) {
        let files = save.into_iter().flat_map(|save| &save.files);
        let committed: HashMap<_, _> = files
            .filter_map(|file| Some((file.within(&self.subject.path)?, file)))
            .collect();
        for source in &self.sources {
            for file in source
                .entries(&self.subject)
                .iter()
                .filter(|it| !it.entry.is_folder())
            {
                let is_left_out = match (self.files.get(&file.entry.path), file.standing) {
                    (_, Standing::LeftOut) => false,
                    (Some(Some((lane, _))), _) => *lane != source.lane.key,
                    (Some(None), Standing::Home) => false,
                    (None, Standing::Home) => self.state.is_some(),
                    (_, Standing::New | Standing::Pruned) => true,
                };
                if is_left_out {
                    let hash = committed
                        .get(&file.entry.path)
                        .filter(|it| it.fits(&file.entry))
                        .and_then(|it| it.hash());
                    done.left_out
                        .entry(source.lane.key)
                        .or_default()
                        .push((file.clone(), hash));
                }
            }
        }
    }
}

/// `link` is any lane's, since all of a round's share their hub and its ledger.
pub(super) fn commit_all(
    link: &Link,
    job: &str,
    holds: &Holds,
    ready: Vec<Ready>,
    staged: &BTreeMap<LaneKey, Vec<StagedFile>>,
) -> Result<Done> {
    let destination = link.hub.location(&Cancel::new())?;
    let paths: Vec<_> = ready.iter().map(|it| it.subject.path.clone()).collect();
    let live = destination.scan(Some(&paths), &Excludes::default())?;
    let staged = staged
        .iter()
        .flat_map(|(lane, files)| files.iter().map(|file| ((*lane, &file.entry.path), file)))
        .collect();

    let mut done = Done::default();
    let mut drafts = Vec::new();
    for it in &ready {
        match it
            .state
            .filter(|_| it.has_news())
            .map(|state| it.draft(state, &destination, &live, &staged))
            .transpose()?
        {
            Some(Some(draft)) => drafts.push(draft),
            Some(None) => done.changed.push(it.subject.in_root.clone()),
            None => {
                it.note_left_out(it.subject.committed.as_ref().map(|it| &it.save), &mut done);
                done.home.push((it.subject.in_root.clone(), None));
            }
        }
    }
    if drafts.is_empty() {
        return Ok(done);
    }
    let assemblies = drafts
        .iter()
        .map(Draft::assembly)
        .collect::<Result<Vec<_>>>()?;
    let mut kept = Some(nodeferry_sync::commit(
        &Stage::new(&destination, job)?,
        link.ledger.of(&destination)?,
        holds,
        &assemblies,
    )?);

    for Draft {
        ready,
        staged,
        record,
        ..
    } in drafts
    {
        for (lane, file) in staged {
            let sent = done
                .sent
                .entry(lane)
                .or_insert_with(|| kept.take().unwrap_or_default());
            sent.files += 1;
            sent.bytes = sent.bytes.saturating_add(file.entry.size());
            if sent.groups.last() != Some(&ready.subject.path) {
                sent.groups.push(ready.subject.path.clone());
            }
        }
        ready.note_left_out(record.saves.first(), &mut done);
        done.home.push((
            ready.subject.in_root.clone(),
            Committed::newest(ready.subject.in_root.clone(), record),
        ));
    }
    Ok(done)
}

impl Draft<'_> {
    fn assembly(&self) -> Result<Assembly<'_>> {
        let Ready {
            subject,
            sources,
            state,
            ..
        } = self.ready;
        let record = self.record.encode().map_err(|error| {
            Error::failure(format!(
                "cannot write the record of {}: {error}",
                subject.path
            ))
        })?;
        let is_same_kind = |source: &&Arc<Source>| {
            source.entries(subject).first().is_some_and(|it| {
                it.entry.is_folder() != self.ready.files.contains_key(&subject.path)
            })
        };
        Ok(Assembly {
            path: &subject.path,
            record,
            files: self.staged.iter().map(|(_, file)| *file).collect(),
            sources: sources
                .iter()
                .filter(is_same_kind)
                .map(|source| &source.parts)
                .collect(),
            dropped: &self.dropped,
            keeps_all: subject
                .committed
                .as_ref()
                .is_some_and(|old| Some(old.save.state) > *state),
        })
    }
}

/// A record that is missing or damaged has no saves.
fn read_record(destination: &Location, checkpoint: &RelativePath) -> Result<Saves> {
    let records = destination
        .join(PRIVATE_FOLDER)
        .join(RECORDS_FOLDER)
        .unfollowed();
    if !records.is_folder() {
        return Ok(Saves::default());
    }
    let bytes = records.excerpt(checkpoint, 0..MOST_RECORD_BYTES, &Cancel::new())?;
    Ok(bytes
        .and_then(|bytes| Saves::decode(&bytes, checkpoint).ok())
        .unwrap_or_default())
}
