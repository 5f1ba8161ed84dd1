//! The primary surveys its group's rings, and records each change in a pnode's health.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use serde_json::json;
use tokio::time::sleep;

use super::session::TICK;
use crate::{
    control::{
        context::Control,
        fleet::survey::survey,
        metrics::UNWELL,
        store::{events, rings},
    },
    protocol::{ApiError, operation::HoldCode},
    transport::tasks::Task,
};

/// By ring and pnode.
type KnownFaults = BTreeMap<(String, String), Option<HoldCode>>;

const PATROL_EVERY: Duration = Duration::from_secs(2);

pub async fn run(control: Arc<Control>, task: Task) -> Infallible {
    let mut known = KnownFaults::default();
    loop {
        if control.is_primary.load(Relaxed) {
            task.report(&patrol(&control, &mut known).await);
            sleep(PATROL_EVERY).await;
        } else {
            known.clear();
            UNWELL.reset();
            task.report(&Ok::<(), ApiError>(()));
            sleep(TICK).await;
        }
    }
}

/// Surveys the `store` rings of this group, and adds an event for each change in a pnode's health.
async fn patrol(control: &Arc<Control>, known: &mut KnownFaults) -> Result<(), ApiError> {
    let names = rings::names_in_group(&control.database.connect().await?, &control.settings.group).await?;
    let mut now = KnownFaults::new();
    for ring in names {
        for (pnode, fault) in survey(control, &ring, true).await?.unwell {
            if known.get(&(ring.clone(), pnode.clone())) != Some(&fault.hold) {
                tracing::warn!(ring, "{}", fault.message);
                events::append(
                    &control.database.connect().await?,
                    "pnode_unwell",
                    json!({"ring": ring, "pnode": pnode, "code": fault.hold, "message": fault.message}),
                )
                .await?;
            }
            now.insert((ring.clone(), pnode), fault.hold);
        }
    }
    for (ring, pnode) in known.keys().filter(|key| !now.contains_key(key)) {
        events::append(&control.database.connect().await?, "pnode_well", json!({"ring": ring, "pnode": pnode})).await?;
    }
    UNWELL.reset();
    now.keys().for_each(|(ring, pnode)| UNWELL.with_label_values(&[ring, pnode]).set(1.0));
    *known = now;
    Ok(())
}
