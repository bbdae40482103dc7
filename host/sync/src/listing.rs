//! The checked result of a scan.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::ignored::Ignored;
use crate::memory::Charge;
use crate::{
    Entry, Error, Excludes, Incarnation, RelativePath, Result, Stamp, Status, Subtrees, Timestamp,
};

/// The most entries in a listing. It bounds the memory that a node can make the host spend.
pub(crate) const MAX_ENTRIES: usize = 10_000_000;
/// The most bytes of paths and link targets in a listing.
pub(crate) const MAX_NAME_BYTES: usize = 1 << 30;

/// What a location names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Shape {
    #[default]
    Missing,
    Folder,
    /// A file or link, which is the listing's only entry.
    Single,
}

/// What a scan learns besides its entries.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Survey {
    pub shape: Shape,
    /// The status of the location itself.
    pub root: Status,
    /// Whether the folder holds nothing at all, whatever was selected.
    pub empty: bool,
    /// Whether an earlier pass may have left temporary files here.
    pub leftovers: bool,
    /// Sockets, FIFOs and devices.
    pub skipped: Vec<RelativePath>,
    /// Parts that could not be read. With any of these, an absent entry proves nothing.
    pub failures: Vec<Error>,
    /// What a store holds that is no path. A node sends none.
    #[serde(skip)]
    pub warnings: Vec<String>,
    /// Whether a folder vanished under the scan. If it was moved, its new name may be missing too.
    pub shifted: bool,
    pub has_private_folder: bool,
    /// The listed folders that hold a private folder.
    pub private_folders: Vec<RelativePath>,
    /// When the scan began, by the clock that the entries' times come from.
    pub began: Timestamp,
    pub incarnation: Incarnation,
    /// Changes when the file system is mounted again, and may have lost what was not durable.
    pub mount: Stamp,
    pub ignored: Ignored,
}

/// Entries in path order, each one's folder before it. Clones share them.
#[derive(Clone, Debug, Default)]
pub struct Listing {
    entries: Arc<Vec<Entry>>,
    pub survey: Survey,
    /// The memory that it is charged for.
    _charges: Vec<Charge>,
}

impl Listing {
    /// Refuses entries that no honest scan of this selection could have found.
    pub(crate) fn new(
        mut entries: Vec<Entry>,
        survey: Survey,
        selected: Option<&Subtrees>,
        excludes: &Excludes,
    ) -> Result<Self> {
        entries.sort_unstable_by(|a, b| a.path.cmp(&b.path));
        check_tree(&entries)?;
        let asked_for = |entry: &Entry| {
            selected
                .is_none_or(|paths| paths.covers(&entry.path) || paths.leads_to_member(&entry.path))
                && !excludes.matches(&entry.path, entry.is_folder())
        };
        let honest = match survey.shape {
            Shape::Missing => entries.is_empty(),
            Shape::Single => matches!(&entries[..], [only] if !only.is_folder()),
            Shape::Folder => entries.iter().all(asked_for),
        };
        if !honest {
            return Err(Error::protocol("it listed paths that were not asked for"));
        }
        entries.shrink_to_fit();
        Ok(Self {
            entries: Arc::new(entries),
            survey,
            _charges: Vec::new(),
        })
    }

    pub(crate) fn holding(self, charges: Vec<Charge>) -> Self {
        Self {
            _charges: charges,
            ..self
        }
    }

    /// Replaces entries by fuller ones of the same paths.
    pub(crate) fn complete(&mut self, fuller: impl IntoIterator<Item = Entry>) {
        for entry in fuller {
            if let Ok(index) = self
                .entries
                .binary_search_by(|listed| listed.path.cmp(&entry.path))
            {
                Arc::make_mut(&mut self.entries)[index] = entry;
            }
        }
    }

    /// Drops from a destination's listing what git ignores in `source`, so that it is not deleted.
    pub(crate) fn drop_ignored(&mut self, source: &Self) -> Result<()> {
        let is_ignored = source.survey.ignored.test()?;
        Arc::make_mut(&mut self.entries).retain(|entry| {
            source.get(&entry.path).is_some() || !is_ignored(&entry.path, entry.is_folder())
        });
        Ok(())
    }

    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    pub fn get(&self, path: &RelativePath) -> Option<&Entry> {
        self.entries
            .binary_search_by(|entry| entry.path.cmp(path))
            .ok()
            .map(|index| &self.entries[index])
    }

    /// `path` and all that is in it.
    pub fn subtree(&self, path: &RelativePath) -> &[Entry] {
        let rest = &self.entries[self.entries.partition_point(|entry| entry.path < *path)..];
        &rest[..rest.partition_point(|entry| path.contains(&entry.path))]
    }

    /// A single file may have another name at its destination. A pass knows both by the source's.
    pub(crate) fn name_single_as(&mut self, source: &Self) {
        if let (Shape::Single, [ours], [theirs]) = (
            self.survey.shape,
            &mut Arc::make_mut(&mut self.entries)[..],
            source.entries(),
        ) {
            ours.path = theirs.path.clone();
        }
    }
}

fn check_tree(entries: &[Entry]) -> Result<()> {
    let mut folders: Vec<&RelativePath> = Vec::new();
    let mut previous = None;
    for entry in entries {
        if previous.replace(&entry.path) == Some(&entry.path) {
            return Err(Error::protocol(format_args!(
                "it listed \"{}\" twice",
                entry.path
            )));
        }
        while folders
            .pop_if(|folder| !folder.contains(&entry.path))
            .is_some()
        {}
        if entry.path.split().0 != folders.last().map_or(&[][..], |folder| folder.as_bytes()) {
            return Err(Error::protocol(format_args!(
                "\"{}\" leads through a link, a file or an unlisted folder",
                entry.path
            )));
        }
        if entry.is_folder() {
            folders.push(&entry.path);
        }
    }
    Ok(())
}
