//! One cluster's nodes on this machine: a roster, and for each node a folder with its home and log.

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use nodeferry_base::state::{Record, lock, private_folder, remove_folder};
use nodeferry_base::{Error, ErrorKind, Result};
use nodeferry_runtime::{Failure, LocalNode, LocalNodes, NodeId};
use nodeferry_transport::kubernetes::LogOptions;
use nodeferry_transport::{Identity, LocalTransport, Reader};
use serde::{Deserialize, Serialize};

use super::local_command::{LocalCommand, read_log};
use super::{failure, on_disk};
use crate::cluster::ClusterFolder;

const ROSTER: &str = "roster.json";
const HOME: &str = "home";
const LOG: &str = "log";

pub(in crate::cluster) struct LocalNodeFolder(pub(in crate::cluster) ClusterFolder);

#[derive(Default, Serialize, Deserialize)]
struct Roster {
    /// How many nodes there have ever been, so that no id is used twice.
    issued: u32,
    nodes: Vec<Entry>,
}

impl Record for Roster {
    const VERSION: u32 = 1;
}

#[derive(Clone, Serialize, Deserialize)]
struct Entry {
    id: NodeId,
    key: String,
    created_ms: u64,
    address: Ipv4Addr,
    command: Option<LocalCommand>,
}

impl From<Entry> for LocalNode {
    fn from(entry: Entry) -> Self {
        let created = SystemTime::UNIX_EPOCH + Duration::from_millis(entry.created_ms);
        Self {
            id: entry.id,
            key: entry.key,
            created,
            address: entry.address.into(),
        }
    }
}

impl LocalNodeFolder {
    /// `node` is the provider's name for the local node `id`.
    pub(in crate::cluster) fn transport(
        &self,
        node: &NodeId,
        id: &NodeId,
    ) -> Result<LocalTransport> {
        let (entry, folder) = self.entry(id)?;
        let identity = Identity {
            name: node.to_string(),
            instance: format!("{id}-{}", entry.created_ms),
        };
        Ok(LocalTransport::new(identity, folder.join(HOME)))
    }

    pub(in crate::cluster) async fn logs(
        &self,
        id: &NodeId,
        options: LogOptions,
    ) -> Result<Reader> {
        if options.previous {
            return Err(Error::usage(format!(
                "{id} is a local node, and never restarts. Leave out --previous"
            )));
        }
        read_log(self.entry(id)?.1.join(LOG), options.follow).await
    }

    fn entry(&self, id: &NodeId) -> Result<(Entry, PathBuf)> {
        let root = self.root()?;
        let entry = Roster::read(&root.join(ROSTER))?
            .nodes
            .into_iter()
            .find(|entry| entry.id == *id);
        let missing = || {
            Error::new(
                ErrorKind::NotFound,
                format!("this cluster has no local node {id}"),
            )
        };
        Ok((entry.ok_or_else(missing)?, root.join(id.as_str())))
    }

    fn root(&self) -> Result<PathBuf> {
        Ok(self.0.path()?.join("local-nodes"))
    }
}

#[async_trait]
impl LocalNodes for LocalNodeFolder {
    async fn create(&self, key: &str, command: &[String]) -> Result<LocalNode, Failure> {
        let root = self.root().map_err(failure)?;
        let key = key.to_owned();
        let command = command.to_vec();
        on_disk(move || create(&private_folder(root)?, key, &command).map(LocalNode::from)).await
    }

    async fn list(&self) -> Result<Vec<LocalNode>, Failure> {
        let path = self.root().map_err(failure)?.join(ROSTER);
        on_disk(move || {
            Ok(Roster::read(&path)?
                .nodes
                .into_iter()
                .map(LocalNode::from)
                .collect())
        })
        .await
    }

    async fn remove(&self, id: &NodeId) -> Result<(), Failure> {
        let root = self.root().map_err(failure)?;
        let id = id.clone();
        on_disk(move || remove(&private_folder(root)?, &id)).await
    }
}

fn create(root: &Path, key: String, command: &[String]) -> Result<Entry> {
    let _lock = lock(&root.join("lock"))?;
    let mut roster = Roster::read(&root.join(ROSTER))?;
    if let Some(entry) = roster.nodes.iter().find(|entry| entry.key == key) {
        return Ok(entry.clone());
    }
    roster.issued += 1;
    let id: NodeId = format!("local-{}", roster.issued)
        .parse()
        .map_err(|error| Error::failure(format!("{error}")))?;
    let folder = root.join(id.as_str());
    let home = private_folder(folder.join(HOME))?;
    let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let entry = Entry {
        id,
        key,
        created_ms: since_epoch.as_millis().try_into().unwrap_or_default(),
        address: (Ipv4Addr::new(127, 1, 0, 0).to_bits() + roster.issued).into(),
        command: match command.split_first() {
            Some((program, arguments)) => Some(LocalCommand::start(
                program,
                arguments,
                &home,
                &folder.join(LOG),
            )?),
            None => None,
        },
    };
    roster.nodes.push(entry.clone());
    // A command that is on no roster could never be ended.
    roster
        .write(&root.join(ROSTER))
        .inspect_err(|_| entry.end(&folder))?;
    Ok(entry)
}

fn remove(root: &Path, id: &NodeId) -> Result<()> {
    let _lock = lock(&root.join("lock"))?;
    let mut roster = Roster::read(&root.join(ROSTER))?;
    let Some(position) = roster.nodes.iter().position(|entry| entry.id == *id) else {
        return Ok(());
    };
    let folder = root.join(id.as_str());
    roster.nodes.remove(position).end(&folder);
    match remove_folder(&folder) {
        Err(error) if folder.exists() => Err(Error::io("remove", &folder, error)),
        _ => roster.write(&root.join(ROSTER)),
    }
}

impl Entry {
    fn end(&self, folder: &Path) {
        if let Some(command) = &self.command {
            command.end(&folder.join(LOG));
        }
    }
}
