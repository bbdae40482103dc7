//! Sends each request through the gate to its route.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Router;
use axum::extract::{DefaultBodyLimit, Request};
use axum::response::{IntoResponse, Response};
use axum::routing::any;
use http::header::ALLOW;
use http::{Method, StatusCode};

use super::route::Scope;
use super::{Gate, Names, Problem, Route, Share, files};
use crate::server::Server;

pub(crate) fn router(gate: Gate, routes: Vec<Route>) -> Router {
    let mut paths = BTreeMap::<_, Vec<_>>::new();
    for route in routes {
        paths.entry(route.path).or_default().push(Arc::new(route));
    }
    let gate = Arc::new(gate);
    let mut router = Router::new();
    for (path, routes) in paths {
        let gate = gate.clone();
        let routes = Arc::<[_]>::from(routes);
        router = router.route(
            path,
            any(async move |request| dispatch(&gate, &routes, request).await),
        );
    }
    router.fallback(async || {
        Problem::not_found("there is no such route. /v1/openapi.json lists them")
    })
}

/// For a share's listener: the routes that keep to a folder, and no others.
pub(crate) fn share(server: &Arc<Server>, share: Share) -> Router {
    let gate = Gate {
        server: server.clone(),
        share: Some(Arc::new(share)),
        names: Names::Any,
    };
    router(
        gate,
        files::routes()
            .into_iter()
            .filter(|route| route.scope == Scope::Folder)
            .collect(),
    )
}

async fn dispatch(gate: &Gate, routes: &[Arc<Route>], mut request: Request) -> Response {
    let method = if request.method() == Method::HEAD {
        &Method::GET
    } else {
        request.method()
    };
    if let Some(route) = routes.iter().find(|route| route.method == method) {
        // The tenant's quota is the bound.
        DefaultBodyLimit::disable().apply(&mut request);
        return gate.pass(route, request).await;
    }
    let allowed = routes
        .iter()
        .map(|route| route.method.as_str())
        .collect::<Vec<_>>()
        .join(", ");
    let problem = Problem::usage(format!("this path takes only {allowed}"));
    (
        [(ALLOW, allowed)],
        problem.with_status(StatusCode::METHOD_NOT_ALLOWED),
    )
        .into_response()
}
