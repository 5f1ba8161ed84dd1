//! Has the user's webhook move an `http` ring's data. It gets one call for each vnode, and never our token.

use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use http::{StatusCode, Uri};
use serde::Serialize;
use serde_json::{Value, json};
use utoipa::{OpenApi, ToSchema};

use crate::{
    control::{
        jobs::job::Job,
        rules::{fault::Fault, step::Hook, wave::Wave},
    },
    placement::{Hash, PointRange, Ring, RingVersion, VnodeId},
    protocol::operation::{HoldCode, OperationId},
    transport::{Backoff, endpoints::Call},
};

const AT_ONCE: usize = 16;

/// Each call may be repeated, and one may arrive late. Ignore a call whose `ring_version` is below
/// one that you have already seen for the same points.
#[derive(Serialize, ToSchema)]
struct WebhookCall {
    /// `prepare` while the vnode is writable; `copy` and then `verify` while it is read-only;
    /// `purge` of the source once the move is done; `abort` if it is undone.
    action: Hook,
    ring: String,
    ring_id: String,
    ring_version: RingVersion,
    operation: OperationId,
    /// A key's point is the first 64 bits of this hash of it.
    hash: Hash,
    vnode: VnodeId,
    /// Both ends are included.
    range: PointRange,
    from: WebhookPnode,
    to: WebhookPnode,
}

#[derive(Serialize, ToSchema)]
struct WebhookPnode {
    name: String,
    /// The first of `urls`.
    url: String,
    urls: Vec<String>,
}

#[derive(OpenApi)]
#[openapi(components(schemas(WebhookCall)))]
struct Schemas;

/// The webhook's side of the contract, as an OpenAPI document.
pub(crate) fn contract() -> Value {
    let post = json!({
        "operationId": "move_data",
        "summary": "Does one piece of the work of moving a vnode",
        "requestBody": {
            "required": true, "content": {"application/json": {"schema": {"$ref": "#/components/schemas/WebhookCall"}}}
        },
        "responses": {
            "200": {"description": "It is done. Any 2xx but 202 means the same"},
            "202": {"description": "It is under way. The same call is sent again, at least once a second, until it gets another answer"},
            "409": {"description": "For `verify`: source and target differ. The move rolls back, and the third in a row holds the operation"},
            "default": {"description": "It failed, as does no answer in 30 s. After `copy` or `verify` the move rolls back. Any other call is sent again"},
        },
    });
    json!({
        "openapi": "3.1.0", "info": {"title": "ringway webhook", "version": "1"}, "webhooks": {"move": {"post": post}},
        "components": Schemas::openapi().components
    })
}

fn describe(ring: &Ring, name: &str) -> WebhookPnode {
    let urls = ring.header().pnode(name).map(|pnode| pnode.urls.clone()).unwrap_or_default();
    WebhookPnode { name: name.into(), url: urls.first().cloned().unwrap_or_default(), urls }
}

pub async fn call(job: &Job, url: &str, action: Hook, wave: &Wave) -> Result<(), Fault> {
    let ring = job.ring().await?;
    let calls = wave.vnodes(&ring).map(|(leg, vnode)| WebhookCall {
        action,
        ring: ring.name().into(),
        ring_id: ring.id().into(),
        ring_version: wave.version,
        operation: job.id,
        hash: ring.header().hash,
        vnode: vnode.entry.id,
        range: vnode.range,
        from: describe(&ring, &leg.from),
        to: describe(&ring, &leg.to),
    });
    let calls: Vec<_> = calls.map(|call| send(job, url, call)).collect();
    stream::iter(calls).buffer_unordered(AT_ONCE).try_collect().await
}

async fn send(job: &Job, url: &str, body: WebhookCall) -> Result<(), Fault> {
    let uri: Uri = url.trim().parse().unwrap_or_default();
    let server = job.control.clients.at(&[format!(
        "{}://{}",
        uri.scheme_str().unwrap_or_default(),
        uri.authority().map_or("", |authority| authority.as_str())
    )]);
    let target = [Some(uri.path()), uri.query()].into_iter().flatten().collect::<Vec<_>>().join("?");
    let call = Call::post(target).json(&body).without_token();
    let what = format!("the webhook's {} of vnode {}", body.action, body.vnode);
    let mut backoff = Backoff::new(
        Duration::from_millis(10),
        if matches!(body.action, Hook::Copy | Hook::Verify) {
            Duration::from_millis(100)
        } else {
            Duration::from_secs(1)
        },
    );
    loop {
        let response =
            server.send_raw(&call).await.map_err(|error| Fault::transient(format!("{what} failed: {error}")))?;
        let said = String::from_utf8_lossy(&response.body()[..response.body().len().min(200)]);
        match response.status() {
            StatusCode::ACCEPTED => job.meter.say_waiting(format!("waiting for {what}"), true),
            status if status.is_success() => return Ok(()),
            StatusCode::CONFLICT if body.action == Hook::Verify => {
                return Err(Fault::permanent(
                    HoldCode::ComparisonFailed,
                    format!("{what} found a difference: {:?}", said.trim()),
                ));
            }
            status => return Err(Fault::transient(format!("{what} answered {status}: {:?}", said.trim()))),
        }
        backoff.wait().await;
    }
}
