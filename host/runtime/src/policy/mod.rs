//! A policy plugin with its config.

mod decision;
mod event;
mod path;
mod vocabulary;

use std::sync::Arc;
use std::time::SystemTime;

use serde_json::Value;

pub use self::path::{InvalidJobPath, JobPath};
pub use self::vocabulary::*;
use crate::bindings::exports::policy::GuestIndices;
use crate::bindings::instant;
use crate::error::{Error, ErrorKind, Failure};
use crate::limits::Limits;
use crate::plugin::{Exports, Plugin};
use crate::sandbox::Allowance;

/// Cheap to clone. It keeps nothing between calls, so one may serve many jobs.
#[derive(Clone)]
pub struct Policy {
    plugin: Plugin,
    export: GuestIndices,
    config: Arc<str>,
    allowance: Allowance,
}

impl Policy {
    /// Checks the config against the plugin's schema. The plugin itself first sees it at `Start`.
    pub fn new(plugin: Plugin, config: Value, limits: Limits) -> Result<Self, Error> {
        let Exports::Policy(export) = plugin.exports() else {
            return Err(plugin
                .blame(ErrorKind::Unloadable.because("is a node provider, not a sync policy")));
        };
        let export = export.clone();
        let config = plugin.check_config(&config)?.into();
        Ok(Self {
            plugin,
            export,
            config,
            allowance: Allowance::of_policy(&limits),
        })
    }

    pub fn plugin(&self) -> &Plugin {
        &self.plugin
    }

    pub fn wants_changes(&self) -> bool {
        self.plugin.description().wants_changes
    }

    /// Refuses the whole decision if any action goes beyond the job. Safe to drop.
    pub async fn decide(
        &self,
        job: &Job,
        state: &[u8],
        now: SystemTime,
        event: &Event,
    ) -> Result<Decision, Error> {
        let (about, event) = &(event::job(job, &self.config), event::event(event));
        let decide = |mut store, instance| async move {
            self.export
                .load(&mut store, &instance)?
                .call_decide(&mut store, about, state, instant(now), event)
                .await
        };
        let answer = self.plugin.call(self.allowance, None, decide).await;
        answer
            .and_then(|answer| decision::check(answer.map_err(Failure::from)?, job))
            .map_err(|failure| self.plugin.blame(failure))
    }
}
