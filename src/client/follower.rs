//! The library's handle on a ring that it follows.

use std::{ops::Deref, sync::Arc, time::Duration};

use http::{Request, StatusCode};
use http_body_util::Full;
use hyper::body::Incoming;
use tokio::{net::TcpListener, task::JoinSet};

use super::{Builder, Error, feed::Feed};
use crate::{
    placement::{Ring, RingVersion},
    protocol::{
        ApiError, Code,
        error::json_response,
        path,
        status::{ProxyStatus, StatusWait},
    },
    transport::{
        credentials::Credentials,
        guard::{self, Access},
        server::Server,
    },
};

/// Follows one ring in the background, until it is dropped.
pub struct Follower {
    feed: Arc<Feed>,
    tasks: JoinSet<()>,
}

/// One version of the ring. While it lives, a barrier takes it that a request routed by this
/// version is still out. So keep it for as long as the request lasts, and no longer.
#[derive(Clone, Debug)]
pub struct Lease(Arc<Ring>);

impl Deref for Lease {
    type Target = Ring;

    fn deref(&self) -> &Ring {
        &self.0
    }
}

impl std::fmt::Debug for Follower {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Follower").field("ring", &self.feed.current()).finish_non_exhaustive()
    }
}

impl Follower {
    /// Begins with the URLs of one or more control processes.
    pub fn builder(controls: impl IntoIterator<Item = impl Into<String>>) -> Builder {
        Builder::new(controls.into_iter().map(Into::into).collect())
    }

    pub(super) async fn run(feed: Arc<Feed>, status: Option<(Server, TcpListener)>) -> Self {
        let mut tasks = JoinSet::new();
        tasks.spawn(Arc::clone(&feed).follow());
        if let Some((server, listener)) = status {
            tasks.spawn(serve_status(server, listener, Arc::clone(&feed)));
        }
        feed.reach(RingVersion::FIRST).await;
        Self { feed, tasks }
    }

    /// The latest ring. This neither locks nor allocates.
    pub fn ring(&self) -> Lease {
        Lease(self.feed.current().expect("a follower starts with a ring"))
    }

    /// Waits for this version or a later one.
    pub async fn wait_for(&self, version: RingVersion) -> Lease {
        self.feed.reach(version).await;
        self.ring()
    }

    /// Waits for any version after this one. A write to a vnode that is being moved does this,
    /// once it has dropped its lease, and then looks again.
    pub async fn wait_past(&self, version: RingVersion) -> Lease {
        self.wait_for(version.next()).await
    }

    /// Asks control now, without waiting for the background poll.
    pub async fn refresh(&self) -> Result<Lease, Error> {
        self.feed.poll(Duration::ZERO).await.map_err(|error| Error::Control(error.message))?;
        Ok(self.ring())
    }

    /// Stops following, so that barriers no longer wait for this program. Call it after the last
    /// request has ended. One that caches an `http` ring stays registered until it is evicted.
    pub async fn close(mut self) {
        self.tasks.shutdown().await;
        self.feed.leave().await;
    }
}

async fn serve_status(server: Server, listener: TcpListener, feed: Arc<Feed>) {
    let mut connections = JoinSet::new();
    let hand_over = |accepted| {
        while connections.try_join_next().is_some() {}
        let feed = Arc::clone(&feed);
        let credentials = Arc::clone(&server.credentials);
        connections.spawn(server.clone().serve(accepted, move |request| {
            let answer = status(Arc::clone(&feed), Arc::clone(&credentials), request);
            async {
                answer
                    .await
                    .map_or_else(|error| error.response(), |status| json_response(StatusCode::OK, &status))
                    .map(Full::new)
            }
        }));
    };
    server.accept(listener, hand_over).await;
}

async fn status(
    feed: Arc<Feed>,
    credentials: Arc<Credentials>,
    request: Request<Incoming>,
) -> Result<ProxyStatus, ApiError> {
    guard::authorize(&credentials, request.headers(), Access::Read)?;
    if request.uri().path() != "/status" {
        return Err(Code::NotFound.because("only /status is served here"));
    }
    let number = |wanted: &str| {
        path::parameters(request.uri().query()?).flatten().find(|(name, _)| name == wanted)?.1.parse().ok()
    };
    let wait = StatusWait { wait_version: number("wait_version"), wait_drained: number("wait_drained") };
    Ok(feed.status(wait, |_| None).await)
}
