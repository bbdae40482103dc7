//! The end that a job's nodes share: a folder on the driver, or in a bucket that takes the driver's place.

use std::path::PathBuf;

use nodeferry_base::Result;
use nodeferry_bucket::Bucket;
use nodeferry_sync::{Cancel, Location};

#[derive(Clone)]
pub(super) struct Hub {
    /// In a bucket, it is a key.
    pub(super) path: PathBuf,
    pub(super) bucket: Option<Bucket>,
}

impl Hub {
    pub(super) fn at(&self, path: PathBuf) -> Self {
        Self {
            path,
            bucket: self.bucket.clone(),
        }
    }

    /// It may block.
    pub(super) fn location(&self, cancel: &Cancel) -> Result<Location> {
        Ok(match &self.bucket {
            Some(bucket) => bucket.at(&self.path)?.location(cancel)?,
            None => Location::driver(&self.path),
        })
    }
}
