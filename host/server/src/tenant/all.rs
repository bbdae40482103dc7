//! The tenants that are in force, kept in line with the tenants file.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use futures::stream::{FuturesUnordered, StreamExt};
use nodeferry_base::Result;
use nodeferry_cluster::Budget;
use nodeferry_jobs::Flushed;
use nodeferry_runtime::{Denial, Runtime, TokenBucket};
use parking_lot::{Mutex, RwLock};
use schemars::JsonSchema;
use serde::Serialize;
use tokio::time::timeout;
use tokio_util::task::TaskTracker;

use super::events::Events;
use super::shelf::Shelf;
use super::turns::{StartQueue, Turns};
use super::{Generation, Home, Tenant};
use crate::audit::{Audit, Class, Entry};
use crate::quota::Quota;
use crate::store::Store;
use crate::terms::{Rights, TenantRights};

/// How long the jobs of a tenant that is removed have for their last flush.
const LAST_FLUSH: Duration = Duration::from_secs(600);
/// The same once the server is stopping, which one that is no longer a tenant must not hold off.
const LAST_FLUSH_AT_EXIT: Duration = Duration::from_secs(10);

pub(crate) struct Tenants {
    tenants: RwLock<BTreeMap<String, Arc<Tenant>>>,
    /// The names of those, and of the tenants that cannot start.
    listed: RwLock<BTreeSet<String>>,
    store: Arc<dyn Store>,
    audit: Audit,
    runtime: Runtime,
    start_queue: Arc<StartQueue>,
    reloading: tokio::sync::Mutex<()>,
    /// Those that were removed, and may be in their last flush.
    leaving: Mutex<BTreeMap<String, Weak<Tenant>>>,
    last_flushes: TaskTracker,
}

/// The tenants for whom a reload made a difference.
#[derive(Debug, Default, Serialize, JsonSchema)]
pub(crate) struct Reloaded {
    pub(crate) added: Vec<String>,
    pub(crate) changed: Vec<String>,
    pub(crate) removed: Vec<String>,
    /// Those whose terms are not in force, each with the reason. They stay as they were, or unstarted.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) refused: BTreeMap<String, String>,
}

impl Tenants {
    /// It has no tenant until it is reloaded.
    pub(crate) fn new(store: Arc<dyn Store>, audit: Audit, runtime: Runtime) -> Self {
        let (tenants, reloading, leaving, last_flushes) = Default::default();
        Self {
            tenants,
            listed: RwLock::default(),
            store,
            audit,
            runtime,
            start_queue: Arc::new(StartQueue::new()),
            reloading,
            leaving,
            last_flushes,
        }
    }

    pub(crate) fn get(&self, name: &str) -> Option<Arc<Tenant>> {
        self.tenants.read().get(name).cloned()
    }

    pub(crate) fn all(&self) -> Vec<Arc<Tenant>> {
        self.tenants.read().values().cloned().collect()
    }

