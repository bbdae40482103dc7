//! A user's variables and working folder, as a value: the host never asks the process for them.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::error::{Error, Result};

#[derive(Clone, PartialEq, Eq)]
pub struct Environment {
    variables: HashMap<OsString, OsString>,
    current_folder: PathBuf,
    tenant: Option<Arc<Tenant>>,
}

#[derive(PartialEq, Eq)]
struct Tenant {
    name: String,
    buckets: Vec<(String, Environment)>,
}

impl Environment {
    pub fn new(
        variables: impl IntoIterator<Item = (OsString, OsString)>,
        current_folder: PathBuf,
    ) -> Self {
        Self {
            variables: variables.into_iter().collect(),
            current_folder,
            tenant: None,
        }
    }

    /// For one of a server's tenants, who has these variables and nothing else: not the SSH config, the
    /// files in the home or the cloud role of the account that the server runs under.
    /// It reaches only the prefixes in `buckets`, each with variables of its own.
    #[must_use]
    pub fn of_tenant(self, name: &str, buckets: Vec<(String, Self)>) -> Self {
        let buckets = buckets
            .into_iter()
            .map(|(prefix, own)| (prefix, own.of_tenant(name, Vec::new())));
        Self {
            tenant: Some(Arc::new(Tenant {
                name: name.to_owned(),
                buckets: buckets.collect(),
            })),
            ..self
        }
    }

    pub fn tenant(&self) -> Option<&str> {
        self.tenant.as_ref().map(|tenant| tenant.name.as_str())
    }

    /// The bucket prefixes that a tenant may use, each with the variables that hold its keys.
    pub fn tenant_buckets(&self) -> Option<&[(String, Self)]> {
        self.tenant.as_ref().map(|tenant| &tenant.buckets[..])
    }

    /// The same, without the variables that `is_left_out` names, for buckets too.
    #[must_use]
    pub fn without(&self, is_left_out: &dyn Fn(&str) -> bool) -> Self {
        let mut rest = self.clone();
        rest.variables
            .retain(|name, _| !name.to_str().is_some_and(is_left_out));
        rest.tenant = self.tenant.as_deref().map(|Tenant { name, buckets }| {
            let buckets = buckets
                .iter()
                .map(|(prefix, own)| (prefix.clone(), own.without(is_left_out)));
            Arc::new(Tenant {
                name: name.clone(),
                buckets: buckets.collect(),
            })
        });
        rest
    }

    #[must_use]
    pub fn with_variable(&self, name: &str, value: &str) -> Self {
        let mut more = self.clone();
        more.variables.insert(name.into(), value.into());
        more
    }

    /// The same variables, with relative paths starting at `folder`.
    #[must_use]
    pub fn within(&self, folder: &Path) -> Self {
        Self {
            current_folder: self.path(folder),
            ..self.clone()
        }
    }

    pub fn variable(&self, name: &str) -> Option<&OsStr> {
        self.variables
            .get(OsStr::new(name))
            .map(OsString::as_os_str)
    }

    /// A variable that is set to some text.
    pub fn text(&self, name: &str) -> Option<&str> {
        self.variable(name)?
            .to_str()
            .filter(|text| !text.is_empty())
    }

    /// For a program that runs on the user's behalf.
    pub fn variables(&self) -> impl Iterator<Item = (&OsString, &OsString)> {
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
        match self
            .variable("KUBECONFIG")
            .filter(|paths| !paths.is_empty())
        {
            Some(paths) => std::env::split_paths(paths)
                .filter(|path| !path.as_os_str().is_empty())
                .map(|path| self.path(&path))
                .collect(),
            None => self
                .home()
                .map(|home| home.join(".kube/config"))
                .into_iter()
                .collect(),
        }
    }

    fn base_folder(&self, variable: &str, under_home: &str) -> Option<PathBuf> {
        let base = self
            .folder_in(variable)
            .map(Path::to_owned)
            .or_else(|| Some(self.home()?.join(under_home)))?;
        Some(base.join("nodeferry"))
    }

    fn folder_in(&self, variable: &str) -> Option<&Path> {
        self.variable(variable)
            .map(Path::new)
            .filter(|path| path.is_absolute())
    }
}
