//! The `kubernetes` import.

mod implied;
mod objects;
mod patch;
mod request;
mod trim;

use serde::Deserialize;

use self::implied::implied_pods;
use self::objects::Objects;
use self::patch::Patch;
use self::request::{get, parse};
use super::Call;
use crate::bindings::wit::kubernetes::{Change, Collection, DeleteOptions, Error, Host, Query};
use crate::error::ErrorKind;
use crate::grants::Verb;
use crate::text::quoted;

#[derive(Deserialize)]
struct Groups {
    groups: Vec<Group>,
}

#[derive(Deserialize)]
struct Group {
    versions: Vec<Version>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Version {
    group_version: String,
}

impl Host for Call {
    async fn current_namespace(&mut self) -> Result<String, Error> {
        Ok(self
            .access()?
            .backends
            .kubernetes
            .current_namespace()
            .await?)
    }

    async fn api_versions(&mut self) -> Result<Vec<String>, Error> {
        let access = self.access()?;
        if access.grants.kubernetes.is_empty() {
            let message = "has no grant to ask Kubernetes anything. Any `kubernetes` grant lets it list the APIs";
            return Err(ErrorKind::Denied.because(message).into());
        }
        let Groups { groups } = parse(&get(&*access.backends.kubernetes, "/apis").await?)?;
        let versions = groups
            .into_iter()
            .flat_map(|group| group.versions)
            .map(|version| version.group_version);
        Ok(["v1".to_owned()].into_iter().chain(versions).collect())
    }

    async fn list_objects(
        &mut self,
        collection: Collection,
        query: Query,
    ) -> Result<Vec<String>, Error> {
        let access = self.access()?;
        let objects = Objects::granted(&access, collection, Verb::List).await?;
        Ok(objects
            .list(
                query.label_selector.as_deref(),
                query.field_selector.as_deref(),
                &query.keep,
            )
            .await?)
    }

    async fn get(&mut self, collection: Collection, name: String) -> Result<String, Error> {
        let access = self.access()?;
        Ok(Objects::granted(&access, collection, Verb::Get)
            .await?
            .get(&name)
            .await?)
    }

    async fn create(&mut self, collection: Collection, object: String) -> Result<String, Error> {
        let access = self.access()?;
        let objects = Objects::granted(&access, collection, Verb::Create).await?;
        if access.max_nodes.is_some() && objects.are_pods() {
            let present = match self.pods {
                Some(counted) => counted,
                None => objects.count_living_pods().await?,
            };
            access.check_room(present, 1)?;
            // Counted even if the request fails, since it may have succeeded.
            self.pods = Some(present + 1);
        } else if access.max_nodes.is_some() {
            let present = self.implied_pods;
            let more = implied_pods(&request::from_guest(&object)?);
            if more > 0 {
                let more = u32::try_from(more).unwrap_or(u32::MAX);
                access.check_room(present, more)?;
                self.implied_pods = present + more as usize;
            }
        }
        Ok(objects.create(&object).await?)
    }

    async fn patch(
        &mut self,
        collection: Collection,
        name: String,
        change: Change,
    ) -> Result<String, Error> {
        let access = self.access()?;
        let objects = Objects::granted(&access, collection, Verb::Patch).await?;
        let patch = match change {
            Change::MergePatch(json) => Patch::Merge(request::from_guest(&json)?),
            Change::JsonPatch(json) => Patch::Operations(request::from_guest(&json)?),
            Change::Other(other) => {
                let message = format!(
                    "this nodeferry has no patch of the kind {}",
                    quoted(&other.name)
                );
                return Err(ErrorKind::Other.because(message).into());
            }
        };
        Ok(objects.patch(&name, &patch).await?)
    }

    async fn delete(
        &mut self,
        collection: Collection,
        name: String,
        options: DeleteOptions,
    ) -> Result<(), Error> {
        let access = self.access()?;
        let objects = Objects::granted(&access, collection, Verb::Delete).await?;
        Ok(objects
            .delete(&name, options.uid.as_deref(), options.grace_seconds)
            .await?)
    }
}