    /// It waits for no plugin or node, so no tenant can hold off its own removal, and one tenant's fault
    /// holds up no other. Clusters open in the background, or at their first request.
    pub(crate) async fn reload(&self, roll: TenantRights) -> Result<Reloaded> {
        let _alone = self.reloading.lock().await;
        let known = self.store.tenants().await?;
        let mut removed = self.tenants.read().clone();
        let mut added = Vec::new();
        let mut changed = Vec::new();
        let mut reloaded = Reloaded::default();
        let mut in_force = BTreeSet::new();
        for (name, rights) in roll {
            let prepared = match (removed.remove(&name), rights) {
                (_, Err(error)) => Err(error),
                (None, Ok(rights)) => match known.check_name(&name, &rights) {
                    Ok(()) => self
                        .admit(&name, Arc::new(rights))
                        .await
                        .map(|tenant| added.push(tenant)),
                    Err(error) => Err(error),
                },
                (Some(tenant), Ok(rights)) if *tenant.rights() == rights => Ok(()),
                (Some(tenant), Ok(rights)) => self
                    .next_generation(&tenant, Arc::new(rights))
                    .await
                    .map(|generation| changed.push((generation, tenant))),
            };
            in_force
                .extend((prepared.is_ok() || !known.removed.contains(&name)).then(|| name.clone()));
            reloaded
                .refused
                .extend(prepared.err().map(|error| (name, error.to_string())));
        }
        self.store
            .set_tenants(in_force.iter().cloned().collect())
            .await?;
        for name in known.in_force.difference(&in_force) {
            self.audit_removal(name, removed.contains_key(name)).await;
        }
        *self.listed.write() = in_force;

        for (name, tenant) in removed {
            self.tenants.write().remove(&name);
            self.dismiss(tenant);
            reloaded.removed.push(name);
        }
        for (generation, tenant) in changed {
            if tenant.enter(generation).await {
                tenant.open_all(&self.start_queue);
            }
            reloaded.changed.push(tenant.name.clone());
        }
        for tenant in added {
            // Its jobs take up what a last flush has not done.
            let earlier = self.leaving.lock().remove(&tenant.name);
            if let Some(earlier) = earlier.as_ref().and_then(Weak::upgrade) {
                earlier.stop().await;
            }
            tenant.open_all(&self.start_queue);
            reloaded.added.push(tenant.name.clone());
            self.tenants.write().insert(tenant.name.clone(), tenant);
        }
        Ok(reloaded)
    }

    /// Whether the tenants file has this tenant, even if it cannot start.
    pub(crate) fn is_listed(&self, name: &str) -> bool {
        self.listed.read().contains(name)
    }

    /// Audits that a tenant was removed. If it was not running, its jobs cannot be flushed, because their
    /// grants and credentials went with its terms. The entry and the log then name those jobs.
    async fn audit_removal(&self, name: &str, was_running: bool) {
        let mut unflushed = Vec::new();
        if !was_running {
            for (cluster, record) in self.store.clusters(name).await.unwrap_or_default() {
                unflushed.extend(
                    record
                        .job_names()
                        .iter()
                        .map(|job| format!("{cluster}/{job}")),
                );
            }
        }
        let detail = (!unflushed.is_empty()).then(|| {
            format!(
                "it was removed while it was not running, so these jobs were not flushed: {}. To flush them, add \
                 it again with `resume: true`, and remove it while the server runs",
                unflushed.join(", ")
            )
        });
        if let Some(detail) = &detail {
            tracing::error!(tenant = name, "{detail}");
        }
        let entry = Entry {
            tenant: Some(name.to_owned()),
            detail,
            ..Entry::new("removeTenant", name)
        };
        self.audit.record(Class::Change, entry).await;
    }

    /// Ends its requests at once, and its jobs once they are flushed.
    fn dismiss(&self, tenant: Arc<Tenant>) {
        tenant.generation().access.cancel();
        self.leaving
            .lock()
            .insert(tenant.name.clone(), Arc::downgrade(&tenant));
        self.last_flushes.spawn(async move {
            let halt = tenant.generation().halt.clone();
            if timeout(LAST_FLUSH, halt.run_until_cancelled(tenant.finish()))
                .await
                .is_err()
            {
                tracing::error!(
                    tenant = tenant.name,
                    "not flushed: it took over {} s",
                    LAST_FLUSH.as_secs()
                );
                tenant.stop().await;
            }
            tracing::info!(tenant = tenant.name, "its jobs have stopped");
        });
    }

    /// Flushes every job, and stops.
    pub(crate) async fn finish(&self) -> Vec<Flushed> {
        let _alone = self.reloading.lock().await;
        let tenants = self.all();
        let flushes = FuturesUnordered::new();
        for tenant in &tenants {
            flushes.push(self.start_queue.join(move || tenant.finish()));
        }
        self.last_flushes.close();
        let (flushed, leaving) = tokio::join!(
            flushes.concat(),
            timeout(LAST_FLUSH_AT_EXIT, self.last_flushes.wait())
        );
        if leaving.is_err() {
            tracing::error!("a removed tenant's last flush is cut off");
        }
        flushed
    }

