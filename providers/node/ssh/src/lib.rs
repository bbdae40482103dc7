//! A fixed pool of machines. To create a node is to claim one, and to terminate it is to release it.
//!
//! The claims of every cluster are one value on the pool's state host, so all who use it agree.

mod claims;
mod config;

use nodeferry_sdk::provider::{
    Bootstrap, Cluster, Filter, Launch, Node, NodeType, Provider, Termination, Traits, state,
    system,
};
use nodeferry_sdk::{Description, NodeId, Pairs, Plugin, Result, Value, describe, json};

use crate::claims::{Claims, Stored};
use crate::config::Pool;

struct Ssh;

nodeferry_sdk::export_provider!(Ssh, bootstrap);

fn update<T>(mut change: impl FnMut(&mut Claims) -> Result<T>) -> Result<T> {
    state::update(|stored: &mut Stored| change(stored.claims()?))
}

impl Plugin for Ssh {
    type Config = Pool;

    fn describe() -> Description {
        let grants = json!({"connect": {"ssh": {"hosts": ["private"], "users": ["ubuntu"]}}});
        describe!().grants(grants).schema(config::schema())
    }
}

impl Provider for Ssh {
    fn traits(Cluster { config: pool, .. }: &Cluster<Pool>) -> Result<Traits> {
        pool.check()?;
        let traits = Traits::needing(pool.grants()).credentials(pool.credentials());
        if pool.adopt {
            return Ok(traits.read_only(true));
        }
        Ok(traits.state_host(&pool.connection(pool.state_host()?)))
    }

    fn list(
        Cluster {
            name, config: pool, ..
        }: &Cluster<Pool>,
        _: &Filter,
    ) -> Result<Vec<Node>> {
        if pool.adopt {
            return Ok(pool
                .hosts
                .iter()
                .map(|machine| pool.node(machine))
                .collect());
        }
        Ok(state::load::<Stored>()?
            .claims()?
            .nodes(name, pool, |_| true))
    }

    fn create(
        Cluster {
            name, config: pool, ..
        }: &Cluster<Pool>,
        launch: &Launch,
    ) -> Result<Vec<Node>> {
        let now = system::now();
        update(|claims| claims.claim(name, pool, launch, now))
    }

    fn set_tags(cluster: &Cluster<Pool>, id: &str, tags: &Pairs) -> Result<()> {
        update(|claims| claims.tag(&cluster.name, id, tags))
    }

    fn terminate(cluster: &Cluster<Pool>, ids: Vec<NodeId>) -> Result<Vec<Termination>> {
        update(|claims| {
            claims.release(&cluster.name, &ids);
            Ok(())
        })?;
        Ok(Termination::each(ids, |_| Ok(())))
    }
}

impl Bootstrap for Ssh {
    fn complete(cluster: &Cluster<Pool>, _: &mut [NodeType]) -> Result<Value> {
        cluster.config.to_config()
    }

    fn config_for_head(cluster: &Cluster<Pool>) -> Result<Value> {
        cluster.config.to_config_for_head()
    }
}
