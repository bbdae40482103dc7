//! One tenant's page.

use maud::{Markup, html};
use nodeferry_base::size::round_size;
use nodeferry_runtime::PluginSource;

use super::jobs::{Totals, jobs};
use super::nodes::NodeListings;
use super::parts::Column::Word;
use super::parts::{Tone, badge, section, table, text};
use super::troubles::troubles;
use crate::metrics::usage;
use crate::quota::Usage;
use crate::tenant::{ClusterOverview, PluginRecord, Tenant};

/// A caller who is `held` to one cluster sees nothing else of the tenant's.
pub(super) async fn draw(tenant: &Tenant, held: Option<&str>) -> Markup {
    let is_seen = |cluster: Option<&str>| held.is_none() || cluster == held;
    let mut clusters = tenant.overview();
    clusters.retain(|cluster| is_seen(Some(&cluster.name)));
    let listings = NodeListings::take(tenant, &clusters).await;
    let mut events = tenant.events().recent();
    events.retain(|event| is_seen(event.cluster.as_deref()));
    let (uploads, quotas) = if held.is_none() {
        (tenant.uploads(), usage(tenant))
    } else {
        Default::default()
    };

    let events = events
        .iter()
        .map(|event| (event.cluster.as_deref().unwrap_or_default(), &**event));
    html! {
        dl { (listings.tile()) (Totals::of(&clusters).tiles()) }
        (jobs(&clusters))
        (troubles("Cluster", events))
        (listings.section())
        (plugins(tenant, &clusters, &uploads))
        @if !quotas.is_empty() {
            (section("quotas", "Quotas", html! { ul { @for usage in &quotas { (gauge(usage)) } } }))
        }
    }
}

/// Those that each cluster runs, and then the uploads that none does.
fn plugins(tenant: &Tenant, clusters: &[ClusterOverview], uploads: &[PluginRecord]) -> Markup {
    let digest = |digest: &str| html! { code title=(digest) { (format!("{digest:.19}")) } };
    let mut rows = Vec::new();
    let mut shown = Vec::new();
    for cluster in clusters {
        for plugin in &cluster.plugins {
            if shown.contains(&(&cluster.name, plugin.source())) {
                continue;
            }
            shown.push((&cluster.name, plugin.source()));
            rows.push([
                text(tenant.rights().show(&plugin.source().to_string())),
                text(&cluster.name),
                text(if plugin.is_provider() {
                    "provider"
                } else {
                    "policy"
                }),
                text(&plugin.description().version),
                digest(plugin.digest()),
            ]);
        }
    }
    for upload in uploads {
        let source = PluginSource::Uploaded(upload.name.clone());
        if let Some(version) = upload
            .versions
            .iter()
            .find(|version| version.digest == upload.active)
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
    let columns = [
        Word("Plugin"),
        Word("Cluster"),
        Word("Kind"),
        Word("Version"),
        Word("Digest"),
    ];
    section(
        "plugins",
        "Plugins",
        table(
            columns,
            rows.into_iter().map(|cells| (cells, String::new())),
            "None.",
        ),
    )
}

fn gauge(&Usage { quota, used, limit }: &Usage) -> Markup {
    let Some(used) = used else { return html! {} };
    let limit = limit as u64;
    let is_size = matches!(quota, "disk" | "memory" | "plugin_memory");
    let spell = |amount: u64| {
        if is_size {
            round_size(amount)
        } else {
            amount.to_string()
        }
    };
    html! {
        li {
            span { (quota) }
            span.quiet { (spell(used)) " of " (spell(limit)) }
            meter value=(used) high=(limit - limit / 10) max=(limit) {}
        }
    }
}
