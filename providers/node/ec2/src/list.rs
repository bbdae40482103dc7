//! The cluster's instances: what EC2 says, and what it has yet to catch up with.

use std::collections::BTreeMap;

use nodeferry_sdk::provider::Filter;
use nodeferry_sdk::{Pairs, Result};

use crate::api::{self, numbered, pair};
use crate::instance::{Instance, is_id};
use crate::memory::Memory;
use crate::{Cluster, tags};

const PAGE: &str = "1000";
/// The most values that EC2 takes in the filters of one request is 200.
const MOST_IDS: usize = 150;
const MOST_TAGS: usize = 20;

type Instances = BTreeMap<String, Instance>;

/// At least those that the filter matches.
pub(crate) fn instances(cluster: &Cluster, filter: &Filter) -> Result<Vec<Instance>> {
    let ids = filter.ids.as_ref().map(|ids| {
        ids.iter()
            .map(String::as_str)
            .filter(|id| is_id(id))
            .collect::<Vec<_>>()
    });
    if ids.as_ref().is_some_and(Vec::is_empty) {
        return Ok(Vec::new());
    }
    // Before EC2 is asked: another call drops a note once it has seen the change, which this may not.
    let memory = Memory::load(&cluster.config)?;

    let mut conditions = vec![(
        format!("tag:{}", tags::CLUSTER),
        vec![cluster.name.as_str()],
    )];
    // Asked for by a filter, an unknown id is no error.
    conditions.extend(
        ids.filter(|ids| ids.len() <= MOST_IDS)
            .map(|ids| ("instance-id".to_owned(), ids)),
    );
    // A new instance is taken to be pending if EC2 leaves it out, so EC2 must have no other reason to.
    let may_narrow = memory.launches.is_empty();
    if may_narrow && memory.tags.is_empty() {
        // EC2 would take `*` and `?` for wildcards.
        let is_plain = |text: &str| {
            !text.is_empty()
                && text.len() < 100
                && text
                    .bytes()
                    .all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        };
        let plain = filter
            .tags
            .iter()
            .filter(|(key, value)| is_plain(key) && is_plain(value) && key != tags::CLUSTER);
        conditions.extend(plain.take(MOST_TAGS).map(|(key, value)| {
            (
                format!("tag:{}", tags::stored_key(key)),
                vec![value.as_str()],
            )
        }));
    }
    let has_all_living = conditions.len() == 1;
    if may_narrow && !filter.include_terminated {
        conditions.push(("instance-state-name".to_owned(), vec!["pending", "running"]));
    }

    let mut found = describe(cluster, conditions)?;
    learn(cluster, &memory, &found, has_all_living);
    catch_up(&mut found, memory);
    Ok(found.into_values().collect())
}

fn describe(cluster: &Cluster, conditions: Vec<(String, Vec<&str>)>) -> Result<Instances> {
    let mut parameters: Pairs = vec![pair("MaxResults", PAGE)];
    for ((name, values), number) in conditions.into_iter().zip(1..) {
        parameters.push(pair(format!("Filter.{number}.Name"), name));
        parameters.extend(numbered(&format!("Filter.{number}.Value"), values));
    }
    let (mut found, own) = (Instances::new(), pair(tags::CLUSTER, &cluster.name));
    api::pages(&cluster.config, "DescribeInstances", &parameters, |page| {
        for element in page
            .items("reservationSet")
            .flat_map(|reservation| reservation.items("instancesSet"))
        {
            let instance = Instance::read(element)?;
            if instance.tags.contains(&own) {
                found.insert(instance.id.clone(), instance);
            }
        }
        Ok(())
    })?;
    Ok(found)
}

/// Notes whose instances these are, and drops the notes of tags that EC2 now shows.
fn learn(cluster: &Cluster, before: &Memory, found: &Instances, has_all_living: bool) {
    let mut shown = before.tags.clone();
    shown.retain(|tagged| {
        found
            .get(&tagged.id)
            .is_some_and(|instance| instance.tags.contains(&tagged.tag))
    });
    let gone: Vec<_> = before
        .own
        .iter()
        .filter(|id| has_all_living && !found.contains_key(*id))
        .collect();
    if shown.is_empty() && gone.is_empty() && found.keys().all(|id| before.own.contains(id)) {
        return;
    }
    Memory::note(&cluster.config, |memory| {
        memory.tags.retain(|tagged| !shown.contains(tagged));
        memory.see(found.values());
        for id in &gone {
            memory.own.remove(*id);
        }
    });
}

fn catch_up(found: &mut Instances, memory: Memory) {
    for launch in memory.launches {
        for (id, private_address) in launch.instances {
            found.entry(id.clone()).or_insert_with(|| Instance {
                id,
                state: "pending".to_owned(),
                created: Some(launch.at),
                token: launch.token.clone(),
                tags: launch.tags.clone(),
                private_address,
                ..Instance::default()
            });
        }
    }
    for tagged in memory.tags {
        if let Some(instance) = found.get_mut(&tagged.id) {
            tags::merge(&mut instance.tags, [tagged.tag]);
        }
    }
    for instance in found
        .values_mut()
        .filter(|instance| memory.terminated.contains_key(&instance.id))
    {
        "terminated".clone_into(&mut instance.state);
    }
}

/// Those of the cluster that have these ids, or all, in any state.
pub(crate) fn in_any_state(cluster: &Cluster, ids: Option<Vec<String>>) -> Result<Vec<Instance>> {
    instances(
        cluster,
        &Filter {
            tags: Vec::new(),
            ids,
            include_terminated: true,
            extra: Vec::new(),
        },
    )
}
