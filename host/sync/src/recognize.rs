//! Tells which paths may be checkpoints, by their names or by what is in them.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use globset::GlobSet;
use serde::{Deserialize, Serialize};

use crate::{Charge, Memory, RelativePath, Result, globs};

/// A policy's description of checkpoints. Each glob is for one name, at any depth.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Patterns {
    pub folders: Vec<String>,
    pub files: Vec<String>,
    /// A folder that directly holds one of these is a checkpoint, whatever its own name.
    pub signs: Vec<String>,
    /// These are no checkpoints, and nor is the folder above one of the `steps`.
    pub containers: Vec<String>,
    pub steps: Vec<String>,
    /// Exact names of the files that a bucket gets last.
    pub markers: Vec<String>,
}

struct Compiled {
    folders: GlobSet,
    files: GlobSet,
    signs: GlobSet,
    containers: GlobSet,
    steps: GlobSet,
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
    /// The folders that have shown themselves to be none.
    containers: Arc<HashSet<RelativePath>>,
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
            containers,
            steps,
            markers,
        } = patterns;
        let all = [folders, files, signs, containers, steps, markers]
            .into_iter()
            .flatten();
        let size = all.map(|glob| globs::compiled_size(glob)).sum();
        let compile = globs::compile;
        let compiled = Compiled {
            _charge: memory.map(|memory| memory.charge(size)).transpose()?,
            folders: compile(folders)?,
            files: compile(files)?,
            signs: compile(signs)?,
            containers: compile(containers)?,
            steps: compile(steps)?,
            markers: markers.clone(),
        };
        Ok(Self {
            compiled: Arc::new(compiled),
            folders: Arc::default(),
            series: Arc::default(),
            containers: Arc::default(),
        })
    }

    /// From now on, `folder` is a checkpoint.
    pub fn learn(&mut self, folder: &RelativePath) {
        if !self.matches(folder, true) {
            Arc::make_mut(&mut self.folders).insert(folder.clone());
        }
    }

    /// The same, and if it is named like a step, so is every folder beside it whose name differs only in its numbers.
    pub fn learn_series(&mut self, folder: &RelativePath) {
        if !self.is_step(folder) {
            self.learn(folder);
        } else if !self.matches(folder, true) {
            Arc::make_mut(&mut self.series).insert(series_of(folder));
        }
    }

    fn is_step(&self, folder: &RelativePath) -> bool {
        self.compiled
            .steps
            .is_match(OsStr::from_bytes(folder.name()))
    }

    /// Notes that `folder` exists. Returns the folder above it, if that has thereby ceased to be a checkpoint.
    pub fn learn_container(&mut self, folder: &RelativePath) -> Option<RelativePath> {
        let parent = folder.parent()?;
        if !self.is_step(folder) || self.containers.contains(&parent) {
            return None;
        }
        let was_checkpoint = self.matches(&parent, true);
        Arc::make_mut(&mut self.containers).insert(parent.clone());
        was_checkpoint.then_some(parent)
    }

    pub fn matches(&self, path: &RelativePath, is_folder: bool) -> bool {
        let name = OsStr::from_bytes(path.name());
        if !is_folder {
            return self.compiled.files.is_match(name);
        }
        if self.containers.contains(path) {
            return false;
        }
        self.compiled.folders.is_match(name) && !self.compiled.containers.is_match(name)
            || self.folders.contains(path)
            || !self.series.is_empty() && self.series.contains(&series_of(path))
    }

    /// Returns the folder that `path` shows to be a checkpoint, if it is a sign.
    pub fn signed_by(&self, path: &RelativePath) -> Option<RelativePath> {
        let name = OsStr::from_bytes(path.name());
        let is_sign = self.compiled.signs.is_match(name);
        let parent = (is_sign || self.compiled.files.is_match(name)).then(|| path.parent())??;
        ((is_sign || self.is_step(&parent)) && !self.containers.contains(&parent)).then_some(parent)
    }

    /// Returns the outermost checkpoint that `path` is, or is in.
    pub fn around(&self, path: &RelativePath, is_folder: bool) -> Option<RelativePath> {
        let named = path.ancestors().find(|folder| self.matches(folder, true));
        named
            .or_else(|| self.signed_by(path))
            .or_else(|| self.matches(path, is_folder).then(|| path.clone()))
    }

    pub(crate) fn marker_names(&self) -> &[String] {
        &self.compiled.markers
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
            containers: vec!["*-dir".into()],
            steps: vec!["{ckpt-,step_}[0-9]*".into()],
            markers: Vec::new(),
        };
        let mut recognizer = Recognizer::new(&patterns, None).unwrap();
        recognizer.learn_series(&path("a/step_9"));
        recognizer.learn(&path("a/trial_1"));
        recognizer.learn_container(&path("ckpt-run/ckpt-1"));
        for (file, checkpoint) in [
            ("a/ckpt-1/inner/0.shard", Some("a/ckpt-1")),
            ("a/any/0.shard", Some("a/any")),
            ("0.shard", None),
            ("a/model.pt", Some("a/model.pt")),
            ("a/ckpt-1", None),
            ("a/step_10/model.pt", Some("a/step_10")),
            ("b/step_10/notes", None),
            ("b/step_10/model.pt", Some("b/step_10")),
            ("a/trial_1/notes", Some("a/trial_1")),
            ("a/trial_2/notes", None),
            ("ckpt-dir/train.log", None),
            ("ckpt-run/train.log", None),
            ("ckpt-run/ckpt-2/w", Some("ckpt-run/ckpt-2")),
        ] {
            assert_eq!(
                recognizer.around(&path(file), false),
                checkpoint.map(path),
                "{file}"
            );
        }
    }
}
