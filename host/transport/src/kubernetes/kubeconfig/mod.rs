//! Decides which cluster is meant, and as whom.

mod file;
mod selection;

use std::path::PathBuf;

use kube::Config;
use nodeferry_base::Remedy;
use nodeferry_base::proxy::Proxies;

pub(super) use self::file::Kubeconfig;
use self::selection::Selection;
pub(super) use self::selection::authorities;
use super::Impersonation;
use crate::{Error, Result};

/// Where to look for a cluster.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    /// Merged as kubectl merges them: the first to set a value wins, and a missing one is skipped.
    pub kubeconfigs: Vec<PathBuf>,
    pub context: Option<String>,
    /// Takes the place of the context's namespace.
    pub namespace: Option<String>,
    /// Whether to use this pod's service account when there is no kubeconfig.
    pub in_cluster: bool,
    pub audience: Audience,
    pub impersonate: Option<Impersonation>,
    pub proxies: Proxies,
}

/// Whom a credential plugin can talk to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Audience {
    /// What it says is shown only if it fails.
    #[default]
    Nobody,
    /// A user who sees its messages, such as where to sign in.
    Reader,
    /// A user at a terminal, who can answer too.
    Typist,
}

/// The cluster that some [`Settings`] led to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    pub server: String,
    pub namespace: String,
    /// None for a pod's service account.
    pub context: Option<String>,
}

impl Settings {
    pub(super) fn load(&self) -> Result<(Target, Config)> {
        let (context, mut config) = match self.selection()? {
            Some(selection) => {
                let config = selection.config(&self.proxies)?;
                (Some(selection.name), config)
            }
            None if self.in_cluster && self.context.is_none() => (None, service_account()?),
            None => return Err(self.missing()),
        };
        if let Some(Impersonation { user, groups }) = self.impersonate.clone() {
            (
                config.auth_info.impersonate,
                config.auth_info.impersonate_groups,
            ) = (Some(user), Some(groups));
        }
        let target = Target {
            server: config
                .cluster_url
                .to_string()
                .trim_end_matches('/')
                .to_owned(),
            namespace: self
                .namespace
                .as_deref()
                .unwrap_or(config.default_namespace.trim())
                .to_owned(),
            context,
        };
        Ok((target, config))
    }

    /// Reads the credentials again. A `kubectl config use-context` meanwhile must not move a running
    /// job to another cluster.
    pub(super) fn reload(&self, target: &Target) -> Result<Config> {
        let (now, config) = Self {
            context: target.context.clone(),
            ..self.clone()
        }
        .load()?;
        if now.server != target.server {
            return Err(Error::Kubeconfig(format!(
                "the kubeconfig now leads to {} and no longer to {}. Start nodeferry again to follow it",
                now.server, target.server
            )));
        }
        Ok(config)
    }

    /// The file that holds the credentials of the target's context, and the user's name in it.
    pub(super) fn source_of_user(&self, target: &Target) -> Result<(PathBuf, String)> {
        let kubeconfig = Kubeconfig::read(&self.kubeconfigs)?;
        let user = Selection::of(&kubeconfig, target.context.as_deref())?
            .context
            .user;
        let changed = || Error::Kubeconfig("the kubeconfig has changed. Try again".to_owned());
        let file = kubeconfig.file_of_user(&user).ok_or_else(changed)?;
        Ok((file.to_owned(), user))
    }

    /// Returns None if no kubeconfig has a context.
    pub(super) fn selection(&self) -> Result<Option<Selection>> {
        let kubeconfig = Kubeconfig::read(&self.kubeconfigs)?;
        if kubeconfig.context_names().is_empty() {
            return Ok(None);
        }
        Selection::of(&kubeconfig, self.context.as_deref()).map(Some)
    }

    pub(super) fn missing(&self) -> Error {
        let paths: Vec<String> = self
            .kubeconfigs
            .iter()
            .map(|path| path.display().to_string())
            .collect();
        let places = if paths.is_empty() {
            String::new()
        } else {
            format!(" in {}", paths.join(" or "))
        };
        Error::Kubeconfig(format!(
            "found no Kubernetes cluster{places}. {}",
            Remedy::Kubeconfig
        ))
    }
}

fn service_account() -> Result<Config> {
    Config::incluster().map_err(|error| {
        Error::Kubeconfig(format!(
            "cannot use this pod's service account: {error}. Set automountServiceAccountToken, or pass \
             --kubeconfig"
        ))
    })
}