    async fn admit(&self, name: &str, rights: Arc<Rights>) -> Result<Arc<Tenant>> {
        let events = Events::new(Arc::clone(&rights));
        let shelf = Shelf::read(name, Arc::clone(&self.store)).await?;
        let records = self
            .store
            .clusters(name)
            .await?
            .into_iter()
            .map(|(name, record)| (name, Arc::new(record)));
        let quota = Quota::new(*rights.quotas(), disk(&rights), self.witness(name, &events));
        quota.set_stored(shelf.bytes());
        quota.set_abandoned(shelf.abandoned_nodes());
        Ok(Arc::new(Tenant {
            name: name.to_owned(),
            generation: self
                .new_generation(rights, quota.budget(), &shelf)
                .await?
                .into(),
            home: Home::Server(shelf),
            quota,
            events,
            records: RwLock::new(records.collect()),
            turns: Turns::default(),
            committing: Default::default(),
        }))
    }

    /// What runs goes on running if only quotas differ. Requests and streams do if only keys differ.
    async fn next_generation(
        &self,
        tenant: &Tenant,
        rights: Arc<Rights>,
    ) -> Result<Arc<Generation>> {
        match (tenant.generation(), &tenant.home) {
            (generation, Home::Server(shelf))
                if !generation.rights.same_but_for_quotas(&rights) =>
            {
                let keeps_access = generation.rights.same_but_for_keys(&rights);
                let mut next = self
                    .new_generation(rights, tenant.quota.budget(), shelf)
                    .await?;
                if keeps_access {
                    Arc::make_mut(&mut next).access = generation.access.clone();
                }
                Ok(next)
            }
            (generation, _) => Ok(Arc::new(Generation {
                rights,
                ..Generation::clone(&generation)
            })),
        }
    }

    async fn new_generation(
        &self,
        rights: Arc<Rights>,
        budget: Budget,
        shelf: &Arc<Shelf>,
    ) -> Result<Arc<Generation>> {
        let runtime = self.runtime.clone();
        let own = Arc::clone(&rights);
        let host = tokio::task::spawn_blocking(move || own.host(&runtime, budget)).await??;
        host.set_tenant_store(shelf.clone());
        Ok(Generation::new(rights, host))
    }

    /// Hears what a tenant's plugins are refused. They can cause thousands a second, so only some are audited.
    fn witness(
        &self,
        tenant: &str,
        events: &Arc<Events>,
    ) -> impl Fn(&Denial<'_>) + Send + Sync + use<> {
        let tenant = tenant.to_owned();
        let events = Arc::clone(events);
        let audit = self.audit.clone();
        let allowance = Mutex::new(TokenBucket::new(1.0, 20.0));
        let tasks = tokio::runtime::Handle::current();
        move |Denial {
                  source,
                  digest,
                  failure,
              }| {
            let mut allowance = allowance.lock();
            let now = Instant::now();
            let message = format!("plugin {}: {failure}", source);
            if allowance.wait_for(1.0, now).is_none() && events.denied(None, message) {
                allowance.spend(1.0, now);
                let audit = audit.clone();
                let tenant = Some(tenant.clone());
                let detail = Some(failure.to_string());
                let plugins = [((*digest).to_owned(), source.to_string())].into();
                tasks.spawn(async move {
                    audit
                        .record(
                            Class::Refusal,
                            Entry {
                                tenant,
                                detail,
                                plugins,
                                ..Entry::new("denyPlugin", "")
                            },
                        )
                        .await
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
    async fn enter(&self, next: Arc<Generation>) -> bool {
        let _committing = self.committing.lock().await;
        self.quota.set(*next.rights.quotas(), disk(&next.rights));
        self.events.set_rights(Arc::clone(&next.rights));
        let last = std::mem::replace(&mut *self.generation.write(), Arc::clone(&next));
        let is_fresh = !Arc::ptr_eq(&last.host, &next.host);
        if is_fresh {
            last.halt.cancel();
        }
        if is_fresh && !last.rights.same_but_for_keys(&next.rights) {
            last.access.cancel();
        }
        is_fresh
    }
}
