use async_trait::async_trait;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use nodeferry_base::Error;
use nodeferry_base::state::{Record, lock, private_folder};
use nodeferry_runtime::{Failure, Snapshot, StateStore};
use serde::{Deserialize, Serialize};

use super::{failure, on_disk};
use crate::cluster::ClusterFolder;

const FOLDER: &str = "plugin-state";

/// Each plugin's state, as a file in the cluster's folder.
pub(in crate::cluster) struct PluginState(pub(in crate::cluster) ClusterFolder);

#[derive(Default, Serialize, Deserialize)]
struct Stored {
    revision: u64,
    base64: String,
}

impl Record for Stored {
    const VERSION: u32 = 1;
}

#[async_trait]
impl StateStore for PluginState {
    async fn load(&self, plugin: &str) -> Result<Snapshot, Failure> {
        let path = self
            .0
            .path()
            .map_err(failure)?
            .join(FOLDER)
            .join(format!("{plugin}.json"));
        on_disk(move || {
            let Stored { revision, base64 } = Stored::read(&path)?;
            let damaged = |_| {
                Error::failure(format!(
                    "{} is damaged. Restore or remove it",
                    path.display()
                ))
            };
            Ok(Snapshot {
                revision,
                value: STANDARD.decode(base64).map_err(damaged)?,
            })
        })
        .await
    }

    async fn swap(&self, plugin: &str, revision: u64, value: Vec<u8>) -> Result<bool, Failure> {
        let folder = self.0.path().map_err(failure)?.join(FOLDER);
        let name = format!("{plugin}.json");
        on_disk(move || {
            let folder = private_folder(folder)?;
            let _lock = lock(&folder.join("lock"))?;
            let path = folder.join(name);
            if Stored::read(&path)?.revision != revision {
                return Ok(false);
            }
            Stored {
                revision: revision.wrapping_add(1),
                base64: STANDARD.encode(value),
            }
            .write(&path)?;
            Ok(true)
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    #[tokio::test]
    async fn of_many_swaps_from_one_revision_exactly_one_wins() {
        let folder = tempfile::tempdir().unwrap();
        let state = Arc::new(PluginState(ClusterFolder(Arc::new(
            folder.path().to_owned().into(),
        ))));
        let mut swaps = tokio::task::JoinSet::new();
        for byte in 248..=255 {
            let state = state.clone();
            swaps.spawn(async move {
                state
                    .swap("ssh", 0, vec![byte])
                    .await
                    .unwrap()
                    .then_some(byte)
            });
        }
        let winners: Vec<u8> = swaps.join_all().await.into_iter().flatten().collect();
        assert_eq!(
            state.load("ssh").await.unwrap(),
            Snapshot {
                value: winners,
                revision: 1
            }
        );
        assert_eq!(state.load("other").await.unwrap(), Snapshot::default());
    }
}
