//! One thread of a proxy: its runtime, and its view of the ring.

use std::{io, sync::Arc};

use axum::Router;
use parking_lot::Mutex;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use super::{
    Proxy,
    route::{self, Client},
    view::View,
};
use crate::{
    protocol::{ApiError, Code},
    transport::{endpoints::Directory, server::Accepted},
};

pub(super) struct Worker {
    pub proxy: Arc<Proxy>,
    pub number: usize,
    pub directory: Directory,
    /// The admin routes, unless they have a port of their own.
    pub admin: Option<Router>,
    view: Mutex<Option<Arc<View>>>,
}

impl Worker {
    pub fn start(proxy: Arc<Proxy>, number: usize, admin: Option<Router>) -> io::Result<UnboundedSender<Accepted>> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().event_interval(256).build()?;
        let (sender, connections) = mpsc::unbounded_channel();
        let directory = Directory::new(Arc::clone(&proxy.server.credentials));
        let worker = Arc::new(Self { proxy, number, directory, admin, view: Mutex::default() });
        std::thread::Builder::new()
            .name(format!("proxy-{number}"))
            .spawn(move || runtime.block_on(worker.serve(connections)))?;
        Ok(sender)
    }

    async fn serve(self: Arc<Self>, mut connections: UnboundedReceiver<Accepted>) {
        let mut versions = self.proxy.feed.versions();
        loop {
            let accepted = tokio::select! {
                accepted = connections.recv() => accepted,
                // An idle thread must let go of the old ring too, or it would never count as drained.
                _ = versions.changed() => {
                    _ = self.view();
                    continue;
                }
            };
            let Some(accepted) = accepted else { return };
            let (server, ip) = (self.proxy.server.clone(), accepted.peer.ip());
            let client = Arc::new(Client { worker: Arc::clone(&self), ip, address: ip.to_string() });
            tokio::spawn(server.serve(accepted, move |request| route::answer(Arc::clone(&client), request)));
        }
    }

    /// The latest ring. A request holds this for as long as it is out, and drops it to wait.
    pub fn view(&self) -> Result<Arc<View>, ApiError> {
        let (mut view, feed) = (self.view.lock(), &self.proxy.feed);
        if let Some(current) = view.as_ref().filter(|view| feed.is_current(&view.ring)) {
            return Ok(Arc::clone(current));
        }
        let ring = feed.current().ok_or_else(|| no_ring(feed.ring_name()))?;
        let next = Arc::new(View::new(ring, view.as_deref(), &self.directory));
        Ok(Arc::clone(view.insert(next)))
    }
}

pub(super) fn no_ring(name: &str) -> ApiError {
    Code::Unavailable.because(format!(
        "this proxy has not got the ring {name} yet; check that control is up and that a topology has been applied"
    ))
}
