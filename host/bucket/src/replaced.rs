//! Copies objects into the private folder, before they give way.

use nodeferry_sync::{Error, KeptVersion, PRIVATE_FOLDER, RelativePath, Result, kept_version_name};

use crate::client::{Metadata, Object};
use crate::endpoint::BucketEndpoint;
use crate::inventory::Stored;
use crate::layout::{self, Form};
use crate::parts::LARGEST_COPY;

impl BucketEndpoint {
    /// Keeps the files and links among `objects` in `.nodeferry/FOLDER/`.
    pub(crate) fn keep_all(&self, objects: &[(RelativePath, Stored)], folder: &str) -> Result<()> {
        let prefix = format!("{}{PRIVATE_FOLDER}/{folder}/", self.inventory.prefix);
        let mut contents = objects
            .iter()
            .filter(|(_, stored)| stored.form != Form::Folder);
        contents.try_for_each(|(path, stored)| self.keep(&prefix, path, stored))
    }

    fn keep(&self, prefix: &str, path: &RelativePath, listed: &Stored) -> Result<()> {
        let Some((object, metadata)) = self.head(&listed.key)? else {
            return Ok(());
        };
        let renamed = |name: &[u8]| {
            path.parent()
                .map_or_else(|| RelativePath::new(name), |parent| parent.join(name))
        };
        let mut is_kept_already = false;
        let name = kept_version_name(path.name(), |name| {
            let taken = self
                .head(&layout::address(prefix, &renamed(name)?, listed.form)?.key)?
                .map(|(taken, _)| taken);
            is_kept_already |= taken
                .as_ref()
                .is_some_and(|taken| taken.version == object.version);
            Ok::<_, Error>(taken.map(|taken| KeptVersion {
                size: taken.size,
                kept_at: taken.modified,
            }))
        })?;
        if is_kept_already {
            return Ok(());
        }
        let key = self.prepare_key(prefix, &renamed(&name)?, listed.form)?;
        let client = self.connection.client(&self.cancel)?;
        if object.size <= LARGEST_COPY || !client.copies_parts() {
            return self.request(async |client| client.copy(&listed.key, &key).await);
        }
        let changed = || {
            Error::invalid(format!(
                "the object of \"{path}\" changed while it was being kept; try again"
            ))
        };
        self.copy_in_parts(&client.describe(&listed.key, &object), metadata, &key)?
            .map(drop)
            .ok_or_else(changed)
    }

    pub(crate) fn head(&self, key: &str) -> Result<Option<(Object, Metadata)>> {
        self.request(async |client| {
            Ok(client
                .head(key)
                .await?
                .map(|found| (found.object, found.metadata)))
        })
    }
}
