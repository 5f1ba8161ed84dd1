//! Keeps this manager's session alive, and takes part in the election of the primary.

use std::{
    convert::Infallible,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::time::{sleep, timeout};

use crate::{
    control::{
        context::Control,
        store::{doubts, sessions},
    },
    protocol::Code,
    transport::tasks::Task,
};

pub const TICK: Duration = Duration::from_millis(500);

const BEAT_TIMEOUT: Duration = Duration::from_secs(3);

pub async fn hand_over(control: &Control) {
    let leave = async { sessions::leave(&control.heartbeat.connect().await?, &control.incarnation).await };
    _ = timeout(BEAT_TIMEOUT, leave).await;
}

pub async fn keep_session(control: Arc<Control>, task: Task) -> Result<Infallible, String> {
    let mut has_joined = false;
    let mut wakes = control.wake_loops.subscribe();
    loop {
        let beat = async {
            let db = control.heartbeat.connect().await?;
            doubts::begin_where_lineage_changed(&db).await?;
            if !sessions::beat(&db, &control.incarnation).await?
                && !sessions::join(&db, &control.me, &control.incarnation, &control.settings.group, !has_joined).await?
            {
                return Err(Code::Conflict
                    .because(format!("another control has the id {}; give each its own --id", control.me.id)));
            }
            has_joined = true;
            sessions::expire_and_elect(&db, &control.incarnation).await
        };
        let result = match control.heartbeat.check().await {
            Ok(()) => timeout(BEAT_TIMEOUT, beat)
                .await
                .unwrap_or_else(|_| Err(Code::Unavailable.because("PostgreSQL did not answer in time"))),
            Err(error) => Err(error.into()),
        };
        task.report(&result);
        if control.is_primary.swap(result == Ok(true), Relaxed) != (result == Ok(true)) {
            control.wake_loops.send_replace(());
        }
        *control.health.lock() = result.clone().map(drop).map_err(|error| Code::Unavailable.because(error.message));
        if result.is_err() {
            control.heartbeat.migrate_if_wiped().await?;
        }
        // One that is not primary also wakes on a notification, in case the primary has left.
        sleep(TICK / 5).await;
        _ = timeout(TICK - TICK / 5, async {
            if result == Ok(false) { _ = wakes.changed().await } else { std::future::pending().await }
        })
        .await;
    }
}
