//! The objects under one prefix by path, as last listed or written, and the tree that they stand for.
//!
//! A path can have several objects: a file's, a link's and a folder's. One is visible, and hides the rest.

use std::collections::BTreeMap;
use std::time::{Instant, SystemTime};

use nodeferry_sync::{
    Entry, Kind, LinkTarget, RelativePath, Stamp, Status, Subtrees, default_mode,
};
use parking_lot::{Mutex, MutexGuard};

use crate::client::Object;
use crate::layout::Form;

/// An object, and what it stands for.
#[derive(Clone, Debug)]
pub(crate) struct Stored {
    pub(crate) key: String,
    pub(crate) form: Form,
    pub(crate) object: Object,
    /// When this process wrote it. None if it is from a listing.
    pub(crate) written: Option<Instant>,
}

impl Stored {
    pub(crate) fn listed(key: String, form: Form, object: Object) -> Self {
        Self {
            key,
            form,
            object,
            written: None,
        }
    }

    pub(crate) fn status(&self) -> Status {
        let Object {
            size,
            version,
            modified,
        } = &self.object;
        let mode = if self.form == Form::Link {
            0o777
        } else {
            default_mode(self.form == Form::Folder)
        };
        Status::of_object(
            mode,
            *size,
            Stamp::of(version.as_str().as_bytes()),
            (*modified).into(),
        )
    }

    /// A link's target is empty until it is inspected.
    pub(crate) fn entry(&self, path: RelativePath) -> Entry {
        let kind = match self.form {
            Form::File => Kind::File,
            Form::Link => Kind::Link(LinkTarget::default()),
            Form::Folder => Kind::Folder,
        };
        Entry {
            path,
            kind,
            status: self.status(),
            settled: !self.object.version.as_str().is_empty(),
        }
    }

    /// The newest wins, and a link or folder wins a tie: a file that replaces one removes it, but not the reverse.
    fn rank(&self) -> (SystemTime, bool) {
        (self.object.modified, self.form != Form::File)
    }
}

/// What a path shows.
#[derive(Clone, Copy)]
pub(crate) enum Visible<'o> {
    Nothing,
    /// With its own object, if it has one.
    Folder(Option<&'o Stored>),
    FileOrLink(&'o Stored),
}

#[derive(Clone, Default)]
pub(crate) struct Objects(BTreeMap<RelativePath, Vec<Stored>>);

impl Objects {
    /// Takes the place of any object with the same key.
    pub(crate) fn insert(&mut self, path: RelativePath, stored: Stored) {
        let objects = self.0.entry(path).or_insert_with(|| Vec::with_capacity(1));
        objects.retain(|other| other.key != stored.key);
        objects.push(stored);
    }

    pub(crate) fn remove(&mut self, path: &RelativePath, key: &str) {
        let Some(objects) = self.0.get_mut(path) else {
            return;
        };
        objects.retain(|stored| stored.key != key);
        if objects.is_empty() {
            self.0.remove(path);
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn at(&self, path: &RelativePath) -> &[Stored] {
        self.0.get(path).map_or(&[], Vec::as_slice)
    }

    pub(crate) fn of_form(&self, path: &RelativePath, form: Form) -> Option<&Stored> {
        self.at(path).iter().find(|stored| stored.form == form)
    }

    /// Returns the objects of `path` and of all that is in it.
    pub(crate) fn subtree<'o>(
        &'o self,
        path: &RelativePath,
    ) -> impl Iterator<Item = (&'o RelativePath, &'o Stored)> {
        let paths = self
            .0
            .range(path..)
            .take_while(|(inner, _)| path.contains(inner));
        paths.flat_map(|(inner, objects)| objects.iter().map(move |stored| (inner, stored)))
    }

    /// A folder with contents hides a file of its name. A link hides a folder only if it is newer than all in it.
    pub(crate) fn visible(&self, path: &RelativePath) -> Visible<'_> {
        let newest = self.at(path).iter().max_by_key(|stored| stored.rank());
        let mut inside = self
            .subtree(path)
            .filter(|(inner, _)| *inner != path)
            .peekable();
        let has_contents = inside.peek().is_some();
        match newest {
            Some(link)
                if link.form == Form::Link
                    && inside.all(|(_, inner)| inner.object.modified <= link.object.modified) =>
            {
                Visible::FileOrLink(link)
            }
            Some(file) if file.form == Form::File && !has_contents => Visible::FileOrLink(file),
            None if !has_contents => Visible::Nothing,
            _ => Visible::Folder(self.of_form(path, Form::Folder)),
        }
    }

    /// Returns the visible tree in path order, with a folder for each of `folders` too, unless that is hidden.
    pub(crate) fn tree<'p>(
        &'p self,
        folders: impl Iterator<Item = &'p RelativePath>,
    ) -> Vec<Entry> {
        let mut paths = Vec::new();
        let mut last_parent = None;
        for path in self.0.keys().chain(folders) {
            if last_parent.replace(path.parent()) != Some(path.parent()) {
                paths.extend(path.ancestors());
            }
            paths.push(path.clone());
        }
        paths.sort();
        paths.dedup();

        let mut entries = Vec::<Entry>::new();
        for path in paths {
            if entries
                .last()
                .is_some_and(|last| !last.is_folder() && last.path.contains(&path))
            {
                continue;
            }
            entries.push(match self.visible(&path) {
                Visible::FileOrLink(stored) | Visible::Folder(Some(stored)) => stored.entry(path),
                Visible::Folder(None) | Visible::Nothing => Entry {
                    path,
                    kind: Kind::Folder,
                    status: Status::of_implied_folder(default_mode(true)),
                    settled: true,
                },
            });
        }
        entries
    }
}

