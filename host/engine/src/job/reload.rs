//! Swaps plugins and jobs while they run. The new one is checked first, and if it is refused the
//! old one stays.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nodeferry_runtime::{Credentials, Filter, Grants, Limits, PluginSource};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::event::Event;
use super::supervisor::{Entry, Source, Supervisor, Unstarted, Version};
use super::update::{Rigour, Update};
use crate::config::consent::Request;
use crate::config::{JobConfig, PluginConfig, ProviderConfig};
use crate::{Cluster, Config, Error, ErrorKind, Result, registry};

const FILE_POLL: Duration = Duration::from_millis(250);
const MOST_UNDONE: usize = 32;

/// What a reload or a rollback did to one plugin.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Swap {
    /// None for the provider.
    pub job: Option<String>,
    /// As the config names it.
    pub plugin: String,
    pub digest: Option<String>,
    pub outcome: Outcome,
    pub error: Option<String>,
    /// From reading the plugin to its being in force. If it is unchanged, of the swap that put it in.
    pub swap_seconds: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Swapped,
    Unchanged,
    Refused,
    /// The job is new, or more than its policy changed.
    Started,
    Stopped,
}

/// Which swap to undo.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Rollback {
    Latest,
    Job(String),
    Provider,
}

/// Plugins are kept loaded, since the file that one came from may since have been overwritten.
enum Undo {
    Policy(String, Box<Version>),
    Provider(Arc<Cluster>),
}

/// All that makes one provider differ from another.
type ProviderVersion = (String, ProviderConfig, Credentials, Limits, String);

pub(super) fn provider_version(config: &Config, digest: &str) -> ProviderVersion {
    let Config { cluster, provider, credentials, limits, .. } = config;
    (cluster.clone(), provider.clone(), credentials.clone(), limits.clone(), digest.to_owned())
}

/// The fingerprint of `trust.keys`, if the config has any and they can be read.
type Keys = Option<Option<blake3::Hash>>;

/// Whether `error` says that no trusted key has signed what the name of the running plugin stands for.
fn is_unsigned(running: &PluginSource, wanted: &PluginSource, error: &Error) -> bool {
    running == wanted && matches!(running, PluginSource::Registry(_)) && error.kind() == ErrorKind::Denied
}

#[derive(Default)]
pub(super) struct History {
    undo: Vec<Undo>,
    /// The files that the last reload read, as they were just before.
    files: Files,
    /// What was rolled back. The config still names it, but only `reload` brings it back.
    shunned_policies: BTreeMap<String, Version>,
    shunned_provider: Option<ProviderVersion>,
    /// As of the last reload, if there was one.
    keys: Option<Keys>,
}

impl History {
    fn push(&mut self, undo: Undo) {
        self.undo.drain(..self.undo.len().saturating_sub(MOST_UNDONE - 1));
        self.undo.push(undo);
    }
}

#[derive(Clone, Default, PartialEq)]
struct Files(BTreeMap<PathBuf, Option<(u64, u64, i64, i64)>>);

impl Files {
    fn add(&mut self, path: PathBuf) {
        let stamp =
            path.metadata().ok().map(|file| (file.ino(), file.size(), file.ctime(), file.ctime_nsec()));
        self.0.insert(path, stamp);
    }

    fn as_they_are_now(&self) -> Self {
        let mut now = Self::default();
        self.0.keys().for_each(|path| now.add(path.clone()));
        now
    }
}

impl Swap {
    pub(super) fn of(job: Option<&str>, plugin: &PluginSource, outcome: Outcome) -> Self {
        let (job, plugin) = (job.map(str::to_owned), plugin.to_string());
        Self { job, plugin, digest: None, outcome, error: None, swap_seconds: None }
    }

    pub(super) fn to(job: &str, version: &Version, outcome: Outcome) -> Self {
        let digest = Some(version.policy.plugin().digest().to_owned());
        Self {
            digest,
            swap_seconds: version.swap_seconds,
            ..Self::of(Some(job), &version.config.plugin, outcome)
        }
    }

    fn refused(job: Option<&str>, plugin: &PluginSource, error: &Error) -> Self {
        Self { error: Some(error.to_string()), ..Self::of(job, plugin, Outcome::Refused) }
    }
}

