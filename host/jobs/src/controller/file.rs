//! Feeds a controller from a config file. The provider and each job are offered apart, so that one which
//! is refused stays as it was, and holds up no other.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nodeferry_base::{Code, Error, Result};
use nodeferry_cluster::config::consent::ConsentRequest;
use nodeferry_cluster::config::{JobConfig, PluginConfig};
use nodeferry_cluster::{Cluster, Config};
use nodeferry_runtime::{Grants, PluginSource};

use super::offer::{Offer, ProviderVersion};
use super::update::{Rigour, Update};
use super::{Controller, Entry, Source, Unstarted, Version};
use crate::swap::{Rollback, Swap, SwapHistory, SwapOutcome, Undo};

const FILE_POLL: Duration = Duration::from_millis(250);
const MOST_UNDONE: usize = 32;

/// What a swap replaced. Plugins are kept loaded, since the file that one came from may since have been overwritten.
#[derive(Clone)]
enum Loaded {
    Policy(Box<Version>),
    Provider(Arc<Cluster>),
}

/// The fingerprint of `trust.keys`, if the config has any and they can be read.
type Keys = Option<Option<blake3::Hash>>;

/// Whether `error` says that no trusted key has signed what the name of the running plugin stands for.
fn is_unsigned(running: &PluginSource, wanted: &PluginSource, error: &Error) -> bool {
    running == wanted
        && matches!(running, PluginSource::Registry(_))
        && error.code() == Code::Unsigned
}

#[derive(Default)]
pub(super) struct FileFeed {
    undo: SwapHistory<Loaded, MOST_UNDONE>,
    /// The files that the last reload read, as they were just before.
    files: Files,
    /// What was rolled back. The config still names it, but only `reload` brings it back.
    shunned_policies: BTreeMap<String, Version>,
    shunned_provider: Option<ProviderVersion>,
    /// As of the last reload, if there was one.
    keys: Option<Keys>,
}

#[derive(Clone, Default, PartialEq)]
struct Files(BTreeMap<PathBuf, Option<(u64, u64, i64, i64)>>);

impl Files {
    fn add(&mut self, path: PathBuf) {
        let stamp = path
            .metadata()
            .ok()
            .map(|file| (file.ino(), file.size(), file.ctime(), file.ctime_nsec()));
        self.0.insert(path, stamp);
    }

    fn as_they_are_now(&self) -> Self {
        let mut now = Self::default();
        self.0.keys().for_each(|path| now.add(path.clone()));
        now
    }
}

