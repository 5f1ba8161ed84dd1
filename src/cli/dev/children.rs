//! The processes of a local cluster. They stop in the reverse of the order in which they started.

use std::{fs::File, path::PathBuf, process::Command, time::Duration};

use anyhow::{Context, Result, bail};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tokio::process::{Child, ChildStdin};

struct Process {
    name: String,
    child: Child,
    /// Closing this stops it, which also happens if we are killed.
    tether: Option<ChildStdin>,
    /// Those of one rank stop together.
    rank: u8,
}

pub(super) struct Children {
    logs: PathBuf,
    running: Vec<Process>,
}

impl Children {
    pub fn new(logs: PathBuf) -> Result<Self> {
        std::fs::create_dir_all(&logs)?;
        Ok(Self { logs, running: vec![] })
    }

    fn log(&self, name: &str) -> PathBuf {
        self.logs.join(format!("{name}.log"))
    }

    pub fn start(&mut self, name: &str, rank: u8, mut command: Command) -> Result<()> {
        let log = File::create(self.log(name))?;
        command.stdout(log.try_clone()?).stderr(log);
        let mut child =
            tokio::process::Command::from(command).spawn().with_context(|| format!("cannot start {name}"))?;
        self.running.push(Process { name: name.into(), tether: child.stdin.take(), child, rank });
        Ok(())
    }

    /// Fails, once, for each process that has ended.
    pub fn check(&mut self) -> Result<()> {
        let Some(at) = self.running.iter_mut().position(|process| !matches!(process.child.try_wait(), Ok(None))) else {
            return Ok(());
        };
        let name = self.running.remove(at).name;
        let log = std::fs::read_to_string(self.log(&name)).unwrap_or_default();
        bail!("{name} has stopped, and {} ends: {}", self.log(&name).display(), log.lines().last().unwrap_or_default())
    }

    pub async fn stop(mut self) {
        while let Some(rank) = self.running.iter().map(|process| process.rank).max() {
            let mut stopping: Vec<_> = self.running.extract_if(.., |process| process.rank == rank).collect();
            stopping.iter_mut().for_each(|process| process.tether = None);
            for Process { mut child, .. } in stopping {
                if tokio::time::timeout(Duration::from_secs(10), child.wait()).await.is_err() {
                    _ = child.id().map(|id| kill(Pid::from_raw(-id.cast_signed()), Signal::SIGKILL));
                    _ = child.wait().await;
                }
            }
        }
    }
}
