//! Which ends of a leg are folders, for a caller that can take only one file.

use nodeferry_base::Result;
use nodeferry_sync::Kind;

use super::Leg;
use super::end::IfLink;

impl Leg {
    pub async fn source_is_folder(&self) -> Result<bool> {
        Ok(matches!(
            self.source.clone()?.end.kind(IfLink::Follow).await?,
            Some(Kind::Folder)
        ))
    }

    /// Whether a file would go inside the destination, and not take its name.
    pub async fn destination_is_folder(&self) -> Result<bool> {
        let end = &self.destination.clone()?.end;
        Ok(end.ends_with_slash() || matches!(end.kind(IfLink::Follow).await?, Some(Kind::Folder)))
    }
}
