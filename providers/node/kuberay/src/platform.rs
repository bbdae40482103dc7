//! What kind of Kubernetes this is, and what is installed on it.

use nodeferry_sdk::provider::Finding;
use nodeferry_sdk::provider::kubernetes::{Collection, Query, api_versions};
use nodeferry_sdk::{Error, ErrorKind, Result, Value};

use crate::queue;
use crate::target::Target;

pub(crate) const KUBERAY: Addon = Addon { name: "KubeRay", api: "ray.io/v1", plural: "rayclusters" };
pub(crate) const APPWRAPPER: Addon =
    Addon { name: "AppWrapper", api: "workload.codeflare.dev/v1beta2", plural: "appwrappers" };
pub(crate) const KUEUE: Addon = Addon { name: "Kueue", api: "kueue.x-k8s.io/v1beta2", plural: "localqueues" };
const OLDER_KUEUE: Addon = Addon { api: "kueue.x-k8s.io/v1beta1", ..KUEUE };
const OPENSHIFT_ROUTES: &str = "route.openshift.io/v1";

pub(crate) struct Addon {
    name: &'static str,
    pub(crate) api: &'static str,
    plural: &'static str,
}

impl Addon {
    pub(crate) fn collection(&self, namespace: &str) -> Collection {
        Collection::new(self.api, self.plural, namespace)
    }
}

/// The APIs that the server offers.
pub(crate) struct Platform(Vec<String>);

impl Platform {
    pub(crate) fn detect() -> Result<Self> {
        api_versions().map(Self)
    }

    fn serves(&self, api: &str) -> bool {
        self.0.iter().any(|served| served == api)
    }

    pub(crate) fn kueue(&self) -> Option<Addon> {
        [KUEUE, OLDER_KUEUE].into_iter().find(|kueue| self.serves(kueue.api))
    }

    /// Each addon, whether it is installed, and whether the config needs it.
    fn addons(&self, target: &Target) -> [(Addon, bool, bool); 3] {
        let needed = [
            (KUBERAY, true),
            (APPWRAPPER, target.config.is_set("appwrapper")),
            (self.kueue().unwrap_or(KUEUE), queue::named(target).is_some()),
        ];
        needed.map(|(addon, is_needed)| {
            let is_installed = self.serves(addon.api);
            (addon, is_installed, is_needed)
        })
    }

    /// Names every addon that the config needs and the cluster lacks.
    pub(crate) fn require(&self, target: &Target) -> Result<()> {
        let missing = self.addons(target).into_iter().filter(|(_, installed, needed)| *needed && !installed);
        let missing: Vec<_> = missing
            .map(|(Addon { name, api, .. }, ..)| format!("{name} is not installed (no API {api})"))
            .collect();
        if missing.is_empty() {
            return Ok(());
        }
        Err(Error::not_found(format!("{}. {INSTALL}", missing.join("; "))))
    }
}

const INSTALL: &str =
    "Ask the cluster's administrator to install what is missing, or choose another --context";

fn finding(subject: &str, detail: impl Into<String>, remedy: Option<&str>) -> Finding {
    let (subject, remedy) = (subject.to_owned(), remedy.map(str::to_owned));
    Finding { subject, passed: remedy.is_none(), detail: detail.into(), remedy, extra: Vec::new() }
}

pub(crate) fn findings(target: &Target) -> Result<Vec<Finding>> {
    let platform = Platform::detect()?;
    let openshift = match platform.serves(OPENSHIFT_ROUTES) {
        true => format!("detected ({OPENSHIFT_ROUTES})"),
        false => "not detected".to_owned(),
    };
    let mut findings = vec![finding("OpenShift", openshift, None), finding("kind", kind()?, None)];
    findings.extend(platform.addons(target).map(
        |(Addon { name, api, .. }, installed, needed)| match installed {
            true => finding(name, format!("installed ({api})"), None),
            false if needed => finding(name, format!("not installed (no API {api})"), Some(INSTALL)),
            false => finding(name, "not installed, and this config does not need it", None),
        },
    ));
    if platform.kueue().is_some() && !target.config.is_adopted() {
        findings.push(match queue::choose(target, &platform) {
            Ok(queue) => finding("LocalQueue", queue.unwrap_or_else(|| "none is chosen".to_owned()), None),
            Err(error) if error.kind == ErrorKind::NotFound => {
                finding("LocalQueue", error.message, Some("`kubectl get localqueues` lists them"))
            }
            Err(error) => return Err(error),
        });
    }
    Ok(findings)
}

fn kind() -> Result<String> {
    let query = Query::keeping(["metadata.name", "spec.providerID"]);
    let machines: Vec<Value> = match Collection::core("nodes", "").list(&query) {
        Err(error) if error.kind == ErrorKind::Denied => {
            return Ok("unknown: nodes may not be listed".to_owned());
        }
        machines => machines?,
    };
    // A cluster with a name of its own has NAME-control-plane.
    let control_plane = machines.iter().find_map(|machine| {
        let name = machine["metadata"]["name"].as_str()?;
        let is_kinds = machine["spec"]["providerID"].as_str().is_some_and(|id| id.starts_with("kind://"));
        (name == "kind-control-plane" || is_kinds && name.ends_with("-control-plane")).then_some(name)
    });
    Ok(control_plane.map_or_else(|| "not detected".to_owned(), |name| format!("detected (node {name})")))
}
