//! The host's own word on a save that a policy has called complete. No policy can overrule it.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use nodeferry_cluster::checkpoints::{Committed, Save, State, step};
use nodeferry_runtime::NodeId;
use nodeferry_runtime::policy::checkpoints::{Candidate, Declaration, File, Part};
use nodeferry_sync::{RelativePath, is_log};

use super::catalog::earlier_steps;
use super::gathering::Subject;
use super::{JobState, LaneKey, Now};

/// A save that began up to this long after a node was seen to go may still have counted on it.
const LOSS_SLACK: Duration = Duration::from_secs(30);

/// With no node lost, a folder must have stood still this long to count as abandoned.
const STALLED_AFTER: Duration = Duration::from_secs(30);

/// What a save looks like from outside.
#[derive(Clone, Debug, Default)]
pub(crate) struct Shape {
    pub(crate) nodes: BTreeSet<String>,
    pub(crate) files: usize,
    pub(crate) bytes: u64,
    /// The times of its oldest and its newest file.
    pub(crate) span: Option<(SystemTime, SystemTime)>,
}

impl Shape {
    pub(crate) fn of<'a>(files: impl Iterator<Item = (&'a Part, &'a File)>) -> Self {
        let mut shape = Self::default();
        for (part, file) in files {
            shape
                .nodes
                .extend(part.node.as_ref().map(NodeId::to_string));
            shape.files += 1;
            shape.bytes = shape.bytes.saturating_add(file.size);
            let (first, last) = shape.span.unwrap_or((file.modified, file.modified));
            shape.span = Some((first.min(file.modified), last.max(file.modified)));
        }
        shape
    }

    fn of_save(save: &Save) -> Self {
        Self {
            nodes: save.nodes.iter().cloned().collect(),
            files: save.files.len(),
            bytes: save.bytes(),
            span: None,
        }
    }

    fn is_smaller_than(&self, other: &Self) -> bool {
        self.files < other.files || self.bytes < other.bytes / 10 * 9
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Ruling {
    Commit(State),
    Wait(String),
    /// A pointer waits for this checkpoint, by its path in the root.
    WaitFor(RelativePath),
    /// It is an older save than the committed one, on a node that had no part in that.
    Outdated,
}

pub(crate) fn chosen<'a>(
    candidate: &'a Candidate,
    declaration: &'a Declaration,
) -> impl Iterator<Item = (&'a Part, &'a File)> + Clone {
    declaration
        .files
        .iter()
        .map(|&(part, file)| (&candidate.parts[part], &candidate.parts[part].files[file]))
}

/// Whether one of the `new` files takes the place of a committed one. A log that grows makes no new save.
pub(crate) fn saves_again<'a>(subject: &Subject, mut new: impl Iterator<Item = &'a [u8]>) -> bool {
    let files = subject.committed.iter().flat_map(|it| &it.save.files);
    let old = files
        .filter_map(|file| file.within(&subject.path))
        .filter(|path| !is_log(path));
    let old: BTreeSet<_> = old.map(|path| path.as_bytes().to_vec()).collect();
    new.any(|path| old.contains(path))
}

impl JobState {
    pub(crate) fn rule(
        &self,
        subject: &Subject,
        candidate: &Candidate,
        declaration: &Declaration,
    ) -> Ruling {
        let files = || chosen(candidate, declaration);
        let mut shape = Shape::of(files());
        let committed = subject.committed.as_deref().map(|it| &it.save);
        let is_saved_again = saves_again(
            subject,
            files()
                .filter(|(_, file)| file.is_new)
                .map(|(_, file)| file.path.as_bytes()),
        );

        if let Some(old) = committed.filter(|_| is_saved_again) {
            let old_time = old
                .files
                .iter()
                .map(|file| file.modified)
                .max()
                .unwrap_or(0);
            let is_older = shape.span.is_some_and(|(_, last)| {
                last < SystemTime::UNIX_EPOCH + Duration::from_millis(old_time)
            });
            if is_older && old.nodes.iter().all(|node| !shape.nodes.contains(node)) {
                return Ruling::Outdated;
            }
            // A save is one attempt's files.
            let is_behind = |part: &&Part| !part.files.iter().any(|file| file.is_new);
            if let Some(node) = files()
                .map(|(part, _)| part)
                .find(is_behind)
                .and_then(|part| part.node.as_ref())
            {
                return Ruling::Wait(format!("{node} has not saved its part again"));
            }
        } else if let Some(old) = committed {
            // A repair proves no more and no less than the commit did.
            if files().count() == old.files.len() && files().all(|(_, file)| !file.is_new) {
                return Ruling::Commit(old.state);
            }
            shape.nodes.extend(old.nodes.iter().cloned());
        }
        if declaration.is_pointer {
            let is_link = files().any(|(_, file)| file.target.is_some());
            return self
                .missing_target(subject, declaration, is_link)
                .map_or(Ruling::Commit(State::Whole), Ruling::WaitFor);
        }

        let state = if declaration.is_proven {
            State::Whole
        } else {
            State::Unproven
        };
        let has_step = declaration
            .step
            .as_ref()
            .is_none_or(|step| !step.is_empty());
        let before = if has_step {
            self.catalog.before(&subject.in_root)
        } else {
            Vec::new()
        };
        let just_before = self.shape_just_before(&subject.in_root, before.first().map(|it| &***it));
        if let Some(previous) = before.first().filter(|_| state == State::Unproven && committed.is_none())
            && shape.is_smaller_than(&Shape::of_save(&previous.save))
            // Two alike in a row are no accident.
            && just_before.as_ref().is_none_or(|other| shape.is_smaller_than(other))
        {
            return Ruling::Wait(format!(
                "it has no marker, and is smaller than {}",
                previous.path
            ));
        }
        let last_whole = before
            .iter()
            .map(|it| &it.save)
            .find(|save| save.state == State::Whole);
        match committed.filter(|_| is_saved_again).or(last_whole) {
            Some(model) if !declaration.has_every_part => {
                self.rule_on_parts(&shape, &Shape::of_save(model), just_before.as_ref(), state)
            }
            _ => Ruling::Commit(state),
        }
    }

