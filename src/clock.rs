//! The time of day, for decisions that the simulation must be able to replay.

use jiff::Timestamp;

#[cfg(test)]
thread_local! {
    /// When the simulation on this thread began, by tokio's paused clock.
    pub(crate) static SIMULATED_SINCE: std::cell::Cell<Option<tokio::time::Instant>> = const { std::cell::Cell::new(None) };
}

pub(crate) fn now() -> Timestamp {
    #[cfg(test)]
    if let Some(since) = SIMULATED_SINCE.get() {
        return Timestamp::UNIX_EPOCH + since.elapsed();
    }
    Timestamp::now()
}
