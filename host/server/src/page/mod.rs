//! The status page. It is drawn here and holds no script, so the browser can be told to run none.

mod jobs;
mod nodes;
mod overview;
mod parts;
mod tenant;
mod troubles;

use std::sync::LazyLock;
use std::time::SystemTime;

use axum::extract::Query;
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http::header::{CONTENT_SECURITY_POLICY, REFERRER_POLICY, REFRESH};
use maud::{DOCTYPE, Markup, PreEscaped, html};
use ring::digest::{SHA256, digest};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::api::{Caller, Problem, Reply, Route};
use crate::tenancy::Tenancy;
use crate::token::Role;

const STYLE: &str = include_str!("style.css");
const REFRESH_SECONDS: &str = "15";

static POLICY: LazyLock<String> = LazyLock::new(|| {
    let style = BASE64_STANDARD.encode(digest(&SHA256, STYLE.as_bytes()));
    format!(
        "default-src 'none'; style-src 'sha256-{style}'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
});

pub(crate) fn routes() -> Vec<Route> {
    vec![
        Route::get("/", Role::Read, show)
            .about(
                "statusPage",
                "Show a tenant's nodes, jobs, plugins and errors, or to an operator every tenant",
            )
            .query::<Choice>()
            .gives("text/html")
            .filters_clusters()
            .for_browsers(),
    ]
}

#[derive(Deserialize, JsonSchema)]
struct Choice {
    /// For an operator, whose browser cannot send the header.
    tenant: Option<String>,
}

async fn show(caller: Caller, Query(choice): Query<Choice>) -> Reply<Response> {
    let tenant = match (caller.tenant(), choice.tenant) {
        (Ok(own), Some(named)) if named != own.name() => {
            return Err(Problem::denied(format!(
                "this token acts only for {}. Leave out tenant=",
                own.name()
            )));
        }
        (Ok(own), _) => own.clone(),
        (Err(problem), _) if caller.role() != Role::Operator => return Err(problem),
        (Err(_), Some(named)) => {
            caller
                .server()
                .tenancy()?
                .tenants
                .get(&named)
                .ok_or_else(|| {
                    Problem::not_found(format!(
                        "there is no tenant {named}. The page at / lists them"
                    ))
                })?
        }
        (Err(_), None) => {
            // For a thousand tenants this takes long enough to hold up their requests.
            let tenants = caller.server().tenants();
            let refusals = caller
                .server()
                .tenancy()
                .map(Tenancy::refusals)
                .unwrap_or_default();
            let content =
                tokio::task::spawn_blocking(move || overview::draw(&tenants, &refusals)).await;
            return Ok(frame(
                "All tenants",
                html! {},
                content.map_err(Problem::internal)?,
            ));
        }
    };
    let back = html! { @if caller.tenant().is_err() { a href="." { "All tenants" } " · " } };
    let title = caller.held_cluster().map_or_else(
        || tenant.name().to_owned(),
        |held| format!("{} / {held}", tenant.name()),
    );
    Ok(frame(
        &title,
        back,
        tenant::draw(&tenant, caller.held_cluster()).await,
    ))
}

fn frame(title: &str, links: Markup, content: Markup) -> Response {
    let now = humantime::format_rfc3339_seconds(SystemTime::now())
        .to_string()
        .replace('T', " ")
        .replace('Z', " UTC");
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) " · nodeferry" }
                style { (PreEscaped(STYLE)) }
            }
            body {
                header { h1 { small { "nodeferry" } " " (title) } p { (links) (now) } }
                main { (content) }
            }
        }
    };
    let headers = [
        (CONTENT_SECURITY_POLICY, POLICY.as_str()),
        (REFERRER_POLICY, "no-referrer"),
        (REFRESH, REFRESH_SECONDS),
    ];
    (headers, axum::response::Html(page.into_string())).into_response()
}
