//! A cluster: a provider's nodes, and the ways to reach them.

mod backends;
mod down;
mod find;
mod fleet;
mod ssh;
mod up;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use nodeferry_runtime::{Backends, Connection, Credential, Provider, ProviderSetup};
pub use nodeferry_runtime::{Filter, Node, NodeId, NodeState, Tags, Termination};
pub use nodeferry_transport::kubernetes::LogOptions;
use nodeferry_transport::kubernetes::{PodAddress, PodTransport};
use nodeferry_transport::ssh::SshTransport;
use nodeferry_transport::{Reader, Transport};
use parking_lot::RwLock;

use self::backends::{HttpBackend, KubernetesBackend, LocalNodeFolder, PlacedState, PluginState};
pub use self::down::Fate;
pub use self::find::address_in;
pub(crate) use self::find::meant;
pub use self::fleet::Fleet;
pub use self::up::{Growth, NODE_TYPE_TAG};
use crate::state::private_folder;
use crate::{Config, Error, ErrorKind, Host, Result};

pub struct Cluster {
    host: Arc<Host>,
    name: String,
    folder: ClusterFolder,
    /// Swapped together by a reload. A call under way finishes on the provider that it began with.
    current: RwLock<(Arc<Config>, Provider)>,
}

/// A cluster's state folder. The backends need it before it is known, since it depends on the
/// namespaces that the provider turns out to use.
#[derive(Clone, Default)]
struct ClusterFolder(Arc<OnceLock<PathBuf>>);

impl ClusterFolder {
    fn path(&self) -> Result<PathBuf> {
        self.0
            .get()
            .cloned()
            .ok_or_else(|| Error::failure("a provider has no state until `traits` has returned"))
    }
}

impl Cluster {
    /// Loads the provider and checks its config. No node is touched.
    pub async fn open(host: Arc<Host>, config: Config) -> Result<Arc<Self>> {
        let (provider, folder) = load_provider(&host, &config).await?;
        let name = config.cluster.clone();
        Ok(Arc::new(Self { host, name, folder, current: RwLock::new((Arc::new(config), provider)) }))
    }

    /// The config file as it is now, under the same command line.
    pub fn reread_config(&self) -> Result<Config> {
        let config = self.config();
        match &config.file {
            Some(file) => Config::load(file, self.host.environment())?.select(config.selection.clone()),
            None => Ok(Config::clone(&config)),
        }
    }

    /// Trades configs and providers with `other`, which must stand for the same nodes.
    pub(crate) fn exchange(&self, other: &Self) -> Result<()> {
        if !self.has_same_nodes(other) {
            return Err(Error::usage(format!(
                "the config now describes a cluster other than {}: its name or its namespace differs. Undo \
                 that, or stop this process and start another",
                self.name
            )));
        }
        self.trade(other);
        Ok(())
    }

    pub(crate) fn has_same_nodes(&self, other: &Self) -> bool {
        self.folder.0 == other.folder.0
    }

    pub(crate) fn trade(&self, other: &Self) {
        std::mem::swap(&mut *self.current.write(), &mut *other.current.write());
    }

    /// Changes what the provider does not depend on, such as jobs.
    pub(crate) fn amend(&self, change: impl FnOnce(&mut Config)) {
        change(Arc::make_mut(&mut self.current.write().0));
    }

