//! Turns what a tenant sends into configs that keep within its rights. It may narrow them, and any
//! attempt to widen them is refused by name, never trimmed in silence.

use std::fmt::Display;
use std::path::{Component, Path};

use humantime::format_duration;
use nodeferry_base::size::spell_size;
use nodeferry_base::{Error, ErrorKind, Result};
use nodeferry_bucket::BucketUrl;
use nodeferry_cluster::Config;
use nodeferry_cluster::config::JobConfig;
use nodeferry_cluster::config::document::{Fault, Item};
use nodeferry_cluster::place::Place;
use nodeferry_registry::{Reference, Trust};
use nodeferry_runtime::{Grants, Limits, PluginSource};
use serde_json::Value;

use super::rights::Bounds;
use super::{Rights, secret};

/// The jail opens a path name by name, so the system does not keep one from getting too deep to remove.
const MOST_NAMES: usize = 128;
const LONGEST_PATH: usize = 4096;

fn denied(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Denied, message)
}

fn at(key: impl Display) -> impl FnOnce(Error) -> Error {
    move |error| error.context(key)
}

fn malformed(what: &str) -> impl FnOnce(Fault) -> Error {
    move |fault| fault.in_file(Path::new(what))
}

impl Rights {
    /// The config of `cluster`, whose name `json` need not repeat.
    pub(crate) fn config(&self, cluster: &str, json: &Value) -> Result<Config> {
        let mut named = json.clone();
        if let Some(keys) = named.as_object_mut() {
            keys.entry("cluster").or_insert_with(|| cluster.into());
        }
        let mut config =
            Config::decode(&self.document(&named)?).map_err(malformed("the config"))?;
        if config.cluster != cluster {
            let written = config.cluster;
            return Err(Error::usage(format!(
                "the config is for cluster {written}, not {cluster}. Change one"
            )));
        }
        let Some(bounds) = &self.bounds else {
            return config.anchored(&self.environment);
        };

        if let Some(name) = config.credentials.keys().next() {
            let remedy = "Leave it out, and use the name of one that the operator gave the tenant";
            return Err(denied(format!(
                "credentials.{name}: only the operator defines credentials. {remedy}"
            )));
        }
        config.credentials = bounds.credentials.clone();
        bounds
            .check_plugin(&config.provider.plugin)
            .map_err(at("provider.plugin"))?;
        // Never none, or a built-in would get whatever its config implies.
        config.provider.grants = Some(bounds.narrow_grants(config.provider.grants)?);
        config.trust = bounds
            .narrow_trust(config.trust.as_ref())
            .map_err(at("trust.keys"))?;
        config.limits = narrow_limits(&config.limits, &json["limits"], &self.limits)?;
        for (name, job) in &mut config.sync {
            *job = self.confine_job(job.clone(), bounds, &format!("sync.{name}."))?;
        }
        Ok(config)
    }

    pub(crate) fn job(&self, json: &Value) -> Result<JobConfig> {
        let job: JobConfig = self
            .document(json)?
            .decode()
            .map_err(malformed("the job"))?;
        match &self.bounds {
            Some(bounds) => self.confine_job(job, bounds, ""),
            None => job.anchored(&self.environment),
        }
    }

    /// One end of a copy.
    pub(crate) fn place(&self, text: &str) -> Result<Place> {
        let place = Place::parse(text)?;
        if self.bounds.is_some() {
            self.confine_place(place)
        } else {
            place.within(&self.environment)
        }
    }

    fn document(&self, json: &Value) -> Result<Item> {
        if self.bounds.is_none() {
            let json = &secret::revealed(json.clone()).unwrap_or_else(|| json.clone());
            return Ok(Item::from(json)
                .expanded(&self.environment)
                .map_err(malformed("the config"))?
                .0);
        }
        match inclusion(json) {
            None => secret::revealed(json.clone()).map(|json| Item::from(&json)).ok_or_else(|| {
                Error::usage(
                    "a `$secret` holds no text, as in a config that was read back. Put the text in it",
                )
            }),
            Some(key) => Err(denied(format!(
                "{key}: the server reads no file or variable for a tenant. Send the text in its place"
            ))),
        }
    }

    /// `keys` lead to the job.
    fn confine_job(&self, job: JobConfig, bounds: &Bounds, keys: &str) -> Result<JobConfig> {
        let place = |key: &str, place| {
            self.confine_place(place)
                .map_err(at(format!("{keys}{key}")))
        };
        bounds
            .check_plugin(&job.policy().plugin)
            .map_err(at(format!("{keys}policy.plugin")))?;
        Ok(JobConfig {
            from: place("from", job.from)?,
            to: place("to", job.to)?,
            upload: job
                .upload
                .map(|bucket| place("upload", bucket))
                .transpose()?,
            ..job
        })
    }

