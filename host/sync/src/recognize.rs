//! Tells which paths may be checkpoints, by their names or by what is in them.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use globset::GlobSet;
use serde::{Deserialize, Serialize};

use crate::{Charge, Memory, RelativePath, Result, exclude};

/// A policy's description of checkpoints. Each glob is for one name, at any depth.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Patterns {
    pub folders: Vec<String>,
    pub files: Vec<String>,
    /// A folder that directly holds one of these is a checkpoint, whatever its own name.
    pub signs: Vec<String>,
    /// Exact names of the files that a bucket gets last.
    pub markers: Vec<String>,
}

struct Compiled {
    folders: GlobSet,
    files: GlobSet,
    signs: GlobSet,
    markers: Vec<String>,
    _charge: Option<Charge>,
}

/// Compiled [`Patterns`], and the folders that have shown themselves to be checkpoints. Cheap to clone.
///
/// A scan of one file does not show the sign beside it, so those folders must be remembered.
#[derive(Clone)]
pub struct Recognizer {
    compiled: Arc<Compiled>,
    folders: Arc<HashSet<RelativePath>>,
    /// The [`series_of`] each folder whose later steps are checkpoints too, even while they are empty.
    series: Arc<HashSet<Vec<u8>>>,
}

impl std::fmt::Debug for Recognizer {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Recognizer").finish_non_exhaustive()
    }
}

impl Recognizer {
    /// What is compiled counts against `memory`.
    pub fn new(patterns: &Patterns, memory: Option<&Memory>) -> Result<Self> {
        let Patterns {
            folders,
            files,
            signs,
            markers,
        } = patterns;
        let all = folders.iter().chain(files).chain(signs).chain(markers);
        let size = all.map(|glob| exclude::compiled_size(glob)).sum();
        let compile = |globs: &[String]| exclude::compile(globs.iter().map(String::as_str));
        let compiled = Compiled {
            _charge: memory.map(|memory| memory.charge(size)).transpose()?,
            folders: compile(folders)?,
            files: compile(files)?,
            signs: compile(signs)?,
            markers: markers.clone(),
        };
        Ok(Self {
            compiled: Arc::new(compiled),
            folders: Arc::default(),
            series: Arc::default(),
        })
    }

    /// From now on, `folder` is a checkpoint.
    pub fn learn(&mut self, folder: &RelativePath) {
        if !self.matches(folder, true) {
            Arc::make_mut(&mut self.folders).insert(folder.clone());
        }
    }

    /// From now on, so is every folder beside it whose name differs only in its numbers.
    pub fn learn_series(&mut self, folder: &RelativePath) {
        if !self.matches(folder, true) {
            Arc::make_mut(&mut self.series).insert(series_of(folder));
        }
    }

    pub fn matches(&self, path: &RelativePath, is_folder: bool) -> bool {
        let name = OsStr::from_bytes(path.name());
        if !is_folder {
            return self.compiled.files.is_match(name);
        }
        self.compiled.folders.is_match(name)
            || self.folders.contains(path)
            || !self.series.is_empty() && self.series.contains(&series_of(path))
    }

    /// Returns the folder that `path` shows to be a checkpoint, if it is a sign.
    pub fn signed_by(&self, path: &RelativePath) -> Option<RelativePath> {
        let is_sign = self.compiled.signs.is_match(OsStr::from_bytes(path.name()));
        is_sign.then(|| path.parent()).flatten()
    }

    /// Returns the outermost checkpoint that `path` is, or is in.
    pub fn around(&self, path: &RelativePath, is_folder: bool) -> Option<RelativePath> {
        let named = path.ancestors().find(|folder| self.matches(folder, true));
        named
            .or_else(|| self.signed_by(path))
            .or_else(|| self.matches(path, is_folder).then(|| path.clone()))
    }

    pub(crate) fn markers(&self, folder: &RelativePath) -> &[String] {
        if self.matches(folder, true) {
            &self.compiled.markers
        } else {
            &[]
        }
    }
}

/// Returns `path` with each number in its last name replaced by `*`.
pub fn series_of(path: &RelativePath) -> Vec<u8> {
    let name = path.name();
    let mut series = path.as_bytes()[..path.as_bytes().len() - name.len()].to_vec();
    for run in name.chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()) {
        series.extend(if run[0].is_ascii_digit() { b"*" } else { run });
    }
    series
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn checkpoint_is_known_by_its_name_by_a_sign_or_by_its_series() {
        let path = |text: &str| RelativePath::new(text).unwrap();
        let patterns = Patterns {
            folders: vec!["ckpt-*".into()],
            files: vec!["*.pt".into()],
            signs: vec!["*.shard".into()],
            markers: Vec::new(),
        };
        let mut recognizer = Recognizer::new(&patterns, None).unwrap();
        recognizer.learn_series(&path("a/step_9"));
        recognizer.learn(&path("a/trial_1"));
        for (file, checkpoint) in [
            ("a/ckpt-1/inner/0.shard", Some("a/ckpt-1")),
            ("a/any/0.shard", Some("a/any")),
            ("0.shard", None),
            ("a/model.pt", Some("a/model.pt")),
            ("a/ckpt-1", None),
            ("a/step_10/model.pt", Some("a/step_10")),
            ("b/step_10/notes", None),
            ("a/trial_1/notes", Some("a/trial_1")),
            ("a/trial_2/notes", None),
        ] {
            assert_eq!(
                recognizer.around(&path(file), false),
                checkpoint.map(path),
                "{file}"
            );
        }
    }
}
