//! The ring service and the orchestrator. All of its state is in PostgreSQL: any number of these
//! may run, each serves the whole API, and any may be killed or frozen.

mod api;
mod context;
mod fleet;
mod jobs;
mod manager;
mod metrics;
mod ring_cache;
pub(crate) mod rules;
#[cfg(test)]
mod simulation;
mod store;
mod submit;

use std::sync::{Arc, atomic::AtomicBool};

use parking_lot::Mutex;
use tokio::sync::watch;

use self::{context::Control, ring_cache::RingCache};
use crate::{
    postgres::Database,
    protocol::Code,
    transport::{
        endpoints::Clients,
        tasks::Tasks,
        web::{self, Service},
    },
};

pub(crate) use api::openapi;
pub(crate) use context::Settings;
pub(crate) use jobs::moves::contract as webhook_contract;
pub(crate) use store::SCHEMA;

pub(crate) async fn run(service: Service, database: Database, settings: Settings) -> Result<(), String> {
    let control = Arc::new(Control {
        settings,
        me: service.registration.clone(),
        incarnation: uuid::Uuid::new_v4().to_string(),
        heartbeat: database.reserved(),
        standby: database.any_host(),
        database,
        clients: Clients::new(Arc::clone(&service.server.credentials)),
        rings: RingCache::default(),
        wake_loops: watch::Sender::default(),
        tasks: Tasks::default(),
        is_primary: AtomicBool::default(),
        health: Mutex::new(Err(Code::Unavailable.because("waiting for PostgreSQL"))),
        shutdown: service.server.shutdown.clone(),
    });
    let router = service.guard(api::router(Arc::clone(&control)), api::access);
    let manage = async {
        control.shutdown.leaving.run_until_cancelled(manager::run(&control)).await.transpose()?;
        manager::session::hand_over(&control).await;
        Ok(())
    };
    let serve = async {
        web::serve(service.server, service.listener, router).await;
        Ok(())
    };
    tokio::try_join!(manage, serve).map(drop)
}
