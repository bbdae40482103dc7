//! Finds the links of a download that lead to objects outside it.

use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use nodeferry_sync::{Links, printable};

use super::error::{Error, Result};
use super::layout::Form;
use super::round::{Round, incomplete};

impl Round<'_> {
    /// Fails each relative link that works in the bucket and dangles on the driver.
    pub(super) fn check_downloaded_links(&self) -> Result<()> {
        if self.pass.options.links == Links::Keep || self.survey.is_single() {
            return Ok(());
        }
        // A tenant must not learn what is outside its prefix or its folder, so its links count as working.
        let is_confined = self.pass.bucket.shared.environment.tenant().is_some();
        let top = Path::new(&self.pass.bucket.url.key);
        for (path, _) in self.survey.objects.iter().filter(|(_, stored)| stored.form == Form::Link) {
            let link = self.pass.driver.join(path.as_path());
            let Some(target) = link.read_link().ok().filter(|_| is_confined || !link.exists()) else {
                continue;
            };
            let outside = resolve(&top.join(path.as_path()), &target).filter(|key| !key.starts_with(top));
            let Some(key) = outside.as_deref().and_then(Path::to_str) else { continue };
            let exists = async {
                Ok::<_, Error>(
                    self.store.head(key).await?.is_some() || self.store.has_any(&format!("{key}/")).await?,
                )
            };
            // The right to read may end at the prefix.
            if is_confined || matches!(self.workers.wait(exists), Ok(true)) {
                let target = printable(target.as_os_str().as_bytes());
                self.tolerate::<()>(path, Err(incomplete(format!(
                    "the link \"{path}\" leads to {target}, which is not in the copy, and -L follows no link in a \
                     bucket; download a folder that holds both, or keep it as it is with --links"
                ))))?;
            }
        }
        self.workers.check()
    }
}

/// Where a relative `target` leads from `link`, going by names alone. None if that is out of the bucket.
fn resolve(link: &Path, target: &Path) -> Option<PathBuf> {
    let mut path = link.parent()?.to_owned();
    for step in target.components() {
        match step {
            Component::Normal(name) => path.push(name),
            Component::ParentDir => path.pop().then_some(())?,
            Component::CurDir => {}
            Component::RootDir | Component::Prefix(_) => return None,
        }
    }
    Some(path)
}
