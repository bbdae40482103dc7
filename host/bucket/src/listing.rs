//! Lists a prefix, and reads each key as a path. Keys come from the bucket, and may be anything.

use std::collections::BTreeSet;

use futures::{StreamExt, TryStreamExt, stream};
use nodeferry_base::text::printable;
use nodeferry_sync::{Kind, RelativePath, Subtrees};

use crate::client::{Client, Object};
use crate::error::{Error, Result};
use crate::inventory::{Objects, Stored};
use crate::layout::{self, Form, Meaning};
use crate::url::{BucketUrl, check_key};

/// Beyond this many paths, one listing of the whole folder costs less than one for each.
const MOST_LISTINGS: usize = 200;
const LISTINGS_AT_ONCE: usize = 16;
/// The most bytes in a path, or in a link's target.
pub(crate) const LONGEST_PATH: usize = 4096;

#[derive(Default)]
pub(crate) struct Listed {
    pub(crate) objects: Objects,
    /// The folders that hold kept versions. None is the root.
    pub(crate) with_versions: BTreeSet<Option<RelativePath>>,
    /// One for each key that is no safe path.
    pub(crate) warnings: Vec<String>,
}

/// Lists `paths` in the folder `url`, and all that is in them. None is everything.
pub(crate) async fn list(
    client: &Client,
    url: &BucketUrl,
    paths: Option<&Subtrees>,
) -> Result<Listed> {
    let root = url.prefix();
    let prefixes: BTreeSet<_> = match paths.filter(|paths| paths.len() <= MOST_LISTINGS) {
        Some(paths) => paths
            .iter()
            .flat_map(|path| layout::prefixes(&root, path))
            .collect(),
        None => [root.clone()].into(),
    };
    let pages = stream::iter(prefixes).map(|prefix| client.pages(prefix).boxed());
    let mut pages = pages.flatten_unordered(LISTINGS_AT_ONCE);
    let mut listed = Listed::default();
    while let Some(page) = pages.try_next().await? {
        for (key, object) in page {
            let name = key.strip_prefix(&root).unwrap_or(&key);
            let (path, form) = match layout::meaning(name) {
                _ if is_folder_marker(name, &object) => continue,
                Meaning::Plain => (Some(name.as_bytes().to_vec()), Some(Form::File)),
                Meaning::StandIn { folder, form, name } => {
                    let rest = spelled_out(client, &key, name).await?;
                    (
                        rest.map(|rest| [folder.as_bytes(), &rest].concat()),
                        Some(form),
                    )
                }
                Meaning::Kept { folder: "" } => {
                    listed.with_versions.insert(None);
                    continue;
                }
                Meaning::Kept { folder } => (folder.strip_suffix('/').map(Vec::from), None),
                Meaning::NewerFormat => return Err(Error::NewerLayout(url.clone())),
                Meaning::Private => continue,
            };
            match (checked(name, path), form) {
                (Ok(path), _) if paths.is_some_and(|paths| !paths.covers(&path)) => {}
                (Ok(path), Some(form)) => listed
                    .objects
                    .insert(path, Stored::listed(key, form, object)),
                (Ok(folder), None) => _ = listed.with_versions.insert(Some(folder)),
                (Err(warning), _) => listed.warnings.push(warning),
            }
        }
    }
    for folder in paths
        .map(|paths| folders_above(paths, &listed.objects))
        .unwrap_or_default()
    {
        let key = layout::address(&root, &folder, Form::Folder)?.key;
        if let Some(found) = client.head(&key).await? {
            listed
                .objects
                .insert(folder, Stored::listed(key, Form::Folder, found.object));
        }
    }
    Ok(listed)
}

/// Returns the folders just above `paths` in which nothing was listed. Each may be empty, and have an object.
fn folders_above(paths: &Subtrees, listed: &Objects) -> BTreeSet<RelativePath> {
    let parents = paths
        .iter()
        .take(MOST_LISTINGS)
        .filter_map(RelativePath::parent);
    parents
        .filter(|folder| listed.subtree(folder).next().is_none())
        .collect()
}

/// Returns what `url` names. A key that is both an object and a folder of others counts as the folder.
pub(crate) async fn kind(client: &Client, url: &BucketUrl) -> Result<Option<Kind>> {
    let filled = client.has_any(&url.prefix()).await;
    if filled
        .as_ref()
        .is_ok_and(|&filled| filled || url.key.is_empty())
    {
        return Ok(Some(Kind::Folder));
    }
    // Reading one object takes no right to list.
    let may_be_object = !url.names_folder() && matches!(filled, Ok(_) | Err(Error::Denied { .. }));
    if may_be_object && client.head(&url.key).await?.is_some() {
        return Ok(Some(Kind::File));
    }
    filled.map(|_| None)
}

/// Whether it is what a web console makes for a new folder.
fn is_folder_marker(name: &str, object: &Object) -> bool {
    object.size == 0 && (name.is_empty() || name.ends_with('/'))
}

/// Returns the part of a path that a stand-in's name stands for. None if the name is damaged.
async fn spelled_out(client: &Client, key: &str, name: &str) -> Result<Option<Vec<u8>>> {
    let Some(spelling) = layout::spelling_key(key).filter(|key| check_key(key).is_ok()) else {
        return Ok(layout::unescape(name));
    };
    let rest = client
        .get_small(&spelling, LONGEST_PATH)
        .await?
        .map(|(rest, _)| rest);
    Ok(rest.filter(|rest| layout::hashed(rest) == name))
}

/// Checks a path that comes from the key `name`. The error is a warning for the user.
fn checked(name: &str, path: Option<Vec<u8>>) -> Result<RelativePath, String> {
    let skipped = |reason: &str| {
        format!(
            "skipped the object \"{}\": {reason}",
            printable(name.as_bytes())
        )
    };
    check_key(name).map_err(skipped)?;
    let path = path.ok_or_else(|| skipped("its name is damaged"))?;
    RelativePath::new(path).map_err(|error| skipped(&error.to_string()))
}
