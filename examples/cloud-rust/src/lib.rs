//! A provider for the REST cloud in ../cloud. Each cluster is one of its projects.

mod api;

use nodeferry_sdk::provider::{
    Cluster, Connection, Filter, Launch, Node, NodeState, Provider, SshConnection, Termination,
    Traits,
};
use nodeferry_sdk::{Description, ErrorKind, NodeId, Pairs, Plugin, Result, Value, describe, json};
use serde::Deserialize;

use crate::api::{CREDENTIAL, Project, Server};

#[derive(Deserialize)]
struct Config {
    url: String,
    ssh_user: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NodeConfig {
    size: Option<String>,
}

impl Config {
    fn grants(&self) -> Value {
        let mut grants = json!({"http": [{"url": self.url, "credentials": [CREDENTIAL]}]});
        if let Some(user) = &self.ssh_user {
            grants["connect"] = json!({"ssh": {"hosts": ["192.0.2.0/24"], "users": [user]}});
        }
        grants
    }

    fn node(&self, server: Server) -> Node {
        let state = if server.status == "active" {
            NodeState::Running
        } else {
            NodeState::Pending
        };
        let ssh = |user| Connection::Ssh(SshConnection::new(user, &server.address));
        Node {
            connection: self.ssh_user.as_ref().map(ssh),
            created: Some(server.created_ms),
            tags: server.labels.into_iter().collect(),
            external_addresses: vec![server.address],
            ..Node::new(server.id, state)
        }
    }
}

fn project(cluster: &Cluster<Config>) -> Project {
    Project::new(&cluster.config.url, &cluster.name)
}

struct Cloud;

nodeferry_sdk::export_provider!(Cloud);

impl Plugin for Cloud {
    type Config = Config;

    fn describe() -> Description {
        let typical = Config {
            url: "https://cloud.example".to_owned(),
            ssh_user: None,
        };
        describe!().grants(typical.grants()).schema(json!({
            "type": "object",
            "additionalProperties": false,
            "required": ["url"],
            "properties": {
                "url": {"type": "string", "description": "The cloud's API."},
                "ssh_user": {"type": "string", "description": "Whom to log in as."},
            },
        }))
    }
}

impl Provider for Cloud {
    fn traits(cluster: &Cluster<Config>) -> Result<Traits> {
        Ok(Traits::needing(cluster.config.grants()))
    }

    fn list(cluster: &Cluster<Config>, _: &Filter) -> Result<Vec<Node>> {
        Ok(project(cluster)
            .list()?
            .into_iter()
            .map(|server| cluster.config.node(server))
            .collect())
    }

    fn create(cluster: &Cluster<Config>, launch: &Launch) -> Result<Vec<Node>> {
        let NodeConfig { size } = launch.config()?;
        let size = size.as_deref().unwrap_or("small");
        let made =
            project(cluster).create(size, launch.count, &launch.tags, &launch.idempotency_key)?;
        Ok(made
            .into_iter()
            .map(|server| cluster.config.node(server))
            .collect())
    }

    fn set_tags(cluster: &Cluster<Config>, id: &str, tags: &Pairs) -> Result<()> {
        project(cluster).label(id, tags)
    }

    fn terminate(cluster: &Cluster<Config>, ids: Vec<NodeId>) -> Result<Vec<Termination>> {
        Ok(Termination::each(ids, |id| {
            match project(cluster).delete(id) {
                Err(error) if error.kind == ErrorKind::NotFound => Ok(()),
                outcome => outcome,
            }
        }))
    }
}
