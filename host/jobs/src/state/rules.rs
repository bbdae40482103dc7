//! What keeps half a checkpoint from being seen: the holds in force, and the folders known to be whole.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use nodeferry_base::{Error, Result};
use nodeferry_sync::{Holds, RelativePath};
use serde::{Deserialize, Serialize};

use super::series::Proof;
use crate::plan::Plan;

const MOST_HOLDS: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Hold {
    pub(crate) folders: String,
    pub(crate) markers: Vec<String>,
}

/// Holds, compiled for both ways of naming a path.
#[derive(Clone, Default)]
pub(crate) struct Rules {
    pub(crate) holds: BTreeSet<Hold>,
    pub(crate) on_nodes: Holds,
    pub(crate) in_root: Holds,
}

impl Rules {
    /// `depth` is how far below the root each node's own folder lies.
    pub(crate) fn new(holds: BTreeSet<Hold>, depth: usize) -> Result<Self> {
        if holds.len() > MOST_HOLDS {
            return Err(Error::failure(format!(
                "a job can have at most {MOST_HOLDS} holds; use a glob"
            )));
        }
        let compile = |depth: usize| {
            Holds::new(holds.iter().map(|Hold { folders, markers }| {
                let above = if folders.contains('/') {
                    "*/".repeat(depth)
                } else {
                    String::new()
                };
                (above + folders, markers.clone())
            }))
        };
        Ok(Self {
            on_nodes: compile(0)?,
            in_root: compile(depth)?,
            holds,
        })
    }

    /// The same, for a job that is to hold on to them.
    pub(crate) fn for_plan(holds: BTreeSet<Hold>, plan: &Plan) -> Result<Arc<Self>> {
        let Self {
            holds,
            on_nodes,
            in_root,
        } = Self::new(holds, plan.depth_of_nodes())?;
        let memory = plan.options.memory.as_ref();
        Ok(Arc::new(Self {
            holds,
            on_nodes: on_nodes.charged(memory)?,
            in_root: in_root.charged(memory)?,
        }))
    }
}

/// Folders that reached the driver on the policy's word, with no marker to tell the next hop so.
pub(crate) type Whole = BTreeMap<RelativePath, Proof>;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::paths::tests::path;

    fn rules(globs: impl IntoIterator<Item = impl Into<String>>, depth: usize) -> Result<Rules> {
        Rules::new(
            globs
                .into_iter()
                .map(|glob| Hold {
                    folders: glob.into(),
                    markers: Vec::new(),
                })
                .collect(),
            depth,
        )
    }

    #[test]
    fn hold_on_a_whole_path_follows_a_node_into_its_own_folder() {
        let rules = rules(["run/step-*"], 1).unwrap();
        assert!(rules.on_nodes.matches(&path("run/step-1")));
        assert!(rules.in_root.matches(&path("worker-0/run/step-1")));
        assert!(!rules.in_root.matches(&path("run/step-1")));
    }

    #[test]
    fn bad_glob_and_too_many_holds_are_refused() {
        assert!(
            rules(["[a"], 0)
                .err()
                .unwrap()
                .to_string()
                .contains("not a valid glob")
        );
        assert!(
            rules((0..=MOST_HOLDS).map(|n| n.to_string()), 0)
                .err()
                .unwrap()
                .to_string()
                .contains("at most 64")
        );
    }
}
