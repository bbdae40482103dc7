//! A user's variables and working folder, as a value: the engine never asks the process for them.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use nodeferry_runtime::PluginSource;
use nodeferry_transport::ssh;

use crate::place::Place;
use crate::{Error, Result};

#[derive(Clone)]
pub struct Environment {
    variables: HashMap<OsString, OsString>,
    current_folder: PathBuf,
}

impl Environment {
    pub fn new(variables: impl IntoIterator<Item = (OsString, OsString)>, current_folder: PathBuf) -> Self {
        Self { variables: variables.into_iter().collect(), current_folder }
    }

    /// The same variables, with relative paths starting at `folder`.
    #[must_use]
    pub fn within(&self, folder: &Path) -> Self {
        Self { variables: self.variables.clone(), current_folder: self.path(folder) }
    }

    pub fn variable(&self, name: &str) -> Option<&OsStr> {
        self.variables.get(OsStr::new(name)).map(OsString::as_os_str)
    }

    /// For a program that runs on the user's behalf.
    pub(crate) fn variables(&self) -> impl Iterator<Item = (&OsString, &OsString)> {
        self.variables.iter()
    }

    pub fn current_folder(&self) -> &Path {
        &self.current_folder
    }

    pub fn home(&self) -> Option<&Path> {
        self.folder_in("HOME")
    }

    /// Makes a path absolute, with `~` standing for the home.
    pub fn path(&self, path: &Path) -> PathBuf {
        match (path.strip_prefix("~"), self.home()) {
            (Ok(rest), Some(home)) => home.join(rest),
            _ => self.current_folder.join(path).components().collect(),
        }
    }

    pub fn place(&self, place: Place) -> Place {
        place.anchored(&self.current_folder, self.home())
    }

    /// A built-in's name, the path of a component, or an `oci://` name.
    pub fn plugin(&self, text: &str) -> PluginSource {
        self.anchor_plugin(PluginSource::parse(text, Path::new("")))
    }

    pub(crate) fn anchor_plugin(&self, source: PluginSource) -> PluginSource {
        match source {
            PluginSource::File(path) => PluginSource::File(self.path(&path)),
            other => other,
        }
    }

    /// Where what must last is kept: `$XDG_STATE_HOME/nodeferry`.
    pub fn state_home(&self) -> Result<PathBuf> {
        self.base_folder("XDG_STATE_HOME", ".local/state").ok_or_else(|| {
            Error::usage("there is nowhere to keep state. Set HOME or XDG_STATE_HOME to an absolute path")
        })
    }

    /// Where fetched and compiled plugins are kept: `$XDG_CACHE_HOME/nodeferry`.
    pub fn cache_home(&self) -> Option<PathBuf> {
        self.base_folder("XDG_CACHE_HOME", ".cache")
    }

    /// The kubeconfig files that kubectl would read.
    pub fn kubeconfigs(&self) -> Vec<PathBuf> {
        match self.variable("KUBECONFIG").filter(|paths| !paths.is_empty()) {
            Some(paths) => std::env::split_paths(paths)
                .filter(|path| !path.as_os_str().is_empty())
                .map(|path| self.path(&path))
                .collect(),
            None => self.home().map(|home| home.join(".kube/config")).into_iter().collect(),
        }
    }

    /// Runs ssh as this user would, with their config, agent and keys.
    pub fn ssh(&self) -> ssh::Settings {
        ssh::Settings { variables: self.variables.clone().into_iter().collect(), personal: true }
    }

    fn base_folder(&self, variable: &str, under_home: &str) -> Option<PathBuf> {
        let base =
            self.folder_in(variable).map(Path::to_owned).or_else(|| Some(self.home()?.join(under_home)))?;
        Some(base.join("nodeferry"))
    }

    fn folder_in(&self, variable: &str) -> Option<&Path> {
        self.variable(variable).map(Path::new).filter(|path| path.is_absolute())
    }
}
