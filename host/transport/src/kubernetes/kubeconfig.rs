//! Decides which cluster is meant, and as whom.

use std::path::PathBuf;

use kube::config::{Config, KubeConfigOptions, Kubeconfig, KubeconfigError};
use nodeferry_base::Remedy;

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
    /// Whether a credential plugin may talk to the user on the terminal.
    pub interactive: bool,
    pub impersonate: Option<Impersonation>,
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
    pub(super) async fn load(&self) -> Result<(Target, Config)> {
        let (context, mut config) = match self.merged()? {
            Some(kubeconfig) => self.select(kubeconfig).await?,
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
    pub(super) async fn reload(&self, target: &Target) -> Result<Config> {
        let (now, config) = Self {
            context: target.context.clone(),
            ..self.clone()
        }
        .load()
        .await?;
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
        let changed = || Error::Kubeconfig("the kubeconfig has changed. Try again".to_owned());
        let contexts = self.merged()?.ok_or_else(changed)?.contexts;
        let context = contexts
            .into_iter()
            .find(|named| Some(&named.name) == target.context.as_ref());
        let user = context
            .and_then(|named| named.context?.user)
            .ok_or_else(changed)?;
        let has_user = |path: &&PathBuf| {
            Kubeconfig::read_from(path)
                .is_ok_and(|file| file.auth_infos.iter().any(|named| named.name == user))
        };
        let path = self.kubeconfigs.iter().find(has_user).ok_or_else(changed)?;
        Ok((path.clone(), user))
    }

    pub(super) fn merged(&self) -> Result<Option<Kubeconfig>> {
        let mut merged: Option<Kubeconfig> = None;
        for path in self.kubeconfigs.iter().filter(|path| path.exists()) {
            let unusable = |error| {
                Error::Kubeconfig(format!(
                    "cannot use the kubeconfig {}: {}",
                    path.display(),
                    describe(error)
                ))
            };
            let next = Kubeconfig::read_from(path).map_err(unusable)?;
            merged = Some(match merged {
                Some(earlier) => earlier.merge(next).map_err(unusable)?,
                None => next,
            });
        }
        Ok(merged.filter(|kubeconfig| !kubeconfig.contexts.is_empty()))
    }

    pub(super) fn context_in(&self, kubeconfig: &Kubeconfig) -> Result<String> {
        let names: Vec<&str> = kubeconfig
            .contexts
            .iter()
            .map(|context| context.name.as_str())
            .collect();
        let wanted = self
            .context
            .clone()
            .or_else(|| kubeconfig.current_context.clone())
            .unwrap_or_default();
        if !names.contains(&wanted.as_str()) {
            let missing = if wanted.is_empty() {
                "current context".into()
            } else {
                format!("context {wanted}")
            };
            return Err(Error::Kubeconfig(format!(
                "the kubeconfig has no {missing}. Pass --context with one of: {}",
                names.join(", ")
            )));
        }
        Ok(wanted)
    }

    async fn select(&self, kubeconfig: Kubeconfig) -> Result<(Option<String>, Config)> {
        let wanted = self.context_in(&kubeconfig)?;
        let options = KubeConfigOptions {
            context: Some(wanted.clone()),
            ..KubeConfigOptions::default()
        };
        let config = Config::from_custom_kubeconfig(kubeconfig, &options)
            .await
            .map_err(|error| {
                Error::Kubeconfig(format!(
                    "cannot use the kubeconfig's context {wanted}: {}",
                    describe(error)
                ))
            })?;
        Ok((Some(wanted), config))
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

/// The parser's own message quotes nearby lines, which may hold a token.
fn describe(error: KubeconfigError) -> String {
    match error {
        KubeconfigError::Parse(error) => match error.location() {
            Some(location) => format!("it is malformed at line {}", location.line()),
            None => "it is malformed".into(),
        },
        other => other.to_string(),
    }
}
