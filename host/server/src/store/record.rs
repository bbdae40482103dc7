//! What is stored of clusters and plugins. These shapes are a part of the store's schema.

use std::collections::BTreeMap;

use nodeferry_base::{Error, ErrorKind, Result};
use nodeferry_jobs::{Rollback, SwapHistory, Time, Undo};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

const MOST_UNDONE: usize = 8;
const MOST_VERSIONS: usize = 10;

type Document = Map<String, Value>;

/// Documents are kept as they were sent, since what they mean depends on the tenant's rights.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct ClusterRecord {
    /// Without its `sync`. None for the cluster of the owner's command line.
    pub(crate) config: Option<Document>,
    pub(crate) jobs: BTreeMap<String, JobRecord>,
    /// Each with the job's `policy`, if it had one, or the config's `provider`.
    undo: SwapHistory<Option<Value>, MOST_UNDONE>,
    /// One more than that of the record which it was made from.
    #[serde(default)]
    pub(crate) revision: u64,
    /// The manifest's digest for each `oci://` name.
    #[serde(default)]
    pub(crate) pins: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct JobRecord {
    pub(crate) config: Document,
    /// Whether it came with the cluster's config, and so goes with one that lacks it.
    of_config: bool,
}

impl ClusterRecord {
    /// The config, with every job in its `sync`.
    pub(crate) fn document(&self) -> Option<Value> {
        let mut document = self.config.clone()?;
        let jobs = self
            .jobs
            .iter()
            .map(|(name, job)| (name.clone(), job.config.clone().into()));
        document.insert("sync".to_owned(), Value::Object(jobs.collect()));
        Some(document.into())
    }

    pub(crate) fn provider(&self) -> Value {
        self.config
            .as_ref()
            .and_then(|config| config.get("provider"))
            .cloned()
            .unwrap_or_default()
    }

    pub(crate) fn job_names(&self) -> Vec<String> {
        self.jobs.keys().cloned().collect()
    }

    pub(crate) fn job_count(&self) -> usize {
        self.jobs.len()
    }

    /// How many of its jobs are new since `before`, or have another source or destination.
    pub(crate) fn count_new_ends(&self, before: &Self) -> usize {
        let is_known = |name: &String, job: &JobRecord| {
            let same = |known: &JobRecord| {
                ["from", "to"]
                    .iter()
                    .all(|end| known.config.get(*end) == job.config.get(*end))
            };
            before.jobs.get(name).is_some_and(same)
        };
        self.jobs
            .iter()
            .filter(|(name, job)| !is_known(name, job))
            .count()
    }

    /// Jobs that came with an earlier config go, unless this one has them too.
    pub(crate) fn with_config(&self, config: Document) -> Result<Self> {
        let mut jobs = self.jobs.clone();
        jobs.retain(|_, job| !job.of_config);
        self.with_config_over(jobs, config)
    }

    pub(crate) fn with_config_keeping_jobs(&self, config: Document) -> Result<Self> {
        self.with_config_over(self.jobs.clone(), config)
    }

    fn with_config_over(
        &self,
        mut jobs: BTreeMap<String, JobRecord>,
        mut config: Document,
    ) -> Result<Self> {
        let listed = serde_json::from_value(config.remove("sync").unwrap_or_default());
        let listed: Option<BTreeMap<String, Document>> =
            listed.map_err(|_| Error::usage("sync: write a mapping from names to jobs"))?;
        jobs.extend(listed.into_iter().flatten().map(|(name, config)| {
            (
                name,
                JobRecord {
                    config,
                    of_config: true,
                },
            )
        }));
        Ok(self.followed_by(Some(config), jobs))
    }

    /// With one more job, which counts as having come with the config.
    pub(crate) fn with_job_of_config(&self, name: &str, config: Document) -> Self {
        let mut jobs = self.jobs.clone();
        jobs.insert(
            name.to_owned(),
            JobRecord {
                config,
                of_config: true,
            },
        );
        self.followed_by(self.config.clone(), jobs)
    }

    /// None takes the job out.
    pub(crate) fn with_job(&self, name: &str, config: Option<Document>) -> Self {
        let mut jobs = self.jobs.clone();
        let of_config = jobs.remove(name).is_some_and(|job| job.of_config);
        jobs.extend(config.map(|config| (name.to_owned(), JobRecord { config, of_config })));
        self.followed_by(self.config.clone(), jobs)
    }

    fn followed_by(&self, config: Option<Document>, jobs: BTreeMap<String, JobRecord>) -> Self {
        let swap = |job: Option<&String>, key, before: &Document, after: &Document| {
            let section = before.get(key);
            (section != after.get(key)).then(|| Undo {
                job: job.cloned(),
                before: section.cloned(),
            })
        };
        let mut undo = self.undo.clone();
        undo.retain(|undo| undo.job.as_ref().is_none_or(|job| jobs.contains_key(job)));
        if let (Some(before), Some(after)) = (&self.config, &config) {
            swap(None, "provider", before, after)
                .into_iter()
                .for_each(|swap| undo.push(swap));
        }
        for (name, after) in &jobs {
            let swapped = self
                .jobs
                .get(name)
                .and_then(|job| swap(Some(name), "policy", &job.config, &after.config));
            swapped.into_iter().for_each(|swap| undo.push(swap));
        }
        Self {
            config,
            jobs,
            undo,
            revision: self.revision + 1,
            pins: self.pins.clone(),
        }
    }

