//! Turns several sources into copies, each of which puts its source inside the destination.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::path::Path;

use nodeferry_base::{Error, Result};
use nodeferry_cluster::copy::{Placement, Transfer, last_name};
use nodeferry_cluster::place::Place;
use nodeferry_sync::escape_glob;

/// `template` has all but the source. The sources in one local folder share a copy, since a shell's `*` can give thousands.
pub(super) fn transfers(sources: &[Place], template: &Transfer) -> Result<Vec<Transfer>> {
    refuse_namesakes(sources)?;
    refuse_unknown_names(sources)?;
    let mut transfers = Vec::new();
    let mut by_folder = BTreeMap::<&Path, Vec<Vec<String>>>::new();
    for source in sources {
        match in_local_folder(source) {
            Some((folder, name)) => by_folder
                .entry(folder)
                .or_default()
                .push(vec![escape_glob(name)]),
            None => transfers.push(Transfer {
                source: source.clone(),
                placement: Placement::Into,
                ..template.clone()
            }),
        }
    }
    for (folder, names) in by_folder {
        let mut transfer = template.clone();
        transfer.source = Place::Driver(folder.to_owned());
        transfer.placement = Placement::Onto;
        transfer.options.excludes = template.options.excludes.selecting(&names)?;
        transfers.push(transfer);
    }
    Ok(transfers)
}

/// Returns the folder and the name of a local source that exists. One that is missing gets its own copy, which says so.
fn in_local_folder(source: &Place) -> Option<(&Path, &str)> {
    let Place::Driver(path) = source else {
        return None;
    };
    let name = last_name(path)?.to_str()?;
    // With a last slash, a link stands for the folder that it leads to.
    let is_plain = path.to_str()?.ends_with(name) && path.symlink_metadata().is_ok();
    Some((path.parent()?, name)).filter(|_| is_plain)
}

fn refuse_namesakes(sources: &[Place]) -> Result<()> {
    let mut seen = HashMap::<&OsStr, &Place>::new();
    for source in sources {
        let path = match source {
            Place::Driver(path) | Place::Node { path, .. } => path,
            Place::Bucket(uri) => Path::new(uri),
        };
        let namesake = last_name(path).and_then(|name| seen.insert(name, source));
        if let Some(first) = namesake.filter(|first| *first != source) {
            return Err(Error::usage(format!(
                "{first} and {source} have one name, so one would overwrite the other. Copy them to different folders"
            )));
        }
    }
    Ok(())
}

/// What a wildcard or `folder/.` brings is not known yet. It is safe only if all the sources are in one folder.
fn refuse_unknown_names(sources: &[Place]) -> Result<()> {
    let is_unknown = |source: &&Place| match source {
        Place::Node { path, .. } => {
            last_name(path).is_none() || path.to_string_lossy().contains(['*', '?', '['])
        }
        Place::Driver(path) => last_name(path).is_none(),
        Place::Bucket(_) => false,
    };
    let folder = |source: &Place| match source {
        Place::Node { nodes, path } => last_name(path)
            .and(path.parent())
            .map(|folder| (nodes.clone(), folder.to_owned())),
        Place::Driver(_) | Place::Bucket(_) => None,
    };
    let is_beside = |unknown: &Place| {
        folder(unknown).is_some() && sources.iter().all(|other| folder(other) == folder(unknown))
    };
    match sources
        .iter()
        .filter(is_unknown)
        .find(|unknown| !is_beside(unknown))
    {
        Some(unknown) => Err(Error::usage(format!(
            "what {unknown} stands for could overwrite another source's copy. Copy it by itself"
        ))),
        None => Ok(()),
    }
}