impl Supervisor {
    /// Reloads whenever the config or a plugin's file has changed, and has then stayed as it is:
    /// an editor or a compiler may be halfway through it.
    pub(super) async fn keep_current(self: Arc<Self>) {
        // The first reload learns the files, and finds any change since they were read.
        let mut is_due = true;
        let mut before = Files::default();
        loop {
            if is_due && let Err(error) = self.reload(false).await {
                tracing::warn!("{error}. The jobs go on as they were");
            }
            tokio::time::sleep(FILE_POLL).await;
            let read = self.history.lock().await.files.clone();
            let now = read.as_they_are_now();
            is_due = now != read && now == before;
            before = now;
        }
    }

    /// A provider that is unchanged is left out of the result.
    pub(super) async fn reload(&self, is_asked: bool) -> Result<Vec<Swap>> {
        if matches!(self.source, Source::Requests) {
            return Ok(Vec::new());
        }
        let history = &mut *self.history.lock().await;
        if is_asked {
            (history.shunned_policies, history.shunned_provider) = Default::default();
        }
        let cluster = &self.context.cluster;
        history.files = Files::default();
        cluster.config().file.iter().for_each(|file| history.files.add(file.clone()));
        let consented = async {
            let config = cluster.reread_config()?;
            if config.is_found {
                let request = Request::of_file(cluster.host(), config.clone()).await;
                // A provider that does not start is refused below, and jobs can read nothing through it.
                let request = request
                    .ok()
                    .flatten()
                    .or_else(|| Request::of(&config, &Grants::default(), cluster.host().environment()));
                request.iter().try_for_each(|request| request.obtain(cluster.host().environment(), None))?;
            }
            Ok::<_, Error>(config)
        };
        let config = consented.await.inspect_err(|error| {
            self.jobs.lock().values_mut().for_each(|entry| entry.refused = Some(error.to_string()));
        })?;
        let wanted = self.wanted(&config);
        for source in wanted.values().map(|job| &job.policy.plugin).chain([&config.provider.plugin]) {
            match source {
                PluginSource::File(path) => history.files.add(path.clone()),
                PluginSource::Registry(name) if is_asked => {
                    registry::ask_again(cluster.host().environment(), &name.parse()?);
                }
                _ => {}
            }
        }

        let keys = config.trust.as_ref().map(|trust| trust.fingerprint().ok());
        let has_new_keys = history.keys.replace(keys).is_some_and(|before| before != keys);
        let provider = self.swap_provider(&config, history).await;
        let refuse = |mut error: Error| {
            let is_distrusted = has_new_keys
                && is_unsigned(&cluster.config().provider.plugin, &config.provider.plugin, &error);
            if cluster.revoke_beyond(&config, is_distrusted) {
                error = error.context("the old provider stays, without what the config has taken from it");
            }
            Some(Swap::refused(None, &config.provider.plugin, &error))
        };
        let provider = provider.unwrap_or_else(refuse);
        // A rollback must not bring back what the config has taken away.
        history.undo.retain(|undo| match undo {
            _ if has_new_keys => false,
            Undo::Provider(earlier) => !earlier.revoke_beyond(&config, false),
            Undo::Policy(..) => true,
        });
        let provider_error = provider.as_ref().and_then(|swap| swap.error.clone());
        let mut swaps = Vec::from_iter(provider);
        let mut unstarted = BTreeMap::new();
        for (name, job) in &wanted {
            let swap = self.update(name, job, &config, history).await;
            let swap = match swap {
                Ok(swap) => swap,
                Err(error) => self.refuse_update(name, job, &config, has_new_keys, error).await,
            };
            match self.jobs.lock().get_mut(name) {
                Some(entry) => entry.refused = swap.error.clone().or(provider_error.clone()),
                None => unstarted.extend(
                    swap.error.clone().map(|error| (name.clone(), Unstarted::new(name, Some(job), error))),
                ),
            }
            swaps.push(swap);
        }
        *self.unstarted.lock() = unstarted;
        swaps.extend(self.retire_all_but(&wanted));
        swaps.iter().filter(|swap| swap.outcome != Outcome::Unchanged).for_each(|swap| self.announce(swap));
        Ok(swaps)
    }

    async fn swap_provider(&self, config: &Config, history: &mut History) -> Result<Option<Swap>> {
        let (cluster, started) = (&self.context.cluster, Instant::now());
        let plugin = cluster.host().load_plugin(&config.provider.plugin, config).await?;
        let offered = provider_version(config, plugin.digest());
        if offered == self.provider_version() || Some(&offered) == history.shunned_provider.as_ref() {
            return Ok(None);
        }
        let other = Cluster::open(Arc::clone(cluster.host()), config.clone()).await?;
        let swap = self.exchange_provider(&other, started).await?;
        history.push(Undo::Provider(other));
        Ok(Some(swap))
    }

