//! Holds this process's session, does the primary's duties if it is elected, and runs the
//! operations that it is given. Notifications only hurry these loops along.

use std::{
    collections::HashMap,
    convert::Infallible,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Control,
    assignment::spread,
    pulse, runner,
    store::{doubts, events, retention, sessions},
    survey,
};
use crate::{
    protocol::{ApiError, Code, pulse::INTERVAL},
    sabotage,
    transport::Complaint,
};

pub(super) const TICK: Duration = Duration::from_millis(500);
const PATROL_EVERY: Duration = Duration::from_secs(2);
const BEAT_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) async fn run(control: &Arc<Control>) -> Result<Infallible, String> {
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
    hold_session(control).await
}

pub(super) async fn hand_over(control: &Control) {
    let leave = async { sessions::leave(&control.heartbeat.connect().await?, &control.incarnation).await };
    _ = timeout(BEAT_TIMEOUT, leave).await;
}

async fn hold_session(control: &Control) -> Result<Infallible, String> {
    let (mut complaint, mut has_joined, mut news) = (Complaint::default(), false, control.news.subscribe());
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
            sessions::keep_house(&db, &control.incarnation).await
        };
        let result = timeout(BEAT_TIMEOUT, beat)
            .await
            .unwrap_or_else(|_| Err(Code::Unavailable.because("PostgreSQL did not answer in time")));
        complaint.note("hold a session", &result);
        if control.is_primary.swap(result == Ok(true), Relaxed) != (result == Ok(true)) {
            control.news.send_replace(());
        }
        *control.health.lock() = result.clone().map(drop).map_err(|error| Code::Unavailable.because(error.message));
        if result.is_err() {
            control.database.migrate_if_wiped().await?;
        }
        // One that is not primary also looks when there is news, in case the primary has left.
        sleep(TICK / 5).await;
        _ = timeout(TICK - TICK / 5, async {
            if result == Ok(false) { _ = news.changed().await } else { std::future::pending().await }
        })
        .await;
    }
}

async fn listen(control: Arc<Control>) -> Infallible {
    loop {
        let heard = || _ = (!sabotage::armed("drop_notifications")).then(|| control.news.send_replace(()));
        _ = control.database.listen(events::CHANNEL, heard).await;
        sleep(TICK).await;
    }
}

async fn follow_rings(control: Arc<Control>) -> Infallible {
    let mut news = control.news.subscribe();
    loop {
        _ = async { control.rings.refresh(&control.database.connect().await?).await }.await;
        _ = timeout(TICK / 2, news.changed()).await;
    }
}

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

async fn work(control: Arc<Control>) -> Infallible {
    let (mut news, mut complaint, started) = (control.news.subscribe(), Complaint::default(), Instant::now());
    let (mut running, mut assigning) = (HashMap::<_, AbortOnDropHandle<()>>::new(), false);
    loop {
        if control.is_primary.load(Relaxed) {
            let assigned = assign(&control, assigning || started.elapsed() >= control.settings.min_managers_wait).await;
            complaint.note("assign operations", &assigned);
            assigning |= assigned == Ok(true);
        }
        if let Ok(duties) =
            async { sessions::duties(&control.database.connect().await?, &control.incarnation).await }.await
        {
            running.retain(|duty, task| duties.contains(duty) && !task.is_finished());
            for (id, epoch) in duties {
                running.entry((id, epoch)).or_insert_with(|| {
                    AbortOnDropHandle::new(tokio::spawn(runner::run(Arc::clone(&control), id, epoch)))
                });
            }
        }
        sleep(Duration::from_millis(10)).await;
        _ = timeout(TICK, news.changed()).await;
    }
}

async fn patrol(control: Arc<Control>) -> Infallible {
    let mut known = survey::Troubles::default();
    loop {
        if control.is_primary.load(Relaxed) {
            _ = survey::patrol(&control, &mut known).await;
            sleep(PATROL_EVERY).await;
        } else {
            survey::stand_down(&mut known);
            sleep(TICK).await;
        }
    }
}

async fn advance_pulses(control: Arc<Control>) -> Infallible {
    let mut complaint = Complaint::default();
    loop {
        let next = Instant::now() + INTERVAL;
        complaint.note("advance the pulses", &pulse::advance_group(&control).await);
        sleep_until(next).await;
    }
}

async fn settle_doubts(control: Arc<Control>) -> Infallible {
    let (mut complaint, mut watches) = (Complaint::default(), HashMap::new());
    loop {
        complaint.note("look for another control", &pulse::settle_doubts(&control, &mut watches).await);
        sleep(TICK).await;
    }
}

async fn truncate(control: Arc<Control>) -> Infallible {
    let (mut complaint, retention) = (Complaint::default(), control.settings.retention);
    loop {
        sleep((retention / 4).clamp(TICK, Duration::from_secs(600))).await;
        if control.is_primary.load(Relaxed) {
            complaint.note("truncate history", &retention::truncate(&control.database, retention).await);
        }
    }
}
