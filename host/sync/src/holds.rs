//! Rules that keep unfinished folders from appearing under their own names.

use globset::GlobSet;

use crate::{Listing, RelativePath, Result, Subtrees, exclude};

#[derive(Clone, Debug, Default)]
pub struct Holds {
    folders: GlobSet,
    /// For each glob, the names of the files that finish its folders.
    markers: Vec<Vec<String>>,
    /// If given, a marker finishes no other folder.
    eligible: Option<Subtrees>,
}

/// The folders of a listing that holds or groups apply to. Neither set has a member inside the other.
#[derive(Clone, Debug, Default)]
pub struct Classified {
    /// These stay where they are.
    pub held: Subtrees,
    /// Each of these appears all at once.
    pub finished: Subtrees,
}

impl Holds {
    /// Each rule is a glob for folders, and the names of its marker files.
    pub fn new(rules: impl IntoIterator<Item = (String, Vec<String>)>) -> Result<Self> {
        let (globs, markers): (Vec<_>, Vec<_>) = rules.into_iter().unzip();
        Ok(Self { folders: exclude::compile(globs.iter().map(String::as_str))?, markers, eligible: None })
    }

    /// Holds every folder but these, even if it has its marker.
    #[must_use]
    pub fn finishing_only(self, folders: Subtrees) -> Self {
        Self { eligible: Some(folders), ..self }
    }

    pub fn is_empty(&self) -> bool {
        self.folders.is_empty()
    }

    pub fn matches(&self, folder: &RelativePath) -> bool {
        !self.folders.is_empty() && self.folders.is_match(folder.as_path())
    }

    /// The names of the files that would finish `folder`.
    pub fn markers(&self, folder: &RelativePath) -> impl Iterator<Item = &str> {
        let is_eligible = self.eligible.as_ref().is_none_or(|folders| folders.covers(folder));
        let rules = if is_eligible { self.folders.matches(folder.as_path()) } else { Vec::new() };
        rules.into_iter().flat_map(|rule| &self.markers[rule]).map(String::as_str)
    }

    /// Whether `listing` shows a marker in `folder`.
    pub fn is_marked(&self, listing: &Listing, folder: &RelativePath) -> bool {
        let exists =
            |marker: &str| folder.join(marker.as_bytes()).is_ok_and(|path| listing.get(&path).is_some());
        self.markers(folder).any(exists)
    }

    /// Replaces each path inside a held folder or a group by that folder, which moves only whole.
    pub fn widen(&self, paths: &[RelativePath], groups: &[RelativePath]) -> Subtrees {
        let outermost = |path: &RelativePath| {
            path.ancestors().find(|folder| self.matches(folder) || groups.contains(folder))
        };
        paths.iter().map(|path| outermost(path).unwrap_or_else(|| path.clone())).collect()
    }

    /// `groups` are folders that the caller knows to be finished.
    pub fn classify(&self, listing: &Listing, groups: &[RelativePath]) -> Classified {
        let groups: Subtrees = groups.iter().cloned().collect();
        let (mut held, mut finished) = (Vec::new(), Vec::new());
        let mut current: Option<&RelativePath> = None;
        for folder in listing.entries().iter().filter(|entry| entry.is_folder()).map(|entry| &entry.path) {
            let named = groups.covers(folder);
            if current.is_some_and(|outer| outer.contains(folder)) || !(named || self.matches(folder)) {
                continue;
            }
            current = Some(folder);
            let set = if named || self.is_marked(listing, folder) { &mut finished } else { &mut held };
            set.push(folder.clone());
        }
        Classified { held: held.into_iter().collect(), finished: finished.into_iter().collect() }
    }
}
