//! Ways for tests to stall a process or take a safeguard away. A release build has none of them.

/// What the simulation removes in turn, to show that its checks can fail.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Safeguard {
    Fence,
    Version,
    Seal,
    ChangeLog,
    /// The target's check that it has the source's token, at each round and at the grant.
    Token,
    /// The source drops a round's entries only together with taking its token.
    TokenSwap,
    /// The commit looks at the log again under the fence's lock.
    EmptyLog,
    /// The target opens only on a grant.
    Grant,
    /// An armed target goes on asking after a failure.
    KeepAsking,
    ParkingEnds,
    /// `Reopen` is refused once the source has released.
    ReleaseIsFinal,
    /// A rollback first finds out whether the source has released.
    DisarmToRollBack,
    /// A recovery first stops every handoff, and follows those that have opened.
    DisarmToRecover,
    /// Control waits for the target to open before it records the commit.
    AwaitOpening,
    /// A proxy follows a refusal to the range's successor.
    Successors,
}

#[cfg(test)]
thread_local! {
    pub(crate) static REMOVED: std::cell::Cell<Option<Safeguard>> = const { std::cell::Cell::new(None) };
}

#[cfg(test)]
pub(crate) fn removed(safeguard: Safeguard) -> bool {
    REMOVED.get() == Some(safeguard)
}

#[cfg(not(test))]
pub(crate) const fn removed(_: Safeguard) -> bool {
    false
}

/// The file that arms a failpoint, if it exists in `RINGWAY_FAILPOINT_DIR`.
#[cfg(debug_assertions)]
fn switch(name: impl std::fmt::Display) -> Option<std::path::PathBuf> {
    let dir = std::env::var_os("RINGWAY_FAILPOINT_DIR")?;
    Some(std::path::Path::new(&dir).join(name.to_string())).filter(|file| file.exists())
}

#[cfg(not(debug_assertions))]
fn switch(_: impl std::fmt::Display) -> Option<std::path::PathBuf> {
    None
}

pub(crate) fn armed(name: &str) -> bool {
    switch(name).is_some()
}

/// If the failpoint is armed, says so in `NAME.hit` and waits until it no longer is.
pub(crate) async fn failpoint(name: impl std::fmt::Display) {
    let Some(file) = switch(name) else { return };
    _ = std::fs::write(file.with_added_extension("hit"), std::process::id().to_string());
    while file.exists() {
        tokio::time::sleep(std::time::Duration::from_millis(5)).await;
    }
}
