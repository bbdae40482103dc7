//! All that one user of a server may do.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nodeferry_base::{Environment, Error, Result, StateFolder};
use nodeferry_cluster::{Budget, Host};
use nodeferry_registry::Trust;
use nodeferry_runtime::{Credentials, Grants, Limits, Runtime};
use nodeferry_transport::kubernetes::{Principal, Settings};

use crate::quota::Quotas;

pub(super) const KEY_VARIABLES: [&str; 3] = [
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
];
/// Starts the name of a variable that holds a credential. Nothing else reads such a name.
pub(super) const CREDENTIAL_VARIABLE: &str = "credential ";

/// Equal rights lead to the same host and the same configs.
#[derive(Clone, PartialEq)]
pub(crate) struct Rights {
    /// Its current folder is the tenant's.
    pub(super) environment: Environment,
    pub(super) state: PathBuf,
    pub(super) limits: Limits,
    pub(super) quotas: Quotas,
    /// Whether it may have what a removed tenant of its name left.
    pub(super) resumes: bool,
    /// None for the owner.
    pub(super) bounds: Option<Arc<Bounds>>,
}

#[derive(PartialEq)]
pub(super) struct Bounds {
    pub(super) server_state: PathBuf,
    /// Those that the terms name. The tenant may neither reach them nor learn where they are.
    pub(super) server_files: Vec<PathBuf>,
    pub(super) kubernetes: Settings,
    pub(super) principal: Option<Principal>,
    pub(super) grants: Grants,
    pub(super) credentials: Credentials,
    pub(super) registries: Vec<String>,
    pub(super) trust: Option<Trust>,
    /// So that a key which was replaced in its file counts as a change.
    pub(super) keys: Option<blake3::Hash>,
}

impl Rights {
    /// Those of the user who runs the server, as on the command line.
    pub(crate) fn of_owner(environment: Environment) -> Self {
        let state = environment.state_home().unwrap_or_default();
        Self {
            environment,
            state,
            limits: Limits::default(),
            quotas: Quotas::default(),
            resumes: false,
            bounds: None,
        }
    }

    /// Where relative paths start, and for a tenant where all of them stay.
    pub(crate) fn folder(&self) -> &Path {
        self.environment.current_folder()
    }

    /// Holds its ledgers, its providers' state and the plugins that it fetched.
    pub(crate) fn state_folder(&self) -> &Path {
        &self.state
    }

    pub(crate) fn quotas(&self) -> &Quotas {
        &self.quotas
    }

    pub(crate) fn limits(&self) -> &Limits {
        &self.limits
    }

    pub(crate) fn trust(&self) -> Option<&Trust> {
        self.bounds.as_ref()?.trust.as_ref()
    }

    pub(crate) fn same_but_for_quotas(&self, other: &Self) -> bool {
        Self {
            quotas: other.quotas,
            resumes: other.resumes,
            ..self.clone()
        } == *other
    }

    /// Whether both reach the same things, perhaps with other keys.
    pub(crate) fn same_but_for_keys(&self, other: &Self) -> bool {
        let is_key =
            |name: &str| KEY_VARIABLES.contains(&name) || name.starts_with(CREDENTIAL_VARIABLE);
        let without_keys = |rights: &Self| Self {
            environment: rights.environment.without(&is_key),
            ..rights.clone()
        };
        without_keys(self).same_but_for_quotas(&without_keys(other))
    }

    pub(crate) fn resumes(&self) -> bool {
        self.resumes
    }

    /// A tenant's host. Makes its folder, and holds every path that starts there to it.
    pub(crate) fn host(&self, runtime: &Runtime, budget: Budget) -> Result<Arc<Host>> {
        let made = DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(self.folder());
        made.map_err(|error| Error::io("make the tenant's folder", self.folder(), error))?;
        nodeferry_sync::jail(self.folder());
        let kubernetes = self
            .bounds
            .as_ref()
            .map(|bounds| bounds.kubernetes.clone())
            .unwrap_or_default();
        let environment = self.environment.clone();
        let state = StateFolder::new(self.state.clone());
        Ok(Host::within(
            budget,
            environment,
            runtime.clone(),
            state,
            kubernetes,
        ))
    }
}
