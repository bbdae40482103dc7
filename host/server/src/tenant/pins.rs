//! Holds each `oci://` name to what it stood for when it was put, so that only an audited request
//! changes which code runs.

use std::collections::BTreeMap;

use nodeferry_base::Result;
use nodeferry_runtime::PluginSource;

use super::{Generation, Home, Tenant};
use crate::store::record::ClusterRecord;

impl Tenant {
    /// Asks the registries about each name of a whole config or, if `only_new`, about those that have no pin.
    pub(super) async fn pinned(
        &self,
        generation: &Generation,
        name: &str,
        mut record: ClusterRecord,
        only_new: bool,
    ) -> Result<ClusterRecord> {
        if matches!(self.home, Home::Owner(_)) {
            return Ok(record);
        }
        // One that cannot be read is refused, or left out, when it is put in force.
        let read = |document| generation.rights.config(name, &document).ok();
        let trust = record.config.clone().and_then(|config| read(config.into()));
        let Some(config) = trust else {
            return Ok(record);
        };
        let jobs = record
            .jobs
            .values()
            .filter_map(|job| generation.rights.job(&job.config.clone().into()).ok());
        let sources: Vec<_> = jobs
            .map(|job| job.policy().plugin.clone())
            .chain([config.provider.plugin])
            .collect();
        let mut pins = BTreeMap::new();
        for source in sources {
            let PluginSource::Registry(plugin) = source else {
                continue;
            };
            let digest = match pins
                .get(&plugin)
                .or(record.pins.get(&plugin).filter(|_| only_new))
            {
                Some(digest) => String::clone(digest),
                None => {
                    nodeferry_cluster::artifact::resolve(
                        &generation.host,
                        &plugin.parse()?,
                        config.trust.as_ref(),
                    )
                    .await?
                }
            };
            pins.insert(plugin, digest);
        }
        record.pins = pins;
        Ok(record)
    }
}
