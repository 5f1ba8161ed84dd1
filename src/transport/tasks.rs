//! The one way to run a background loop. It has a name, is started again after a panic, logs a
//! failure when it starts and when it clears, and shows its last success and error in `/status`.

use std::{collections::BTreeMap, fmt::Display, sync::Arc};

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use super::Backoff;
use crate::protocol::status::TaskStatus;

/// The loops of one process.
#[derive(Clone, Default)]
pub(crate) struct Tasks(Arc<Mutex<BTreeMap<&'static str, TaskStatus>>>);

/// A loop reports each of its attempts here.
#[derive(Clone)]
pub(crate) struct Task {
    name: &'static str,
    tasks: Tasks,
}

impl Tasks {
    /// Runs the loop in a task of its own until this future is dropped. A loop returns only to end
    /// the process, so most have the output `Infallible`.
    pub fn supervise<F, S>(&self, name: &'static str, start: S) -> impl Future<Output = F::Output> + use<F, S>
    where
        S: Fn(Task) -> F,
        F: Future<Output: Send + 'static> + Send + 'static,
    {
        let task = Task { name, tasks: self.clone() };
        task.update(|status| status.name = name.into());
        async move {
            let mut backoff = Backoff::default();
            loop {
                let attempt = AbortOnDropHandle::new(tokio::spawn(start(task.clone())));
                match attempt.await {
                    Ok(output) => return output,
                    Err(panic) => task.report(&Err::<(), _>(panic)),
                }
                task.update(|status| status.restarts += 1);
                backoff.wait().await;
            }
        }
    }

    pub fn statuses(&self) -> Vec<TaskStatus> {
        self.0.lock().values().cloned().chain(super::log::status()).collect()
    }
}

impl Task {
    fn update<T>(&self, change: impl FnOnce(&mut TaskStatus) -> T) -> T {
        change(self.tasks.0.lock().entry(self.name).or_default())
    }

    pub fn report<T, E: Display>(&self, result: &Result<T, E>) {
        let error = result.as_ref().err().map(ToString::to_string);
        let now = Some(Timestamp::now());
        let was_failing = self.update(|status| {
            match &error {
                Some(error) => (status.last_error, status.last_error_at) = (Some(error.clone()), now),
                None => status.last_success_at = now,
            }
            status.failing_since = status.failing_since.or(now).filter(|_| error.is_some());
            std::mem::replace(&mut status.failing, error.is_some())
        });
        match (error, was_failing) {
            (Some(error), false) => tracing::warn!("task {} is failing: {error}", self.name),
            (None, true) => tracing::info!("task {} works again", self.name),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

    use super::*;

    #[tokio::test]
    async fn a_loop_is_started_again_after_a_panic_and_its_error_outlasts_its_recovery() {
        let tasks = Tasks::default();
        let starts = AtomicU32::new(0);
        let output = tasks.supervise("flaky", |task| {
            let start = starts.fetch_add(1, Relaxed);
            async move {
                assert!(start == 2, "start {start} went wrong");
                task.report(&Ok::<(), String>(()));
                start
            }
        });
        assert_eq!(output.await, 2);

        let status = &tasks.statuses()[0];
        assert_eq!((&*status.name, status.restarts, status.failing), ("flaky", 2, false));
        assert!(status.last_error.as_ref().unwrap().contains("start 1 went wrong"));
        assert!(status.last_success_at >= status.last_error_at);
    }
}
