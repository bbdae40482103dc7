//! The tenants that are in force, kept in line with the tenants file.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use futures::stream::{FuturesUnordered, StreamExt};
use nodeferry_engine::job::Flushed;
use nodeferry_engine::{Budget, Result};
use nodeferry_runtime::{Failure, Plugin, Runtime, TokenBucket};
use parking_lot::{Mutex, RwLock};
use schemars::JsonSchema;
use serde::Serialize;

use super::events::Events;
use super::shelf::Shelf;
use super::turns::{Procession, Turns};
use super::{Home, Tenant, Tenure};
use crate::audit::{Audit, Entry};
use crate::quota::Quota;
use crate::store::Store;
use crate::terms::Rights;

pub(crate) struct Tenants {
    tenants: RwLock<BTreeMap<String, Arc<Tenant>>>,
    store: Arc<dyn Store>,
    audit: Audit,
    runtime: Runtime,
    procession: Arc<Procession>,
    reloading: tokio::sync::Mutex<()>,
}

/// The tenants for whom a reload made a difference.
#[derive(Debug, Default, Serialize, JsonSchema)]
pub(crate) struct Reloaded {
    pub(crate) added: Vec<String>,
    pub(crate) changed: Vec<String>,
    pub(crate) removed: Vec<String>,
}

impl Tenants {
    /// Returns once all records are read. Clusters open in the background, or at their first request.
    pub(crate) async fn start(
        terms: BTreeMap<String, Rights>,
        store: Arc<dyn Store>,
        audit: Audit,
        runtime: Runtime,
    ) -> Result<Self> {
        let (tenants, reloading) = Default::default();
        let this =
            Self { tenants, store, audit, runtime, procession: Arc::new(Procession::new()), reloading };
        this.reload(terms).await?;
        Ok(this)
    }

    pub(crate) fn get(&self, name: &str) -> Option<Arc<Tenant>> {
        self.tenants.read().get(name).cloned()
    }

    pub(crate) fn all(&self) -> Vec<Arc<Tenant>> {
        self.tenants.read().values().cloned().collect()
    }

    /// All or nothing. It waits for no plugin or node, so no tenant can hold off its own removal.
    pub(crate) async fn reload(&self, terms: BTreeMap<String, Rights>) -> Result<Reloaded> {
        let _alone = self.reloading.lock().await;
        let mut removed = self.tenants.read().clone();
        let (mut added, mut changed) = (Vec::new(), Vec::new());
        for (name, rights) in terms {
            let of_tenant = |error: nodeferry_engine::Error| error.context(format_args!("tenant {name}"));
            match removed.remove(&name) {
                None => added.push(self.admit(&name, Arc::new(rights)).await.map_err(of_tenant)?),
                Some(tenant) if *tenant.rights() == rights => {}
                Some(tenant) => {
                    changed.push((
                        self.next_tenure(&tenant, Arc::new(rights)).await.map_err(of_tenant)?,
                        tenant,
                    ));
                }
            }
        }

        let mut reloaded = Reloaded::default();
        for (name, tenant) in removed {
            self.tenants.write().remove(&name);
            tenant.stop().await;
            reloaded.removed.push(name);
        }
        for (tenure, tenant) in changed {
            if tenant.enter(tenure).await {
                tenant.open_all(&self.procession);
            }
            reloaded.changed.push(tenant.name.clone());
        }
        for tenant in added {
            tenant.open_all(&self.procession);
            reloaded.added.push(tenant.name.clone());
            self.tenants.write().insert(tenant.name.clone(), tenant);
        }
        Ok(reloaded)
    }

    /// Flushes every job, and stops.
    pub(crate) async fn finish(&self) -> Vec<Flushed> {
        let _alone = self.reloading.lock().await;
        let (tenants, flushes) = (self.all(), FuturesUnordered::new());
        for tenant in &tenants {
            flushes.push(self.procession.join(move || tenant.finish()));
        }
        flushes.concat().await
    }

