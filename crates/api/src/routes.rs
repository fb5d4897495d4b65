//! The table of routes. A route cannot be added without its line in `/openapi.json`.

use crate::guard::is_open;
use crate::{ApiError, App};
use axum::Router;
use axum::handler::Handler;
use axum::http::header;
use axum::routing::{MethodFilter, on};
use serde_json::{Map, Value, json};

/// The bodies that `Routes::post` names.
const SCHEMAS: &str = include_str!("schemas.json");

#[derive(Default)]
pub(crate) struct Routes {
    router: Router<App>,
    paths: Map<String, Value>,
}

impl Routes {
    /// Answers HEAD too.
    pub fn get<T: 'static>(&mut self, path: &str, handler: impl Handler<T, App>, summary: &str) -> &mut Self {
        self.add((MethodFilter::GET, "get"), path, handler, json!({"summary": summary}))
    }

    pub fn delete<T: 'static>(&mut self, path: &str, handler: impl Handler<T, App>, summary: &str) -> &mut Self {
        self.add((MethodFilter::DELETE, "delete"), path, handler, json!({"summary": summary}))
    }

    /// `body` is a name in `schemas.json`.
    pub fn post<T: 'static>(
        &mut self,
        path: &str,
        handler: impl Handler<T, App>,
        body: &str,
        summary: &str,
    ) -> &mut Self {
        let body = json!({"required": true, "content": json_content(body)});
        self.add((MethodFilter::POST, "post"), path, handler, json!({"summary": summary, "requestBody": body}))
    }

    fn add<T: 'static>(
        &mut self,
        (filter, method): (MethodFilter, &str),
        path: &str,
        handler: impl Handler<T, App>,
        mut operation: Value,
    ) -> &mut Self {
        self.router = std::mem::take(&mut self.router).route(path, on(filter, handler));
        let path = path.replace("{*", "{");
        let names = path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}'));
        let parameter = |name| json!({"name": name, "in": "path", "required": true, "schema": {"type": "string"}});
        operation["parameters"] = names.map(parameter).collect();
        operation["responses"] = json!({
            "200": {"description": "The result"},
            "default": {"description": "A refusal or failure", "content": json_content("Error")},
        });
        if is_open(&path) {
            operation["security"] = json!([]);
        }
        self.paths.entry(path).or_insert(Value::Null)[method] = operation;
        self
    }

    pub fn finish(mut self) -> Router<App> {
        let (path, summary) = ("/openapi.json", "This description");
        let own = json!({"get": {"summary": summary, "responses": {"200": {"description": "The result"}}}});
        self.paths.insert(path.to_owned(), own);
        let document = self.document().to_string();
        self.get(path, async move || ([(header::CONTENT_TYPE, "application/json")], document), summary);
        let router = self.router.fallback(async || ApiError::no_route());
        router.method_not_allowed_fallback(async || ApiError::wrong_method())
    }

    fn document(&self) -> Value {
        let keys = json!({
            "bearer": {"type": "http", "scheme": "bearer"},
            "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
        });
        let schemas: Value = serde_json::from_str(SCHEMAS).unwrap_or_default();
        json!({
            "openapi": "3.1.0",
            "info": {"title": "Pyrosome", "version": env!("CARGO_PKG_VERSION")},
            "security": [{}, {"bearer": []}, {"header": []}],
            "paths": self.paths,
            "components": {"securitySchemes": keys, "schemas": schemas},
        })
    }
}

fn json_content(schema: &str) -> Value {
    json!({"application/json": {"schema": {"$ref": format!("#/components/schemas/{schema}")}}})
}
