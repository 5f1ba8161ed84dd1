//! Asks a ring's proxies for their `/status`.

use std::time::Duration;

use futures_util::{StreamExt, stream};

use crate::{
    control::context::Control,
    placement::RingVersion,
    protocol::{cluster::ProxySession, status::ProxyStatus},
    transport::endpoints::Call,
};

pub const AT_ONCE: usize = 256;

/// A proxy's status, once it has reached `wait` or has waited a second for it.
pub async fn ask(
    control: &Control,
    ring_id: &str,
    proxy: &ProxySession,
    wait: (&str, RingVersion),
    timeout: Duration,
) -> Result<ProxyStatus, String> {
    let call = Call::get("/status").query(wait.0, Some(wait.1)).timeout(timeout);
    let status: ProxyStatus =
        control.clients.at(std::slice::from_ref(&proxy.url)).fetch(&call).await.map_err(|error| error.message)?;
    if status.process.id != proxy.id || status.ring_id.as_ref().is_some_and(|id| id != ring_id) {
        return Err(format!("{} is now another proxy", proxy.url));
    }
    Ok(status)
}

/// Every proxy of a ring, with the version that it shows if it answers at once.
pub async fn roll_call(
    control: &Control,
    ring_id: &str,
) -> Result<Vec<(ProxySession, Result<ProxyStatus, String>)>, crate::protocol::ApiError> {
    let proxies = control.ledger.proxies(ring_id).await?;
    let call = |mut proxy: ProxySession| async move {
        if !proxy.live {
            return (proxy, Err("it has stopped polling".to_owned()));
        }
        let answer = ask(control, ring_id, &proxy, ("wait_version", RingVersion(0)), Duration::from_millis(500)).await;
        proxy.ring_version = answer.as_ref().map_or(proxy.ring_version, |status| status.ring_version);
        (proxy, answer)
    };
    Ok(stream::iter(proxies).map(call).buffered(AT_ONCE).collect().await)
}
