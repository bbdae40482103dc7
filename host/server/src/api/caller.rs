//! Who is calling, and whether a route is for them.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use axum::extract::FromRequestParts;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures::future::OptionFuture;
use http::HeaderMap;
use http::header::AUTHORIZATION;
use http::request::Parts;
use nodeferry_base::Code;
use nodeferry_cluster::Cluster;
use nodeferry_sync::Charge;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::problem::{Kind, Problem, Reply};
use super::route::{Route, Scope};
use crate::audit::Class;
use crate::listen::ConnectionSlot;
use crate::quota::Admission;
use crate::server::{Mode, Server};
use crate::tenant::{Tenant, generation_ended};
use crate::terms::secret;
use crate::token::{Role, Token};

pub(crate) const TENANT_HEADER: &str = "Nodeferry-Tenant";

/// One request's caller. Whatever keeps a clone keeps the request's place in its tenant's quota.
#[derive(Clone)]
pub(crate) struct Caller(pub(super) Arc<Visit>);

pub(super) struct Visit {
    pub(super) server: Arc<Server>,
    pub(super) identity: Identity,
    pub(super) tenant: Option<Arc<Tenant>>,
    /// Of the rights that the tenant had when the request came.
    pub(super) halt: CancellationToken,
    /// The one in the path.
    pub(super) cluster: Option<String>,
    pub(super) notes: Mutex<Notes>,
    pub(super) charges: Mutex<Vec<Charge>>,
    /// Those that the request's own body marks.
    pub(super) secrets: OnceLock<Vec<String>>,
    pub(super) abandoned: CancellationToken,
    pub(super) place: (Option<Admission>, Option<ConnectionSlot>),
}

pub(super) enum Identity {
    /// On an open route, where no one is asked.
    Anyone,
    Owner,
    Token(Arc<Token>),
    Guest(Arc<Share>),
}

/// One of the owner's folders, for whoever has the secret.
pub(crate) struct Share {
    pub(crate) folder: PathBuf,
    /// Hashes compare in constant time.
    pub(crate) secret: blake3::Hash,
}

/// What a handler adds to the request's entry in the audit log.
#[derive(Default)]
pub(super) struct Notes {
    /// Each digest, with the plugin as configs name it.
    pub(super) plugins: BTreeMap<String, String>,
    pub(super) detail: Option<String>,
    /// None until the request has reached its handler.
    pub(super) class: Option<Class>,
}

impl Identity {
    pub(super) async fn of(
        server: &Server,
        share: Option<&Arc<Share>>,
        route: &Route,
        headers: &HeaderMap,
    ) -> Reply<Self> {
        let unauthorized = |message| Problem::new(Kind::Unauthorized, message);
        let secret = || {
            secret(headers, route.takes_basic).ok_or_else(|| {
                unauthorized("this needs a token. Set NODEFERRY_TOKEN, or send `Authorization: Bearer TOKEN`")
            })
        };
        let found = match (share, &server.mode) {
            _ if route.scope == Scope::Open => Some(Self::Anyone),
            (Some(share), _) => (blake3::hash(secret()?.as_bytes()) == share.secret)
                .then(|| Self::Guest(share.clone())),
            (None, Mode::Owner(_)) => Some(Self::Owner),
            (None, Mode::Tenants(tenancy)) => {
                let token = tenancy.tokens.check(&secret()?).await?;
                if token.as_ref().is_some_and(|token| token.suspended) {
                    return Err(unauthorized(
                        "the token came back from a backup, and is suspended. Ask the operator to run `nodeferry token resume`",
                    ));
                }
                token.map(Self::Token)
            }
        };
        found.ok_or_else(invalid_token)
    }

    /// The tenant that the request is about. A tenant's token chooses none but its own.
    pub(super) fn tenant(
        &self,
        server: &Server,
        headers: &HeaderMap,
    ) -> Reply<Option<Arc<Tenant>>> {
        let (token, tenants) = match (self, &server.mode) {
            (Self::Owner | Self::Guest(_), Mode::Owner(owner)) => return Ok(Some(owner.clone())),
            (Self::Token(token), Mode::Tenants(tenancy)) => (token, &tenancy.tenants),
            _ => return Ok(None),
        };
        let cannot_start = |name: &str| {
            Problem::not_ready(&format!(
                "tenant {name} cannot start. The operator's status page and log say why"
            ))
        };
        match (&token.tenant, named_tenant(headers)) {
            (Some(own), _) => tenants.get(own).map(Some).ok_or_else(|| {
                if tenants.is_listed(own) {
                    return cannot_start(own);
                }
                let message =
                    format!("the token is for tenant {own}, who is not in the tenants file. Ask the operator");
                Problem::new(Kind::Unauthorized, message)
            }),
            (None, Some(named)) => tenants.get(&named).map(Some).ok_or_else(|| {
                if tenants.is_listed(&named) {
                    return cannot_start(&named);
                }
                Problem::not_found(format!(
                    "there is no tenant {named}. GET /v1/tenants lists them"
                ))
            }),
            (None, None) => Ok(None),
        }
    }
}

