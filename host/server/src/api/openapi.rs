//! The OpenAPI 3.1 document, made from the route table.

use std::sync::OnceLock;

use http::header::CONTENT_TYPE;
use schemars::SchemaGenerator;
use schemars::generate::SchemaSettings;
use serde_json::{Map, Value, json};

use super::caller::TENANT_HEADER;
use super::problem::Problem;
use super::route::{Content, JSON, Route, Scope};
use crate::token::Role;

const DESCRIPTION: &str = "A token names its tenant, so paths do not. `x-role` is the least role that may \
    call an operation. A failure of a tenant's own plugin, node or bucket has the status 422, or 424 if \
    trying again may help. A 5xx says that the server itself is at fault, or is stopping.";

/// `table` gives every route, this one too.
pub(crate) fn routes(table: fn() -> Vec<Route>) -> Vec<Route> {
    static TEXT: OnceLock<String> = OnceLock::new();
    vec![
        Route::get("/v1/openapi.json", Role::Read, move || async move {
            (
                [(CONTENT_TYPE, JSON)],
                TEXT.get_or_init(|| document(&table()).to_string()).as_str(),
            )
        })
        .about("getOpenApi", "Give this document")
        .open()
        .reply::<Value>(),
    ]
}

fn document(routes: &[Route]) -> Value {
    let settings = SchemaSettings::draft2020_12()
        .with(|it| it.definitions_path = "/components/schemas".into());
    let mut schemas = settings.into_generator();
    let mut paths = Value::Object(Map::new());
    for route in routes {
        paths[route.path][route.method.as_str().to_lowercase()] = operation(route, &mut schemas);
    }
    json!({
        "openapi": "3.1.0",
        "info": {"title": "nodeferry", "version": env!("CARGO_PKG_VERSION"), "description": DESCRIPTION},
        "paths": paths,
        "components": {
            "securitySchemes": {
                "token": {"type": "http", "scheme": "bearer", "description": "From `nodeferry token create`."},
                "password": {"type": "http", "scheme": "basic", "description": "Any user, with a token as password."},
            },
            "responses": {"Problem": {
                "description": "The request was refused, or failed.",
                "content": {JSON: {"schema": schemas.subschema_for::<Problem>()}},
            }},
            "schemas": schemas.take_definitions(true),
        },
    })
}

fn operation(route: &Route, schemas: &mut SchemaGenerator) -> Value {
    let mut responses = json!({});
    for status in &route.statuses {
        responses[status.as_str()] = json!({"description": status.canonical_reason()});
        if let Some(reply) = &route.reply {
            responses[status.as_str()]["content"] = content(reply, schemas);
        }
    }
    responses["default"] = json!({"$ref": "#/components/responses/Problem"});
    let mut operation = json!({
        "operationId": route.id,
        "summary": route.summary,
        "parameters": parameters(route, schemas),
        "responses": responses,
        "security": match (route.scope, route.takes_basic) {
            (Scope::Open, _) => json!([]),
            (_, false) => json!([{"token": []}]),
            (_, true) => json!([{"token": []}, {"password": []}]),
        },
    });
    if route.scope != Scope::Open {
        operation["x-role"] = json!(route.role);
    }
    if let Some(body) = &route.body {
        operation["requestBody"] = json!({"required": true, "content": content(body, schemas)});
    }
    operation
}

fn content(content: &Content, schemas: &mut SchemaGenerator) -> Value {
    let schema = match content.schema {
        Some(describe) => describe(schemas).to_value(),
        None if content.media_type.starts_with("text/") => json!({"type": "string"}),
        None => json!({"type": "string", "format": "binary"}),
    };
    json!({content.media_type: {"schema": schema}})
}

fn parameters(route: &Route, schemas: &mut SchemaGenerator) -> Vec<Value> {
    let names = route
        .path
        .split('/')
        .filter_map(|part| part.strip_prefix('{')?.strip_suffix('}'));
    let in_path =
        |name| json!({"name": name, "in": "path", "required": true, "schema": {"type": "string"}});
    let mut parameters: Vec<Value> = names.map(in_path).collect();

    let query = route
        .query
        .map(|describe| describe(schemas).to_value())
        .unwrap_or_default();
    for (name, schema) in query["properties"].as_object().into_iter().flatten() {
        let required = query["required"]
            .as_array()
            .is_some_and(|names| names.contains(&json!(name)));
        let mut schema = schema.clone();
        // A query has no null: what is optional is left out.
        if let Some(types) = schema.get_mut("type").and_then(Value::as_array_mut) {
            types.retain(|name| name != "null");
        }
        parameters
            .push(json!({"name": name, "in": "query", "required": required, "schema": schema}));
    }
    let tenant = (
        TENANT_HEADER,
        "The tenant that an operator's token acts for.",
    );
    for (name, about) in route
        .headers
        .iter()
        .chain((route.scope != Scope::Open).then_some(&tenant))
    {
        parameters
            .push(json!({"name": name, "in": "header", "description": about, "schema": {"type": "string"}}));
    }
    parameters
}
