//! The chances and delays of a run. They all come from the thread's generator, which the seed fixes.

use std::{cell::Cell, sync::LazyLock, time::Duration};

use crate::clock;

thread_local! {
    /// Faults happen only while this is set.
    pub static STORMY: Cell<bool> = const { Cell::new(false) };
}

/// True once in `times`, during the storm.
pub fn mishap(times: u32) -> bool {
    STORMY.get() && fastrand::u32(..times) == 0
}

pub async fn sleep_up_to(millis: u64) {
    tokio::time::sleep(Duration::from_millis(fastrand::u64(..=millis))).await;
}

/// The time that a statement or a message takes. Now and then it is slow, though not dead.
pub async fn latency() {
    if mishap(1500) {
        sleep_up_to(6000).await;
    } else if mishap(100) {
        sleep_up_to(300).await;
    } else if fastrand::bool() {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}

/// Prints what happens, when one seed is replayed.
pub fn narrate(event: impl FnOnce() -> String) {
    static IS_REPLAY: LazyLock<bool> = LazyLock::new(|| std::env::var_os("SEED").is_some());
    if *IS_REPLAY {
        println!("{:.3} {}", clock::now(), event());
    }
}
