//! A provider plugin with its config, grants and backends.

mod discreet;
mod optional;
mod records;
mod retry;
mod ssh;

use std::collections::BTreeSet;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::Mutex;
use wasmtime::Store;
use wasmtime::component::Instance;

use self::discreet::Discreet;
pub use self::optional::{Finding, NodeType};
use crate::backend::{Backends, HttpClient, KubernetesApi, StateStore};
use crate::bindings::wit::{provider_types as wit, types};
use crate::capability::{Access, Call, Launches, random};
use crate::credentials::Credentials;
use crate::error::{Error, ErrorKind, Failure};
use crate::grants::{CLUSTER_LABEL, Grants};
use crate::limits::Limits;
use crate::node::{
    Connection, Filter, Launch, Node, NodeId, SshConnection, Tags, Termination, is_plain_name,
};
use crate::plugin::{Exports, Plugin, ProviderExports};
use crate::sandbox::Allowance;
use crate::source::PluginSource;
use crate::text::{quoted, sentence};

pub struct ProviderSetup {
    pub cluster: String,
    pub config: Value,
    /// If none, a built-in gets what it asks for under this config, and any other plugin nothing.
    /// Pass none only on behalf of the user whose credentials the backends hold.
    pub grants: Option<Grants>,
    /// Where a built-in gets the grants that it asks for, it also gets the credentials that these lack.
    pub credentials: Credentials,
    pub limits: Limits,
    pub backends: Backends,
}

/// Cheap to clone. Calls run side by side, and each is safe to drop.
#[derive(Clone)]
pub struct Provider {
    plugin: Plugin,
    exports: Arc<ProviderExports>,
    cluster: Arc<wit::Cluster>,
    access: Arc<Access>,
    kubernetes: Arc<Discreet<dyn KubernetesApi>>,
    http: Arc<Discreet<dyn HttpClient>>,
    state: Arc<Discreet<dyn StateStore>>,
    state_host: Option<Arc<SshConnection>>,
    limits: Limits,
    read_only: bool,
    terminate_batch: Option<NonZeroU32>,
    /// Held from counting nodes to creating more, so that two launches cannot both take the last room.
    launching: Arc<Mutex<()>>,
}

impl Provider {
    /// Checks the config, first against the plugin's schema and then with the plugin itself.
    pub async fn new(plugin: Plugin, setup: ProviderSetup) -> Result<Self, Error> {
        let Exports::Provider(exports) = plugin.exports() else {
            return Err(plugin.blame(ErrorKind::Unloadable.because("is a sync policy, not a node provider")));
        };
        let ProviderSetup { cluster, config, grants, credentials, limits, backends } = setup;
        let own = format!("{CLUSTER_LABEL}={cluster}").parse().ok().filter(|_| is_plain_name(&cluster));
        let own = own.ok_or_else(|| {
            plugin.blame(
                ErrorKind::InvalidConfig.because(format!("{} cannot name a cluster", quoted(&cluster))),
            )
        })?;
        let max_nodes = limits.max_nodes;
        let kubernetes = Arc::new(Discreet::kubernetes(backends.kubernetes));
        let http = Arc::new(Discreet::http(backends.http));
        let state = Arc::new(Discreet::state(backends.state));
        let backends =
            Backends { kubernetes: kubernetes.clone(), http: http.clone(), state: state.clone(), ..backends };
        let mut provider = Self {
            exports: exports.clone(),
            cluster: Arc::new(wit::Cluster {
                name: cluster.clone(),
                config: plugin.check_config(&config)?,
                extra: Vec::new(),
            }),
            access: Arc::new(Access {
                cluster,
                own,
                grants: Grants::default(),
                credentials: Credentials::new(),
                backends,
                state_name: None,
                max_nodes,
                launches: Arc::default(),
            }),
            kubernetes,
            http,
            state,
            state_host: None,
            plugin,
            limits,
            read_only: true,
            terminate_batch: None,
            launching: Arc::default(),
        };
        let traits = provider.traits().await?;
        let state_host = ssh::state_host(&traits.extra).map_err(|fault| {
            provider.plugin.blame(ErrorKind::InvalidConfig.because(format!("its state host: {fault}")))
        })?;
        provider.state_host = state_host.map(Arc::new);
        provider.read_only = traits.read_only;
        provider.terminate_batch = traits.max_terminate_batch.and_then(NonZeroU32::new);
        let mut in_force = match traits.extra.iter().find(|(key, _)| key == "credentials") {
            Some((_, json))
                if grants.is_none() && matches!(provider.plugin.source(), PluginSource::BuiltIn(_)) =>
            {
                provider.implied(json)?
            }
            _ => Credentials::new(),
        };
        in_force.extend(credentials);
        let grants = match (grants, provider.plugin.source()) {
            (Some(written), _) => written,
            (None, PluginSource::BuiltIn(_)) => provider.implied(&traits.grants)?,
            (None, PluginSource::File(_) | PluginSource::Registry(_)) => Grants::default(),
        };
        let access = Arc::make_mut(&mut provider.access);
        (access.grants, access.state_name) = (grants, Some(provider.plugin.name().to_owned()));
        access.credentials = in_force;
        Ok(provider)
    }