fn named_tenant(headers: &HeaderMap) -> Option<Cow<'_, str>> {
    headers
        .get(TENANT_HEADER)
        .map(|name| String::from_utf8_lossy(name.as_bytes()))
}

fn invalid_token() -> Problem {
    Problem::new(
        Kind::Unauthorized,
        "the token is unknown, expired or revoked. Ask the operator for another",
    )
}

fn secret(headers: &HeaderMap, takes_basic: bool) -> Option<String> {
    let (scheme, value) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    if takes_basic && scheme.eq_ignore_ascii_case("basic") {
        let pair = String::from_utf8(BASE64_STANDARD.decode(value.trim()).ok()?).ok()?;
        return Some(pair.split_once(':')?.1.to_owned());
    }
    scheme
        .eq_ignore_ascii_case("bearer")
        .then(|| value.trim().to_owned())
}

impl Caller {
    /// Decided from the token and the request alone, so a refusal tells nothing of what exists.
    pub(super) fn authorize(&self, route: &Route, headers: &HeaderMap) -> Reply<()> {
        if let Some(own) = self.token().and_then(|token| token.tenant.as_deref())
            && named_tenant(headers).is_some_and(|named| named != own)
        {
            return Err(Problem::denied(format!(
                "this token acts only for {own}. Leave out {TENANT_HEADER}"
            )));
        }
        let refusal = match (route.scope, self.held_cluster(), self.held_folder()) {
            (Scope::Open, ..) => return Ok(()),
            _ if self.role() < route.role => {
                format!(
                    "this needs the role {}, and the token has {}",
                    route.role,
                    self.role()
                )
            }
            (Scope::Caller, ..) | (Scope::Folder, _, Some(_)) | (_, None, None) => return Ok(()),
            (Scope::SeenClusters, Some(_), _) => return Ok(()),
            (Scope::Cluster, Some(held), _) if self.0.cluster.as_deref() == Some(held) => {
                return Ok(());
            }
            (_, Some(held), _) if self.0.cluster.as_deref() == Some(held) => {
                format!(
                    "a config, job or copy can reach beyond cluster {held}, to which the token is held"
                )
            }
            (_, Some(cluster), _) => format!("the token is held to cluster {cluster}"),
            (_, None, Some(folder)) => format!("the token is held to the folder {folder}"),
        };
        Err(Problem::denied(format!(
            "{refusal}. Ask the operator for another"
        )))
    }

    pub(crate) fn server(&self) -> &Arc<Server> {
        &self.0.server
    }

    pub(crate) fn token(&self) -> Option<&Arc<Token>> {
        match &self.0.identity {
            Identity::Token(token) => Some(token),
            Identity::Anyone | Identity::Owner | Identity::Guest(_) => None,
        }
    }

    pub(crate) fn role(&self) -> Role {
        match &self.0.identity {
            Identity::Anyone => Role::Read,
            Identity::Guest(_) => Role::Write,
            Identity::Owner => Role::Operator,
            Identity::Token(token) => token.role,
        }
    }

    pub(crate) fn is_owner(&self) -> bool {
        matches!(self.0.identity, Identity::Owner)
    }

    /// Fails for an operator who has named none.
    pub(crate) fn tenant(&self) -> Reply<&Arc<Tenant>> {
        self.0.tenant.as_ref().ok_or_else(|| {
            Problem::usage(format!(
                "an operator's token has no tenant. Name one in the header {TENANT_HEADER}"
            ))
            .with_code(Code::NoTenant)
        })
    }

    /// The `{cluster}` of the path.
    pub(crate) fn cluster_name(&self) -> Reply<&str> {
        self.0
            .cluster
            .as_deref()
            .ok_or_else(|| Problem::usage("the path names no cluster"))
    }

    pub(crate) async fn cluster(&self) -> Reply<Arc<Cluster>> {
        Ok(self.tenant()?.cluster(self.cluster_name()?).await?)
    }

