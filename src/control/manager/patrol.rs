//! The primary looks at everything. It shows the findings as metrics, records when each began, and
//! adds an event for each change in the health of a pnode of its group's `store` rings.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use serde_json::json;
use tokio::time::{sleep, timeout};

use super::session::TICK;
use crate::{
    control::{
        context::Control,
        fleet::health::{self, Look},
        metrics::{FINDINGS, UNWELL},
        rules::findings::processes,
        store::{events, findings, rings},
    },
    protocol::{
        ApiError, Code,
        finding::{Finding, FindingCode},
        operation::HoldCode,
    },
    transport::tasks::Task,
};

/// By ring and pnode.
type KnownFaults = BTreeMap<(String, String), Option<HoldCode>>;

const PATROL_EVERY: Duration = Duration::from_secs(2);
/// A database that hangs must not keep the metrics from saying so.
const DATABASE_PATIENCE: Duration = Duration::from_secs(3);

pub async fn run(control: Arc<Control>, task: Task) -> Infallible {
    let mut known = KnownFaults::default();
    loop {
        if control.is_primary.load(Relaxed) {
            task.report(&patrol(&control, &mut known).await);
            sleep(PATROL_EVERY).await;
            continue;
        }
        known.clear();
        UNWELL.reset();
        task.report(&Ok::<(), ApiError>(()));
        // While the database takes no writes nobody is primary, and the pnodes must still be watched.
        if processes::of_manager(&control.status()).iter().any(Finding::is_critical) {
            show(&health::look(&control, &[]).await.findings);
        } else {
            show(&health::complete(&control, Look::default(), None).findings);
        }
        sleep(TICK).await;
    }
}

fn show(findings: &[Finding]) {
    FINDINGS.reset();
    for Finding { code, severity, ring, subject, .. } in findings {
        let labels = [&code.to_string(), &severity.to_string(), ring.as_deref().unwrap_or_default(), subject];
        FINDINGS.with_label_values(&labels).set(1.0);
    }
}

async fn briefly<T>(work: impl Future<Output = Result<T, ApiError>>) -> Result<T, ApiError> {
    timeout(DATABASE_PATIENCE, work)
        .await
        .unwrap_or_else(|_| Err(Code::Unavailable.because("PostgreSQL did not answer in time")))
}

async fn patrol(control: &Arc<Control>, known: &mut KnownFaults) -> Result<(), ApiError> {
    let names =
        briefly(async { rings::names_in_group(&control.database.connect().await?, &control.settings.group).await })
            .await;
    let look = health::look(control, names.as_deref().unwrap_or_default()).await;
    show(&look.findings);
    briefly(record(control, &names?, look, known)).await
}

async fn record(control: &Control, names: &[String], look: Look, known: &mut KnownFaults) -> Result<(), ApiError> {
    let Some(stored) = look.stored else { return Err(Code::Unavailable.because("control's database cannot be read")) };
    let db = control.database.connect().await?;
    let present: findings::FirstSeen = look.findings.iter().map(|found| (found.key(), found.since)).collect();
    if !present.keys().eq(stored.keys()) {
        findings::replace(&db, &present).await?;
    }
    // What is known of a ring that could not be checked stays as it was.
    let is_unchecked =
        |ring: &str| look.findings.iter().any(|it| it.code == FindingCode::CheckFailed && it.subject == ring);
    let mut now: KnownFaults =
        known.iter().filter(|((ring, _), _)| is_unchecked(ring)).map(|(key, hold)| (key.clone(), *hold)).collect();
    for (key, unwell) in look.unwell.into_iter().filter(|((ring, _), _)| names.contains(ring)) {
        let ((ring, pnode), fault) = (&key, unwell.with_remedy());
        if known.get(&key) != Some(&fault.hold) {
            tracing::warn!(ring, "{}", fault.message);
            let details = json!({"ring": ring, "pnode": pnode, "code": fault.hold, "message": fault.message});
            events::append(&db, "pnode_unwell", details).await?;
        }
        now.insert(key, fault.hold);
    }
    for (ring, pnode) in known.keys().filter(|key| !now.contains_key(key)) {
        events::append(&db, "pnode_well", json!({"ring": ring, "pnode": pnode})).await?;
    }
    UNWELL.reset();
    now.keys().for_each(|(ring, pnode)| UNWELL.with_label_values(&[ring, pnode]).set(1.0));
    *known = now;
    Ok(())
}
