//! The data routes, for the OpenAPI document. They are served without a router, so they are
//! described here rather than at their handlers.

use serde_json::{Value, json};
use utoipa::{OpenApi, openapi};

use crate::protocol::listing::{BucketPage, MAX_PAGE, ObjectPage};

#[derive(OpenApi)]
#[openapi(components(schemas(ObjectPage, BucketPage)))]
struct Schemas;

fn parameter(place: &str, name: &str, description: &str, schema: Value) -> Value {
    json!({"in": place, "name": name, "required": place == "path", "description": description, "schema": schema})
}

fn text(place: &str, name: &str, description: &str) -> Value {
    parameter(
        place,
        name,
        description,
        if place == "path" { json!({"type": "string", "minLength": 1}) } else { json!({"type": "string"}) },
    )
}

fn document_routes(what: &str, place: &[Value]) -> Value {
    let conditions =
        [text("header", "If-Match", "`*` or quoted ETags"), text("header", "If-None-Match", "`*` or quoted ETags")];
    let document = json!({"application/json": {"schema": {"description": "Any one JSON value of at most 1 MiB"}}});
    let header = |description: &str| json!({"description": description, "schema": {"type": "string"}});
    let headers = json!({
        "ETag": header("New with each write"),
        "Last-Modified": header("The time of the write"),
        "Ringway-Ring-Version": header("The version that routed the request"),
        "Ringway-Vnode": header("The key's vnode"),
        "Ringway-Pnode": header("The vnode's owner"),
    });
    let route = |verb: &str, responses: Value| {
        json!({
            "tags": ["proxy"], "operationId": format!("{verb}_{what}"), "parameters": ([place, &conditions].concat()),
            "responses": responses
        })
    };
    let unchanged = json!({"description": "If-None-Match lists its ETag"});
    let mut put = route(
        "put",
        json!({
            "200": {"description": "Replaced", "headers": headers},
            "201": {"description": "Created", "headers": headers}
        }),
    );
    put["requestBody"] = json!({"required": true, "content": document});
    json!({
        "put": put,
        "get": route(
            "get",
            json!({
                "200": {"description": "The bytes as they were sent", "headers": headers, "content": document},
                "304": unchanged
            })
        ),
        "head": route("head", json!({"200": {"description": "It exists", "headers": headers}, "304": unchanged})),
        "delete": route("delete", json!({"204": {"description": "Deleted"}})),
    })
}

fn listing_route(id: &str, schema: &str, parameters: &[Value]) -> Value {
    let paging = [
        text("query", "marker", "Only names after this"),
        parameter(
            "query",
            "limit",
            &format!("The most names on the page. It never has more than {MAX_PAGE}"),
            json!({"type": "integer", "minimum": 1}),
        ),
    ];
    let page = json!({
        "description": "One page, in byte order",
        "content": {"application/json": {"schema": {"$ref": format!("#/components/schemas/{schema}")}}}
    });
    json!({"get": {
        "tags": ["proxy"], "operationId": id, "parameters": ([parameters, &paging].concat()), "responses": {"200": page}
    }})
}

pub fn data_routes() -> (openapi::OpenApi, Value) {
    let segment = "1 to 255 bytes of UTF-8, with no `/` or NUL";
    let place = [
        text("path", "account", segment),
        text("path", "bucket", segment),
        text("path", "name", "1 to 1,024 bytes of UTF-8 with no NUL. It may hold `/`"),
    ];
    let filters = [
        text("query", "prefix", "Only names that start with this"),
        text("query", "delimiter", "Names that hold this after the prefix are rolled up into prefixes"),
        parameter(
            "query",
            "include",
            "Adds each document, and may shorten the page",
            json!({"type": "string", "enum": ["doc"]}),
        ),
    ];
    let paths = json!({
        "/{account}/buckets": listing_route("list_buckets", "BucketPage", &place[..1]),
        "/{account}/buckets/{bucket}": document_routes("bucket", &place[..2]),
        "/{account}/buckets/{bucket}/objects": listing_route("list_objects", "ObjectPage", &[&place[..2], &filters].concat()),
        "/{account}/buckets/{bucket}/objects/{name}": document_routes("object", &place),
    });
    (Schemas::openapi(), paths)
}
