//! Keeps trying the pnodes that have failed, so that what the proxy reports stays true after clients have given up.

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::{join_all, select_ok};
use http::Method;

use super::context::Proxy;
use crate::{
    placement::{Backend, Pnode},
    protocol::Code,
    transport::{
        endpoints::{Call, Clients},
        stream::Origin,
        tasks::Task,
    },
};

const EVERY: Duration = Duration::from_millis(250);
const TIMEOUT: Duration = Duration::from_secs(2);

/// Says why the pnode is out of reach, if it is. A user's server is sent a request only after it has
/// stalled, since one that hangs still accepts connections. Any answer will do.
async fn probe(clients: &Clients, backend: Backend, pnode: &Pnode, has_stalled: bool) -> Option<String> {
    let each = pnode.urls.iter().map(|url| {
        Box::pin(async move {
            let server = clients.at(std::slice::from_ref(url));
            match backend {
                Backend::Store => server.send(&Call::get("/ready").timeout(TIMEOUT)).await.map(drop),
                Backend::Http if has_stalled => {
                    server.send_raw(&Call::new(Method::OPTIONS, "*").without_token().timeout(TIMEOUT)).await.map(drop)
                }
                Backend::Http => {
                    let dialled = Origin::new(url).dial(&clients.credentials).await;
                    dialled.map(drop).map_err(|unsent| Code::Unavailable.because(unsent.0))
                }
            }
        })
    });
    select_ok(each.collect::<Vec<_>>()).await.err().map(|error| error.message)
}

pub async fn keep_probing(proxy: Arc<Proxy>, task: Task) -> Infallible {
    let clients = &Clients::new(Arc::clone(&proxy.server.credentials));
    loop {
        // Only the header: a barrier waits for whoever holds the ring.
        if let Some(header) = proxy.feed.current().map(|ring| Arc::clone(ring.header())) {
            let (backend, failures) = (header.backend, &proxy.failures);
            let suspects = failures.suspects();
            let known = suspects.iter().filter_map(|(name, has_stalled)| Some((header.pnode(name)?, *has_stalled)));
            let probes = known.map(|(pnode, has_stalled)| async move {
                let began = Instant::now();
                failures.probed(&pnode.name, began, probe(clients, backend, pnode, has_stalled).await.as_deref());
            });
            join_all(probes.collect::<Vec<_>>()).await;
        }
        task.report(&Ok::<(), Infallible>(()));
        tokio::time::sleep(EVERY).await;
    }
}
