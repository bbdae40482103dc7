//! The `local-nodes` import.

use std::sync::Arc;

use super::{Access, Call};
use crate::backend;
use crate::bindings::instant;
use crate::bindings::wit::local_nodes::{Error, Host, LocalNode, Spec};
use crate::error::{ErrorKind, Failure};

const MOST_KEY_BYTES: usize = 1024;

fn granted(call: &Call) -> Result<Arc<Access>, Failure> {
    let access = call.access()?;
    access.grants.check_local()?;
    Ok(access)
}

fn record(node: backend::LocalNode) -> LocalNode {
    LocalNode {
        id: node.id.to_string(),
        key: node.key,
        created: instant(node.created),
        address: node.address.to_string(),
        extra: Vec::new(),
    }
}

impl Host for Call {
    async fn create(&mut self, spec: Spec) -> Result<LocalNode, Error> {
        let access = granted(self)?;
        if spec.key.len() > MOST_KEY_BYTES {
            let message = format!("a local node's key is over the limit of {MOST_KEY_BYTES} bytes");
            return Err(ErrorKind::OverLimit.because(message).into());
        }
        let nodes = &access.backends.local_nodes;
        if access.max_nodes.is_some() {
            access.check_room(
                nodes
                    .list()
                    .await?
                    .iter()
                    .filter(|node| node.key != spec.key)
                    .count(),
                1,
            )?;
        }
        Ok(record(nodes.create(&spec.key, &spec.command).await?))
    }

    async fn list_all(&mut self) -> Result<Vec<LocalNode>, Error> {
        Ok(granted(self)?
            .backends
            .local_nodes
            .list()
            .await?
            .into_iter()
            .map(record)
            .collect())
    }

    async fn remove(&mut self, id: String) -> Result<(), Error> {
        let access = granted(self)?;
        // No node has an id that does not parse, so it is already gone.
        let Ok(id) = id.parse() else { return Ok(()) };
        Ok(access.backends.local_nodes.remove(&id).await?)
    }
}