    async fn traits(&self) -> Result<wit::ProviderTraits, Error> {
        self.call(|mut store, instance| async move {
            self.exports.provider.load(&mut store, &instance)?.call_traits(&mut store, &self.cluster).await
        })
        .await
    }

    /// A built-in copies these from its config, so a fault in them is the config's.
    fn implied<T: DeserializeOwned>(&self, json: &str) -> Result<T, Error> {
        // By way of a value, so that the message has no position in text that the user never saw.
        serde_json::from_str::<Value>(json).and_then(serde_json::from_value).map_err(|error| {
            self.plugin.blame(ErrorKind::InvalidConfig.because(sentence(&error.to_string())))
        })
    }

    pub fn plugin(&self) -> &Plugin {
        &self.plugin
    }

    /// Those in force.
    pub fn grants(&self) -> &Grants {
        &self.access.grants
    }

    /// Those in force. They say where each secret is, and hold none.
    pub fn credentials(&self) -> &Credentials {
        &self.access.credentials
    }

    /// What it says that its config needs. Only to be shown: it may not even have the shape of grants.
    pub async fn needed_grants(&self) -> Result<Value, Error> {
        Ok(self.documents(&[self.traits().await?.grants])?.pop().unwrap_or_default())
    }

    pub fn is_read_only(&self) -> bool {
        self.read_only
    }

    /// Call this before every connection to a node.
    pub fn check_connection(&self, connection: &Connection) -> Result<(), Error> {
        self.access
            .grants
            .check_connection(connection, self.credentials())
            .map_err(|failure| self.plugin.blame(failure))
    }

    /// The whole list, in the provider's order, or an error.
    pub async fn list(&self, filter: &Filter) -> Result<Vec<Node>, Error> {
        let asked = &records::filter(filter);
        let nodes = self
            .call(|mut store, instance| async move {
                let guest = self.exports.provider.load(&mut store, &instance)?;
                guest.call_list_nodes(&mut store, &self.cluster, asked).await
            })
            .await?;
        let mut nodes = records::nodes(nodes).map_err(|fault| self.bad_reply(fault))?;
        // A caller may terminate what it gets, so a provider that ignores the filter must not widen it.
        records::keep_matching(&mut nodes, filter);
        Ok(nodes)
    }

    /// Returns exactly `launch.count` nodes, without waiting for them to run.
    pub async fn create(&self, launch: &Launch) -> Result<Vec<Node>, Error> {
        self.check_writable("create")?;
        let key = match &launch.idempotency_key {
            Some(key) => key.clone(),
            None => format!("{:016x}", random().map_err(|failure| self.plugin.blame(failure))?),
        };
        let asked = &records::launch(launch, key).map_err(|failure| self.plugin.blame(failure))?;
        let _launching = match self.limits.max_nodes {
            Some(_) => {
                let launching = self.launching.lock().await;
                let present = self.list(&Filter::default()).await?.len();
                self.access
                    .check_room(present, launch.count)
                    .map_err(|failure| self.plugin.blame(failure))?;
                Some(launching)
            }
            None => None,
        };
        let access = Access { launches: Arc::new(Launches::of(launch.count)), ..Access::clone(&self.access) };
        let is_fresh = &AtomicBool::new(launch.idempotency_key.is_none());
        let nodes = self
            .call_with(Some(Arc::new(access)), |mut store, instance| async move {
                let mut asked = asked.clone();
                asked.extra.extend(
                    is_fresh.swap(false, Ordering::Relaxed).then(|| ("fresh-key".into(), "true".into())),
                );
                let guest = self.exports.provider.load(&mut store, &instance)?;
                guest.call_create(&mut store, &self.cluster, &asked).await
            })
            .await?;
        if nodes.len() != launch.count as usize {
            return Err(self.bad_reply(format!(
                "{} nodes were asked for, and it gave {}",
                launch.count,
                nodes.len()
            )));
        }
        records::nodes(nodes).map_err(|fault| self.bad_reply(fault))
    }

