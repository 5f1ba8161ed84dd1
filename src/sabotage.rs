//! Ways for tests to stall a process or take a safeguard away. A release build has none of them.

/// What the simulation removes in turn, to show that its checks can fail.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Safeguard {
    Fence,
    Version,
    Seal,
    ChangeLog,
    Release,
    /// The target's check that it has the source's token.
    Token,
    /// The check that a seal or an adoption is for the copy that the target has.
    CopyNamed,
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
