//! One row of the route table. The router and the OpenAPI document are both made from these, so no
//! route can lack either its guard or its description.

use std::sync::Arc;

use axum::extract::Request;
use axum::handler::Handler;
use axum::response::Response;
use futures::future::BoxFuture;
use http::{Method, StatusCode};
use schemars::{JsonSchema, Schema, SchemaGenerator};

use crate::token::Role;

pub(crate) const JSON: &str = "application/json";
pub(crate) const NDJSON: &str = "application/x-ndjson";
pub(crate) const BYTES: &str = "application/octet-stream";

pub(super) type Describe = fn(&mut SchemaGenerator) -> Schema;

pub(crate) struct Route {
    pub(super) method: Method,
    pub(super) path: &'static str,
    /// The least that may call it.
    pub(super) role: Role,
    pub(super) scope: Scope,
    pub(super) audited: bool,
    pub(super) takes_basic: bool,
    pub(super) id: &'static str,
    pub(super) summary: &'static str,
    pub(super) query: Option<Describe>,
    /// Each with its description.
    pub(super) headers: Vec<(&'static str, &'static str)>,
    pub(super) body: Option<Content>,
    pub(super) statuses: Vec<StatusCode>,
    pub(super) reply: Option<Content>,
    pub(super) handler: Arc<dyn Fn(Request) -> BoxFuture<'static, Response> + Send + Sync>,
}

/// What a route reaches, and so which held tokens it admits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Scope {
    /// Nothing of anyone's. It needs no token.
    Open,
    /// Only the caller's own token.
    Caller,
    /// All that a tenant has, or for an operator's route the whole server. No held token may.
    Whole,
    /// The cluster in its path.
    Cluster,
    /// Those of the tenant's clusters that the caller sees.
    SeenClusters,
    /// The tenant's folder, or the part that the caller is held to.
    Folder,
}

pub(super) struct Content {
    pub(super) media_type: &'static str,
    pub(super) schema: Option<Describe>,
}

impl Route {
    pub(crate) fn get<T: 'static>(
        path: &'static str,
        role: Role,
        handler: impl Handler<T, ()>,
    ) -> Self {
        Self::new(Method::GET, path, role, handler)
    }

    pub(crate) fn put<T: 'static>(
        path: &'static str,
        role: Role,
        handler: impl Handler<T, ()>,
    ) -> Self {
        Self::new(Method::PUT, path, role, handler)
    }

    pub(crate) fn post<T: 'static>(
        path: &'static str,
        role: Role,
        handler: impl Handler<T, ()>,
    ) -> Self {
        Self::new(Method::POST, path, role, handler)
    }

    pub(crate) fn patch<T: 'static>(
        path: &'static str,
        role: Role,
        handler: impl Handler<T, ()>,
    ) -> Self {
        Self::new(Method::PATCH, path, role, handler)
    }

    pub(crate) fn delete<T: 'static>(
        path: &'static str,
        role: Role,
        handler: impl Handler<T, ()>,
    ) -> Self {
        Self::new(Method::DELETE, path, role, handler)
    }

    fn new<T: 'static>(
        method: Method,
        path: &'static str,
        role: Role,
        handler: impl Handler<T, ()>,
    ) -> Self {
        Self {
            scope: if path.contains("{cluster}") {
                Scope::Cluster
            } else {
                Scope::Whole
            },
            audited: method != Method::GET,
            takes_basic: false,
            method,
            path,
            role,
            id: "",
            summary: "",
            query: None,
            headers: Vec::new(),
            body: None,
            statuses: vec![StatusCode::OK],
            reply: None,
            handler: Arc::new(move |request| Box::pin(handler.clone().call(request, ()))),
        }
    }

    /// `id` names it in the OpenAPI document and the audit log.
    pub(crate) fn about(self, id: &'static str, summary: &'static str) -> Self {
        Self {
            id,
            summary,
            ..self
        }
    }

    pub(crate) fn query<T: JsonSchema>(self) -> Self {
        Self {
            query: Some(T::json_schema),
            ..self
        }
    }

    /// One that a request may have.
    pub(crate) fn header(mut self, name: &'static str, description: &'static str) -> Self {
        self.headers.push((name, description));
        self
    }

    /// A JSON body, which is read whole before the handler runs.
    pub(crate) fn body<T: JsonSchema>(self) -> Self {
        let schema: Describe = SchemaGenerator::subschema_for::<T>;
        Self {
            body: Some(Content {
                media_type: JSON,
                schema: Some(schema),
            }),
            ..self
        }
    }

    /// A body that the handler reads as a stream, and must bound itself.
    pub(crate) fn takes(self, media_type: &'static str) -> Self {
        Self {
            body: Some(Content {
                media_type,
                schema: None,
            }),
            ..self
        }
    }

    /// The reply, or with [`Self::gives`] each of its lines.
    pub(crate) fn reply<T: JsonSchema>(self) -> Self {
        let schema: Describe = SchemaGenerator::subschema_for::<T>;
        let media_type = self.reply.as_ref().map_or(JSON, |reply| reply.media_type);
        Self {
            reply: Some(Content {
                media_type,
                schema: Some(schema),
            }),
            ..self
        }
    }

    pub(crate) fn gives(self, media_type: &'static str) -> Self {
        let schema = self.reply.as_ref().and_then(|reply| reply.schema);
        Self {
            reply: Some(Content { media_type, schema }),
            ..self
        }
    }

    /// The status that the handler gives on success, if not 200.
    pub(crate) fn status(self, status: StatusCode) -> Self {
        Self {
            statuses: vec![status],
            ..self
        }
    }

    pub(crate) fn or_status(mut self, status: StatusCode) -> Self {
        self.statuses.push(status);
        self
    }

    /// Needs no token.
    pub(crate) fn open(self) -> Self {
        Self {
            scope: Scope::Open,
            ..self
        }
    }

    /// Admits every token, however it is held.
    pub(crate) fn for_any_token(self) -> Self {
        Self {
            scope: Scope::Caller,
            ..self
        }
    }

    /// Admits no held token, though the path names a cluster: the body can name the tenant's files,
    /// buckets and other nodes.
    pub(crate) fn reaches_beyond_cluster(self) -> Self {
        Self {
            scope: Scope::Whole,
            ..self
        }
    }

    /// Admits a token that is held to a cluster. The handler must ask [`super::Caller::sees`].
    pub(crate) fn filters_clusters(self) -> Self {
        Self {
            scope: Scope::SeenClusters,
            ..self
        }
    }

    /// Admits a token that is held to a folder. The handler must keep to [`super::Caller::held_folder`].
    pub(crate) fn confines_to_folder(self) -> Self {
        Self {
            scope: Scope::Folder,
            ..self
        }
    }

    /// Also takes the token as a Basic password. A browser repeats that unasked, on behalf of any
    /// site, so it is only for a page that changes nothing.
    pub(crate) fn for_browsers(self) -> Self {
        Self {
            takes_basic: true,
            ..self
        }
    }

    /// For a GET that can change something. Every other method is audited anyway.
    pub(crate) fn audited(self) -> Self {
        Self {
            audited: true,
            ..self
        }
    }
}