    pub(crate) fn held_cluster(&self) -> Option<&str> {
        self.token()?.cluster.as_deref()
    }

    /// Below the tenant's folder.
    pub(crate) fn held_folder(&self) -> Option<&str> {
        self.token()?.folder.as_deref()
    }

    /// On a share's listener, the folder that stands in for the tenant's.
    pub(crate) fn shared_folder(&self) -> Option<&Path> {
        match &self.0.identity {
            Identity::Guest(share) => Some(&share.folder),
            Identity::Anyone | Identity::Owner | Identity::Token(_) => None,
        }
    }

    pub(crate) fn sees(&self, cluster: &str) -> bool {
        self.held_cluster().is_none_or(|held| held == cluster)
    }

    /// Call it as the request reaches a handler that may change something.
    pub(super) fn begin_change(&self, class: Class) -> Reply<()> {
        if let (Class::Change, Some(tenant), Some(_)) = (class, &self.0.tenant, &self.0.place.0) {
            tenant.quota().admit_change()?;
        }
        self.0.notes.lock().class = Some(class);
        Ok(())
    }

    /// Audits a plugin besides those that the path's cluster uses.
    pub(crate) fn note_plugin(&self, digest: impl Into<String>, source: impl Into<String>) {
        self.0
            .notes
            .lock()
            .plugins
            .insert(digest.into(), source.into());
    }

    /// Audits what the path does not say. It must hold no secret.
    pub(crate) fn note(&self, detail: impl Into<String>) {
        self.0.notes.lock().detail = Some(detail.into());
    }

    /// Keeps `charge` until the reply has been sent.
    pub(crate) fn hold(&self, charge: Charge) {
        self.0.charges.lock().push(charge);
    }

    /// `text` without the server's own paths.
    pub(crate) fn show(&self, text: &str) -> String {
        self.0
            .tenant
            .as_ref()
            .map_or_else(|| text.to_owned(), |tenant| tenant.rights().show(text))
    }

    /// Takes the secrets of the request, and of the path's cluster, out of what was made of them.
    pub(crate) fn hide_secrets<'a>(
        &self,
        answers: impl IntoIterator<Item = &'a mut serde_json::Value>,
    ) {
        let cluster = self.0.tenant.as_ref().zip(self.0.cluster.as_ref());
        let stored = cluster.and_then(|(tenant, cluster)| tenant.record(cluster).ok()?.document());
        let secrets = stored
            .map(secret::marked_in)
            .into_iter()
            .chain(self.0.secrets.get().cloned());
        secret::hide(answers, secrets.flatten());
    }

    /// An error as the caller may see it. The gate does this to all but those in mid-stream.
    pub(crate) fn problem(&self, error: impl Into<Problem>) -> Problem {
        let mut problem = error.into();
        let mut message = serde_json::Value::from(self.show(&problem.error.message));
        self.hide_secrets([&mut message]);
        message
            .as_str()
            .unwrap_or_default()
            .clone_into(&mut problem.error.message);
        problem
    }

    /// Completes when the token, its tenant or the server ends. A stream must end with it.
    pub(crate) fn ended(&self) -> impl Future<Output = ()> + Send + use<> {
        let caller = self.clone();
        async move {
            let Visit { server, halt, .. } = &*caller.0;
            let token = match (caller.token(), &server.mode) {
                (Some(token), Mode::Tenants(tenancy)) => Some(tenancy.tokens.ended(token)),
                _ => None,
            };
            tokio::select! {
                () = server.stopping.cancelled() => {}
                Some(()) = OptionFuture::from(token) => {}
                () = halt.cancelled() => {}
            }
        }
    }

    /// Call it once a body has come: a client can put that off, and choose it, until after its right has ended.
    pub(crate) async fn confirm(&self) -> Reply<()> {
        if let (Some(token), Mode::Tenants(tenancy)) = (self.token(), &self.server().mode)
            && !tenancy.tokens.holds(token).await?
        {
            return Err(invalid_token());
        }
        if self.0.halt.is_cancelled() {
            Err(generation_ended().into())
        } else {
            Ok(())
        }
    }

    /// Completes if the client leaves before the reply. Only a GET is dropped when it does.
    pub(crate) async fn abandoned(&self) {
        self.0.abandoned.cancelled().await;
    }
}

impl<S: Sync> FromRequestParts<S> for Caller {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Reply<Self> {
        parts
            .extensions
            .get()
            .cloned()
            .ok_or_else(|| Problem::internal("a request went around the gate"))
    }
}