    /// With no index to go by, a save must have as many parts as its `model`.
    fn rule_on_parts(
        &self,
        shape: &Shape,
        model: &Shape,
        just_before: Option<&Shape>,
        state: State,
    ) -> Ruling {
        if shape.nodes.len() >= model.nodes.len() {
            return Ruling::Commit(state);
        }
        let began = shape.span.map(|(first, _)| first);
        let missing = || model.nodes.difference(&shape.nodes);
        let was_lost_since = |node: &&String| {
            self.departed
                .get(*node)
                .is_some_and(|time| Some(time.0) > began)
        };
        let lacks = |node: &String| Ruling::Wait(format!("it lacks the part of {node}"));
        if let Some(node) = missing().find(was_lost_since) {
            return lacks(node);
        }
        // Only when the same nodes save again, and about as much, has the run gone on without the others.
        let repeats = just_before.is_some_and(|other| other.nodes == shape.nodes);
        if repeats && shape.bytes >= model.bytes - model.bytes / model.nodes.len() as u64 / 2 {
            return Ruling::Commit(state);
        }
        missing()
            .find(|node| self.is_listed(node))
            .map_or(Ruling::Commit(State::Unproven), lacks)
    }

    /// Returns the shape of the step before `path`, whether that is `committed` or still waits.
    fn shape_just_before(
        &self,
        path: &RelativePath,
        committed: Option<&Committed>,
    ) -> Option<Shape> {
        let waiting = earlier_steps(&self.pending, path)
            .filter_map(|(path, it)| Some((path, it.delay.as_ref()?.shape.clone())));
        let all = waiting.chain(committed.map(|it| (&it.path, Shape::of_save(&it.save))));
        all.max_by_key(|(path, _)| step(path.name()))
            .map(|(_, shape)| shape)
    }

    /// Returns a checkpoint that a pointer names, and that is not there. A link may lead to any other
    /// folder, so it waits only for a checkpoint that is on its way.
    fn missing_target(
        &self,
        subject: &Subject,
        declaration: &Declaration,
        is_link: bool,
    ) -> Option<RelativePath> {
        let beside = |name: &[u8]| {
            subject
                .in_root
                .parent()
                .map_or_else(|| RelativePath::new(name), |parent| parent.join(name))
                .ok()
        };
        let mut named = declaration
            .refers_to
            .iter()
            .filter_map(|path| beside(path.as_bytes().rsplit(|&byte| byte == b'/').next()?));
        named.find(|path| {
            let is_named_like_one = !is_link
                && self
                    .recognizer()
                    .is_some_and(|it| it.matches(path, true) || it.matches(path, false));
            *path != subject.in_root
                && self.catalog.get(path).is_none()
                && (is_named_like_one || self.pending.contains_key(path))
        })
    }

    pub(crate) fn is_listed(&self, node: &str) -> bool {
        self.listed_lanes()
            .any(|(_, lane)| lane.id.node.as_ref().is_some_and(|id| id.as_str() == node))
    }

    /// Returns the checkpoints that wait on a lane, by its names for them. Each comes with the time of its last
    /// write if it has been abandoned: it is closed and will not become whole, and it is one file, or has
    /// stalled, or a node was lost since it began.
    pub(crate) fn unfinished(
        &self,
        key: LaneKey,
        now: Now,
    ) -> Vec<(RelativePath, Option<SystemTime>)> {
        let last_loss = self.departed.values().max().map(|time| time.0 + LOSS_SLACK);
        let own = self
            .pending
            .iter()
            .filter(|(_, it)| it.lanes.contains(&key));
        let describe = |(path, pending): (&RelativePath, &super::gathering::Pending)| {
            let stuck = pending
                .delay
                .as_ref()
                .filter(|delay| !delay.is_open && delay.until.is_none());
            let span = stuck
                .and_then(|delay| delay.shape.span)
                .filter(|(first, last)| {
                    Some(*first) < last_loss
                        || *last + STALLED_AFTER < now.wall.0
                        || stuck.is_some_and(|it| it.is_single)
                });
            Some((self.on_lane(key, path)?, span.map(|(_, last)| last)))
        };
        own.filter_map(describe).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use nodeferry_cluster::checkpoints::{SavedFile, Saves};
    use nodeferry_runtime::policy::Hop;

    use super::*;
    use crate::paths::tests::path;
    use crate::state::record::JobRecord;
    use crate::state::tests::{plan_and_rules, start_of_time};
    use crate::status::{LaneId, Time};

    fn at(seconds: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)
    }

