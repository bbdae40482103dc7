//! Puts together what the nodes have of one checkpoint, as a policy sees it. No I/O happens here.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use nodeferry_cluster::checkpoints::{Committed, State};
use nodeferry_runtime::policy::checkpoints::{self as contract, Candidate, File, Part};
use nodeferry_sync::Location;
use nodeferry_sync::{Entry, PartEntry, Parts, Standing, is_log};

use crate::job::lane::Lane;
use crate::job::link::Link;
use crate::paths::{for_policy, policy_time};
use crate::state::gathering::Subject;
use crate::state::ruling::{Shape, saves_again};

/// A node's answer to a round.
pub(super) struct Source {
    pub(super) lane: Arc<Lane>,
    /// The lane's own, or one to the copy that tar has fetched for this round.
    pub(super) link: Link,
    pub(super) location: Location,
    pub(super) parts: Parts,
    /// When it was asked, and when it had answered.
    pub(super) asked: (SystemTime, SystemTime),
}

impl Source {
    /// Returns an entry's time by the host's clock. The node's own counts as right unless its listing shows otherwise.
    fn time_of(&self, entry: &Entry) -> SystemTime {
        let listed = policy_time(self.parts.listed);
        let modified = policy_time(entry.status.modified);
        let corrected = match (
            self.asked.0.duration_since(listed),
            listed.duration_since(self.asked.1),
        ) {
            (Ok(behind), _) if behind > TICK => modified.checked_add(behind),
            (_, Ok(ahead)) if ahead > TICK => modified.checked_sub(ahead),
            _ => None,
        };
        corrected.unwrap_or(modified)
    }

    pub(super) fn entries(&self, subject: &Subject) -> &[PartEntry] {
        let is_checkpoint = self.parts.checkpoints.around(&subject.path) == Some(&subject.path);
        if is_checkpoint {
            self.parts.within(&subject.path)
        } else {
            &[]
        }
    }

    pub(super) fn has_news(&self, subject: &Subject) -> bool {
        self.entries(subject)
            .iter()
            .any(|it| it.standing == Standing::New)
    }

    /// In a repair no file is of a later save than another, whichever have been lost.
    fn part(&self, subject: &Subject, is_repair: bool) -> Part {
        let file = |it: &PartEntry| {
            Some(File {
                path: for_policy(&it.entry.path)?,
                size: it.entry.size(),
                modified: self.time_of(&it.entry),
                is_open: it.is_open && !is_log(&it.entry.path),
                is_new: if is_repair {
                    subject.committed.is_none()
                } else {
                    it.standing != Standing::Home
                },
                target: it
                    .entry
                    .target()
                    .map(|target| String::from_utf8_lossy(target).into_owned()),
            })
        };
        let files = self
            .entries(subject)
            .iter()
            .filter(|it| !it.entry.is_folder() && it.standing != Standing::LeftOut);
        Part {
            node: self.lane.id.node.clone(),
            since: self.link.created(),
            is_hinted: subject.hinted.contains(&self.lane.key),
            files: files.filter_map(file).collect(),
        }
    }
}

/// Clocks that differ by less are taken to agree.
const TICK: Duration = Duration::from_millis(20);

/// None if no node has anything new of it.
pub(super) fn candidate(subject: &Subject, sources: &[Arc<Source>]) -> Option<Candidate> {
    let kind_at = |source: &Source| {
        source
            .entries(subject)
            .first()
            .map(|it| it.entry.is_folder())
    };
    let is_folder = kind_at(sources.iter().find(|source| source.has_news(subject))?)?;
    let alike = sources
        .iter()
        .filter(|source| kind_at(source) == Some(is_folder));
    let is_repair = is_folder && is_repair(subject, sources);
    let mut parts: Vec<_> = alike
        .map(|source| source.part(subject, is_repair))
        .collect();
    parts.extend(committed_part(subject, &parts).filter(|_| is_folder));

    let describe = |it: &Arc<Committed>| contract::Committed {
        is_proven: it.save.state == State::Whole,
        files: it.save.files.len() as u32,
        note: it.save.note.clone(),
    };
    Some(Candidate {
        path: for_policy(&subject.path)?,
        is_folder,
        nodes: subject.nodes,
        parts,
        committed: subject.committed.as_ref().map(describe),
        previous: subject.previous.as_ref().map(describe),
        beside: subject.beside.iter().filter_map(for_policy).collect(),
    })
}

/// Whether all that is new of it is files of its last commit, whose copies have been lost since.
fn is_repair(subject: &Subject, sources: &[Arc<Source>]) -> bool {
    let is_committed = |entry: &Entry| {
        subject.committed.as_ref().is_none_or(|committed| {
            committed.save.files.iter().any(|file| {
                file.fits(entry)
                    && file.has_time_of(entry)
                    && file.within(&subject.path).as_ref() == Some(&entry.path)
            })
        })
    };
    let mut news = sources
        .iter()
        .flat_map(|source| source.entries(subject))
        .filter(|it| it.standing == Standing::New && !it.entry.is_folder())
        .peekable();
    news.peek().is_some() && news.all(|it| it.was_home && is_committed(&it.entry))
}

/// Returns the committed files that no node has now. They are no part of a save that is made again.
fn committed_part(subject: &Subject, parts: &[Part]) -> Option<Part> {
    let on_nodes = || parts.iter().flat_map(|part| &part.files);
    if saves_again(
        subject,
        on_nodes()
            .filter(|file| file.is_new)
            .map(|file| file.path.as_bytes()),
    ) {
        return None;
    }
    let elsewhere: std::collections::HashSet<_> =
        on_nodes().map(|file| file.path.as_bytes()).collect();
    let files = subject
        .committed
        .as_ref()?
        .save
        .files
        .iter()
        .filter_map(|file| {
            Some(File {
                path: for_policy(&file.within(&subject.path)?)
                    .filter(|path| !elsewhere.contains(path.as_bytes()))?,
                size: file.size,
                modified: SystemTime::UNIX_EPOCH
                    .checked_add(Duration::from_millis(file.modified))?,
                is_open: false,
                is_new: false,
                target: None,
            })
        });
    Some(Part {
        files: files.collect(),
        ..Part::default()
    })
    .filter(|part| !part.files.is_empty())
}

/// Returns the shape of all that the nodes have of it, with the times of what is new.
pub(super) fn shape(subject: &Subject, candidate: &Candidate, sources: &[Arc<Source>]) -> Shape {
    let files = candidate
        .parts
        .iter()
        .flat_map(|part| part.files.iter().map(move |file| (part, file)));
    let times = sources.iter().flat_map(|source| {
        let news = source
            .entries(subject)
            .iter()
            .filter(|it| it.standing == Standing::New);
        news.map(|it| source.time_of(&it.entry))
    });
    Shape {
        span: times.clone().min().zip(times.max()),
        ..Shape::of(files)
    }
}
