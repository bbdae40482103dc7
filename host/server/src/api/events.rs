//! What has lately happened to a tenant, and what happens next.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::Query;
use axum::response::IntoResponse;
use futures::stream;
use http::header::CONTENT_TYPE;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::time::{Instant, timeout_at};

use super::route::NDJSON;
use super::{Caller, Problem, Reply, Route};
use crate::tenant::{Event, Events};
use crate::token::Role;

/// Keeps a proxy from closing a quiet stream, and finds a client that has gone.
const HEARTBEAT: Duration = Duration::from_secs(20);

pub(crate) fn routes() -> Vec<Route> {
    vec![
        Route::get("/v1/events", Role::Read, events)
            .about(
                "readEvents",
                "Read recent events, one a line, or follow them. Skip empty lines",
            )
            .filters_clusters()
            .query::<Wanted>()
            .gives(NDJSON)
            .reply::<Event>(),
    ]
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Wanted {
    /// Only this cluster's.
    cluster: Option<String>,
    /// Those that follow this id. Without it, all that are kept, or with `follow` only those to come.
    after: Option<u64>,
    /// Keep the reply open, and send each event as it happens.
    #[serde(default)]
    follow: bool,
}

async fn events(caller: Caller, Query(wanted): Query<Wanted>) -> Reply<impl IntoResponse> {
    let Wanted {
        cluster,
        after,
        follow,
    } = wanted;
    let events = Arc::clone(caller.tenant()?.events());
    if let Some(other) = cluster.as_ref().filter(|cluster| !caller.sees(cluster)) {
        return Err(Problem::denied(format!(
            "the token is not for cluster {other}. Ask the operator for another"
        )));
    }
    let only = cluster.or_else(|| caller.held_cluster().map(str::to_owned));
    let body = if follow {
        let start = after.unwrap_or(u64::MAX).min(events.last_id());
        Body::from_stream(stream::try_unfold(
            (events, only, start),
            async |(events, only, mut last)| {
                let lines = next_lines(&events, only.as_deref(), &mut last).await?;
                serde_json::Result::Ok(Some((lines, (events, only, last))))
            },
        ))
    } else {
        lines(&events.after(after.unwrap_or(0)), only.as_deref())
            .map_err(Problem::internal)?
            .into()
    };
    Ok(([(CONTENT_TYPE, NDJSON)], body))
}

/// Other clusters' events do not put off the heartbeat.
async fn next_lines(
    events: &Events,
    only: Option<&str>,
    last: &mut u64,
) -> serde_json::Result<Vec<u8>> {
    let heartbeat = Instant::now() + HEARTBEAT;
    while let Ok(news) = timeout_at(heartbeat, events.wait_after(*last)).await {
        *last = news.last().map_or(*last, |event| event.id);
        let lines = lines(&news, only)?;
        if !lines.is_empty() {
            return Ok(lines);
        }
    }
    Ok(b"\n".to_vec())
}

fn lines(events: &[Arc<Event>], only: Option<&str>) -> serde_json::Result<Vec<u8>> {
    let mut lines = Vec::new();
    for event in events
        .iter()
        .filter(|event| only.is_none() || event.cluster.as_deref() == only)
    {
        serde_json::to_writer(&mut lines, &**event)?;
        lines.push(b'\n');
    }
    Ok(lines)
}