    /// Also returns the job whose policy goes back, or none for the provider.
    pub(crate) fn rolled_back(&self, which: &Rollback) -> Option<(Self, Option<String>)> {
        let mut record = Self {
            revision: self.revision + 1,
            ..self.clone()
        };
        let Undo {
            job,
            before: section,
        } = record.undo.take(which)?;
        let (document, key) = match &job {
            Some(job) => (&mut record.jobs.get_mut(job)?.config, "policy"),
            None => (record.config.as_mut()?, "provider"),
        };
        match section {
            Some(section) => document.insert(key.to_owned(), section),
            None => document.remove(key),
        };
        Some((record, job))
    }

    /// Whether its provider or a policy is the plugin that configs name as `source`.
    pub(crate) fn uses(&self, source: &str) -> bool {
        let provider = self
            .config
            .iter()
            .filter_map(|config| config.get("provider"));
        let policies = self
            .jobs
            .values()
            .filter_map(|job| job.config.get("policy"));
        provider
            .chain(policies)
            .any(|section| section["plugin"] == source)
    }
}

/// A plugin that configs name as `uploaded:NAME`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Plugin")]
pub struct PluginRecord {
    pub name: String,
    /// The digest of the version in force.
    pub active: String,
    /// The versions that were in force before it. A rollback returns to the last.
    pub(crate) earlier: Vec<String>,
    /// The last that were uploaded, oldest first.
    pub versions: Vec<Version>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "PluginVersion")]
pub struct Version {
    pub digest: String,
    /// `provider` or `policy`.
    pub kind: String,
    /// In the plugin's own words.
    pub version: String,
    pub summary: String,
    pub(crate) bytes: u64,
    pub(crate) signature: Option<String>,
    pub(crate) uploaded: Time,
}

impl PluginRecord {
    /// A first version is in force at once.
    pub(crate) fn new(name: &str, first: Version) -> Self {
        Self {
            name: name.to_owned(),
            active: first.digest.clone(),
            earlier: Vec::new(),
            versions: vec![first],
        }
    }

    /// The oldest makes room, unless it is in force or a rollback would return to it.
    pub(crate) fn with_version(mut self, new: Version) -> Self {
        self.versions.retain(|version| version.digest != new.digest);
        let is_spare = |Version { digest, .. }: &Version| {
            *digest != self.active && Some(digest) != self.earlier.last()
        };
        if let Some(index) = self
            .versions
            .iter()
            .position(is_spare)
            .filter(|_| self.versions.len() >= MOST_VERSIONS)
        {
            let dropped = self.versions.remove(index);
            self.earlier.retain(|digest| *digest != dropped.digest);
        }
        self.versions.push(new);
        self
    }

    /// With no digest, the last upload.
    pub(crate) fn activated(mut self, digest: Option<&str>) -> Result<Self> {
        let digest = self.version(digest)?.digest.clone();
        if digest != self.active {
            self.earlier
                .push(std::mem::replace(&mut self.active, digest));
            self.earlier
                .drain(..self.earlier.len().saturating_sub(MOST_VERSIONS));
        }
        Ok(self)
    }

    pub(crate) fn rolled_back(mut self) -> Result<Self> {
        self.active = self.earlier.pop().ok_or_else(|| {
            Error::new(
                ErrorKind::Conflict,
                format!("plugin {} has no activation to undo", self.name),
            )
        })?;
        Ok(self)
    }

    pub(crate) fn version(&self, digest: Option<&str>) -> Result<&Version> {
        let found = self
            .versions
            .iter()
            .rfind(|version| digest.is_none_or(|digest| version.digest == digest));
        found.ok_or_else(|| {
            let message = format!(
                "plugin {0} has no such version. GET /v1/plugins/{0} lists them",
                self.name
            );
            Error::new(ErrorKind::NotFound, message)
        })
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Abandoned {
    pub(crate) cluster: String,
    pub(crate) provider: Value,
    pub(crate) nodes: u64,
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn version(number: usize) -> Version {
        let (kind, version, summary, signature) = Default::default();
        Version {
            digest: number.to_string(),
            kind,
            version,
            summary,
            bytes: 0,
            signature,
            uploaded: Time::now(),
        }
    }

    #[test]
    fn rollback_of_one_job_leaves_later_swaps_of_others() {
        let put =
            |record: ClusterRecord, name, job| record.with_job(name, from_value(job).unwrap());
        let record = put(
            put(ClusterRecord::default(), "a", json!({})),
            "b",
            json!({}),
        );
        let record = put(
            put(record, "a", json!({"policy": 1})),
            "b",
            json!({"policy": 2}),
        );
        let (record, job) = record.rolled_back(&Rollback::Job("a".into())).unwrap();
        assert_eq!(
            (job.as_deref(), record.jobs["a"].config.len()),
            (Some("a"), 0)
        );
        assert_eq!(record.jobs["b"].config["policy"], 2);
        assert!(record.rolled_back(&Rollback::Provider).is_none());
        assert!(
            put(record, "b", Value::Null)
                .rolled_back(&Rollback::Latest)
                .is_none()
        );
    }

    #[test]
    fn uploads_push_out_neither_the_active_version_nor_the_one_before() {
        let record = PluginRecord::new("p", version(0))
            .with_version(version(1))
            .activated(None)
            .unwrap();
        let record = (2..30)
            .map(version)
            .fold(record, PluginRecord::with_version);
        let digests: Vec<_> = record
            .versions
            .iter()
            .map(|version| version.digest.as_str())
            .collect();
        assert_eq!(
            (&digests[..3], digests.len()),
            (&["0", "1", "22"][..], MOST_VERSIONS)
        );
        assert_eq!(record.rolled_back().unwrap().active, "0");
    }
}
