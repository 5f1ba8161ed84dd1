//! Joins the roles' routes into one OpenAPI document.

use serde_json::{Value, json};
use utoipa::OpenApi;

use crate::{control, protocol, proxy};

#[derive(OpenApi)]
#[openapi(components(schemas(protocol::ApiError)))]
struct Shared;

pub(super) fn document() -> Value {
    let (proxy_routes, data_routes) = proxy::openapi();
    let mut document = json!(control::openapi().merge_from(proxy_routes).merge_from(Shared::openapi()));
    document["info"] = json!({
        "title": "ringway",
        "version": protocol::RELEASE,
        "description": "Routes tagged `proxy` are served by a proxy, and those tagged `control` by control. A 503 means that nothing was applied. After a 502 or 504 the outcome is unknown.",
        "license": {"name": "Apache-2.0", "identifier": "Apache-2.0"},
    });
    document["components"]["securitySchemes"] = json!({"token": {"type": "http", "scheme": "bearer"}});
    document["security"] = json!([{}, {"token": []}]);

    let failure = json!({
        "description": "The cause and the remedy",
        "content": {"application/json": {"schema": {"$ref": "#/components/schemas/Error"}}}
    });
    if let Some(paths) = document["paths"].as_object_mut() {
        paths.extend(data_routes.as_object().cloned().unwrap_or_default());
        for (method, route) in paths.values_mut().filter_map(Value::as_object_mut).flatten() {
            for class in ["4XX", "5XX"] {
                route["responses"][class] =
                    if method == "head" { json!({"description": "As for GET, with no body"}) } else { failure.clone() };
            }
        }
    }
    document
}
