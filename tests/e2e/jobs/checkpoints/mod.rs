//! Checkpoints that the host gathers from nodes and commits. No policy is named unless a test says so.

mod commits;
mod controls;
mod in_bucket;
mod layouts;
mod lingering;
mod restoring;

use std::fs;
use std::time::{Duration, SystemTime};

use serde_json::Value;

use super::{Rig, names};
use crate::harness::wait_until;

/// The start and the end record of a zip, around `text`.
fn zip(text: &str) -> Vec<u8> {
    [b"PK\x03\x04", text.as_bytes(), b"PK\x05\x06", &[0; 18]].concat()
}

/// What PyTorch's `.metadata` says of so many shards.
fn index(ranks: usize) -> Vec<u8> {
    let name = |rank| {
        [
            b"\x8c\x0c",
            format!("__{rank}_0.distcp").as_bytes(),
            b"\x94",
        ]
        .concat()
    };
    (0..ranks).flat_map(name).collect()
}

impl Rig {
    fn shard(&self, node: usize, folder: &str, rank: usize, text: &str) {
        self.write(node, &format!("{folder}/__{rank}_0.distcp"), text);
    }

    /// Saves as PyTorch does, with node `ranks[r]` for rank `r`.
    fn save_distributed(&self, folder: &str, ranks: &[usize], text: &str) {
        for (rank, &node) in ranks.iter().enumerate() {
            self.shard(node, folder, rank, text);
        }
        self.write(ranks[0], &format!("{folder}/.metadata"), index(ranks.len()));
    }

    /// Makes a node's file look as if it had been written some seconds ago.
    fn age(&self, node: usize, path: &str, seconds: u64) {
        let file = fs::File::open(self.out(node).join(path)).unwrap();
        file.set_modified(SystemTime::now() - Duration::from_secs(seconds))
            .unwrap();
    }

    fn committed(&self) -> Vec<Value> {
        let listed = self
            .sandbox
            .run(&["checkpoints", "results", "--json"])
            .ok()
            .json();
        listed.as_array().unwrap().clone()
    }

    /// Each as its path and its state.
    fn states(&self) -> Vec<String> {
        let describe = |it: &Value| {
            format!(
                "{} {}",
                it["path"].as_str().unwrap(),
                it["state"].as_str().unwrap()
            )
        };
        self.committed().iter().map(describe).collect()
    }

    #[track_caller]
    fn wait_for_commit(&self, path: &str) {
        wait_until(&format!("{path} is committed"), || {
            self.result(path).symlink_metadata().is_ok()
        });
    }

    /// Waits until `status` gives `reason` for `path`, which must not be on the driver.
    #[track_caller]
    fn wait_until_delayed(&self, path: &str, reason: &str) {
        self.wait_for_reason(path, reason);
        assert!(!self.result(path).exists(), "{path} is on the driver");
    }

    #[track_caller]
    fn wait_for_reason(&self, path: &str, reason: &str) {
        wait_until(&format!("{path} waits, as {reason}"), || {
            let is_it =
                |it: &Value| it["path"] == path && it["reason"].as_str().unwrap().contains(reason);
            self.status()["waiting"]
                .as_array()
                .unwrap()
                .iter()
                .any(is_it)
        });
    }

    fn inside(&self, folder: &str) -> Vec<String> {
        names(&self.result(folder))
    }

    /// Ends a node with no flush.
    fn lose(&self, node: usize) {
        fs::remove_dir_all(self.out(node)).unwrap();
        self.sandbox
            .run(&["down", &self.nodes[node], "--force", "--yes"])
            .ok();
    }
}
