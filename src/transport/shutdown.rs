//! A process stops in two stages, so that a load balancer hears of it before a client does.

use tokio_util::sync::CancellationToken;

#[derive(Clone, Default)]
pub(crate) struct Shutdown {
    /// `/ready` fails, and each answer closes its connection.
    pub leaving: CancellationToken,
    /// The listener closes, and the process ends with its last request.
    pub draining: CancellationToken,
}

impl Shutdown {
    /// Follows SIGTERM and SIGINT. A second signal ends the process at once.
    #[cfg(feature = "cli")]
    pub fn on_signal(delay: std::time::Duration) -> std::io::Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let shutdown = Self::default();
        let stages = shutdown.clone();
        tokio::spawn(async move {
            tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
            tracing::info!("shutting down");
            stages.leaving.cancel();
            tokio::spawn(async move {
                tokio::time::sleep(delay).await;
                stages.draining.cancel();
            });
            tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
            std::process::exit(1);
        });
        Ok(shutdown)
    }
}