    /// `ckpt_1`, with a shard of 100 bytes from each of the nodes a and b, written at second 50.
    fn first() -> Committed {
        let file = |name: &str| SavedFile {
            path: name.to_owned(),
            size: 100,
            modified: 50_000,
            blake3: None,
        };
        let save = Save {
            series: "ckpt_*".to_owned(),
            step: vec![1],
            state: State::Whole,
            committed: 0,
            nodes: vec!["a".to_owned(), "b".to_owned()],
            files: vec![file("0"), file("1")],
            refers_to: Vec::new(),
            is_pointer: false,
            note: String::new(),
        };
        Committed::newest(path("ckpt_1"), Saves { saves: vec![save] }).unwrap()
    }

    /// Each shard is its node, its size, whether it is new, and the second at which it was written.
    fn rule(
        name: &str,
        shards: &[(&str, u64, bool, u64)],
        b_left: Option<u64>,
        declared: Declaration,
    ) -> Ruling {
        let (plan, rules) = plan_and_rules();
        let mut state = JobState::new(plan, JobRecord::default(), rules);
        state.enter_in_catalog(first());
        if let Some(second) = b_left {
            state.departed.insert("b".to_owned(), Time(at(second)));
        } else {
            state.open_lane(
                LaneId {
                    hop: Hop::NodeToDriver,
                    node: "b".parse().ok(),
                },
                0,
                start_of_time(),
            );
        }
        let part = |(rank, &(node, size, is_new, second)): (usize, &(&str, u64, bool, u64))| {
            let path = format!("{name}/{rank}").parse().unwrap();
            let file = File {
                path,
                size,
                modified: at(second),
                is_open: false,
                is_new,
                target: None,
            };
            Part {
                node: node.parse().ok(),
                files: vec![file],
                ..Part::default()
            }
        };
        let parts = shards.iter().enumerate().map(part).collect();
        let candidate = Candidate {
            path: name.parse().unwrap(),
            is_folder: true,
            parts,
            nodes: 2,
            committed: None,
            previous: None,
            beside: Vec::new(),
        };
        let committed = (name == "ckpt_1").then(|| Arc::new(first()));
        let subject = Subject {
            in_root: path(name),
            path: path(name),
            hinted: BTreeSet::new(),
            committed,
            previous: None,
            beside: Vec::new(),
            nodes: 2,
        };
        let files = (0..shards.len()).map(|part| (part, 0)).collect();
        state.rule(&subject, &candidate, &Declaration { files, ..declared })
    }

    fn proven() -> Declaration {
        Declaration {
            is_proven: true,
            ..Declaration::default()
        }
    }

    #[test]
    fn save_waits_for_each_node_that_was_there_when_it_began() {
        let alone = [("a", 100, true, 100)];
        let lacks_b = || Ruling::Wait("it lacks the part of b".to_owned());
        assert_eq!(rule("ckpt_2", &alone, None, proven()), lacks_b());
        assert_eq!(rule("ckpt_2", &alone, Some(101), proven()), lacks_b());
        assert_eq!(
            rule("ckpt_2", &alone, Some(99), proven()),
            Ruling::Commit(State::Unproven)
        );
        let indexed = Declaration {
            has_every_part: true,
            ..proven()
        };
        assert_eq!(
            rule("ckpt_2", &alone, None, indexed),
            Ruling::Commit(State::Whole)
        );
        let replaced = [alone[0], ("c", 100, true, 100)];
        assert_eq!(
            rule("ckpt_2", &replaced, Some(99), proven()),
            Ruling::Commit(State::Whole)
        );
    }

    #[test]
    fn pause_proves_nothing_of_a_smaller_save() {
        let of_size = |size| {
            rule(
                "ckpt_2",
                &[("a", 100, true, 100), ("b", size, true, 100)],
                None,
                Declaration::default(),
            )
        };
        assert_eq!(of_size(95), Ruling::Commit(State::Unproven));
        assert!(
            matches!(of_size(50), Ruling::Wait(reason) if reason.contains("smaller than ckpt_1"))
        );
    }

    #[test]
    fn save_under_a_committed_name_is_all_new_and_no_older() {
        let again = |shards| rule("ckpt_1", shards, None, proven());
        assert_eq!(
            again(&[("a", 100, true, 100), ("b", 100, false, 50)]),
            Ruling::Wait("b has not saved its part again".to_owned())
        );
        assert_eq!(
            again(&[("a", 100, true, 100), ("b", 100, true, 100)]),
            Ruling::Commit(State::Whole)
        );
        assert_eq!(
            again(&[("c", 100, true, 40), ("d", 100, true, 40)]),
            Ruling::Outdated
        );
    }
}
