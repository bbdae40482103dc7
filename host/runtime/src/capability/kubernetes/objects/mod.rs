//! The objects that one grant puts in a plugin's reach.
//!
//! The server scopes only lists. For a change, the host reads the object, checks its labels, and
//! makes the change conditional on the version that it read: so an object that is relabelled or
//! replaced in between is not touched.

mod list;

use bytes::Bytes;
use http::Method;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::patch::Patch;
use super::request::{self, JSON, for_guest, from_guest, parse};
use crate::backend::KubernetesApi;
use crate::bindings::wit::kubernetes::Collection;
use crate::capability::Access;
use crate::error::{ErrorKind, Failure};
use crate::grants::{CLUSTER_LABEL, KubernetesGrant, Labels, Selector, Verb};
use crate::node::is_plain_name;
use crate::text::quoted;

/// How often to begin again when a list expires, or an object changes under a change.
const MOST_ATTEMPTS: u32 = 10;

#[derive(Deserialize)]
struct Object {
    metadata: Metadata,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    uid: Option<String>,
    resource_version: Option<String>,
    labels: Option<Labels>,
    deletion_grace_period_seconds: Option<i64>,
}

/// An object in scope, as it was a moment ago.
struct Seen {
    body: Bytes,
    uid: String,
    version: String,
    labels: Labels,
}

#[derive(Clone)]
pub(in crate::capability) struct Objects<'a> {
    access: &'a Access,
    grant: &'a KubernetesGrant,
    verb: Verb,
    /// The path up to the namespace.
    api: String,
    namespace: String,
    plural: String,
}

impl<'a> Objects<'a> {
    pub(super) async fn granted(
        access: &'a Access,
        collection: Collection,
        verb: Verb,
    ) -> Result<Self, Failure> {
        let Collection {
            group,
            version,
            plural,
            namespace,
            ..
        } = collection;
        let namespace = match namespace {
            Some(namespace) => namespace,
            None => access.backends.kubernetes.current_namespace().await?,
        };
        for (what, part, may_be_empty) in [
            ("group", &group, true),
            ("version", &version, false),
            ("resource", &plural, false),
            ("namespace", &namespace, true),
        ] {
            if !(is_plain_name(part) || may_be_empty && part.is_empty()) {
                return Err(ErrorKind::InvalidConfig
                    .because(format!("{} is not a Kubernetes {what}", quoted(part))));
            }
        }
        let grant = access
            .grants
            .for_kubernetes(verb, &group, &plural, &namespace)?;
        let api = if group.is_empty() {
            format!("/api/{version}")
        } else {
            format!("/apis/{group}/{version}")
        };
        Ok(Self {
            access,
            grant,
            verb,
            api,
            namespace,
            plural,
        })
    }

    fn server(&self) -> &dyn KubernetesApi {
        &*self.access.backends.kubernetes
    }

    fn scope(&self) -> &Selector {
        self.grant.selector.as_ref().unwrap_or(&self.access.own)
    }

    fn path(&self) -> String {
        let Self {
            api,
            namespace,
            plural,
            ..
        } = self;
        if namespace.is_empty() {
            format!("{api}/{plural}")
        } else {
            format!("{api}/namespaces/{namespace}/{plural}")
        }
    }

    /// A name cannot reach a subresource or add a query. The names of roles hold `:`.
    fn path_of(&self, name: &str) -> Result<String, Failure> {
        if !is_plain_name(&name.replace(':', "-")) {
            return Err(ErrorKind::InvalidConfig
                .because(format!("{} is not a Kubernetes name", quoted(name))));
        }
        Ok(format!("{}/{name}", self.path()))
    }

    async fn see(&self, name: &str) -> Result<Seen, Failure> {
        let body = request::get(self.server(), &self.path_of(name)?).await?;
        let Object {
            metadata:
                Metadata {
                    uid,
                    resource_version,
                    labels,
                    ..
                },
        } = parse(&body)?;
        let labels = labels.unwrap_or_default();
        if !self.scope().matches(&labels) {
            let kind = if self.verb == Verb::Get {
                ErrorKind::NotFound
            } else {
                ErrorKind::Denied
            };
            return Err(kind.because(format!(
                "may not {} {}/{name}, which is not in cluster {}: its labels do not match `{}`. \
                 Only a `selector` in the `kubernetes` grant reaches other objects",
                self.verb,
                self.plural,
                self.access.cluster,
                self.scope()
            )));
        }
        Ok(Seen {
            body,
            uid: uid.unwrap_or_default(),
            version: resource_version.unwrap_or_default(),
            labels,
        })
    }

