//! Which cluster has which machine.

use std::collections::BTreeMap;

use nodeferry_sdk::provider::{Launch, Node, NodeState};
use nodeferry_sdk::{Error, ErrorKind, Instant, NodeId, Pairs, Result};
use serde::{Deserialize, Serialize};

use crate::config::{Machine, Pool};

const VERSION: u32 = 1;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Stored {
    version: u32,
    #[serde(default)]
    claims: Claims,
}

impl Stored {
    pub(crate) fn claims(&mut self) -> Result<&mut Claims> {
        if self.version > VERSION {
            return Err(Error::other(
                "a newer nodeferry wrote this pool's claims: upgrade nodeferry",
            ));
        }
        self.version = VERSION;
        Ok(&mut self.claims)
    }
}

/// By [`Pool::place`], so a machine has at most one.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Claims(BTreeMap<String, Claim>);

#[derive(Serialize, Deserialize)]
pub(crate) struct Claim {
    cluster: String,
    id: NodeId,
    /// The idempotency key of the launch that made it.
    key: String,
    created: Instant,
    tags: BTreeMap<String, String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NodeConfig {
    /// The machines that a node of this type may be. By default, any.
    hosts: Option<Vec<String>>,
}

impl Claims {
    pub(crate) fn nodes(
        &self,
        cluster: &str,
        pool: &Pool,
        wanted: impl Fn(&Claim) -> bool,
    ) -> Vec<Node> {
        let machines: BTreeMap<String, &Machine> = pool
            .hosts
            .iter()
            .map(|machine| (pool.place(machine), machine))
            .collect();
        let node = |(place, claim): (&String, &Claim)| {
            // One that this config lacks is still listed, so that it can be released.
            let lost = || Node {
                reason: Some(format!("{place} is not among this config's hosts")),
                ..Node::new(&claim.id, NodeState::Running)
            };
            Node {
                id: claim.id.clone(),
                created: Some(claim.created),
                tags: claim.tags.clone().into_iter().collect(),
                ..machines
                    .get(place)
                    .map_or_else(lost, |machine| pool.node(machine))
            }
        };
        self.0
            .iter()
            .filter(|(_, claim)| claim.cluster == cluster && wanted(claim))
            .map(node)
            .collect()
    }

    /// All of the launch's nodes, or none.
    pub(crate) fn claim(
        &mut self,
        cluster: &str,
        pool: &Pool,
        launch: &Launch,
        now: Instant,
    ) -> Result<Vec<Node>> {
        let NodeConfig { hosts } = launch.config()?;
        let eligible: Vec<&Machine> = match hosts {
            Some(words) => words
                .iter()
                .map(|word| pool.find(word))
                .collect::<Result<_>>()?,
            None => pool.hosts.iter().collect(),
        };
        let is_of_launch = |claim: &Claim| claim.key == launch.idempotency_key;
        let own = || self.0.values().filter(|claim| claim.cluster == cluster);
        let missing = (launch.count as usize)
            .saturating_sub(own().filter(|claim| is_of_launch(claim)).count());

        let mut new = BTreeMap::new();
        for machine in &eligible {
            let (place, id) = (pool.place(machine), machine.id());
            // A name may have been moved to this machine from one that the cluster still has.
            if new.len() < missing
                && !self.0.contains_key(&place)
                && own().all(|claim| claim.id != id)
            {
                let (cluster, key) = (cluster.to_owned(), launch.idempotency_key.clone());
                let tags = launch.tags.iter().cloned().collect();
                new.insert(
                    place,
                    Claim {
                        cluster,
                        id,
                        key,
                        created: now,
                        tags,
                    },
                );
            }
        }
        if new.len() < missing {
            return Err(self.exhausted(pool, &eligible, missing, new.len()));
        }
        self.0.append(&mut new);
        let mut nodes = self.nodes(cluster, pool, is_of_launch);
        nodes.truncate(launch.count as usize);
        Ok(nodes)
    }

