//! What a pass tells its caller: before, during and after.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::{Entry, Incarnation, Kind, RelativePath, Stamp, Timestamp};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChangeKind {
    File,
    Folder,
    Link,
    Removed,
}

/// A path whose source differs from its destination.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    pub path: RelativePath,
    pub kind: ChangeKind,
    pub size: u64,
    pub modified: Timestamp,
    pub stamp: Stamp,
}

impl Change {
    pub fn copy(entry: &Entry) -> Self {
        let kind = match entry.kind {
            Kind::File => ChangeKind::File,
            Kind::Folder => ChangeKind::Folder,
            Kind::Link(_) => ChangeKind::Link,
        };
        let path = entry.path.clone();
        let modified = entry.status.modified;
        Self {
            path,
            kind,
            size: entry.size(),
            modified,
            stamp: entry.stamp(),
        }
    }

    pub fn removal(entry: &Entry) -> Self {
        Self {
            kind: ChangeKind::Removed,
            size: 0,
            ..Self::copy(entry)
        }
    }
}

/// Counters that passes add to as they go. Several passes may share them.
#[derive(Debug, Default)]
pub struct Progress {
    pub total_files: Counter,
    pub total_bytes: Counter,
    pub done_files: Counter,
    pub done_bytes: Counter,
    /// How often both ends were scanned for a plan.
    pub scans: Counter,
}

#[derive(Debug, Default)]
pub struct Counter(AtomicU64);

impl Counter {
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }

    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Ordering::Relaxed);
    }

    /// Takes back work that will be counted again.
    pub fn subtract(&self, amount: u64) {
        self.0.fetch_sub(amount, Ordering::Relaxed);
    }
}

/// The ways by which files went to or from a node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Routes {
    pub exec: bool,
    pub direct: bool,
    /// From node to node.
    pub peer: bool,
    /// Between a node and a store.
    pub signed: bool,
}

impl Routes {
    pub fn names(self) -> impl Iterator<Item = &'static str> {
        let Self {
            exec,
            direct,
            peer,
            signed,
        } = self;
        let all = [
            ("exec", exec),
            ("direct", direct),
            ("peer", peer),
            ("signed", signed),
        ];
        all.into_iter()
            .filter_map(|(name, was_used)| was_used.then_some(name))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    /// Files and links that were written.
    pub files: u64,
    /// The full size of those files.
    pub bytes: u64,
    /// The file data that was sent: less than `bytes` by holes, and by what the destination had.
    pub data_bytes: u64,
    /// What the files cost on the connections, after compression.
    pub wire_bytes: u64,
    pub deleted: u64,
    pub routes: Routes,
    /// The finished folders in the scope that are whole at the destination, new or not.
    pub groups: Vec<RelativePath>,
    /// The unfinished folders and files in the scope that differ from the destination.
    pub held: Vec<RelativePath>,
    /// The paths that the scope skips, and that differ from the destination.
    pub skipped: Vec<RelativePath>,
    pub warnings: Vec<String>,
    /// Whether a job's pass left deletions for [`Pass::delete`](crate::Pass::delete).
    pub has_deletions: bool,
    /// The paths of which a version went to the destination's private folder, where no watcher sees it.
    pub set_aside: Vec<RelativePath>,
    /// The life of the source that was read.
    pub incarnation: Option<Incarnation>,
}

impl Summary {
    /// A path that was scanned in several rounds is reported once, as the last one found it.
    pub(crate) fn drop_repeats(&mut self) {
        for folders in [&mut self.groups, &mut self.held, &mut self.skipped] {
            folders.sort_unstable();
            folders.dedup();
        }
        self.held
            .retain(|folder| self.groups.binary_search(folder).is_err());
        let mut seen = std::collections::HashSet::new();
        self.warnings.retain(|warning| seen.insert(warning.clone()));
    }

    /// Adds what a pass over some other folder did, whose paths mean nothing here.
    pub fn absorb_amounts(&mut self, other: Self) {
        let Self {
            files,
            bytes,
            data_bytes,
            wire_bytes,
            routes,
            warnings,
            ..
        } = other;
        self.absorb(Self {
            files,
            bytes,
            data_bytes,
            wire_bytes,
            routes,
            warnings,
            ..Self::default()
        });
    }

    /// Adds what another pass did.
    pub fn absorb(&mut self, other: Self) {
        self.files += other.files;
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.data_bytes += other.data_bytes;
        self.wire_bytes += other.wire_bytes;
        self.deleted += other.deleted;
        self.routes.exec |= other.routes.exec;
        self.routes.direct |= other.routes.direct;
        self.routes.peer |= other.routes.peer;
        self.routes.signed |= other.routes.signed;
        self.groups.extend(other.groups);
        self.held.extend(other.held);
        self.skipped.extend(other.skipped);
        self.warnings.extend(other.warnings);
        self.set_aside.extend(other.set_aside);
        self.has_deletions |= other.has_deletions;
        self.incarnation = self.incarnation.or(other.incarnation);
    }
}
