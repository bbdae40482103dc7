//! From an id or an address to its node.

use std::net::{IpAddr, SocketAddr};

use nodeferry_base::{Error, ErrorKind, Result};

use super::{Cluster, Filter, Node, NodeState};
use crate::place::PodName;

impl Cluster {
    /// The node that a user means by an id, an address, or kubectl's name for a pod. Found by its id,
    /// it may be in any state.
    pub async fn resolve(&self, word: &str) -> Result<Node> {
        match PodName::parse(word).filter(|_| parse_address(word).is_none()) {
            Some(pod) => self.resolve_plain(&self.id_of_pod(&pod).await?).await,
            None => self.resolve_plain(word).await,
        }
    }

    async fn resolve_plain(&self, word: &str) -> Result<Node> {
        if let Ok(id) = word.parse()
            && let Some(node) = self.provider().list(&Filter::id(id)).await?.pop()
        {
            return Ok(node);
        }
        if parse_address(word).is_some() {
            return self.find(word).await;
        }
        let message = format!(
            "there is no node {word} in {}. `nodeferry nodes` lists them",
            self.describe().await
        );
        Err(Error::new(ErrorKind::NotFound, message))
    }

    /// The node at `10.0.0.7`, `tcp://10.0.0.7:4021` or `[fd00::7]:4021`.
    pub async fn find(&self, text: &str) -> Result<Node> {
        let address = address_in(text)?;
        let nodes = self.nodes(Filter::default()).await?;
        match candidates(&nodes, address)[..] {
            [node] => Ok(node.clone()),
            [] => Err(Error::new(
                ErrorKind::NotFound,
                format!(
                    "no living node in {} has the address {address}. `nodeferry nodes` lists them",
                    self.describe().await
                ),
            )),
            ref several => {
                let ids: Vec<&str> = several.iter().map(|node| node.id.as_str()).collect();
                Err(Error::failure(format!(
                    "{} nodes share the address {address}. Name one of them: {}",
                    ids.len(),
                    ids.join(", ")
                )))
            }
        }
    }

    /// Where nodes were looked for.
    pub(super) async fn describe(&self) -> String {
        let config = self.config();
        if !config.is_stand_in() {
            return format!("cluster {}", self.name);
        }
        let namespace = self
            .host
            .kubernetes()
            .target()
            .await
            .map_or("", |target| &target.namespace);
        match &config.selection.selector {
            Some(selector) => format!("namespace {namespace} under -l {selector}"),
            None => format!("namespace {namespace} (-n chooses another)"),
        }
    }
}

/// The nodes of a listing that an id or an address could mean.
pub fn meant<'a>(nodes: &'a [Node], word: &str) -> Vec<&'a Node> {
    match nodes.iter().find(|node| node.id.as_str() == word) {
        Some(node) => vec![node],
        None => parse_address(word)
            .map(|address| candidates(nodes, address))
            .unwrap_or_default(),
    }
}

/// The address that [`Cluster::find`] looks for.
pub fn address_in(text: &str) -> Result<IpAddr> {
    parse_address(text).ok_or_else(|| {
        Error::usage(format!(
            "`{text}` holds no IP address. Write 10.0.0.7, tcp://10.0.0.7:4021 or [fd00::7]:4021"
        ))
    })
}

fn parse_address(text: &str) -> Option<IpAddr> {
    let text = text.trim();
    let authority = text
        .split_once("://")
        .map_or(text, |(_, rest)| rest)
        .split('/')
        .next()?;
    let bare = authority
        .strip_prefix('[')
        .and_then(|rest| rest.strip_suffix(']'))
        .unwrap_or(authority);
    let address: IpAddr = bare
        .parse()
        .or_else(|_| authority.parse().map(|socket: SocketAddr| socket.ip()))
        .ok()?;
    Some(address.to_canonical())
}

/// The nodes whose own address this is, or else those that run on a machine with it.
fn candidates(nodes: &[Node], address: IpAddr) -> Vec<&Node> {
    let living = nodes
        .iter()
        .filter(|node| node.state != NodeState::Terminated);
    let owns = |node: &&Node| {
        node.internal_addresses.contains(&address) || node.external_addresses.contains(&address)
    };
    let owners: Vec<&Node> = living.clone().filter(owns).collect();
    if owners.is_empty() {
        living
            .filter(|node| node.host_addresses.contains(&address))
            .collect()
    } else {
        owners
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn address_is_read_out_of_any_worker_url() {
        for text in [
            "10.0.0.7",
            "10.0.0.7:4021",
            "tcp://10.0.0.7:4021",
            "http://10.0.0.7/x",
            "::ffff:10.0.0.7",
        ] {
            assert_eq!(parse_address(text), Some([10, 0, 0, 7].into()), "{text}");
        }
        for text in [
            "fd00::7",
            "FD00:0::0007",
            "[fd00::7]",
            "[fd00::7]:4021",
            "tls://[fd00::7]:4021/",
        ] {
            assert_eq!(parse_address(text), "fd00::7".parse().ok(), "{text}");
        }
        for text in ["", "worker-1", "10.0.0", "tcp://host:4021", "10.0.0.7:port"] {
            assert_eq!(parse_address(text), None, "{text}");
        }
    }
}
