//! The operators that a RayCluster may need, and their kinds of object.

use nodeferry_sdk::Value;
use nodeferry_sdk::provider::kubernetes::Collection;

pub(crate) const QUEUE_LABEL: &str = "kueue.x-k8s.io/queue-name";

pub(crate) const KUBERAY: Addon = Addon {
    name: "KubeRay",
    api: "ray.io/v1",
    plural: "rayclusters",
};

pub(crate) const APPWRAPPER: Addon = Addon {
    name: "AppWrapper",
    api: "workload.codeflare.dev/v1beta2",
    plural: "appwrappers",
};

pub(crate) const KUEUE: Addon = Addon {
    name: "Kueue",
    api: "kueue.x-k8s.io/v1beta2",
    plural: "localqueues",
};

pub(super) const OLDER_KUEUE: Addon = Addon {
    api: "kueue.x-k8s.io/v1beta1",
    ..KUEUE
};

pub(crate) struct Addon {
    pub(crate) name: &'static str,
    pub(crate) api: &'static str,
    plural: &'static str,
}

impl Addon {
    pub(crate) fn collection(&self, namespace: &str) -> Collection {
        Collection::new(self.api, self.plural, namespace)
    }
}

pub(crate) fn collection(object: &Value) -> Collection {
    let text = |pointer| {
        object
            .pointer(pointer)
            .and_then(Value::as_str)
            .unwrap_or_default()
    };
    let kind = text("/kind").to_ascii_lowercase();
    let plural = match kind.strip_suffix('y') {
        Some(stem) if !stem.ends_with(['a', 'e']) => format!("{stem}ies"),
        _ if kind.ends_with("ss") => format!("{kind}es"),
        _ if kind.ends_with('s') => kind,
        _ => format!("{kind}s"),
    };
    Collection::new(text("/apiVersion"), &plural, text("/metadata/namespace"))
}
