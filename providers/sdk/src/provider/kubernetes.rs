//! The Kubernetes API, as far as the `kubernetes` grant allows, and only within the cluster's scope.

use serde::de::DeserializeOwned;

pub use self::host::{Collection, Query, api_versions, current_namespace};
use crate::bindings::provider::nodeferry::plugin::kubernetes as host;
use crate::{ErrorKind, Result, Value};

/// The host stamps this on what it creates. Its value is the cluster's name.
pub const CLUSTER_LABEL: &str = "nodeferry.dev/cluster";

impl Query {
    /// Every object in scope, trimmed to these dotted paths.
    pub fn keeping(paths: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let keep = paths.into_iter().map(Into::into).collect();
        Self {
            label_selector: None,
            field_selector: None,
            keep,
            extra: Vec::new(),
        }
    }

    pub fn labels(self, selector: impl Into<String>) -> Self {
        Self {
            label_selector: Some(selector.into()),
            ..self
        }
    }

    pub fn fields(self, selector: impl Into<String>) -> Self {
        Self {
            field_selector: Some(selector.into()),
            ..self
        }
    }
}

fn parse<Object: DeserializeOwned>(json: &str) -> Result<Object> {
    Ok(serde_json::from_str(json)?)
}

impl Collection {
    /// `api_version` is as in a manifest: `ray.io/v1`. `namespace` is empty for a kind that has none.
    pub fn new(api_version: &str, plural: &str, namespace: &str) -> Self {
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        Self {
            group: group.to_owned(),
            version: version.to_owned(),
            plural: plural.to_owned(),
            namespace: Some(namespace.to_owned()),
            extra: Vec::new(),
        }
    }

    /// A kind of the core group, such as `pods`.
    pub fn core(plural: &str, namespace: &str) -> Self {
        Self::new("v1", plural, namespace)
    }

    pub fn list<Object: DeserializeOwned>(&self, query: &Query) -> Result<Vec<Object>> {
        host::list_objects(self, query)?
            .into_iter()
            .map(|json| parse(&json))
            .collect()
    }

    /// None if there is no such object in scope.
    pub fn get<Object: DeserializeOwned>(&self, name: &str) -> Result<Option<Object>> {
        match host::get(self, name) {
            Err(error) if error.kind == ErrorKind::NotFound => Ok(None),
            found => parse(&found?).map(Some),
        }
    }

    /// Fails with `Conflict` if the name is taken.
    pub fn create<Object: DeserializeOwned>(&self, object: &Value) -> Result<Object> {
        parse(&host::create(self, &object.to_string())?)
    }

    pub fn merge_patch<Object: DeserializeOwned>(
        &self,
        name: &str,
        patch: &Value,
    ) -> Result<Object> {
        parse(&host::patch(
            self,
            name,
            &host::Change::MergePatch(patch.to_string()),
        )?)
    }

    pub fn json_patch<Object: DeserializeOwned>(
        &self,
        name: &str,
        operations: &Value,
    ) -> Result<Object> {
        parse(&host::patch(
            self,
            name,
            &host::Change::JsonPatch(operations.to_string()),
        )?)
    }

    /// An object that is already gone is no error.
    pub fn delete(&self, name: &str) -> Result<()> {
        self.delete_with(name, None, None)
    }

    /// Deletes an object only if it still has `uid`, or with a grace period other than its own.
    pub fn delete_with(
        &self,
        name: &str,
        uid: Option<&str>,
        grace_seconds: Option<u32>,
    ) -> Result<()> {
        let options = host::DeleteOptions {
            uid: uid.map(str::to_owned),
            grace_seconds,
            extra: Vec::new(),
        };
        match host::delete(self, name, &options) {
            Err(error) if error.kind == ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        }
    }
}
