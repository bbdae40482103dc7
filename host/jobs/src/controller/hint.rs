//! Passes word from the application to the policies that it concerns.

use nodeferry_base::{Error, Result};
use nodeferry_runtime::NodeId;
use nodeferry_runtime::policy::{self, JobPath};
use serde::{Deserialize, Serialize};

use super::{Controller, Entry};
use crate::job::Job;

const MOST_VALUE_BYTES: usize = 64 << 10;

/// Word from the application, for a policy.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hint {
    pub name: String,
    pub path: Option<Vec<u8>>,
    pub node: Option<NodeId>,
    /// If none, every job that has the node.
    pub job: Option<String>,
    #[serde(default)]
    pub value: Option<serde_json::Value>,
}

impl Controller {
    /// Returns the jobs whose policies heard it.
    pub(super) async fn hint(&self, hint: Hint) -> Result<Vec<String>> {
        let path = hint.path.as_deref().map(JobPath::from_bytes).transpose();
        let path = path.map_err(|error| Error::usage(error.to_string()))?;
        if hint
            .value
            .as_ref()
            .is_some_and(|value| value.to_string().len() > MOST_VALUE_BYTES)
        {
            return Err(Error::usage("a hint's value can have at most 64 KiB"));
        }
        let has_node = |job: &Job| hint.node.as_ref().is_none_or(|node| job.has_node(node));
        if !self.entries().iter().any(|entry| has_node(&entry.job)) {
            self.follow_nodes().await?;
        }
        let mut heard = Vec::new();
        for Entry { job, .. } in self.entries() {
            let name = job.plan.name();
            if hint.job.as_ref().is_some_and(|wanted| wanted != name) || !has_node(&job) {
                continue;
            }
            let event = policy::Event::Hint(policy::Hint {
                name: hint.name.clone(),
                path: path.clone(),
                node: hint.node.clone(),
                value: hint.value.clone(),
            });
            // Twice, since a swap may take the first with it.
            if !job.ask(event.clone()).await && !job.ask(event).await {
                return Err(Error::failure(format!(
                    "the policy of job {name} is failing, and did not hear. See `nodeferry status`"
                )));
            }
            heard.push(name.to_owned());
        }
        if heard.is_empty() {
            return Err(Error::usage(
                "no running job has that name and that node. `nodeferry status` lists them",
            ));
        }
        Ok(heard)
    }
}