impl Controller {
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
            let read = self.feed.lock().await.files.clone();
            let now = read.as_they_are_now();
            is_due = now != read && now == before;
            before = now;
        }
    }

    /// A provider that is unchanged is left out of the result.
    pub(super) async fn reload(self: &Arc<Self>, is_asked: bool) -> Result<Vec<Swap>> {
        if matches!(self.source, Source::Requests) {
            return Ok(Vec::new());
        }
        let feed = &mut *self.feed.lock().await;
        if is_asked {
            (feed.shunned_policies, feed.shunned_provider) = Default::default();
        }
        let cluster = &self.context.cluster;
        feed.files = Files::default();
        cluster
            .config()
            .file
            .iter()
            .for_each(|file| feed.files.add(file.clone()));
        let consented = async {
            let config = cluster.reread_config()?;
            if config.is_found {
                let request = ConsentRequest::of_file(cluster.host(), config.clone()).await;
                // A provider that does not start is refused below, and jobs can read nothing through it.
                let request = request.ok().flatten().or_else(|| {
                    ConsentRequest::of(&config, &Grants::default(), cluster.host().environment())
                });
                request
                    .iter()
                    .try_for_each(|request| request.obtain(cluster.host().environment(), None))?;
            }
            Ok::<_, Error>(config)
        };
        let config = consented.await.inspect_err(|error| {
            self.jobs
                .lock()
                .values_mut()
                .for_each(|entry| entry.refused = Some(error.to_string()));
        })?;
        let wanted = self.wanted(&config);
        for source in wanted
            .values()
            .map(|job| &job.policy().plugin)
            .chain([&config.provider.plugin])
        {
            match source {
                PluginSource::File(path) => feed.files.add(path.clone()),
                PluginSource::Registry(name) if is_asked => {
                    nodeferry_registry::ask_again(cluster.host().environment(), &name.parse()?);
                }
                _ => {}
            }
        }

        let keys = config.trust.as_ref().map(|trust| trust.fingerprint().ok());
        let has_new_keys = feed.keys.replace(keys).is_some_and(|before| before != keys);
        let provider = self.swap_provider(&config, feed).await;
        let refuse = |mut error: Error| {
            let is_distrusted = has_new_keys
                && is_unsigned(
                    &cluster.config().provider.plugin,
                    &config.provider.plugin,
                    &error,
                );
            if cluster.revoke_beyond(&config, is_distrusted) {
                error = error
                    .context("the old provider stays, without what the config has taken from it");
            }
            Some(Swap::refused(None, &config.provider.plugin, &error))
        };
        let provider = provider.unwrap_or_else(refuse);
        // A rollback must not bring back what the config has taken away.
        feed.undo.retain(|undo| match &undo.before {
            _ if has_new_keys => false,
            Loaded::Provider(earlier) => !earlier.revoke_beyond(&config, false),
            Loaded::Policy(_) => undo
                .job
                .as_ref()
                .is_some_and(|job| wanted.contains_key(job)),
        });
        let provider_error = provider.as_ref().and_then(|swap| swap.error.clone());
        let mut swaps = Vec::from_iter(provider);
        let mut unstarted = BTreeMap::new();
        for (name, job) in &wanted {
            let swap = self.update(name, job, &config, feed).await;
            let swap = match swap {
                Ok(swap) => swap,
                Err(error) => {
                    self.refuse_update(name, job, &config, has_new_keys, error)
                        .await
                }
            };
            match self.jobs.lock().get_mut(name) {
                Some(entry) => entry.refused = swap.error.clone().or(provider_error.clone()),
                None => unstarted.extend(
                    swap.error
                        .clone()
                        .map(|error| (name.clone(), Unstarted::new(name, Some(job), error))),
                ),
            }
            swaps.push(swap);
        }
        *self.unstarted.lock() = unstarted;
        swaps
            .iter()
            .filter(|swap| swap.outcome == SwapOutcome::Refused)
            .for_each(|swap| self.announce(swap));
        swaps.extend(
            Offer::new(self)
                .keeping_only(wanted.into_keys().collect())
                .apply()
                .await,
        );
        Ok(swaps)
    }

    async fn swap_provider(
        self: &Arc<Self>,
        config: &Config,
        feed: &mut FileFeed,
    ) -> Result<Option<Swap>> {
        let Some(update) = self
            .check_provider(config, feed.shunned_provider.as_ref())
            .await?
        else {
            return Ok(None);
        };
        feed.undo.push(Undo {
            job: None,
            before: Loaded::Provider(Arc::clone(&update.holder)),
        });
        Ok(Offer::new(self)
            .with_provider(Some(update))
            .apply()
            .await
            .pop())
    }

    async fn update(
        self: &Arc<Self>,
        name: &str,
        config: &JobConfig,
        whole: &Config,
        feed: &mut FileFeed,
    ) -> Result<Swap> {
        let before = self
            .jobs
            .lock()
            .get(name)
            .and_then(|entry| entry.version.clone());
        let rigour = Rigour::Strict(feed.shunned_policies.get(name));
        let swap = self
            .apply_one(self.check_update(name, config, whole, rigour).await?)
            .await;
        if let (SwapOutcome::Swapped, Some(before)) = (swap.outcome, before) {
            feed.undo.push(Undo {
                job: Some(name.to_owned()),
                before: Loaded::Policy(Box::new(before)),
            });
            feed.shunned_policies.remove(name);
        }
        Ok(swap)
    }

    /// The old policy stays, unless it is the one that no trusted key has signed. The job must go on, so
    /// a built-in that holds checkpoints and prunes nothing then takes its place.
    async fn refuse_update(
        self: &Arc<Self>,
        name: &str,
        job: &JobConfig,
        whole: &Config,
        has_new_keys: bool,
        mut error: Error,
    ) -> Swap {
        let running = self
            .jobs
            .lock()
            .get(name)
            .and_then(|entry| entry.version.clone());
        if has_new_keys
            && running.is_some_and(|version| {
                is_unsigned(&version.config.plugin, &job.policy().plugin, &error)
            })
        {
            let policy = Some(PluginConfig::built_in("checkpoints"));
            let stand_in = JobConfig {
                policy,
                ..job.clone()
            };
            if let Ok(update) = self
                .check_update(name, &stand_in, whole, Rigour::Resuming)
                .await
            {
                self.apply_one(update).await;
                error = error.context("`checkpoints` runs in its place");
            }
        }
        Swap::refused(Some(name), &job.policy().plugin, &error)
    }

    async fn apply_one(self: &Arc<Self>, update: Update) -> Swap {
        Offer::new(self).with_update(update).apply().await.remove(0)
    }

    pub(super) async fn roll_back(self: &Arc<Self>, which: &Rollback) -> Result<Swap> {
        let feed = &mut *self.feed.lock().await;
        let started = Instant::now();
        let nothing = || {
            Error::failure(
                "there is no such swap to undo: a watch remembers only those that it made itself",
            )
        };
        // A rollback that is refused leaves the history as it was.
        let mut rest = feed.undo.clone();
        let Undo { job: name, before } = rest.take(which).ok_or_else(nothing)?;
        let offer = match before {
            Loaded::Policy(earlier) => {
                let name = name.ok_or_else(nothing)?;
                let Entry { job, version, .. } =
                    self.jobs.lock().get(&name).cloned().ok_or_else(nothing)?;
                let update = Update::to_policy(job, *earlier, started).await?;
                if let Some(version) = version {
                    feed.shunned_policies.entry(name).or_insert(version);
                }
                Offer::new(self).with_update(update)
            }
            Loaded::Provider(earlier) => {
                let update = self.check_opened_provider(earlier, started).await?;
                feed.shunned_provider.get_or_insert(self.provider_version());
                Offer::new(self).with_provider(Some(update))
            }
        };
        feed.undo = rest;
        Ok(offer.apply().await.remove(0))
    }
}
