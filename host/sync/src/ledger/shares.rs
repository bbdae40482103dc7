//! Where each source has records. With it, one node's pass need not go through the paths of a thousand others.

use std::collections::HashMap;

use super::book::SourceId;
use crate::RelativePath;

/// For each source and each name at the top of the destination, how many records there are at and below it.
#[derive(Default)]
pub(crate) struct Shares(HashMap<SourceId, HashMap<Box<[u8]>, usize>>);

impl Shares {
    pub(super) fn add(&mut self, source: SourceId, path: &RelativePath) {
        let counts = self.0.entry(source).or_default();
        match counts.get_mut(path.first_name()) {
            Some(count) => *count += 1,
            None => _ = counts.insert(path.first_name().into(), 1),
        }
    }

    pub(super) fn remove(&mut self, source: SourceId, path: &RelativePath) {
        let counts = self.0.entry(source).or_default();
        match counts.get_mut(path.first_name()) {
            Some(count @ 2..) => *count -= 1,
            _ => _ = counts.remove(path.first_name()),
        }
    }

    pub(crate) fn names(&self, source: SourceId) -> impl Iterator<Item = &[u8]> {
        self.0
            .get(&source)
            .into_iter()
            .flat_map(HashMap::keys)
            .map(|name| &**name)
    }

    pub(crate) fn count(&self, source: SourceId) -> usize {
        self.0
            .get(&source)
            .into_iter()
            .flat_map(HashMap::values)
            .sum()
    }
}
