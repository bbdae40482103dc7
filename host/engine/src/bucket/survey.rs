//! Looks at both ends of a pass, side by side.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use nodeferry_sync::{ErrorKind, Kind, Listing, RelativePath, Root, Shape, Subtrees, printable};

use super::error::{Error, Result};
use super::kept::KeptFolder;
use super::layout::{self, Address, Form, Meaning};
use super::store::{Object, Store};
use super::url::check_key;
use super::workers::Workers;
use super::{BucketUrl, Direction, Pass};

/// Beyond this many paths, one listing of the whole folder costs less than one for each.
const MOST_LISTINGS: usize = 200;
const LISTINGS_AT_ONCE: usize = 16;
/// The most bytes in a path, or in a link's target.
pub(super) const LONGEST_PATH: usize = 4096;

/// An object, and what it stands for.
#[derive(Clone)]
pub(super) struct Stored {
    pub(super) key: String,
    pub(super) form: Form,
    pub(super) object: Object,
}

pub(super) struct Survey {
    /// None if the scan found nothing.
    pub(super) root: Option<Arc<Root>>,
    pub(super) driver: Listing,
    /// The newest object of each path.
    pub(super) objects: BTreeMap<RelativePath, Stored>,
    /// The older objects of a path that has changed its form, as when a file has become a link.
    pub(super) shadowed: BTreeMap<RelativePath, Vec<Stored>>,
    /// The bucket's folders of kept versions.
    pub(super) kept: BTreeSet<KeptFolder>,
    /// What was looked at. None is everything.
    pub(super) selected: Option<Subtrees>,
    /// Whether there is nothing at all at the bucket's end, whatever was selected. Known only in a
    /// download.
    bucket_is_empty: bool,
    pub(super) warnings: Vec<String>,
    keys: Keys,
}

enum Keys {
    /// A pass over one file, which is known at both ends by the driver's name for it.
    One(String),
    Under(String),
}

impl Survey {
    pub(super) fn take(pass: &Pass, store: &Store, workers: &Workers) -> Result<Self> {
        let (url, location) = (&pass.bucket.url, pass.location());
        let at_driver = location.kind()?;
        let at_bucket = match pass.direction {
            Direction::Upload => None,
            Direction::Download => workers.wait(kind(store, url))?,
        };
        let source = if pass.direction == Direction::Upload { &at_driver } else { &at_bucket };
        let single = source.as_ref().is_some_and(|kind| *kind != Kind::Folder);
        if at_bucket.is_some() && at_driver.as_ref().is_some_and(|kind| (*kind == Kind::Folder) == single) {
            return Err(mismatch(url, pass.driver, single));
        }
        if single && url.names_folder() {
            return Err(Error::NotAnObject(url.clone()));
        }

        let mut survey = Self {
            root: None,
            driver: Listing::default(),
            objects: BTreeMap::new(),
            shadowed: BTreeMap::new(),
            kept: BTreeSet::new(),
            selected: pass.scope.widened().filter(|_| !single),
            bucket_is_empty: at_bucket.is_none(),
            warnings: Vec::new(),
            keys: if single { Keys::One(url.key.clone()) } else { Keys::Under(url.prefix()) },
        };
        let selected = survey.selected.clone();
        let excludes = &pass.options.excludes;
        let scan = || location.scan(selected.as_deref(), excludes);
        if single {
            survey.driver = scan()?;
            workers.wait(survey.head(store, pass))?;
        } else {
            survey.driver = std::thread::scope(|scope| {
                let scan = scope.spawn(scan);
                workers.wait(survey.list(store, pass))?;
                Ok::<_, Error>(scan.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?)
            })?;
        }
        if !survey.driver.entries().is_empty() {
            survey.root = Some(location.root()?);
        }
        if pass.direction == Direction::Upload {
            // Keys that are no paths are no obstacle to an upload.
            survey.warnings.clear();
        }
        Ok(survey)
    }

    pub(super) fn address(&self, path: &RelativePath, form: Form) -> Result<Address> {
        match &self.keys {
            Keys::One(key) => Ok(Address { key: key.clone(), spelling: None }),
            Keys::Under(prefix) => layout::address(prefix, path, form),
        }
    }

    /// Whether both ends were searched for `path` and all that is in it.
    pub(super) fn covers(&self, path: &RelativePath) -> bool {
        self.selected.as_ref().is_none_or(|selected| selected.covers(path))
    }

    /// Every object of `path`, the newest first.
    pub(super) fn objects_at(&self, path: &RelativePath) -> impl Iterator<Item = &Stored> {
        self.objects.get(path).into_iter().chain(self.shadowed.get(path).into_iter().flatten())
    }

    pub(super) fn is_single(&self) -> bool {
        matches!(self.keys, Keys::One(_))
    }

    /// The objects inside the folder `path`.
    pub(super) fn objects_in(&self, path: &RelativePath) -> impl Iterator<Item = &Stored> {
        let rest = self.objects.range(path..).skip_while(move |(inner, _)| *inner == path);
        rest.take_while(move |(inner, _)| path.contains(inner)).map(|(_, stored)| stored)
    }

    pub(super) fn require_source(&self, pass: &Pass) -> Result<()> {
        let source = match pass.direction {
            Direction::Download if self.bucket_is_empty => pass.bucket.url.to_string(),
            Direction::Upload if self.driver.survey.shape == Shape::Missing => shown(pass.driver),
            _ => return Ok(()),
        };
        let message = format!("{source} does not exist; check the path");
        Err(nodeferry_sync::Error::new(ErrorKind::SourceMissing, message).into())
    }

