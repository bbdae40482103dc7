//! Swaps plugins and jobs while they run. The new one is checked first, and if it is refused the
//! old one stays.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nodeferry_runtime::{Credentials, Filter, Limits, PluginSource};
use serde::{Deserialize, Serialize};

use super::event::Event;
use super::plan::Plan;
use super::running::Job;
use super::supervisor::{Entry, Supervisor, Version};
use crate::config::{JobConfig, ProviderConfig};
use crate::{Cluster, Config, Error, Result, registry};

const FILE_POLL: Duration = Duration::from_millis(250);
const MOST_UNDONE: usize = 32;

/// What a reload or a rollback did to one plugin.
#[derive(Clone, Debug, Serialize, Deserialize)]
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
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

fn provider_version(config: &Config, digest: &str) -> ProviderVersion {
    let Config { cluster, provider, credentials, limits, .. } = config;
    (cluster.clone(), provider.clone(), credentials.clone(), limits.clone(), digest.to_owned())
}

#[derive(Default)]
pub(super) struct History {
    undo: Vec<Undo>,
    /// The files that the last reload read, as they were just before.
    files: Files,
    /// What was rolled back. The config still names it, but only `reload` brings it back.
    shunned_policies: BTreeMap<String, Version>,
    shunned_provider: Option<ProviderVersion>,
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
    fn of(job: Option<&str>, plugin: &PluginSource, outcome: Outcome) -> Self {
        let (job, plugin) = (job.map(str::to_owned), plugin.to_string());
        Self { job, plugin, digest: None, outcome, error: None, swap_seconds: None }
    }

    fn to(job: &str, version: &Version, outcome: Outcome) -> Self {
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
        let history = &mut *self.history.lock().await;
        if is_asked {
            (history.shunned_policies, history.shunned_provider) = Default::default();
        }
        let cluster = &self.context.cluster;
        history.files = Files::default();
        cluster.config().file.iter().for_each(|file| history.files.add(file.clone()));
        let config = cluster.reread_config().inspect_err(|error| {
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

        let provider = self.swap_provider(&config, history).await;
        let provider =
            provider.unwrap_or_else(|error| Some(Swap::refused(None, &config.provider.plugin, &error)));
        let provider_error = provider.as_ref().and_then(|swap| swap.error.clone());
        let mut swaps = Vec::from_iter(provider);
        let mut unstarted = BTreeMap::new();
        for (name, job) in &wanted {
            let swap = self.update(name, job, &config, history).await;
            let swap = swap.unwrap_or_else(|error| Swap::refused(Some(name), &job.policy.plugin, &error));
            match self.jobs.lock().get_mut(name) {
                Some(entry) => entry.refused = swap.error.clone().or(provider_error.clone()),
                None => {
                    unstarted.extend(swap.error.clone().map(|error| (name.clone(), (job.clone(), error))))
                }
            }
            swaps.push(swap);
        }
        *self.unstarted.lock() = unstarted;
        for (name, Entry { job, .. }) in self.jobs.lock().extract_if(.., |name, _| !wanted.contains_key(name))
        {
            swaps.push(Swap::of(Some(&name), &job.plan.config.policy.plugin, Outcome::Stopped));
            self.retire(job);
        }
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

    fn provider_version(&self) -> ProviderVersion {
        let cluster = &self.context.cluster;
        provider_version(&cluster.config(), cluster.provider().plugin().digest())
    }

    /// Leaves `other` holding the provider that was in force.
    async fn exchange_provider(&self, other: &Cluster, started: Instant) -> Result<Swap> {
        other.nodes(Filter::default()).await?;
        self.context.cluster.exchange(other)?;
        let (_, provider, .., digest) = self.provider_version();
        let swap_seconds = Some(started.elapsed().as_secs_f64());
        Ok(Swap { digest: Some(digest), swap_seconds, ..Swap::of(None, &provider.plugin, Outcome::Swapped) })
    }

    async fn update(
        &self,
        name: &str,
        config: &JobConfig,
        whole: &Config,
        history: &mut History,
    ) -> Result<Swap> {
        let started = Instant::now();
        let offered = self.load(&config.policy, whole).await?;
        let running = self.jobs.lock().get(name).cloned();
        match running {
            Some(Entry { job, version: Some(current), .. }) if job.plan.moves_the_same(config) => {
                if offered == current || Some(&offered) == history.shunned_policies.get(name) {
                    return Ok(Swap::to(name, &current, Outcome::Unchanged));
                }
                let swap = self.swap_policy(job, offered, started).await?;
                history.push(Undo::Policy(name.to_owned(), Box::new(current)));
                history.shunned_policies.remove(name);
                Ok(swap)
            }
            running => self.restart(running, Plan::new(name, config)?, offered).await,
        }
    }

    async fn swap_policy(&self, job: Arc<Job>, mut version: Version, started: Instant) -> Result<Swap> {
        let trial = job.try_policy(&version.policy).await?;
        job.install(version.policy.clone(), Ok(trial)).await;
        version.swap_seconds = Some(started.elapsed().as_secs_f64());
        let (name, swap) =
            (job.plan.name().to_owned(), Swap::to(job.plan.name(), &version, Outcome::Swapped));
        self.jobs.lock().insert(name, Entry { job, version: Some(version), refused: None });
        Ok(swap)
    }

    /// Starts a job in place of `old`, whose passes under way finish. It is flushed if its source differs.
    async fn restart(&self, old: Option<Entry>, plan: Plan, version: Version) -> Result<Swap> {
        if let Some(old) = &old {
            old.job.save().await;
        }
        let job = Job::start(&self.context, plan)?;
        let trial = job.try_policy(&version.policy).await.inspect_err(|_| job.stop.cancel())?;
        let (policy, swap) = (version.policy.clone(), Swap::to(job.plan.name(), &version, Outcome::Started));
        let entry = Entry { job: Arc::clone(&job), version: Some(version), refused: None };
        match old {
            Some(old) if old.job.plan.config.from == job.plan.config.from => old.job.stop.cancel(),
            Some(old) => self.retire(old.job),
            None => {}
        }
        self.jobs.lock().insert(job.plan.name().to_owned(), entry);
        // If this fails, the nodes join at the next poll, which also reports it.
        _ = self.follow_nodes().await;
        job.install(policy, Ok(trial)).await;
        Ok(swap)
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
                let swap = self.swap_policy(job, Version::clone(earlier), started).await?;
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

    fn announce(&self, swap: &Swap) {
        _ = self.context.events.send(Event::Swap(swap.clone()));
    }
}
