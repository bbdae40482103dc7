//! The part of a job's folder that a pass or a look is about.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use nodeferry_runtime::policy::JobPath;
use nodeferry_sync::{RelativePath, Timestamp};

/// A folder stands for all that is in it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Paths {
    All,
    Only(BTreeSet<RelativePath>),
}

impl Default for Paths {
    fn default() -> Self {
        Self::Only(BTreeSet::new())
    }
}

impl Paths {
    /// More than this become everything, which bounds what a policy or a node can make us keep.
    pub(super) const MOST: usize = 100_000;

    pub(super) fn add(&mut self, other: Self) {
        match (&mut *self, other) {
            (Self::Only(ours), Self::Only(theirs)) if ours.len() + theirs.len() <= Self::MOST => {
                ours.extend(theirs)
            }
            _ => *self = Self::All,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        matches!(self, Self::Only(paths) if paths.is_empty())
    }

    pub(super) fn covers(&self, path: &RelativePath) -> bool {
        match self {
            Self::All => true,
            Self::Only(paths) => {
                paths.contains(path) || path.ancestors().any(|folder| paths.contains(&folder))
            }
        }
    }

    /// Whether one of them lies inside `folder`.
    pub(super) fn leads_into(&self, folder: &RelativePath) -> bool {
        match self {
            Self::All => true,
            Self::Only(paths) => paths
                .range(folder..)
                .next()
                .is_some_and(|path| folder.contains(path)),
        }
    }

    /// None is everything.
    pub(super) fn listed(&self) -> Option<Vec<RelativePath>> {
        match self {
            Self::All => None,
            Self::Only(paths) => Some(paths.iter().cloned().collect()),
        }
    }
}

impl FromIterator<RelativePath> for Paths {
    fn from_iter<I: IntoIterator<Item = RelativePath>>(paths: I) -> Self {
        Self::Only(paths.into_iter().collect())
    }
}

/// The contract allows every path that a scan does, so this is never none.
pub(super) fn for_policy(path: &RelativePath) -> Option<JobPath> {
    JobPath::from_bytes(path.as_bytes()).ok()
}

pub(super) fn policy_time(time: Timestamp) -> SystemTime {
    UNIX_EPOCH
        .checked_add(Duration::from_millis(time.as_millis()))
        .unwrap_or(UNIX_EPOCH)
}

pub(super) fn from_policy(paths: &[JobPath]) -> nodeferry_sync::Result<BTreeSet<RelativePath>> {
    paths
        .iter()
        .map(|path| RelativePath::new(path.as_bytes()))
        .collect()
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub(crate) fn path(text: &str) -> RelativePath {
        RelativePath::new(text).unwrap()
    }

    pub(crate) fn only(paths: &[&str]) -> Paths {
        paths.iter().map(|text| path(text)).collect()
    }

    #[test]
    fn folder_covers_its_contents_and_nothing_else() {
        let paths = only(&["a/b"]);
        assert_eq!(
            ["a/b", "a/b/c/d", "a", "a/bc"].map(|text| paths.covers(&path(text))),
            [true, true, false, false]
        );
    }

    #[test]
    fn too_many_paths_become_everything() {
        let mut paths: Paths = (0..Paths::MOST).map(|n| path(&n.to_string())).collect();
        paths.add(only(&["one more"]));
        assert_eq!(paths, Paths::All);
    }
}