    async fn admit(&self, name: &str, rights: Arc<Rights>) -> Result<Arc<Tenant>> {
        let (events, shelf) =
            (Events::new(Arc::clone(&rights)), Shelf::read(name, Arc::clone(&self.store)).await?);
        let records =
            self.store.clusters(name).await?.into_iter().map(|(name, record)| (name, Arc::new(record)));
        let quota = Quota::new(*rights.quotas(), disk(&rights), self.witness(name, &events));
        quota.set_stored(shelf.bytes());
        Ok(Arc::new(Tenant {
            name: name.to_owned(),
            tenure: self.new_tenure(rights, quota.budget(), &shelf).await?.into(),
            home: Home::Server(shelf),
            quota,
            events,
            records: RwLock::new(records.collect()),
            turns: Turns::default(),
            committing: Default::default(),
        }))
    }

    /// What runs goes on running if only quotas differ.
    async fn next_tenure(&self, tenant: &Tenant, rights: Arc<Rights>) -> Result<Arc<Tenure>> {
        match (tenant.tenure(), &tenant.home) {
            (tenure, Home::Server(shelf)) if !tenure.rights.same_but_for_quotas(&rights) => {
                self.new_tenure(rights, tenant.quota.budget(), shelf).await
            }
            (tenure, _) => Ok(Arc::new(Tenure { rights, ..Tenure::clone(&tenure) })),
        }
    }

    async fn new_tenure(
        &self,
        rights: Arc<Rights>,
        budget: Budget,
        shelf: &Arc<Shelf>,
    ) -> Result<Arc<Tenure>> {
        let (runtime, own) = (self.runtime.clone(), Arc::clone(&rights));
        let host = tokio::task::spawn_blocking(move || own.host(&runtime, budget)).await??;
        host.set_depot(shelf.clone());
        Ok(Tenure::new(rights, host))
    }

    /// Hears what a tenant's plugins are refused. They can cause thousands a second, so only some are audited.
    fn witness(
        &self,
        tenant: &str,
        events: &Arc<Events>,
    ) -> impl Fn(&Plugin, &Failure) + Send + Sync + use<> {
        let (tenant, events, audit) = (tenant.to_owned(), Arc::clone(events), self.audit.clone());
        let (allowance, tasks) = (Mutex::new(TokenBucket::new(1.0, 20.0)), tokio::runtime::Handle::current());
        move |plugin, failure| {
            let (mut allowance, now) = (allowance.lock(), Instant::now());
            let message = format!("plugin {}: {failure}", plugin.source());
            if allowance.wait_for(1.0, now).is_none() && events.denied(None, message) {
                allowance.spend(1.0, now);
                let (audit, tenant, detail) =
                    (audit.clone(), Some(tenant.clone()), Some(failure.to_string()));
                let plugins = [(plugin.digest().to_owned(), plugin.source().to_string())].into();
                tasks.spawn(async move {
                    audit.record(Entry { tenant, detail, plugins, ..Entry::new("denyPlugin", "") }).await
                });
            }
        }
    }
}

/// What counts against the quota `disk`.
fn disk(rights: &Rights) -> Vec<PathBuf> {
    vec![rights.folder().to_owned(), rights.state_folder().to_owned()]
}

impl Tenant {
    /// Returns whether its clusters must be opened afresh.
    async fn enter(&self, next: Arc<Tenure>) -> bool {
        let _committing = self.committing.lock().await;
        self.quota.set(*next.rights.quotas(), disk(&next.rights));
        self.events.set_rights(Arc::clone(&next.rights));
        let last = std::mem::replace(&mut *self.tenure.write(), Arc::clone(&next));
        let is_fresh = !Arc::ptr_eq(&last.host, &next.host);
        if is_fresh {
            last.halt.cancel();
        }
        is_fresh
    }
}
