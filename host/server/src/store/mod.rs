//! All that the server keeps, behind one trait.
//!
//! A write is durable when it returns. Nothing above this module knows of SQL or of the state
//! folder's layout, so that a shared database can take SQLite's place.

mod fault;
mod folder;
pub(crate) mod record;
mod rows;
mod schema;
mod sqlite;

use std::collections::BTreeSet;

use async_trait::async_trait;
use nodeferry_base::{Error, Result};
use nodeferry_runtime::Snapshot;

pub(crate) use self::fault::Fault;
pub use self::folder::back_up;
pub(crate) use self::folder::inspect;
pub(crate) use self::sqlite::Sqlite;
use crate::audit::entry::{Class, Entry, Numbered, Query};
use crate::store::record::{Abandoned, ClusterRecord, PluginRecord};
use crate::terms::Rights;
use crate::token::{Hash, Token};

/// Names what one provider remembers about one cluster.
pub(crate) struct StateKey {
    pub(crate) tenant: String,
    pub(crate) cluster: String,
    pub(crate) plugin: String,
}

#[derive(Default)]
pub(crate) struct KnownTenants {
    pub(crate) in_force: BTreeSet<String>,
    pub(crate) removed: BTreeSet<String>,
}

impl KnownTenants {
    /// Refuses the name of a tenant that was removed, unless its terms say that it is the same one.
    pub(crate) fn check_name(&self, name: &str, rights: &Rights) -> Result<()> {
        if self.removed.contains(name) && !rights.resumes() {
            return Err(Error::usage(
                "a tenant of this name was removed, and its data and tokens are still here. If this is the same \
                 one, give it `resume: true`. Otherwise choose another name",
            ));
        }
        Ok(())
    }
}

#[async_trait]
pub(crate) trait Store: Send + Sync {
    /// The names of all tenants that were ever in force.
    async fn tenants(&self) -> Result<KnownTenants>;
    /// Notes that these are in force, and that every other is removed.
    async fn set_tenants(&self, names: Vec<String>) -> Result<()>;

    /// Each with its name.
    async fn clusters(&self, tenant: &str) -> Result<Vec<(String, ClusterRecord)>>;
    /// None deletes the cluster, with its providers' state unless it has abandoned nodes.
    async fn set_cluster(
        &self,
        tenant: &str,
        name: &str,
        record: Option<&ClusterRecord>,
    ) -> Result<()>;

    async fn abandoned(&self, tenant: &str) -> Result<Vec<Abandoned>>;
    async fn set_abandoned(&self, tenant: &str, all: Vec<Abandoned>) -> Result<()>;

    /// The default until the first swap.
    async fn state(&self, key: StateKey) -> Result<Snapshot>;
    /// Stores `value` if the cluster exists and the state is still at `revision`.
    async fn swap_state(&self, key: StateKey, revision: u64, value: Vec<u8>) -> Result<bool>;

    async fn plugins(&self, tenant: &str) -> Result<Vec<PluginRecord>>;
    /// Stores the record together with `component`, that of its newest version, and deletes those
    /// that it no longer names. A record with no version deletes the plugin.
    async fn set_plugin(
        &self,
        tenant: &str,
        record: &PluginRecord,
        component: Option<Vec<u8>>,
    ) -> Result<()>;
    async fn component(&self, tenant: &str, name: &str, digest: &str) -> Result<Vec<u8>>;

    /// Oldest first.
    async fn tokens(&self) -> Result<Vec<(Hash, Token)>>;
    async fn token(&self, hash: Hash) -> Result<Option<Token>>;
    async fn add_token(&self, hash: Hash, token: &Token) -> Result<()>;
    /// Returns the token, if there was one.
    async fn remove_token(&self, id: &str) -> Result<Option<Token>>;
    /// Does nothing to one that has been removed.
    async fn update_token(&self, token: &Token) -> Result<()>;
    /// Differs once any process has added, changed or removed a token.
    async fn token_revision(&self) -> Result<i64>;

    /// Keeps the last `most` entries of each tenant and class, and all that are within the class's life.
    async fn add_audit(&self, entries: Vec<(Class, Entry)>, most: u32) -> Result<()>;
    async fn audit(&self, query: Query) -> Result<Vec<Numbered>>;
}
