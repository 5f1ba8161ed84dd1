//! The primary gives each operation to a manager, and each manager runs those that it is given.

use std::{
    collections::HashMap,
    convert::Infallible,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::{execute, session::TICK};
use crate::{
    control::{context::Control, rules::assignment::spread, store::sessions},
    protocol::ApiError,
    transport::tasks::Task,
};

/// Gives `true` once enough managers have been seen to start assigning.
async fn assign(control: &Control, waited_enough: bool) -> Result<bool, ApiError> {
    let db = control.database.connect().await?;
    let group = &control.settings.group;
    let managers = sessions::managers(&db).await?;
    let colleagues: Vec<_> = managers.iter().filter(|manager| manager.group == *group).collect();
    if colleagues.len() < control.settings.min_managers && !waited_enough {
        return Ok(false);
    }
    // One of protocol 1 could not finish a handoff.
    let able: Vec<_> = colleagues.iter().filter(|manager| manager.protocol >= 2).map(|manager| &*manager.id).collect();
    for (operation, owner) in spread(&sessions::owners(&db, group).await?, &able) {
        sessions::assign(&db, &control.incarnation, operation, owner).await?;
    }
    Ok(true)
}

pub async fn run(control: Arc<Control>, task: Task) -> Infallible {
    let mut wakes = control.wake_loops.subscribe();
    let started = Instant::now();
    let mut running = HashMap::<_, AbortOnDropHandle<()>>::new();
    let mut assigning = false;
    loop {
        let mut assigned = Ok(false);
        if control.is_primary.load(Relaxed) {
            assigned = assign(&control, assigning || started.elapsed() >= control.settings.min_managers_wait).await;
            assigning |= assigned == Ok(true);
        }
        let duties = async { sessions::duties(&control.database.connect().await?, &control.incarnation).await }.await;
        if let Ok(duties) = &duties {
            running.retain(|duty, job| duties.contains(duty) && !job.is_finished());
            for &(id, epoch) in duties {
                running.entry((id, epoch)).or_insert_with(|| {
                    let span = tracing::info_span!("operation", id = id.0, epoch);
                    AbortOnDropHandle::new(tokio::spawn(execute::run(Arc::clone(&control), id, epoch).instrument(span)))
                });
            }
        }
        task.report(&assigned.and(duties));
        sleep(Duration::from_millis(10)).await;
        _ = timeout(TICK, wakes.changed()).await;
    }
}
