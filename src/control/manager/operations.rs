//! The primary gives each operation to a manager, and each manager runs those that it is given.

use std::{
    collections::HashMap,
    convert::Infallible,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::{execute, session::TICK};
use crate::{
    control::{context::Control, rules::assignment::spread, store::sessions},
    protocol::ApiError,
    transport::FailureLog,
};

/// Gives `true` once enough managers have been seen to start assigning.
async fn assign(control: &Control, waited_enough: bool) -> Result<bool, ApiError> {
    let (db, group) = (control.database.connect().await?, &control.settings.group);
    let managers = sessions::managers(&db).await?;
    let colleagues: Vec<_> =
        managers.iter().filter(|manager| manager.group == *group).map(|manager| manager.id.as_str()).collect();
    if colleagues.len() < control.settings.min_managers && !waited_enough {
        return Ok(false);
    }
    for (operation, owner) in spread(&sessions::owners(&db, group).await?, &colleagues) {
        sessions::assign(&db, &control.incarnation, operation, owner).await?;
    }
    Ok(true)
}

pub async fn work(control: Arc<Control>) -> Infallible {
    let (mut wakes, mut failures, started) = (control.wake_loops.subscribe(), FailureLog::default(), Instant::now());
    let (mut running, mut assigning) = (HashMap::<_, AbortOnDropHandle<()>>::new(), false);
    loop {
        if control.is_primary.load(Relaxed) {
            let assigned = assign(&control, assigning || started.elapsed() >= control.settings.min_managers_wait).await;
            failures.note("assign operations", &assigned);
            assigning |= assigned == Ok(true);
        }
        if let Ok(duties) =
            async { sessions::duties(&control.database.connect().await?, &control.incarnation).await }.await
        {
            running.retain(|duty, task| duties.contains(duty) && !task.is_finished());
            for (id, epoch) in duties {
                running.entry((id, epoch)).or_insert_with(|| {
                    AbortOnDropHandle::new(tokio::spawn(execute::run(Arc::clone(&control), id, epoch)))
                });
            }
        }
        sleep(Duration::from_millis(10)).await;
        _ = timeout(TICK, wakes.changed()).await;
    }
}