    pub fn host(&self) -> &Arc<Host> {
        &self.host
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn config(&self) -> Arc<Config> {
        self.current.read().0.clone()
    }

    pub fn provider(&self) -> Provider {
        self.current.read().1.clone()
    }

    /// The cluster's private state folder, made if need be.
    pub fn folder(&self) -> Result<PathBuf> {
        private_folder(self.folder.path()?)
    }

    /// Oldest first.
    pub async fn nodes(&self, filter: Filter) -> Result<Vec<Node>> {
        let mut nodes = self.provider().list(&filter).await?;
        nodes.sort_by(|a, b| (a.created, &a.id).cmp(&(b.created, &b.id)));
        Ok(nodes)
    }

    /// What `*` and `--all` stand for.
    pub async fn running_nodes(&self) -> Result<Vec<Node>> {
        let config = self.config();
        if config.is_stand_in() && config.selection.selector.is_none() {
            return Err(Error::usage(
                "without a config file, `*` and --all would mean every pod in the namespace. Choose some with \
                 -l, as in -l app=ray",
            ));
        }
        let mut nodes = self.nodes(Filter::default()).await?;
        nodes.retain(|node| node.state == NodeState::Running);
        Ok(nodes)
    }

    /// The node that a user means by an id or an address. Found by its id, it may be in any state.
    pub async fn resolve(&self, word: &str) -> Result<Node> {
        if let Ok(id) = word.parse()
            && let Some(node) = self.provider().list(&Filter::id(id)).await?.pop()
        {
            return Ok(node);
        }
        if find::parse_address(word).is_some() {
            return self.find(word).await;
        }
        let message =
            format!("there is no node {word} in {}. `nodeferry nodes` lists them", self.describe().await);
        Err(Error::new(ErrorKind::NotFound, message))
    }

    /// The way to run programs on a node, if the provider's grants cover it.
    pub async fn transport(&self, node: &Node, container: Option<&str>) -> Result<Arc<dyn Transport>> {
        let runs = node.state == NodeState::Running;
        match self.connect(node, container).await? {
            // A pod that is being deleted runs on for its grace period: the last chance for its files.
            Connected::Pod(pod) if runs || pod.was_running() => Ok(Arc::new(pod)),
            Connected::Ssh(ssh) if runs => Ok(Arc::new(ssh)),
            Connected::Local(id) if runs => {
                Ok(Arc::new(LocalNodeFolder(self.folder.clone()).transport(&node.id, &id)?))
            }
            _ => Err(not_running(node)),
        }
    }

    /// What the node's own command has printed.
    pub async fn logs(&self, node: &Node, container: Option<&str>, options: LogOptions) -> Result<Reader> {
        match self.connect(node, container).await? {
            Connected::Pod(pod) => Ok(pod.logs(options).await?),
            Connected::Ssh(_) => Err(Error::usage(format!(
                "{0} is a machine, with no command of its own and so no log. Read a file with \
                 `nodeferry exec {0} -- tail FILE`",
                node.id
            ))),
            Connected::Local(id) => LocalNodeFolder(self.folder.clone()).logs(&id, options).await,
        }
    }

    /// Adds or replaces tags, and keeps the node's others.
    pub async fn tag(&self, node: &Node, tags: &Tags) -> Result<()> {
        Ok(self.managing("tag")?.set_tags(&node.id, tags).await?)
    }

    /// Terminates at once: flushing comes first, and is the caller's.
    pub async fn terminate(&self, nodes: &[Node]) -> Result<Vec<Termination>> {
        let ids: Vec<NodeId> = nodes.iter().map(|node| node.id.clone()).collect();
        let terminations = self.managing("terminate")?.terminate(&ids).await?;
        let gone: BTreeSet<&NodeId> =
            terminations.iter().filter(|ended| ended.result.is_ok()).map(|ended| &ended.id).collect();
        nodes.iter().filter(|node| gone.contains(&node.id)).for_each(|node| self.forget_ssh(node));
        Ok(terminations)
    }

    /// Removes what belongs to the cluster as a whole, once its nodes are terminated.
    pub async fn destroy(&self) -> Result<()> {
        Ok(self.managing("terminate")?.destroy().await?)
    }

    /// Fails if its secret cannot be read.
    pub(crate) async fn check_credential(&self, credential: &Credential) -> Result<()> {
        let backend = HttpBackend::new(self.config().beside(self.host.environment()));
        backend.check(credential).await.map_err(Error::failure)
    }

    /// The provider, unless it may only look. `action` is what was to be done to nodes.
    pub fn managing(&self, action: &str) -> Result<Provider> {
        let provider = self.provider();
        if !provider.is_read_only() {
            return Ok(provider);
        }
        Err(Error::usage(match self.config().is_stand_in() {
            true => format!(
                "without a config file, nodeferry does not {action} pods. Write a nodeferry.yaml, or pass one \
                 with -f"
            ),
            false => format!(
                "cluster {} only adopts its nodes, so nodeferry does not {action} them. To allow that, set \
                 `manage: true` in the provider's config",
                self.name
            ),
        }))
    }

    async fn connect(&self, node: &Node, container: Option<&str>) -> Result<Connected> {
        let connection = node.connection.as_ref().ok_or_else(|| not_running(node))?;
        self.provider().check_connection(connection)?;
        match (connection, container) {
            (Connection::Pod(pod), _) => {
                let address = PodAddress {
                    namespace: pod.namespace.clone(),
                    name: pod.name.clone(),
                    uid: pod.uid.clone(),
                    container: container.map(str::to_owned).or_else(|| pod.container.clone()),
                };
                let api = self.host.kubernetes().clone();
                Ok(Connected::Pod(PodTransport::open(api, node.id.as_str(), address).await?))
            }
            (Connection::Ssh(ssh), _) => Ok(Connected::Ssh(self.connect_ssh(node, ssh, container).await?)),
            (Connection::Local(id), None) => Ok(Connected::Local(id.clone())),
            (Connection::Local(_), Some(_)) => {
                Err(Error::usage(format!("{} is a local node, and has no containers. Leave out -c", node.id)))
            }
            (Connection::Unsupported(way), _) => Err(Error::failure(format!(
                "node {} is reached by {way}, which this nodeferry lacks",
                node.id
            ))),
        }
    }

    /// Where nodes were looked for.
    async fn describe(&self) -> String {
        let config = self.config();
        if !config.is_stand_in() {
            return format!("cluster {}", self.name);
        }
        let namespace = self.host.kubernetes().target().await.map_or("", |target| &target.namespace);
        match &config.selection.selector {
            Some(selector) => format!("namespace {namespace} under -l {selector}"),
            None => format!("namespace {namespace} (-n chooses another)"),
        }
    }
}

enum Connected {
    Pod(PodTransport),
    Ssh(SshTransport),
    Local(NodeId),
}

fn not_running(node: &Node) -> Error {
    let (id, reason) =
        (&node.id, node.reason.as_ref().map(|reason| format!(" ({reason})")).unwrap_or_default());
    let (kind, message) = match node.state {
        NodeState::Pending => {
            (ErrorKind::Unavailable, format!("is still pending{reason}. Try again once it runs"))
        }
        NodeState::Running => {
            (ErrorKind::Unavailable, "offers no way to connect. See its provider's config".into())
        }
        NodeState::Terminated => {
            (ErrorKind::NotFound, format!("has terminated{reason}. See `nodeferry logs {id}`"))
        }
    };
    Error::new(kind, format!("node {id} {message}"))
}

async fn load_provider(host: &Arc<Host>, config: &Config) -> Result<(Provider, ClusterFolder)> {
    let folder = ClusterFolder::default();
    let provider = start_provider(host, config, &folder).await?;
    // A tenant's cluster has its name to itself, and must keep its folder when the operator changes a grant.
    let scope = if host.depot().is_some() { Vec::new() } else { scope(host, &provider).await? };
    folder.0.get_or_init(|| host.state().cluster_path(&config.cluster, &scope));
    Ok((provider, folder))
}

/// With no state folder, whose name would take a kubeconfig.
pub(crate) async fn provider_alone(host: &Arc<Host>, config: &Config) -> Result<Provider> {
    start_provider(host, config, &ClusterFolder::default()).await
}

async fn start_provider(host: &Arc<Host>, config: &Config, folder: &ClusterFolder) -> Result<Provider> {
    let kept = match host.depot() {
        Some(depot) => Arc::clone(depot).provider_state(&config.cluster),
        None => Arc::new(PluginState(folder.clone())),
    };
    let state = Arc::new(PlacedState::new(host.clone(), kept, &config.provider.plugin));
    let setup = ProviderSetup {
        cluster: config.cluster.clone(),
        config: config.provider.config.clone(),
        grants: config.provider.grants.clone(),
        credentials: config.credentials.clone(),
        limits: config.limits.clone(),
        backends: Backends {
            kubernetes: Arc::new(KubernetesBackend(host.kubernetes().clone())),
            http: Arc::new(HttpBackend::new(config.beside(host.environment()))),
            state: state.clone(),
            local_nodes: Arc::new(LocalNodeFolder(folder.clone())),
        },
    };
    let provider = Provider::new(host.load_plugin(&config.provider.plugin, config).await?, setup).await?;
    state.place(&provider, config);
    Ok(provider)
}

/// One name in two namespaces, on two servers or in two pools is two clusters.
async fn scope(host: &Host, provider: &Provider) -> Result<Vec<String>> {
    let grants = provider.grants();
    let namespaces = grants.kubernetes.iter().flat_map(|grant| &grant.namespaces).chain(&grants.connect.pods);
    let mut scope = Vec::from_iter(BTreeSet::from_iter(namespaces.cloned()));
    if !scope.is_empty() {
        scope.push(host.kubernetes().target().await?.server.clone());
    }
    scope.extend(BTreeSet::from_iter(grants.http.iter().map(|grant| grant.url.to_string())));
    scope.extend(
        provider.state_host().map(|ssh| format!("{}@{}:{}", ssh.user, ssh.host, ssh.port.unwrap_or(22))),
    );
    Ok(scope)
}