    pub(crate) fn tag(&mut self, cluster: &str, id: &str, tags: &Pairs) -> Result<()> {
        let claim = self
            .0
            .values_mut()
            .find(|claim| claim.cluster == cluster && claim.id == id);
        let claim =
            claim.ok_or_else(|| Error::not_found(format!("cluster {cluster} has no node {id}")))?;
        claim.tags.extend(tags.iter().cloned());
        Ok(())
    }

    pub(crate) fn release(&mut self, cluster: &str, ids: &[NodeId]) {
        self.0
            .retain(|_, claim| claim.cluster != cluster || !ids.contains(&claim.id));
    }

    fn exhausted(&self, pool: &Pool, eligible: &[&Machine], wanted: usize, free: usize) -> Error {
        let mut holders = BTreeMap::<&str, usize>::new();
        for claim in eligible
            .iter()
            .filter_map(|machine| self.0.get(&pool.place(machine)))
        {
            *holders.entry(&claim.cluster).or_default() += 1;
        }
        let holders: String = holders
            .iter()
            .map(|(name, count)| format!("; cluster {name} has {count}"))
            .collect();
        let message = format!(
            "the pool has too few free machines ({wanted} wanted, {free} of {} free{holders}). Release some \
             with `nodeferry down`, or add to `hosts`",
            eligible.len()
        );
        Error {
            launch_category: Some("PoolExhausted".to_owned()),
            ..Error::new(ErrorKind::NoCapacity, message)
        }
    }
}

#[cfg(test)]
mod tests {
    use nodeferry_sdk::{Value, json};

    use super::*;

    fn pool(hosts: Value) -> Pool {
        serde_json::from_value(json!({"hosts": hosts, "user": "ubuntu"})).unwrap()
    }

    fn claim(
        claims: &mut Claims,
        cluster: &str,
        key: &str,
        count: u32,
        config: Value,
    ) -> Result<Vec<String>> {
        let launch = Launch {
            config: config.to_string(),
            tags: Vec::new(),
            count,
            resources: Vec::new(),
            labels: Vec::new(),
            idempotency_key: key.to_owned(),
            extra: Vec::new(),
        };
        let nodes = claims.claim(cluster, &pool(json!(["a", "b", "c"])), &launch, 1)?;
        Ok(nodes.into_iter().map(|node| node.id).collect())
    }

    #[test]
    fn a_launch_is_whole_or_nothing_and_its_key_finds_it_again() {
        let mut claims = Claims::default();
        for _ in 0..2 {
            assert_eq!(
                claim(&mut claims, "one", "key", 2, json!({})).unwrap(),
                ["a", "b"]
            );
        }
        let error = claim(&mut claims, "two", "key", 2, json!({})).unwrap_err();
        assert!(matches!(error.kind, ErrorKind::NoCapacity));
        assert!(
            error.message.contains("1 of 3 free; cluster one has 2"),
            "{}",
            error.message
        );
        assert_eq!(
            claim(&mut claims, "two", "key", 1, json!({})).unwrap(),
            ["c"]
        );
    }

    #[test]
    fn a_cluster_can_neither_tag_nor_release_the_machine_of_another() {
        let mut claims = Claims::default();
        assert_eq!(
            claim(&mut claims, "one", "key", 1, json!({"hosts": ["b"]})).unwrap(),
            ["b"]
        );
        assert!(claims.tag("two", "b", &Vec::new()).is_err());
        claims.release("two", &["b".to_owned()]);
        assert!(claim(&mut claims, "two", "key", 1, json!({"hosts": ["b"]})).is_err());
    }

    #[test]
    fn a_machine_that_left_the_config_is_listed_without_a_way_to_connect() {
        let mut claims = Claims::default();
        claim(&mut claims, "one", "key", 1, json!({})).unwrap();
        let nodes = claims.nodes("one", &pool(json!(["b"])), |_| true);
        assert!(matches!(&nodes[..], [Node { id, connection: None, .. }] if id == "a"));
    }
}