    /// Adds or replaces these tags, and keeps the node's others.
    pub async fn set_tags(&self, id: &NodeId, tags: &Tags) -> Result<(), Error> {
        self.check_writable("tag")?;
        let (id, tags) =
            (&id.to_string(), &records::tags_to_set(tags).map_err(|failure| self.plugin.blame(failure))?);
        self.call(|mut store, instance| async move {
            let guest = self.exports.provider.load(&mut store, &instance)?;
            guest.call_set_tags(&mut store, &self.cluster, id, tags).await
        })
        .await
    }

    /// One result for each distinct id, in order. A failure of one node or batch stops no other.
    pub async fn terminate(&self, ids: &[NodeId]) -> Result<Vec<Termination>, Error> {
        self.check_writable("terminate")?;
        let mut seen = BTreeSet::new();
        let ids: Vec<_> = ids.iter().filter(|id| seen.insert(*id)).cloned().collect();
        let mut terminations = Vec::with_capacity(ids.len());
        for batch in ids.chunks(self.terminate_batch.map_or(usize::MAX, |most| most.get() as usize)) {
            let results = self.terminate_batch(batch).await;
            terminations
                .extend(batch.iter().cloned().zip(results).map(|(id, result)| Termination { id, result }));
        }
        Ok(terminations)
    }

    /// Repeats only the ids that failed: one that succeeded may name a new node by now.
    async fn terminate_batch(&self, batch: &[NodeId]) -> Vec<Result<(), Error>> {
        let mut results = vec![Ok(()); batch.len()];
        let mut due: Vec<_> = batch.iter().zip(&mut results).collect();
        let mut retries = retry::Retries::new(self.limits.wall_time);
        loop {
            let ids: Vec<_> = due.iter().map(|(id, _)| NodeId::clone(id)).collect();
            for ((_, result), answer) in due.iter_mut().zip(self.terminate_once(&ids).await) {
                **result = answer;
            }
            due.retain(|(_, result)| matches!(result, Err(failure) if retry::may_pass(failure)));
            match due.first() {
                Some((_, Err(failure))) if retries.wait_after(failure).await => {}
                _ => break,
            }
        }
        results.into_iter().map(|result| result.map_err(|failure| self.blame_call(failure))).collect()
    }

    async fn terminate_once(&self, ids: &[NodeId]) -> Vec<Result<(), Failure>> {
        let asked = &ids.iter().map(NodeId::to_string).collect::<Vec<_>>();
        let answers = self.call_once(Some(self.access.clone()), |mut store, instance| async move {
            let guest = self.exports.provider.load(&mut store, &instance)?;
            guest.call_terminate(&mut store, &self.cluster, asked).await
        });
        match answers.await {
            Ok(answers) => records::terminations(ids, answers),
            Err(failure) => vec![Err(failure); ids.len()],
        }
    }

    fn check_writable(&self, verb: &str) -> Result<(), Error> {
        if !self.read_only {
            return Ok(());
        }
        let message = format!(
            "is read-only under this config, so it cannot {verb} nodes. \
             Adopted nodes are left alone unless the provider's config says `manage: true`"
        );
        Err(self.plugin.blame(ErrorKind::Denied.because(message)))
    }

    fn bad_reply(&self, fault: String) -> Error {
        self.plugin.blame(ErrorKind::BadReply.because(format!("its answer was refused: {fault}")))
    }

    async fn call<T, Work>(&self, work: impl Fn(Store<Call>, Instance) -> Work) -> Result<T, Error>
    where
        Work: Future<Output = wasmtime::Result<Result<T, types::Error>>>,
    {
        self.call_with(Some(self.access.clone()), work).await
    }

    /// Repeats a call that may succeed later. The contract makes every call safe to repeat.
    async fn call_with<T, Work>(
        &self,
        access: Option<Arc<Access>>,
        work: impl Fn(Store<Call>, Instance) -> Work,
    ) -> Result<T, Error>
    where
        Work: Future<Output = wasmtime::Result<Result<T, types::Error>>>,
    {
        let mut retries = retry::Retries::new(self.limits.wall_time);
        loop {
            let failure = match self.call_once(access.clone(), &work).await {
                Ok(answer) => return Ok(answer),
                Err(failure) => failure,
            };
            if !retries.wait_after(&failure).await {
                return Err(self.blame_call(failure));
            }
        }
    }

    async fn call_once<T, Work>(
        &self,
        access: Option<Arc<Access>>,
        work: impl FnOnce(Store<Call>, Instance) -> Work,
    ) -> Result<T, Failure>
    where
        Work: Future<Output = wasmtime::Result<Result<T, types::Error>>>,
    {
        Ok(self.plugin.call(Allowance::of_provider(&self.limits), access, work).await??)
    }

    fn blame_call(&self, failure: Failure) -> Error {
        self.plugin.blame(self.http.disclose(self.state.disclose(self.kubernetes.disclose(failure))))
    }
}
