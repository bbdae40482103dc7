//! What every request passes through, in this order: token, quota, role and hold, the bound on its
//! body, its handler, the audit log.

use std::sync::Arc;
use std::time::Instant;

use axum::extract::{FromRequestParts, RawPathParams, Request};
use axum::response::{IntoResponse, Response};
use http::header::{CACHE_CONTROL, CONTENT_LENGTH, WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS};
use http::request::Parts;
use http::{HeaderValue, StatusCode};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::body;
use super::caller::{Caller, Identity, Share, Visit};
use super::origin::{self, Names};
use super::problem::{Kind, Problem, Reply};
use super::route::{Route, Scope};
use crate::audit::{Class, Entry};
use crate::listen::ConnectionSlot;
use crate::server::{Mode, Server};
use crate::tenant::{Tenant, generation_ended};
use crate::token::Role;

/// One listener's.
pub(crate) struct Gate {
    pub(crate) server: Arc<Server>,
    /// If given, its secret is the only token, and its folder the only one.
    pub(crate) share: Option<Arc<Share>>,
    pub(crate) names: Names,
}

impl Gate {
    pub(super) async fn pass(&self, route: &Arc<Route>, request: Request) -> Response {
        let started = Instant::now();
        let (mut parts, body) = request.into_parts();
        let (tenant, response) = match self.identify(route, &mut parts).await {
            Err(problem) => (None, problem.into_response()),
            Ok((identity, tenant)) => {
                let caller = self.admit(identity, tenant.clone(), &mut parts).await;
                let response =
                    async { see_through(caller?, route, Request::from_parts(parts, body)).await };
                (tenant, response.await.into_response())
            }
        };
        let status = response.status();
        let took = started.elapsed();
        let tenant = tenant.as_deref();
        let problem = response.extensions().get::<Problem>();
        tracing::debug!(
            tenant = tenant.map(Tenant::name),
            action = route.id,
            status = status.as_u16(),
            "request"
        );
        self.server
            .metrics
            .request(tenant, route.id, status, took, problem);
        with_headers(response, route)
    }

    async fn identify(
        &self,
        route: &Route,
        parts: &mut Parts,
    ) -> Reply<(Identity, Option<Arc<Tenant>>)> {
        origin::check(&parts.headers, self.names)?;
        let identity =
            Identity::of(&self.server, self.share.as_ref(), route, &parts.headers).await?;
        let tenant = identity.tenant(&self.server, &parts.headers)?;
        if route.scope != Scope::Open {
            parts
                .extensions
                .get()
                .into_iter()
                .for_each(ConnectionSlot::vouch);
            self.server.check_not_stopping()?;
        }
        Ok((identity, tenant))
    }

    /// Comes before any refusal that is audited, so that the rate of those is bounded too.
    async fn admit(
        &self,
        identity: Identity,
        tenant: Option<Arc<Tenant>>,
        parts: &mut Parts,
    ) -> Reply<Caller> {
        let admission = match (&identity, &tenant) {
            // An operator must be able to reach a tenant who has used everything up.
            (Identity::Token(token), Some(tenant)) if token.tenant.is_some() => {
                Some(tenant.quota().admit()?)
            }
            _ => None,
        };
        let words = RawPathParams::from_request_parts(parts, &()).await;
        let words = words.map_err(|_| {
            Problem::usage("the path is not UTF-8. Percent-encode its names as that")
        })?;
        Ok(Caller(Arc::new(Visit {
            server: self.server.clone(),
            identity,
            halt: tenant.as_deref().map(Tenant::halt).unwrap_or_default(),
            tenant,
            cluster: words
                .iter()
                .find(|(key, _)| *key == "cluster")
                .map(|(_, name)| name.to_owned()),
            notes: Mutex::default(),
            charges: Mutex::default(),
            secrets: Default::default(),
            abandoned: CancellationToken::new(),
            place: (admission, parts.extensions.remove()),
        })))
    }
}

/// What can change something gets a task of its own. A client that leaves would else drop it half
/// done, and unaudited.
async fn see_through(caller: Caller, route: &Arc<Route>, request: Request) -> Reply<Response> {
    if !route.audited {
        return Ok(answer(caller, route, request).await);
    }
    let _on_leaving = caller.0.abandoned.clone().drop_guard();
    let server = caller.server().clone();
    let route = route.clone();
    let span = tracing::info_span!(
        "request",
        tenant = caller.0.tenant.as_deref().map(Tenant::name)
    );
    let work = async move { answer(caller, &route, request).await };
    server
        .tasks
        .spawn(work.instrument(span))
        .await
        .map_err(Problem::internal)
}