/// The objects that all endpoints on one prefix know of.
pub(crate) struct Inventory {
    /// Empty, or ends with a slash.
    pub(crate) prefix: String,
    objects: Mutex<Objects>,
    /// The paths whose old versions were kept, each with the session that replaced it.
    replaced: Mutex<Vec<(u64, RelativePath)>>,
}

impl Inventory {
    pub(crate) fn new(prefix: String) -> Self {
        Self {
            prefix,
            objects: Mutex::default(),
            replaced: Mutex::default(),
        }
    }

    pub(crate) fn note_replaced(&self, session: u64, paths: impl Iterator<Item = RelativePath>) {
        self.replaced
            .lock()
            .extend(paths.map(|path| (session, path)));
    }

    pub(crate) fn take_replaced(&self, session: u64) -> Vec<RelativePath> {
        self.replaced
            .lock()
            .extract_if(.., |(other, _)| *other == session)
            .map(|(_, path)| path)
            .collect()
    }

    pub(crate) fn objects(&self) -> MutexGuard<'_, Objects> {
        self.objects.lock()
    }

    /// Takes in a listing of `paths`. What was written since it `began` is newer than the listing, and stays.
    pub(crate) fn refresh(&self, paths: Option<&Subtrees>, mut listed: Objects, began: Instant) {
        let mut known = self.objects();
        let old = known
            .0
            .extract_if(.., |path, _| paths.is_none_or(|paths| paths.covers(path)));
        for (path, objects) in old {
            for stored in objects
                .into_iter()
                .filter(|stored| stored.written > Some(began))
            {
                listed.insert(path.clone(), stored);
            }
        }
        known.0.append(&mut listed.0);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::Form::{File, Folder, Link};
    use super::*;
    use crate::client::Version;

    /// Each object is a second newer than the one before it.
    fn tree_of(objects: &[(&str, Form)]) -> String {
        let mut all = Objects::default();
        for (second, &(path, form)) in (0..).zip(objects) {
            let modified = SystemTime::UNIX_EPOCH + Duration::from_secs(second);
            let object = Object {
                size: 0,
                version: Version::new("v"),
                modified,
            };
            all.insert(
                RelativePath::new(path).unwrap(),
                Stored::listed(format!("{form:?}/{path}"), form, object),
            );
        }
        let spell = |entry: Entry| match entry.kind {
            Kind::File => entry.path.to_string(),
            Kind::Folder => format!("{}/", entry.path),
            Kind::Link(_) => format!("{}@", entry.path),
        };
        all.tree([].into_iter())
            .into_iter()
            .map(spell)
            .collect::<Vec<_>>()
            .join(" ")
    }

    #[test]
    fn one_object_of_each_path_is_visible() {
        for (objects, tree) in [
            (
                &[("a/b/c", File), ("a.txt", File)][..],
                "a/ a/b/ a/b/c a.txt",
            ),
            (&[("a", File), ("a", Link)], "a@"),
            (&[("a", Link), ("a", File)], "a"),
            (&[("a", File), ("a", Folder)], "a/"),
            (&[("a/b", File), ("a", File)], "a/ a/b"),
            (&[("a/b", File), ("a", Link), ("b", File)], "a@ b"),
            (&[("a", Link), ("a/b", File)], "a/ a/b"),
        ] {
            assert_eq!(tree_of(objects), tree, "{objects:?}");
        }
    }
}
