//! One tenant's page.

use nodeferry_runtime::PluginSource;

use super::html::{Html, text};
use super::jobs::{Totals, jobs};
use super::nodes::Census;
use super::parts::Column::Word;
use super::parts::{Tone, badge, section, size, table};
use super::troubles::troubles;
use crate::metrics::usage;
use crate::quota::Usage;
use crate::tenant::{Glance, PluginRecord, Tenant};

/// A caller who is `held` to one cluster sees nothing else of the tenant's.
pub(super) async fn draw(tenant: &Tenant, held: Option<&str>) -> Html {
    let is_seen = |cluster: Option<&str>| held.is_none() || cluster == held;
    let mut clusters = tenant.glance();
    clusters.retain(|cluster| is_seen(Some(&cluster.name)));
    let census = Census::take(tenant, &clusters).await;
    let mut events = tenant.events().recent();
    events.retain(|event| is_seen(event.cluster.as_deref()));
    let (uploads, quotas) =
        if held.is_none() { (tenant.uploads(), usage(tenant)) } else { Default::default() };

    (census.tile() + Totals::of(&clusters).tiles()).within("dl")
        + jobs(&clusters)
        + troubles(
            "Cluster",
            events.iter().map(|event| (event.cluster.as_deref().unwrap_or_default(), &**event)),
        )
        + census.section()
        + plugins(tenant, &clusters, &uploads)
        + in_use(&quotas)
}

/// Those that each cluster runs, and then the uploads that none does.
fn plugins(tenant: &Tenant, clusters: &[Glance], uploads: &[PluginRecord]) -> Html {
    let digest = |digest: &str| text(format_args!("{digest:.19}")).within_with("code", &[("title", digest)]);
    let (mut rows, mut shown) = (Vec::new(), Vec::new());
    for cluster in clusters {
        for plugin in &cluster.plugins {
            if shown.contains(&(&cluster.name, plugin.source())) {
                continue;
            }
            shown.push((&cluster.name, plugin.source()));
            rows.push([
                text(tenant.rights().show(&plugin.source().to_string())),
                text(&cluster.name),
                text(if plugin.is_provider() { "provider" } else { "policy" }),
                text(&plugin.description().version),
                digest(plugin.digest()),
            ]);
        }
    }
    for upload in uploads {
        let source = PluginSource::Uploaded(upload.name.clone());
        if let Some(version) = upload.versions.iter().find(|version| version.digest == upload.active)
            && !shown.iter().any(|(_, used)| **used == source)
        {
            let state = badge(Tone::Plain, "unused");
            rows.push([
                text(source),
                state,
                text(&version.kind),
                text(&version.version),
                digest(&version.digest),
            ]);
        }
    }
    let columns = [Word("Plugin"), Word("Cluster"), Word("Kind"), Word("Version"), Word("Digest")];
    section(
        "plugins",
        "Plugins",
        table(columns, rows.into_iter().map(|cells| (cells, String::new())), "None."),
    )
}

fn in_use(quotas: &[Usage]) -> Html {
    let gauge = |Usage { quota, used, limit }: &Usage| {
        let (used, limit) = ((*used)?, *limit as u64);
        let is_size = matches!(*quota, "disk" | "plugin_memory");
        let [amount, most] =
            [used, limit].map(|amount| if is_size { size(amount) } else { amount.to_string() });
        let [value, high, max] = [used, limit - limit / 10, limit].map(|amount| amount.to_string());
        let meter =
            Html::default().within_with("meter", &[("value", &value), ("high", &high), ("max", &max)]);
        let figures = text(format_args!("{amount} of {most}")).styled("span", "quiet");
        Some((text(quota).within("span") + figures + meter).within("li"))
    };
    if quotas.is_empty() {
        return Html::default();
    }
    section("quotas", "Quotas", quotas.iter().filter_map(gauge).collect::<Html>().within("ul"))
}