async fn answer(caller: Caller, route: &Route, request: Request) -> Response {
    let target = request.uri().clone();
    let forwarded_for = request.headers().get("x-forwarded-for").cloned();
    let response = match handle(&caller, route, request).await {
        Ok(response) => response,
        Err(problem) => caller.problem(problem).into_response(),
    };
    let problem = response.extensions().get::<Problem>();
    let denial = problem.filter(|problem| problem.error.kind == Kind::Denied);
    if let Mode::Tenants(tenancy) = &caller.server().mode
        && (route.audited || denial.is_some())
    {
        let notes = std::mem::take(&mut *caller.0.notes.lock());
        let entry = Entry {
            tenant: caller
                .0
                .tenant
                .as_ref()
                .map(|tenant| tenant.name().to_owned()),
            token: caller.token().map(|token| token.id.clone()),
            peer: caller
                .0
                .place
                .1
                .as_ref()
                .and_then(ConnectionSlot::peer)
                .map(|peer| peer.to_string()),
            forwarded_for: forwarded_for
                .map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned()),
            status: Some(response.status().as_u16()),
            detail: notes.detail.or_else(|| denial.map(Problem::to_string)),
            plugins: notes.plugins,
            ..Entry::new(
                route.id,
                target.path_and_query().map_or("", |target| target.as_str()),
            )
        };
        tenancy
            .audit
            .record(notes.class.unwrap_or(Class::Refusal), entry)
            .await;
    }
    body::charge(response, &caller)
}

async fn handle(caller: &Caller, route: &Route, request: Request) -> Reply<Response> {
    if let Err(denial) = caller.authorize(route, request.headers()) {
        if let Some(tenant) = &caller.0.tenant {
            tenant
                .events()
                .denied(None, format!("{}: {denial}", route.id));
        }
        return Err(denial);
    }
    // Ignoring it could do what the caller meant to prevent.
    if route.query.is_none()
        && route.path.starts_with("/v1/")
        && request.uri().query().is_some_and(|query| !query.is_empty())
    {
        return Err(Problem::usage(format!(
            "{} {} takes no query. Leave it out",
            route.method, route.path
        )));
    }
    let mut request = body::read_if_json(request, route, caller).await?;
    request.extensions_mut().insert(caller.clone());
    if route.audited && caller.role() > Role::Read {
        caller.begin_change(if route.scope == Scope::Folder {
            Class::File
        } else {
            Class::Change
        })?;
    }

    // Before and after, since the request may replace them.
    note_plugins(caller, route);
    let mut response = match &caller.0.tenant {
        Some(tenant) => tokio::select! {
            biased;
            // It holds a provider with the old grants, which can draw the request out at will.
            () = caller.0.halt.cancelled(), if route.scope == Scope::Cluster => return Err(generation_ended().into()),
            response = tenant.quota().handle((route.handler)(request)) => response,
        },
        None => (route.handler)(request).await,
    };
    note_plugins(caller, route);
    match response.extensions_mut().remove::<Problem>() {
        // With its own headers, such as a range's.
        Some(problem) => {
            let mut shown = caller.problem(problem).into_response();
            response.headers_mut().remove(CONTENT_LENGTH);
            shown
                .headers_mut()
                .extend(std::mem::take(response.headers_mut()));
            Ok(shown)
        }
        None if response.status() >= StatusCode::BAD_REQUEST => {
            Err(Problem::of_rejection(response).await)
        }
        None => Ok(response),
    }
}

fn note_plugins(caller: &Caller, route: &Route) {
    if let (true, Some(tenant), Some(cluster)) =
        (route.audited, &caller.0.tenant, &caller.0.cluster)
    {
        caller
            .0
            .notes
            .lock()
            .plugins
            .extend(tenant.plugins_of(cluster));
    }
}

fn with_headers(mut response: Response, route: &Route) -> Response {
    let asks_browser = route.takes_basic && response.status() == StatusCode::UNAUTHORIZED;
    let headers = response.headers_mut();
    // A tenant's file or log must neither run as a page nor stay in a cache that others share.
    headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    if asks_browser {
        headers.insert(
            WWW_AUTHENTICATE,
            HeaderValue::from_static("Basic realm=\"nodeferry\""),
        );
    }
    response
}
