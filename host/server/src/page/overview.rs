//! An operator's page: a row for each tenant. It calls no plugin, however many tenants there are.

use std::cmp::Reverse;
use std::sync::Arc;

use maud::{Markup, html};
use nodeferry_base::size::round_size;

use super::jobs::Totals;
use super::parts::Column::{Figure, Word};
use super::parts::{Row, Tone, UNKNOWN, badge, rate, section, span, table, text, tile};
use super::troubles::troubles;
use crate::metrics::usage;
use crate::tenant::{ClusterOverview, Tenant};

pub(super) fn draw(tenants: &[Arc<Tenant>], refusals: &[String]) -> Markup {
    let clusters: Vec<_> = tenants.iter().map(|tenant| tenant.overview()).collect();
    let mut rows: Vec<_> = tenants
        .iter()
        .zip(&clusters)
        .map(|(tenant, clusters)| row(tenant, clusters))
        .collect();
    rows.sort_by_key(|(is_failing, _)| Reverse(*is_failing));
    let columns = [
        Word("Tenant"),
        Word("State"),
        Figure("Clusters"),
        Figure("Nodes"),
        Figure("Jobs"),
        Figure("Longest lag"),
        Figure("Throughput"),
        Figure("Disk"),
    ];
    let events: Vec<_> = tenants
        .iter()
        .map(|tenant| (tenant.name(), tenant.events().recent()))
        .collect();
    let events = events
        .iter()
        .flat_map(|(name, events)| events.iter().map(|event| (*name, &**event)));

    html! {
        @for why in refusals { p { (badge(Tone::Warn, "refused")) " " (text(why)) } }
        dl {
            (tile("Tenants", Tone::Plain, tenants.len()))
            (Totals::of(clusters.iter().flatten()).tiles())
        }
        (section("tenants", "Tenants", table(columns, rows.into_iter().map(|(_, row)| row), "None.")))
        (troubles("Tenant", events))
    }
}

/// With whether anything of the tenant's is failing.
fn row(tenant: &Tenant, clusters: &[ClusterOverview]) -> (bool, Row<8>) {
    let totals = Totals::of(clusters);
    let quotas = usage(tenant);
    let used = |quota| {
        quotas
            .iter()
            .find(|usage| usage.quota == quota)
            .and_then(|usage| usage.used)
    };
    let failing = totals.failing
        + clusters
            .iter()
            .filter(|cluster| cluster.error.is_some())
            .count();
    let state = match (failing, clusters.len()) {
        (_, 0) => badge(Tone::Plain, "idle"),
        (0, _) => badge(Tone::Good, "ok"),
        _ => badge(Tone::Bad, format_args!("{failing} failing")),
    };
    let cells = [
        html! { a href={ "?tenant=" (tenant.name()) } { (tenant.name()) } },
        state,
        text(clusters.len()),
        text(used("nodes").unwrap_or(0)),
        text(totals.jobs),
        text(span(totals.longest_lag)),
        text(rate(totals.bytes_per_second)),
        text(used("disk").map_or_else(|| UNKNOWN.to_owned(), round_size)),
    ];
    (failing > 0, (cells, String::new()))
}