    /// The jail and the host check each path and bucket again as it is used, when links are known and
    /// `{node}` is filled in.
    fn confine_place(&self, place: Place) -> Result<Place> {
        let anchored = place.clone().anchored(self.folder(), Some(self.folder()))?;
        // What looked like a pod's path may have turned out to be the tenant's own.
        let place = match anchored {
            Place::Driver(_) if place.names_pod() => Place::Driver(place.to_string().into()),
            _ => place,
        };
        let stays = |step| matches!(step, Component::Normal(_) | Component::CurDir);
        match &place {
            Place::Driver(path) if !path.components().all(stays) => {
                let remedy = "Write a relative path with no `..`, as in ./results";
                return Err(denied(format!(
                    "{place} is not inside the tenant's folder. {remedy}"
                )));
            }
            Place::Driver(path)
                if path.as_os_str().len() > LONGEST_PATH || path.iter().count() > MOST_NAMES =>
            {
                return Err(Error::usage(format!(
                    "the path has more than {MOST_NAMES} names or {LONGEST_PATH} bytes. Shorten it"
                )));
            }
            Place::Bucket(url) => {
                _ = url
                    .parse::<BucketUrl>()?
                    .environment_within(&self.environment)?
            }
            Place::Driver(_) | Place::Node { .. } => {}
        }
        Ok(anchored)
    }
}

/// The keys that lead to the first `$file` or `$env`.
fn inclusion(json: &Value) -> Option<String> {
    let below = |key: &dyn Display, value: &Value| Some(format!("{key}.{}", inclusion(value)?));
    match json {
        Value::Object(entries) => entries.iter().find_map(|(key, value)| match key.as_str() {
            "$file" | "$env" => Some(key.clone()),
            _ => below(key, value),
        }),
        Value::Array(items) => items
            .iter()
            .enumerate()
            .find_map(|(index, item)| below(&index, item)),
        _ => None,
    }
}

impl Bounds {
    fn check_plugin(&self, source: &PluginSource) -> Result<()> {
        let upload = "Upload it, and name it as uploaded:NAME";
        match source {
            PluginSource::BuiltIn(_) | PluginSource::Uploaded(_) => Ok(()),
            PluginSource::File(_) => Err(denied(format!(
                "{source} is a file, and the server loads none for a tenant. {upload}"
            ))),
            PluginSource::Registry(name) => {
                let reference: Reference = name.parse()?;
                if self.registries.iter().any(|prefix| reference.is_in(prefix)) {
                    return Ok(());
                }
                let known = choice(self.registries.iter());
                Err(denied(format!(
                    "{source} is in none of the tenant's registries ({known}). {upload}"
                )))
            }
        }
    }

    fn narrow_grants(&self, wanted: Option<Grants>) -> Result<Grants> {
        let Some(wanted) = wanted else {
            return Ok(self.grants.clone());
        };
        let Some((key, excess)) = wanted.beyond(&self.grants) else {
            return Ok(wanted);
        };
        Err(denied(format!(
            "provider.grants.{key}: the tenant has no grant for {excess}. Leave that out, or ask the operator"
        )))
    }

    fn narrow_trust(&self, wanted: Option<&Trust>) -> Result<Option<Trust>> {
        let Some(wanted) = wanted else {
            return Ok(self.trust.clone());
        };
        let Some(trust) = &self.trust else {
            return Err(denied(
                "only the operator adds keys, and the tenant has none. Leave out `trust`",
            ));
        };
        trust.narrowed(wanted).map(Some).map_err(|unknown| {
            let known = choice(
                trust
                    .key_files()
                    .iter()
                    .filter_map(|file| Some(file.file_name()?.display())),
            );
            denied(format!(
                "{} is not one of the tenant's keys. Choose from: {known}",
                unknown.display()
            ))
        })
    }
}

fn choice(names: impl Iterator<Item = impl Display>) -> String {
    let names = Vec::from_iter(names.map(|name| name.to_string()));
    if names.is_empty() {
        "it has none".to_owned()
    } else {
        names.join(", ")
    }
}

/// A limit that is not among the `written` ones is the tenant's.
fn narrow_limits(wanted: &Limits, written: &Value, most: &Limits) -> Result<Limits> {
    fn narrow<T: Ord>(
        key: &str,
        written: &Value,
        wanted: T,
        most: T,
        spell: fn(T) -> String,
    ) -> Result<T> {
        match written[key] {
            Value::Null => Ok(most),
            _ if wanted <= most => Ok(wanted),
            _ => Err(denied(format!(
                "limits.{key}: the most that the tenant may set is {}. Lower it, or ask the operator",
                spell(most)
            ))),
        }
    }
    let time = |key, wanted, most| {
        narrow(key, written, wanted, most, |most| {
            format_duration(most).to_string()
        })
    };
    let size = |key, wanted, most| narrow(key, written, wanted, most, spell_size);
    Ok(Limits {
        provider_cpu_time: time(
            "provider_cpu_time",
            wanted.provider_cpu_time,
            most.provider_cpu_time,
        )?,
        policy_cpu_time: time(
            "policy_cpu_time",
            wanted.policy_cpu_time,
            most.policy_cpu_time,
        )?,
        wall_time: time("wall_time", wanted.wall_time, most.wall_time)?,
        memory: size("memory", wanted.memory, most.memory)?,
        compile_cpu_time: time(
            "compile_cpu_time",
            wanted.compile_cpu_time,
            most.compile_cpu_time,
        )?,
        compile_wall_time: time(
            "compile_wall_time",
            wanted.compile_wall_time,
            most.compile_wall_time,
        )?,
        compile_memory: size("compile_memory", wanted.compile_memory, most.compile_memory)?,
        max_nodes: match wanted.max_nodes.zip(most.max_nodes) {
            Some((wanted, most)) => Some(narrow("max_nodes", written, wanted, most, |most| {
                most.to_string()
            })?),
            None => wanted.max_nodes.or(most.max_nodes),
        },
    })
}