    pub(super) async fn get(&self, name: &str) -> Result<String, Failure> {
        for_guest(self.see(name).await?.body)
    }

    /// Refuses labels that would put an object out of scope, or into another cluster.
    fn check_labels(&self, labels: &Labels, cluster: Option<&String>) -> Result<(), Failure> {
        let fault = if labels.get(CLUSTER_LABEL) != cluster {
            format!("only the host sets the label {CLUSTER_LABEL}")
        } else if !self.scope().matches(labels) {
            format!("its labels would not match `{}`", self.scope())
        } else {
            return Ok(());
        };
        let message = format!(
            "may not move an object out of cluster {}: {fault}",
            self.access.cluster
        );
        Err(ErrorKind::Denied.because(message))
    }

    pub(super) async fn create(&self, object: &str) -> Result<String, Failure> {
        #[derive(Deserialize)]
        struct Manifest {
            #[serde(default)]
            metadata: Map<String, Value>,
            #[serde(flatten)]
            rest: Map<String, Value>,
        }
        let Manifest {
            mut metadata,
            rest: mut object,
        } = from_guest(object)?;
        let labels: Option<Labels> =
            from_guest(&metadata.get("labels").unwrap_or(&Value::Null).to_string())?;
        let mut labels = labels.unwrap_or_default();
        labels
            .entry(CLUSTER_LABEL.to_owned())
            .or_insert_with(|| self.access.cluster.clone());
        self.check_labels(&labels, Some(&self.access.cluster))?;
        metadata.insert("labels".to_owned(), json!(labels));
        object.insert("metadata".to_owned(), metadata.into());
        // The server refuses a `metadata.namespace` that differs from the path's.
        let path = format!(
            "{}?fieldManager=nodeferry&fieldValidation=Strict",
            self.path()
        );
        for_guest(
            request::send(
                self.server(),
                Method::POST,
                &path,
                JSON,
                Value::from(object).to_string(),
            )
            .await?,
        )
    }

    pub(super) async fn patch(&self, name: &str, patch: &Patch) -> Result<String, Failure> {
        let path = format!(
            "{}?fieldManager=nodeferry&fieldValidation=Strict",
            self.path_of(name)?
        );
        let body = |seen: &Seen| {
            self.check_labels(
                &patch.labels_after(seen.labels.clone())?,
                seen.labels.get(CLUSTER_LABEL),
            )?;
            patch.only_at(&seen.version)
        };
        for_guest(
            self.change(name, Method::PATCH, &path, patch.content_type(), body)
                .await?,
        )
    }

    pub(super) async fn delete(
        &self,
        name: &str,
        uid: Option<&str>,
        grace: Option<u32>,
    ) -> Result<(), Failure> {
        let body = |seen: &Seen| {
            if uid.is_some_and(|uid| uid != seen.uid) {
                return Err(ErrorKind::Conflict
                    .because(format!("{}/{name} has been replaced", self.plural)));
            }
            let preconditions = json!({"uid": seen.uid, "resourceVersion": seen.version});
            Ok(
                json!({"preconditions": preconditions, "gracePeriodSeconds": grace, "propagationPolicy": "Background"}),
            )
        };
        self.change(name, Method::DELETE, &self.path_of(name)?, JSON, body)
            .await
            .map(drop)
    }

    /// `body` must make the request conditional on the version seen.
    async fn change(
        &self,
        name: &str,
        method: Method,
        path: &str,
        content_type: &str,
        body: impl Fn(&Seen) -> Result<Value, Failure>,
    ) -> Result<Bytes, Failure> {
        let mut attempts = 1;
        loop {
            let body = body(&self.see(name).await?)?.to_string();
            match request::send(self.server(), method.clone(), path, content_type, body).await {
                Err(changed) if changed.kind == ErrorKind::Conflict && attempts < MOST_ATTEMPTS => {
                    attempts += 1
                }
                outcome => return outcome,
            }
        }
    }
}
