//! Holds this process's session, does the primary's duties if it is elected, and runs the
//! operations that it is given. Each loop polls, and a notification only wakes it early.

mod execute;
mod operations;
mod patrol;
pub mod session;

use std::{
    collections::HashMap,
    convert::Infallible,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::task::AbortOnDropHandle;

use self::{
    operations::work,
    session::{TICK, keep_session},
};
use super::{
    context::Control,
    fleet::{doubt, pulse},
    store::{events, retention},
};
use crate::{protocol::pulse::INTERVAL, sabotage, transport::FailureLog};

const PATROL_EVERY: Duration = Duration::from_secs(2);

pub async fn run(control: &Arc<Control>) -> Result<Infallible, String> {
    control.database.migrate_when_up().await?;
    let loops = [
        tokio::spawn(listen(Arc::clone(control))),
        tokio::spawn(follow_rings(Arc::clone(control))),
        tokio::spawn(work(Arc::clone(control))),
        tokio::spawn(patrol(Arc::clone(control))),
        tokio::spawn(advance_pulses(Arc::clone(control))),
        tokio::spawn(settle_doubts(Arc::clone(control))),
        tokio::spawn(truncate(Arc::clone(control))),
    ];
    let _loops = loops.map(AbortOnDropHandle::new);
    keep_session(control).await
}

async fn listen(control: Arc<Control>) -> Infallible {
    loop {
        let heard = || _ = (!sabotage::armed("drop_notifications")).then(|| control.wake_loops.send_replace(()));
        _ = control.database.listen(events::CHANNEL, heard).await;
        sleep(TICK).await;
    }
}

async fn follow_rings(control: Arc<Control>) -> Infallible {
    let mut wakes = control.wake_loops.subscribe();
    loop {
        _ = async { control.rings.refresh(&control.database.connect().await?).await }.await;
        _ = timeout(TICK / 2, wakes.changed()).await;
    }
}

async fn patrol(control: Arc<Control>) -> Infallible {
    let mut known = patrol::KnownFaults::default();
    loop {
        if control.is_primary.load(Relaxed) {
            _ = patrol::patrol(&control, &mut known).await;
            sleep(PATROL_EVERY).await;
        } else {
            patrol::forget_findings(&mut known);
            sleep(TICK).await;
        }
    }
}

async fn advance_pulses(control: Arc<Control>) -> Infallible {
    let mut failures = FailureLog::default();
    loop {
        let next = Instant::now() + INTERVAL;
        failures.note("advance the pulses", &pulse::advance_group(&control).await);
        sleep_until(next).await;
    }
}

async fn settle_doubts(control: Arc<Control>) -> Infallible {
    let (mut failures, mut watches) = (FailureLog::default(), HashMap::new());
    loop {
        failures.note("look for another control", &doubt::settle_doubts(&control, &mut watches).await);
        sleep(TICK).await;
    }
}

async fn truncate(control: Arc<Control>) -> Infallible {
    let (mut failures, retention) = (FailureLog::default(), control.settings.retention);
    loop {
        sleep((retention / 4).clamp(TICK, Duration::from_secs(600))).await;
        if control.is_primary.load(Relaxed) {
            failures.note("truncate history", &retention::truncate(&control.database, retention).await);
        }
    }
}
