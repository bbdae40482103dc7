//! What this machine lately did to the cluster, kept in the plugin's state.
//!
//! EC2 may take a while to show a launch, a tag or a termination, and the contract promises each at once.
//! Lists lay these notes over what EC2 says. Losing them costs only that, and a few requests.

use std::collections::{BTreeMap, BTreeSet};

use nodeferry_sdk::provider::{state, system};
use nodeferry_sdk::{Error, Instant, Pairs, Result, log};
use serde::{Deserialize, Serialize};

use crate::config::Config;
use crate::instance::Instance;

const VERSION: u32 = 1;
/// AWS advises waiting up to five minutes for an instance to show.
const LAG_MS: u64 = 300_000;
/// Short, since a note that EC2 has not confirmed also hides a later change from another machine.
const TAG_LAG_MS: u64 = 10_000;

#[derive(Default, Serialize, Deserialize)]
struct Stored {
    version: u32,
    /// One cluster name may be in use in several regions and accounts.
    places: BTreeMap<String, serde_json::Value>,
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Memory {
    /// Seen with the cluster's tag. Changing one of these needs no request to find out whose it is.
    pub(crate) own: BTreeSet<String>,
    pub(crate) launches: Vec<Launched>,
    /// Listed so soon after their launch, by whichever machine, that other actions may not know them yet.
    #[serde(default)]
    young: BTreeMap<String, Instant>,
    /// By launch: the subnet that was last tried, if not the first, and when.
    pub(crate) subnets: BTreeMap<String, (usize, Instant)>,
    pub(crate) tags: Vec<Tagged>,
    pub(crate) terminated: BTreeMap<String, Instant>,
}

#[derive(PartialEq, Serialize, Deserialize)]
pub(crate) struct Launched {
    pub(crate) at: Instant,
    pub(crate) token: String,
    pub(crate) tags: Pairs,
    /// Ids and private addresses.
    pub(crate) instances: BTreeMap<String, Option<String>>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Tagged {
    pub(crate) at: Instant,
    pub(crate) id: String,
    pub(crate) tag: (String, String),
}

fn place(config: &Config) -> String {
    format!(
        "{} {}",
        config.region,
        config.profile.as_deref().unwrap_or_default()
    )
}

impl Stored {
    fn memory(&self, config: &Config) -> Result<Memory> {
        if self.version > VERSION {
            return Err(Error::other(
                "a newer nodeferry has written this cluster's state. Upgrade this one",
            ));
        }
        let mut memory = self
            .places
            .get(&place(config))
            .map(Memory::deserialize)
            .transpose()?
            .unwrap_or_default();
        let now = system::now();
        let is_within = |lag, at: Instant| now.abs_diff(at) < lag;
        memory
            .launches
            .retain(|launch| is_within(LAG_MS, launch.at));
        memory.young.retain(|_, at| is_within(LAG_MS, *at));
        memory.subnets.retain(|_, (_, at)| is_within(LAG_MS, *at));
        memory
            .tags
            .retain(|tagged| is_within(TAG_LAG_MS, tagged.at));
        memory.terminated.retain(|_, at| is_within(LAG_MS, *at));
        Ok(memory)
    }
}

impl Memory {
    pub(crate) fn load(config: &Config) -> Result<Self> {
        state::load::<Stored>()?.memory(config)
    }

    /// A failure is only logged: what is to be noted has happened, and the caller must hear of it.
    pub(crate) fn note(config: &Config, mut change: impl FnMut(&mut Self)) {
        let noted = state::update(|stored: &mut Stored| {
            let mut memory = stored.memory(config)?;
            change(&mut memory);
            stored.version = VERSION;
            stored
                .places
                .insert(place(config), serde_json::to_value(memory)?);
            Ok(())
        });
        if let Err(error) = noted {
            log::warn(format!(
                "lists may lag behind changes, which cannot be noted: {}",
                error.message
            ));
        }
    }

    /// Takes in instances that EC2 listed as the cluster's.
    pub(crate) fn see<'a>(&mut self, instances: impl IntoIterator<Item = &'a Instance>) {
        let now = system::now();
        for instance in instances {
            self.own.insert(instance.id.clone());
            if let Some(at) = instance.created.filter(|at| now.abs_diff(*at) < LAG_MS) {
                self.young.insert(instance.id.clone(), at);
            }
        }
    }

    /// Whether EC2 may not have heard of it yet.
    pub(crate) fn is_new(&self, id: &str) -> bool {
        self.young.contains_key(id)
            || self
                .launches
                .iter()
                .any(|launch| launch.instances.contains_key(id))
    }
}
