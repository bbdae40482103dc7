//! What kind of Kubernetes this is, and what is installed on it.

use nodeferry_sdk::provider::kubernetes::api_versions;
use nodeferry_sdk::{Error, Result};

use crate::addons::{APPWRAPPER, Addon, KUBERAY, KUEUE, OLDER_KUEUE};
use crate::target::Target;

/// The APIs that the server offers.
pub(crate) struct Platform(Vec<String>);

impl Platform {
    pub(crate) fn detect() -> Result<Self> {
        api_versions().map(Self)
    }

    pub(crate) fn serves(&self, api: &str) -> bool {
        self.0.iter().any(|served| served == api)
    }

    pub(crate) fn kueue(&self) -> Option<Addon> {
        [KUEUE, OLDER_KUEUE]
            .into_iter()
            .find(|kueue| self.serves(kueue.api))
    }

    /// Each addon, whether it is installed, and whether the config needs it.
    pub(crate) fn addons(&self, target: &Target) -> [(Addon, bool, bool); 3] {
        let needed = [
            (KUBERAY, true),
            (APPWRAPPER, target.config.is_set("appwrapper")),
            (
                self.kueue().unwrap_or(KUEUE),
                target.named_queue().is_some(),
            ),
        ];
        needed.map(|(addon, is_needed)| {
            let is_installed = self.serves(addon.api);
            (addon, is_installed, is_needed)
        })
    }

    /// Names every addon that the config needs and the cluster lacks.
    pub(crate) fn require(&self, target: &Target) -> Result<()> {
        let missing = self
            .addons(target)
            .into_iter()
            .filter(|(_, installed, needed)| *needed && !installed);
        let missing: Vec<_> = missing
            .map(|(Addon { name, api, .. }, ..)| format!("{name} is not installed (no API {api})"))
            .collect();
        if missing.is_empty() {
            return Ok(());
        }
        Err(Error::not_found(format!(
            "{}. {INSTALL}",
            missing.join("; ")
        )))
    }
}

pub(super) const INSTALL: &str =
    "Ask the cluster's administrator to install what is missing, or choose another --context";
