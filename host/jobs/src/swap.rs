//! What a reload or a rollback did, and the swaps that a rollback can undo.

use nodeferry_base::Error;
use nodeferry_runtime::PluginSource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What a reload or a rollback did to one plugin.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Swap {
    /// None for the provider.
    pub job: Option<String>,
    /// As the config names it.
    pub plugin: String,
    pub digest: Option<String>,
    pub outcome: SwapOutcome,
    pub error: Option<String>,
    /// From reading the plugin to its being in force. If it is unchanged, of the swap that put it in.
    pub swap_seconds: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(rename = "Outcome")]
pub enum SwapOutcome {
    Swapped,
    Unchanged,
    Refused,
    /// The job is new, or more than its policy changed.
    Started,
    Stopped,
}

/// Which swap to undo.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Rollback {
    Latest,
    Job(String),
    Provider,
}

impl Swap {
    pub(crate) fn of(job: Option<&str>, plugin: &PluginSource, outcome: SwapOutcome) -> Self {
        Self {
            job: job.map(str::to_owned),
            plugin: plugin.to_string(),
            digest: None,
            outcome,
            error: None,
            swap_seconds: None,
        }
    }

    pub(crate) fn refused(job: Option<&str>, plugin: &PluginSource, error: &Error) -> Self {
        Self {
            error: Some(error.to_string()),
            ..Self::of(job, plugin, SwapOutcome::Refused)
        }
    }
}

/// What a swap replaced. A server stores these, so their shape is a part of its schema.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Undo<T> {
    /// None for the provider.
    pub job: Option<String>,
    #[serde(rename = "section")]
    pub before: T,
}

/// The last `MOST` swaps, oldest first.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct SwapHistory<T, const MOST: usize>(Vec<Undo<T>>);

impl<T, const MOST: usize> Default for SwapHistory<T, MOST> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T, const MOST: usize> SwapHistory<T, MOST> {
    pub fn push(&mut self, undo: Undo<T>) {
        self.0.push(undo);
        self.0.drain(..self.0.len().saturating_sub(MOST));
    }

    pub fn retain(&mut self, is_kept: impl FnMut(&Undo<T>) -> bool) {
        self.0.retain(is_kept);
    }

    /// Takes out the latest swap that `which` names.
    pub fn take(&mut self, which: &Rollback) -> Option<Undo<T>> {
        let index = self.0.iter().rposition(|undo| match which {
            Rollback::Latest => true,
            Rollback::Job(job) => undo.job.as_ref() == Some(job),
            Rollback::Provider => undo.job.is_none(),
        })?;
        Some(self.0.remove(index))
    }
}
