//! Looks at both ends of a pass, side by side.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use nodeferry_sync::{
    ErrorKind, Excludes, Kind, Listing, Location, PRIVATE_FOLDER, RelativePath, Root, Shape, Subtrees,
    printable,
};

use super::error::{Error, Result};
use super::store::{Object, Store};
use super::url::check_key;
use super::workers::Workers;
use super::{BucketUrl, Direction, Pass};

/// Beyond this many paths, one listing of the whole folder costs less than one for each.
const MOST_LISTINGS: usize = 200;
const LISTINGS_AT_ONCE: usize = 16;

pub(super) struct Survey {
    /// None if the scan found nothing.
    pub(super) root: Option<Arc<Root>>,
    pub(super) driver: Listing,
    pub(super) objects: BTreeMap<RelativePath, Object>,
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

impl Keys {
    fn of(&self, path: &RelativePath) -> Result<String> {
        let refuse = |reason: &str| Error::Name { name: path.to_string(), reason: reason.to_owned() };
        let prefix = match self {
            Self::One(key) => return Ok(key.clone()),
            Self::Under(prefix) => prefix,
        };
        let name = str::from_utf8(path.as_bytes()).map_err(|_| refuse("it is not UTF-8"))?;
        let key = format!("{prefix}{name}");
        check_key(&key).map_err(refuse)?;
        Ok(key)
    }
}

impl Survey {
    pub(super) fn take(pass: &Pass, store: &Store, workers: &Workers) -> Result<Self> {
        let (url, location) = (&pass.bucket.url, Location::driver(pass.driver));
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
                workers.wait(survey.list(store, &url.prefix(), excludes))?;
                Ok::<_, Error>(scan.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?)
            })?;
        }
        if !survey.driver.entries().is_empty() {
            survey.root = Some(Root::open(pass.driver)?);
        }
        if pass.direction == Direction::Upload {
            // Keys that are no paths are no obstacle to an upload.
            survey.warnings.clear();
        }
        Ok(survey)
    }

    pub(super) fn key(&self, path: &RelativePath) -> Result<String> {
        self.keys.of(path)
    }

    pub(super) fn is_single(&self) -> bool {
        matches!(self.keys, Keys::One(_))
    }

    /// The objects inside the folder `path`.
    pub(super) fn objects_in(&self, path: &RelativePath) -> impl Iterator<Item = &RelativePath> {
        let rest = self.objects.range(path..).map(|(inner, _)| inner).skip_while(move |inner| *inner == path);
        rest.take_while(move |inner| path.contains(inner))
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
        match store.head(&pass.bucket.url.key).await {
            // The right to write is enough for an upload, and its refusal says more than a HEAD's.
            Err(Error::Denied { .. }) if pass.direction == Direction::Upload => {}
            found => self.objects.extend(found?.map(|object| (path, object))),
        }
        Ok(())
    }

    async fn list(&mut self, store: &Store, root: &str, excludes: &Excludes) -> Result<()> {
        let prefixes = match self.selected.as_deref().filter(|paths| paths.len() <= MOST_LISTINGS) {
            Some(paths) => paths.iter().filter_map(|path| self.key(path).ok()).collect(),
            None => vec![root.to_owned()],
        };
        let pages = stream::iter(prefixes).map(|prefix| store.pages(prefix).boxed());
        let mut pages = pages.flatten_unordered(LISTINGS_AT_ONCE);
        while let Some(page) = pages.try_next().await? {
            for (key, object) in page {
                self.note(key.strip_prefix(root).unwrap_or(&key), object, excludes);
            }
        }
        Ok(())
    }

    /// `name` comes from the bucket, and may be anything.
    fn note(&mut self, name: &str, object: Object, excludes: &Excludes) {
        let stands_for_folder = object.size == 0 && (name.is_empty() || name.ends_with('/'));
        if stands_for_folder || name.split('/').any(|name| name == PRIVATE_FOLDER) {
            return;
        }
        let path = RelativePath::new(name).map_err(|error| error.to_string());
        match check_key(name).map_err(str::to_owned).and(path) {
            Ok(path) if self.selected.as_ref().is_some_and(|selected| !selected.covers(&path)) => {}
            Ok(path) if excludes.covers(&path, false) => {}
            Ok(path) => drop(self.objects.insert(path, object)),
            Err(reason) => {
                self.warnings.push(format!("skipped the object \"{}\": {reason}", printable(name.as_bytes())))
            }
        }
    }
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
