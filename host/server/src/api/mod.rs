//! The HTTP API: one table of routes, and the router that is made from it.

mod body;
mod caller;
pub(crate) mod clusters;
pub(crate) mod connect;
mod copies;
mod events;
mod exec;
mod files;
mod gate;
mod health;
pub(crate) mod jobs;
pub(crate) mod nodes;
mod openapi;
mod operator;
pub(crate) mod plugins;
pub(crate) mod problem;
mod provider;
pub(crate) mod route;
pub(crate) mod scale;
mod shares;
mod site;

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Router;
use axum::extract::{DefaultBodyLimit, Request};
use axum::response::{IntoResponse, Response};
use axum::routing::any;
use http::header::ALLOW;
use http::{Method, StatusCode};

pub(crate) use self::caller::{Caller, Share, TENANT_HEADER};
pub(crate) use self::gate::Gate;
pub(crate) use self::problem::{Kind, Problem, Reply};
pub(crate) use self::route::Route;
use self::route::Scope;
pub(crate) use self::site::Names;
use crate::server::Server;

pub(crate) fn table() -> Vec<Route> {
    let groups = [
        health::routes(),
        openapi::routes(),
        operator::routes(),
        clusters::routes(),
        jobs::routes(),
        events::routes(),
        plugins::routes(),
        nodes::routes(),
        scale::routes(),
        provider::routes(),
        exec::routes(),
        connect::routes(),
        copies::routes(),
        files::routes(),
        shares::routes(),
        crate::metrics::routes(),
        crate::page::routes(),
    ];
    groups.into_iter().flatten().collect()
}

pub(crate) fn router(gate: Gate, routes: Vec<Route>) -> Router {
    let mut paths = BTreeMap::<_, Vec<_>>::new();
    for route in routes {
        paths.entry(route.path).or_default().push(Arc::new(route));
    }
    let (gate, mut router) = (Arc::new(gate), Router::new());
    for (path, routes) in paths {
        let (gate, routes) = (gate.clone(), Arc::<[_]>::from(routes));
        router = router.route(path, any(async move |request| dispatch(&gate, &routes, request).await));
    }
    router.fallback(async || Problem::not_found("there is no such route. /v1/openapi.json lists them"))
}

/// For a share's listener: the routes that keep to a folder, and no others.
pub(crate) fn share(server: &Arc<Server>, share: Share) -> Router {
    let gate = Gate { server: server.clone(), share: Some(Arc::new(share)), names: Names::Any };
    router(gate, table().into_iter().filter(|route| route.scope == Scope::Folder).collect())
}

async fn dispatch(gate: &Gate, routes: &[Arc<Route>], mut request: Request) -> Response {
    let method = if request.method() == Method::HEAD { &Method::GET } else { request.method() };
    if let Some(route) = routes.iter().find(|route| route.method == method) {
        // The tenant's quota is the bound.
        DefaultBodyLimit::disable().apply(&mut request);
        return gate.pass(route, request).await;
    }
    let allowed = routes.iter().map(|route| route.method.as_str()).collect::<Vec<_>>().join(", ");
    let problem = Problem::usage(format!("this path takes only {allowed}"));
    ([(ALLOW, allowed)], problem.with_status(StatusCode::METHOD_NOT_ALLOWED)).into_response()
}
