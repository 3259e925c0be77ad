//! `GET /openapi.json`, derived from the list of routes and their wire types.

use std::sync::LazyLock;

use axum::Json;
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde_json::{Map, Value, json};

use super::routes::{self, Route};

pub type Describe = fn(&mut SchemaGenerator) -> Schema;

pub fn describe<T: JsonSchema>(generator: &mut SchemaGenerator) -> Schema {
    generator.subschema_for::<T>()
}

pub async fn serve() -> Json<&'static Value> {
    static DOCUMENT: LazyLock<Value> = LazyLock::new(document);
    Json(&DOCUMENT)
}

fn document() -> Value {
    let settings = SchemaSettings::draft2020_12();
    let mut schemas =
        settings.with(|it| it.definitions_path = "/components/schemas".into()).into_generator();
    let mut paths = Map::new();
    for route in routes::all() {
        for path in route.paths {
            let item = paths.entry(path.replace("{*", "{")).or_insert(Value::Null);
            item[route.method] = operation(&route, path, &mut schemas);
        }
    }
    json!({
        "openapi": "3.1.0",
        "info": {"title": "slabserve", "version": env!("CARGO_PKG_VERSION")},
        "paths": paths,
        "components": {
            "schemas": schemas.take_definitions(true),
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    })
}

fn operation(route: &Route, path: &str, schemas: &mut SchemaGenerator) -> Value {
    let mut content = match route.reply {
        Some(reply) => as_json(reply(schemas).into()),
        None => json!({"text/plain": {"schema": {"type": "string"}}}),
    };
    if let Some(events) = route.events {
        content["text/event-stream"] = json!({"schema": events(schemas)});
    }
    let error = as_json((route.error)(schemas).into());
    let mut operation = json!({
        "summary": route.summary,
        "responses": {
            "200": {"description": "Success", "content": content},
            "default": {"description": "A refusal or a failure", "content": error},
        },
    });
    if route.refuse.is_some() {
        // A server without keys needs none.
        operation["security"] = json!([{"key": []}, {}]);
    }
    if !route.request.is_empty() {
        let parts: Vec<_> = route.request.iter().map(|part| part(schemas)).collect();
        let content = as_json(json!({"allOf": parts}));
        operation["requestBody"] = json!({"required": true, "content": content});
    }
    let text = json!({"type": "string"});
    let in_path = path.split(['{', '}']).nth(1).map(|name| {
        json!({"name": name.trim_start_matches('*'), "in": "path", "required": true, "schema": text})
    });
    let in_query = route.parameters.iter().map(|(name, meaning)| {
        json!({"name": name, "in": "query", "description": meaning, "schema": text})
    });
    let parameters = Vec::from_iter(in_path.into_iter().chain(in_query));
    if !parameters.is_empty() {
        operation["parameters"] = parameters.into();
    }
    operation
}

fn as_json(schema: Value) -> Value {
    json!({"application/json": {"schema": schema}})
}
