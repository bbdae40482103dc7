//! Launches instances once, however often it is asked to.
//!
//! EC2 acts once on each client token, but only for one set of parameters. So each subnet gets a token of
//! its own, and all of a launch's tokens start alike, by which a repeat finds its instances.

use nodeferry_sdk::provider::{Launch, system};
use nodeferry_sdk::{Error, ErrorKind, Result, log};

use crate::api::{self, pair};
use crate::instance::Instance;
use crate::memory::{Launched, Memory};
use crate::parameters::{NodeConfig, Plan};
use crate::{Cluster, list};

/// FNV-1a. A key may be any text, and a token is at most 64 ASCII characters.
fn stem(cluster: &str, key: &str) -> String {
    let mix =
        |hash: u128, byte| (hash ^ u128::from(byte)).wrapping_mul(0x0100_0000_0000_0000_0000_013b);
    format!(
        "{:032x}",
        format!("{cluster}/{key}")
            .bytes()
            .fold(0x6c62_272e_07bb_0142_62b8_2175_6295_c58d, mix)
    )
}

pub(crate) fn launch(cluster: &Cluster, launch: &Launch) -> Result<Vec<Instance>> {
    let plan = launch
        .config::<NodeConfig>()?
        .plan(&cluster.name, &launch.tags)?;
    let (stem, count) = (
        stem(&cluster.name, &launch.idempotency_key),
        launch.count as usize,
    );
    let mut instances = if launch.has_fresh_key() {
        Vec::new()
    } else {
        list::in_any_state(cluster, None)?
    };
    instances.retain(|instance| instance.token.starts_with(&stem));
    instances.truncate(count);
    if instances.len() == count {
        return Ok(instances);
    }
    let launched = match instances.first() {
        // A launch is all or none, so the rest exist and the list lags. The same request names them all.
        Some(Instance { token, .. }) => {
            let index = token
                .rsplit('-')
                .next()
                .and_then(|index| index.parse::<usize>().ok());
            let subnet = index.and_then(|index| plan.subnets.get(index)?.as_deref());
            run(cluster, &plan, subnet, token.clone(), count)
        }
        None => in_some_subnet(cluster, &plan, &stem, count),
    };
    launched.map_err(|error| {
        let category = Some(api::code(&error).to_owned()).filter(|code| !code.is_empty());
        Error {
            launch_category: category,
            ..error
        }
    })
}

/// As Ray does, it prefers the first subnet, which keeps a cluster in one zone.
fn in_some_subnet(
    cluster: &Cluster,
    plan: &Plan,
    stem: &str,
    count: usize,
) -> Result<Vec<Instance>> {
    let config = &cluster.config;
    // A request that got no answer may have launched what EC2 does not list yet. If an earlier subnet has
    // room by now, going back to it would launch them twice.
    let mut index = Memory::load(config)?
        .subnets
        .get(stem)
        .map_or(0, |(index, _)| *index);
    loop {
        let subnet = plan.subnets.get(index).and_then(Option::as_deref);
        match run(cluster, plan, subnet, format!("{stem}-{index}"), count) {
            Err(error) if api::is_local_shortage(api::code(&error)) => {
                index += 1;
                if index >= plan.subnets.len() {
                    Memory::note(config, |memory| _ = memory.subnets.remove(stem));
                    return Err(error);
                }
                log::info(format!(
                    "{}. Trying the next subnet",
                    error.message.trim_end_matches('.')
                ));
                Memory::note(config, |memory| {
                    _ = memory
                        .subnets
                        .insert(stem.to_owned(), (index, system::now()))
                });
            }
            outcome => return outcome,
        }
    }
}

/// All or none, so that a failure leaves nothing behind.
fn run(
    cluster: &Cluster,
    plan: &Plan,
    subnet: Option<&str>,
    token: String,
    count: usize,
) -> Result<Vec<Instance>> {
    let mut parameters = plan.parameters.clone();
    parameters.extend([
        pair("MinCount", count.to_string()),
        pair("MaxCount", count.to_string()),
        pair("ClientToken", &token),
    ]);
    parameters.extend(subnet.map(|subnet| pair("SubnetId", subnet)));
    let mut instances: Vec<Instance> =
        api::call(&cluster.config, "RunInstances", &parameters, |answer| {
            answer.items("instancesSet").map(Instance::read).collect()
        })?;
    for instance in &mut instances {
        instance.tags.clone_from(&plan.tags);
    }
    Memory::note(&cluster.config, |memory| {
        let instances = instances
            .iter()
            .map(|instance| (instance.id.clone(), instance.private_address.clone()));
        let launched = Launched {
            at: system::now(),
            token: token.clone(),
            tags: plan.tags.clone(),
            instances: instances.collect(),
        };
        memory.own.extend(launched.instances.keys().cloned());
        memory.launches.push(launched);
    });
    if instances.len() < count {
        let message = format!("EC2 launched only {} of {count} instances", instances.len());
        return Err(Error::new(ErrorKind::NoCapacity, message));
    }
    Ok(instances)
}
