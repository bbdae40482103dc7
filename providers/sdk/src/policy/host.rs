//! The imports of a policy. A native build, which runs a plugin's tests, gets a stand-in for them.

pub(super) use crate::bindings::policy::nodeferry::plugin::controls::{Caps, Skipped};
#[cfg(target_family = "wasm")]
pub(super) use crate::bindings::policy::nodeferry::plugin::{
    controls::{cap, pin, recall, remember, skip},
    job_files::read,
};

#[cfg(not(target_family = "wasm"))]
pub(super) use self::stand_in::*;

use std::cell::RefCell;
use std::collections::BTreeMap;

use crate::NodeId;
use crate::bindings::policy::nodeferry::plugin::policy_types::Path;

/// What a [`Simulation`](super::Simulation) lets its policy read, and what the policy has set.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Surroundings {
    /// By node and path. No node is the driver.
    pub files: BTreeMap<(Option<NodeId>, Path), Vec<u8>>,
    pub skipped: Vec<Path>,
    pub largest_file: Option<u64>,
    pub bytes_per_second: Option<u64>,
    pub pins: Vec<String>,
    pub remembered: Vec<u8>,
}

thread_local! {
    static CURRENT: RefCell<Surroundings> = RefCell::default();
}

impl Surroundings {
    /// Lends them to the stand-in for the length of one call.
    pub(super) fn during<T>(&mut self, call: impl FnOnce() -> T) -> T {
        CURRENT.set(std::mem::take(self));
        let answer = call();
        *self = CURRENT.take();
        answer
    }
}

#[cfg(not(target_family = "wasm"))]
mod stand_in {
    use super::{CURRENT, Caps, Skipped};
    use crate::{Error, ErrorKind, Result};

    pub(in crate::policy) fn read(
        node: Option<&str>,
        path: &str,
        offset: u64,
        length: u32,
    ) -> Result<Vec<u8>> {
        CURRENT.with_borrow(|now| {
            let file = now.files.get(&(node.map(str::to_owned), path.to_owned()));
            let file = file.ok_or_else(|| {
                Error::new(ErrorKind::NotFound, format!("there is no file {path}"))
            })?;
            Ok(file
                .iter()
                .skip(offset as usize)
                .take(length as usize)
                .copied()
                .collect())
        })
    }

    pub(in crate::policy) fn skip(paths: &[Skipped]) {
        CURRENT
            .with_borrow_mut(|now| now.skipped = paths.iter().map(|it| it.path.clone()).collect());
    }

    pub(in crate::policy) fn cap(caps: &Caps) {
        CURRENT.with_borrow_mut(|now| {
            now.largest_file = caps.largest_file;
            now.bytes_per_second = caps.bytes_per_second;
        });
    }

    pub(in crate::policy) fn pin(globs: &[String]) {
        CURRENT.with_borrow_mut(|now| now.pins = globs.to_vec());
    }

    pub(in crate::policy) fn recall() -> Vec<u8> {
        CURRENT.with_borrow(|now| now.remembered.clone())
    }

    pub(in crate::policy) fn remember(value: &[u8]) {
        CURRENT.with_borrow_mut(|now| now.remembered = value.to_vec());
    }
}