    pub(super) fn provider_version(&self) -> ProviderVersion {
        let cluster = &self.context.cluster;
        provider_version(&cluster.config(), cluster.provider().plugin().digest())
    }

    /// Leaves `other` holding the provider that was in force.
    async fn exchange_provider(&self, other: &Cluster, started: Instant) -> Result<Swap> {
        other.nodes(Filter::default()).await?;
        self.context.cluster.exchange(other)?;
        Ok(self.provider_swapped(started))
    }

    pub(super) fn provider_swapped(&self, started: Instant) -> Swap {
        let (_, provider, .., digest) = self.provider_version();
        let swap_seconds = Some(started.elapsed().as_secs_f64());
        Swap { digest: Some(digest), swap_seconds, ..Swap::of(None, &provider.plugin, Outcome::Swapped) }
    }

    async fn update(
        &self,
        name: &str,
        config: &JobConfig,
        whole: &Config,
        history: &mut History,
    ) -> Result<Swap> {
        let before = self.jobs.lock().get(name).and_then(|entry| entry.version.clone());
        let rigour = Rigour::Strict(history.shunned_policies.get(name));
        let swap = self.apply_one(self.check_update(name, config, whole, rigour).await?).await;
        if let (Outcome::Swapped, Some(before)) = (swap.outcome, before) {
            history.push(Undo::Policy(name.to_owned(), Box::new(before)));
            history.shunned_policies.remove(name);
        }
        Ok(swap)
    }

    /// The old policy stays, unless it is the one that no trusted key has signed. The job must go on, so
    /// a built-in that holds checkpoints and prunes nothing then takes its place.
    async fn refuse_update(
        &self,
        name: &str,
        job: &JobConfig,
        whole: &Config,
        has_new_keys: bool,
        mut error: Error,
    ) -> Swap {
        let running = self.jobs.lock().get(name).and_then(|entry| entry.version.clone());
        if has_new_keys
            && running.is_some_and(|version| is_unsigned(&version.config.plugin, &job.policy.plugin, &error))
        {
            let policy = PluginConfig {
                plugin: PluginSource::BuiltIn("checkpoints".into()),
                ..PluginConfig::default()
            };
            let stand_in = JobConfig { policy, ..job.clone() };
            if let Ok(update) = self.check_update(name, &stand_in, whole, Rigour::Resuming).await {
                self.apply_one(update).await;
                error = error.context("`checkpoints` runs in its place");
            }
        }
        Swap::refused(Some(name), &job.policy.plugin, &error)
    }

    async fn apply_one(&self, update: Update) -> Swap {
        self.apply(vec![update]).await.remove(0)
    }

    pub(super) async fn roll_back(&self, which: &Rollback) -> Result<Swap> {
        let (history, started) = (&mut *self.history.lock().await, Instant::now());
        let latest = history.undo.iter().enumerate().rfind(|(_, undo)| match (undo, which) {
            (Undo::Policy(job, _), Rollback::Job(wanted)) => job == wanted,
            (Undo::Policy(job, _), Rollback::Latest) => self.jobs.lock().contains_key(job),
            (Undo::Provider(_), Rollback::Provider | Rollback::Latest) => true,
            _ => false,
        });
        let nothing = || {
            Error::failure("there is no such swap to undo: a watch remembers only those that it made itself")
        };
        let (index, undo) = latest.ok_or_else(nothing)?;
        let swap = match undo {
            Undo::Policy(name, earlier) => {
                let Entry { job, version, .. } = self.jobs.lock().get(name).cloned().ok_or_else(nothing)?;
                let swap =
                    self.apply_one(Update::to_policy(job, Version::clone(earlier), started).await?).await;
                if let Some(version) = version {
                    history.shunned_policies.entry(name.clone()).or_insert(version);
                }
                swap
            }
            Undo::Provider(earlier) => {
                let current = self.provider_version();
                let swap = self.exchange_provider(earlier, started).await?;
                history.shunned_provider.get_or_insert(current);
                swap
            }
        };
        history.undo.remove(index);
        self.announce(&swap);
        Ok(swap)
    }

    pub(super) fn announce(&self, swap: &Swap) {
        (self.context.events)(Event::Swap(swap.clone()));
    }
}
