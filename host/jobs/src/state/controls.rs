//! What a policy has set by the contract's `controls`: skips, caps, pins and what it remembers.

use std::collections::BTreeMap;

use nodeferry_base::Result;
use nodeferry_runtime::policy::{self, Caps};
use nodeferry_sync::{ChangeKind, Excludes, Options, RelativePath, Scope, Throttle};

use super::passes::Occasion;
use super::{Effect, JobState, Now};
use crate::paths::Paths;
use crate::plan::Plan;
use crate::status::Waiting;

#[derive(Default)]
pub(super) struct Controls {
    /// With the reason for each.
    skipped: BTreeMap<RelativePath, String>,
    caps: Caps,
    /// For the policy's rate, if that is below the job's own.
    throttle: Option<Throttle>,
    pub(super) pins: Excludes,
    /// With the name of the plugin whose it is.
    pub(super) remembered: Option<(String, Vec<u8>)>,
}

/// A decision's controls, checked. None leaves a setting as it was.
pub(crate) struct Settings {
    skipped: Option<BTreeMap<RelativePath, String>>,
    caps: Option<Caps>,
    pins: Option<Excludes>,
    remembered: Option<Vec<u8>>,
}

impl Settings {
    /// A session's first decision also lifts whatever it does not set.
    pub(crate) fn new(
        asked: policy::Controls,
        is_first: bool,
        plan: Option<&Plan>,
    ) -> Result<Self> {
        let skipped = asked.skipped.or(is_first.then(Vec::new)).map(|all| {
            all.into_iter()
                .map(|it| Ok((RelativePath::new(it.path.as_bytes())?, it.reason)))
                .collect::<Result<_>>()
        });
        let memory = plan.and_then(|plan| plan.options.memory.as_ref());
        let pins = asked
            .pins
            .or(is_first.then(Vec::new))
            .map(|globs| Excludes::new(globs)?.charged(memory));
        Ok(Self {
            skipped: skipped.transpose()?,
            caps: asked.caps.or(is_first.then(Caps::default)),
            pins: pins.transpose()?,
            remembered: asked.remembered,
        })
    }
}

impl JobState {
    pub(crate) fn control(&mut self, plugin: &str, settings: Settings, now: Now) {
        if let Some(pins) = settings.pins {
            self.controls.pins = pins;
        }
        if let Some(value) = settings.remembered {
            self.controls.remembered = Some((plugin.to_owned(), value));
            self.effects.push(Effect::Save);
        }
        self.set_skips(settings.skipped, settings.caps, now);
    }

    /// Unless the job allows skips, a policy that fails holds nothing back by them.
    pub(crate) fn policy_failed(&mut self, now: Now) {
        if !self.plan.config.may_skip {
            self.set_skips(Some(BTreeMap::new()), Some(Caps::default()), now);
        }
    }

    fn set_skips(
        &mut self,
        skipped: Option<BTreeMap<RelativePath, String>>,
        caps: Option<Caps>,
        now: Now,
    ) {
        let controls = &mut self.controls;
        let mut is_lifted = false;
        if let Some(skipped) = skipped {
            is_lifted = controls
                .skipped
                .keys()
                .any(|path| !skipped.contains_key(path));
            controls.skipped = skipped;
        }
        if let Some(caps) = caps.filter(|caps| *caps != controls.caps) {
            is_lifted |= caps.largest_file.unwrap_or(u64::MAX)
                > controls.caps.largest_file.unwrap_or(u64::MAX);
            let is_lower = |rate: &std::num::NonZeroU64| {
                self.plan
                    .config
                    .bandwidth
                    .is_none_or(|own| rate.get() < own)
            };
            controls.throttle = caps.bytes_per_second.filter(is_lower).map(Throttle::new);
            controls.caps = caps;
        }
        if is_lifted {
            for key in Vec::from_iter(self.current.values().copied()) {
                self.announce(key, |outstanding| outstanding.retell(&Paths::All));
            }
            self.reconsider_all(now);
        }
    }

    pub(crate) fn remembered(&self, plugin: &str) -> &[u8] {
        self.controls
            .remembered
            .as_ref()
            .filter(|(name, _)| name == plugin)
            .map_or(&[], |(_, value)| value)
    }

    /// Adds the skips and caps that hold on this `occasion` to the terms of a pass.
    pub(super) fn restrain(&self, occasion: Occasion, options: &mut Options, scope: &mut Scope) {
        let Controls {
            skipped,
            caps,
            throttle,
            ..
        } = &self.controls;
        if occasion == Occasion::Policy && throttle.is_some() {
            options.throttle = throttle.clone();
        }
        if occasion == Occasion::Policy || self.plan.config.may_skip {
            scope.skipped = skipped.keys().cloned().collect();
            scope.largest_file = caps.largest_file;
        }
    }

    /// Returns the first few paths that are skipped and outstanding, each with its reason.
    pub(super) fn skipped(&self) -> Vec<Waiting> {
        let Controls { skipped, caps, .. } = &self.controls;
        let named = skipped.iter().map(|(path, reason)| Waiting {
            path: path.to_string(),
            reason: reason.clone(),
        });
        let too_large = caps.largest_file.into_iter().flat_map(|most| {
            let changes = self
                .lanes()
                .flat_map(|(_, lane)| lane.outstanding.changes());
            changes
                .filter(move |change| change.kind == ChangeKind::File && change.size > most)
                .map(move |change| Waiting {
                    path: change.path.to_string(),
                    reason: format!("the policy sends no file of over {most} bytes now"),
                })
        });
        named.chain(too_large).take(Waiting::MOST).collect()
    }
}
