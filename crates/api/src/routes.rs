//! The table of routes. A route cannot be added without its line in `/openapi.json`, where the schema of its body is
//! derived from what reads that body.

use crate::fields::{Field, derive_schema};
use crate::guard::is_open;
use crate::{ApiError, App, blocking, body};
use axum::extract::{Request, State};
use axum::handler::Handler;
use axum::http::HeaderMap;
use axum::response::IntoResponse;
use axum::routing::{MethodFilter, on};
use axum::{Json, Router};
use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use std::sync::Arc;

type BodySchema = Box<dyn Fn(&App) -> Result<Value, ApiError> + Send + Sync>;

#[derive(Default)]
pub(crate) struct Routes {
    router: Router<App>,
    paths: Map<String, Value>,
    /// By path. They are derived when they are asked for.
    bodies: Vec<(String, BodySchema)>,
}

impl Routes {
    /// Answers HEAD too.
    pub fn get<T: 'static>(&mut self, path: &str, handler: impl Handler<T, App>, summary: &str) -> &mut Self {
        self.add((MethodFilter::GET, "get"), path, handler, summary)
    }

    pub fn delete<T: 'static>(&mut self, path: &str, handler: impl Handler<T, App>, summary: &str) -> &mut Self {
        self.add((MethodFilter::DELETE, "delete"), path, handler, summary)
    }

    pub fn post_without_body<T: 'static>(
        &mut self,
        path: &str,
        handler: impl Handler<T, App>,
        summary: &str,
    ) -> &mut Self {
        self.add((MethodFilter::POST, "post"), path, handler, summary)
    }

    /// For another server's dialect, whose clients vary too much for serde. `read` must accept `example`.
    pub fn post<
        T: Send + 'static,
        R: IntoResponse + 'static,
        F: Future<Output = Result<R, ApiError>> + Send + 'static,
    >(
        &mut self,
        path: &str,
        example: &'static str,
        read: fn(&App, &Field) -> Result<T, ApiError>,
        answer: fn(App, T) -> F,
        summary: &str,
    ) -> &mut Self {
        let schema = move |app: &App| derive_schema(example, |body| read(app, body).map(drop));
        self.bodies.push((path.to_owned(), Box::new(schema)));
        let handler = move |State(app): State<App>, request: Request| async move {
            let app = app.answering(request.extensions());
            let reader = app.clone();
            let valid = body::read(request, move |body: Value| read(&reader, &Field::root(&body)?)).await?;
            answer(app, valid).await
        };
        self.add((MethodFilter::POST, "post"), path, handler, summary)
    }

    /// For a body of our own.
    pub fn post_typed<T: DeserializeOwned + JsonSchema + Send + 'static, R: IntoResponse + 'static, F>(
        &mut self,
        path: &str,
        answer: fn(App, HeaderMap, T) -> F,
        summary: &str,
    ) -> &mut Self
    where
        F: Future<Output = Result<R, ApiError>> + Send + 'static,
    {
        let settings = SchemaSettings::draft2020_12().with(|settings| settings.inline_subschemas = true);
        let schema = settings.into_generator().into_root_schema_for::<T>().to_value();
        self.bodies.push((path.to_owned(), Box::new(move |_| Ok(schema.clone()))));
        let handler = move |State(app): State<App>, headers: HeaderMap, request: Request| async move {
            answer(app.answering(request.extensions()), headers, body::read(request, Ok).await?).await
        };
        self.add((MethodFilter::POST, "post"), path, handler, summary)
    }

    fn add<T: 'static>(
        &mut self,
        (filter, method): (MethodFilter, &str),
        path: &str,
        handler: impl Handler<T, App>,
        summary: &str,
    ) -> &mut Self {
        self.router = std::mem::take(&mut self.router).route(path, on(filter, handler));
        let path = path.replace("{*", "{");
        let names = path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}'));
        let parameter = |name| json!({"name": name, "in": "path", "required": true, "schema": {"type": "string"}});
        let mut operation = json!({"summary": summary, "parameters": names.map(parameter).collect::<Value>()});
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
        let (router, routes) = (std::mem::take(&mut self.router), Arc::new(self));
        let describe = move |State(app): State<App>| blocking(move || routes.document(&app).map(Json));
        let router = router.route(path, on(MethodFilter::GET, describe)).fallback(async || ApiError::no_route());
        router.method_not_allowed_fallback(async || ApiError::wrong_method())
    }

    fn document(&self, app: &App) -> Result<Value, ApiError> {
        let keys = json!({
            "bearer": {"type": "http", "scheme": "bearer"},
            "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
        });
        let error =
            json!({"type": "object", "required": ["error"], "properties": {"error": {"type": ["object", "string"]}}});
        let (mut paths, mut schemas) = (self.paths.clone(), Map::from_iter([("Error".to_owned(), error)]));
        for (path, schema) in &self.bodies {
            // A schema is named after the first route that has it.
            let schema = schema(app)?;
            let known = schemas.iter().find(|(_, known)| **known == schema).map(|(name, _)| name.clone());
            let name = known.unwrap_or_else(|| path[1..].replace('/', "_"));
            paths[path]["post"]["requestBody"] = json!({"required": true, "content": json_content(&name)});
            schemas.insert(name, schema);
        }
        Ok(json!({
            "openapi": "3.1.0",
            "info": {"title": "Pyrosome", "version": env!("CARGO_PKG_VERSION")},
            "security": [{}, {"bearer": []}, {"header": []}],
            "paths": paths,
            "components": {"securitySchemes": keys, "schemas": schemas},
        }))
    }
}

fn json_content(schema: &str) -> Value {
    json!({"application/json": {"schema": {"$ref": format!("#/components/schemas/{schema}")}}})
}