    async fn head(&mut self, store: &Store, pass: &Pass<'_>) -> Result<()> {
        let path = match self.driver.entries() {
            [file] => file.path.clone(),
            _ => RelativePath::new(pass.driver.file_name().unwrap_or_default().as_bytes())?,
        };
        let key = pass.bucket.url.key.clone();
        match store.head(&key).await {
            // The right to write is enough for an upload, and its refusal says more than a HEAD's.
            Err(Error::Denied { .. }) if pass.direction == Direction::Upload => {}
            found => {
                let stored = found?.map(|found| Stored { key, form: Form::File, object: found.object });
                self.objects.extend(stored.map(|stored| (path, stored)));
            }
        }
        Ok(())
    }

    async fn list(&mut self, store: &Store, pass: &Pass<'_>) -> Result<()> {
        let root = pass.bucket.url.prefix();
        let prefixes: BTreeSet<_> =
            match self.selected.as_deref().filter(|paths| paths.len() <= MOST_LISTINGS) {
                Some(paths) => paths.iter().flat_map(|path| layout::prefixes(&root, path)).collect(),
                None => [root.clone()].into(),
            };
        let pages = stream::iter(prefixes).map(|prefix| store.pages(prefix).boxed());
        let mut pages = pages.flatten_unordered(LISTINGS_AT_ONCE);
        while let Some(page) = pages.try_next().await? {
            for (key, object) in page {
                let name = key.strip_prefix(&root).unwrap_or(&key);
                let is_folder_marker = object.size == 0 && (name.is_empty() || name.ends_with('/'));
                if is_folder_marker {
                    continue;
                }
                let (path, form) = match layout::meaning(name) {
                    Meaning::Plain => (Some(name.as_bytes().to_vec()), Form::File),
                    Meaning::StandIn { folder, form, name } => {
                        let rest = spelled_out(store, &key, name).await?;
                        (rest.map(|rest| [folder.as_bytes(), &rest].concat()), form)
                    }
                    Meaning::Kept { folder, kept } => {
                        self.note_kept(name, folder, kept, pass);
                        continue;
                    }
                    Meaning::NewerFormat => return Err(Error::NewerLayout(pass.bucket.url.clone())),
                    Meaning::Private => continue,
                };
                match checked(name, path) {
                    Ok(path) if !self.covers(&path) => {}
                    Ok(path) if pass.options.excludes.covers(&path, form == Form::Folder) => {}
                    Ok(path) => self.note(path, Stored { key, form, object }),
                    Err(warning) => self.warnings.push(warning),
                }
            }
        }
        Ok(())
    }

    /// A link or folder wins a tie: a file that replaces one removes it, but not the reverse.
    fn note(&mut self, path: RelativePath, mut stored: Stored) {
        let Some(other) = self.objects.get_mut(&path) else {
            self.objects.insert(path, stored);
            return;
        };
        let rank = |stored: &Stored| (stored.object.modified, stored.form != Form::File);
        if rank(&stored) > rank(other) {
            std::mem::swap(other, &mut stored);
        }
        // Two listings may overlap.
        if stored.key != other.key {
            self.shadowed.entry(path).or_default().push(stored);
        }
    }

    fn note_kept(&mut self, name: &str, folder: &str, kept: &'static str, pass: &Pass) {
        let Some(folder) = folder.strip_suffix('/') else {
            self.kept.insert(KeptFolder { parent: None, name: kept });
            return;
        };
        match checked(name, Some(folder.into())) {
            Ok(parent) if !self.covers(&parent) || pass.options.excludes.covers(&parent, true) => {}
            Ok(parent) => _ = self.kept.insert(KeptFolder { parent: Some(parent), name: kept }),
            Err(warning) => self.warnings.push(warning),
        }
    }
}

/// The part of a path that a stand-in's name stands for. None if the name is damaged.
async fn spelled_out(store: &Store, key: &str, name: &str) -> Result<Option<Vec<u8>>> {
    let Some(spelling) = layout::spelling_key(key).filter(|key| check_key(key).is_ok()) else {
        return Ok(layout::unescape(name));
    };
    Ok(store.get_small(&spelling, LONGEST_PATH).await?.filter(|rest| layout::hashed(rest) == name))
}

/// Checks a path that comes from the key `name`. The error is a warning for the user.
fn checked(name: &str, path: Option<Vec<u8>>) -> Result<RelativePath, String> {
    let skipped = |reason: &str| format!("skipped the object \"{}\": {reason}", printable(name.as_bytes()));
    check_key(name).map_err(skipped)?;
    let path = path.ok_or_else(|| skipped("its name is damaged"))?;
    RelativePath::new(path).map_err(|error| skipped(&error.to_string()))
}

pub(super) async fn kind(store: &Store, url: &BucketUrl) -> Result<Option<Kind>> {
    let filled = store.has_any(&url.prefix()).await;
    if filled.as_ref().is_ok_and(|&filled| filled || url.key.is_empty()) {
        return Ok(Some(Kind::Folder));
    }
    // Reading one object takes no right to list.
    let may_be_object = !url.names_folder() && matches!(filled, Ok(_) | Err(Error::Denied { .. }));
    if may_be_object && store.head(&url.key).await?.is_some() {
        return Ok(Some(Kind::File));
    }
    filled.map(|_| None)
}

fn mismatch(url: &BucketUrl, driver: &Path, single: bool) -> Error {
    let (source, destination) = if single { ("one object", "a folder") } else { ("a folder", "a file") };
    let message = format!("{url} is {source}, but {} is {destination}: name another path", shown(driver));
    nodeferry_sync::Error::new(ErrorKind::Invalid, message).into()
}

fn shown(path: &Path) -> String {
    printable(path.as_os_str().as_bytes())
}
