//! A path on a node that has wildcards, as in `pod:/logs/*.txt`. It stands for a selection from the folder above the first.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use nodeferry_base::{Error, ErrorKind, Result};
use nodeferry_sync::{Excludes, Options, escape_glob};
use tokio::task::spawn_blocking;

use super::end::{Access, End, IfLink};
use super::side::Side;
use super::{Placement, Settings};

/// Returns the source and settings that copy what `source` matches. None if it has no wildcard, or if a path has that very
/// name, as `trial[0]` may.
pub(super) async fn expand(
    source: &End,
    settings: &Settings,
) -> Result<Option<(Arc<Side>, Arc<Settings>)>> {
    let End::Node(link, path) = source else {
        return Ok(None);
    };
    let Some((folder, pattern)) = split(path) else {
        return Ok(None);
    };
    if source.kind(IfLink::Keep).await?.is_some() {
        return Ok(None);
    }
    let folder = End::Node(link.clone(), folder);
    let Access::Passes(location) = folder.access().await? else {
        return Err(Error::failure(format!(
            "{source}: wildcards need the agent, which cannot run there. Copy the folder with --include"
        )));
    };

    if settings.options.delete {
        return Err(Error::usage(format!(
            "{source}: --delete takes no wildcard. Sync the folder, and choose with --include"
        )));
    }

    let depth = pattern.len();
    let below_matches = format!("/{}/*", pattern.join("/"));
    let matches_alone = Excludes::new([below_matches])?.selecting(&[pattern])?;
    let found = spawn_blocking(move || location.scan(None, &matches_alone)).await??;
    if let Some(failure) = found.survey.failures.first() {
        return Err(failure.clone().into());
    }
    // Selected by their own names, so that no folder is made for want of a match in it.
    let only_folders = source.ends_with_slash();
    let candidates = found
        .entries()
        .iter()
        .filter(|entry| entry.is_folder() || !only_folders);
    let mut patterns = Vec::new();
    for entry in candidates.filter(|entry| entry.path.ancestors().count() + 1 == depth) {
        let path = entry.path.as_path().to_str().ok_or_else(|| {
            Error::failure(format!(
                "{source} matches \"{}\", which is not UTF-8. Copy its folder",
                entry.path
            ))
        })?;
        patterns.push(path.split('/').map(escape_glob).collect());
    }
    if patterns.is_empty() {
        let message = format!("nothing matches the wildcard in {source}; check the path");
        return Err(Error::new(ErrorKind::NotFound, message));
    }
    let settings = Settings {
        placement: Placement::Onto,
        options: Options {
            excludes: settings.options.excludes.selecting(&patterns)?,
            ..settings.options.clone()
        },
        fanout: None,
        ..settings.clone()
    };
    Ok(Some((Arc::new(Side::new(folder)), Arc::new(settings))))
}

/// Returns the folder above the first wildcard, and a glob for each name from there on.
fn split(path: &Path) -> Option<(PathBuf, Vec<String>)> {
    let text = path.to_str()?;
    let wildcard = text.find(['*', '?', '['])?;
    let start = text[..wildcard].rfind('/').map_or(0, |slash| slash + 1);
    let (folder, pattern) = text.split_at(start);
    let names = pattern.split('/').filter(|name| !name.is_empty());
    // A shell's `**` is `*`, unless it is told otherwise.
    let names = names.map(|name| name.replace("**", "*")).collect();
    Some((if folder.is_empty() { "." } else { folder }.into(), names))
}
