//! What a tenant has asked for, moved and been refused since the server started.

use std::collections::BTreeMap;

use http::StatusCode;
use parking_lot::Mutex;

#[derive(Default)]
pub(crate) struct Tally(Mutex<Counts>);

/// Every key is one of a fixed few, so no caller can make it grow.
#[derive(Clone, Default)]
pub(crate) struct Counts {
    pub(crate) requests: BTreeMap<StatusCode, u64>,
    pub(crate) denials: BTreeMap<String, u64>,
    pub(crate) bytes: BTreeMap<&'static str, u64>,
}

impl Tally {
    pub(crate) fn request(&self, status: StatusCode) {
        *self.0.lock().requests.entry(status).or_default() += 1;
    }

    /// `reason` is a quota's name, `token`, `rights` for a request, or `grant` for a plugin.
    pub(crate) fn denial(&self, reason: &str) {
        *self.0.lock().denials.entry(reason.to_owned()).or_default() += 1;
    }

    pub(super) fn bytes(&self, via: &'static str, bytes: u64) {
        let mut counts = self.0.lock();
        let total = counts.bytes.entry(via).or_default();
        *total = total.saturating_add(bytes);
    }

    pub(crate) fn counts(&self) -> Counts {
        self.0.lock().clone()
    }
}
