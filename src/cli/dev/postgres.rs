//! Finds PostgreSQL's programs, and runs them as someone other than root.

use std::{
    ffi::OsStr,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use nix::unistd::{Uid, User};

const HOW_TO_INSTALL: &str = "cannot find PostgreSQL's server programs (initdb and postgres); install them with `sudo \
                              apt-get install postgresql`, `sudo dnf install postgresql-server` or `brew install \
                              postgresql`, or set RINGWAY_PG_BIN to their directory";

/// A command whose process gets `signal` when its standard input closes, so that it cannot outlive us.
pub fn tethered(program: impl AsRef<OsStr>, signal: &str) -> Command {
    let script = format!(
        r#"exec 3<&0; ( (read _ <&3; kill -CONT $$; kill -{signal} $$) >/dev/null 2>&1 & ); exec "$0" "$@" </dev/null 3<&-"#
    );
    let mut command = Command::new("sh");
    command.arg("-c").arg(script).arg(program).stdin(Stdio::piped()).process_group(0);
    command
}

#[derive(Clone)]
pub struct Installation {
    pub bin: PathBuf,
    /// Who to run as, if we are root.
    user: Option<User>,
}

fn versioned(parent: &str, prefix: &str) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(parent).into_iter().flatten().flatten();
    let mut found: Vec<(u32, _)> = entries
        .filter_map(|entry| {
            Some((entry.file_name().to_str()?.strip_prefix(prefix)?.parse().ok()?, entry.path().join("bin")))
        })
        .collect();
    found.sort();
    found.into_iter().rev().map(|(_, bin)| bin).collect()
}

impl Installation {
    pub fn find(given: Option<PathBuf>) -> Result<Self> {
        let usual = [
            ("/usr/lib/postgresql", ""),
            ("/usr", "pgsql-"),
            ("/opt/homebrew/opt", "postgresql@"),
            ("/usr/local/opt", "postgresql@"),
        ];
        let on_path = std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).collect::<Vec<_>>();
        let candidates = given.map_or_else(
            || {
                on_path
                    .into_iter()
                    .chain(usual.into_iter().flat_map(|(parent, prefix)| versioned(parent, prefix)))
                    .collect()
            },
            |bin| vec![bin],
        );
        let bin = candidates
            .into_iter()
            .find(|bin| bin.join("initdb").is_file() && bin.join("postgres").is_file())
            .context(HOW_TO_INSTALL)?;
        // What is on PATH may be a link, away from the other programs.
        let bin = bin.join("initdb").canonicalize()?.with_file_name("");
        let someone = || {
            ["postgres", "nobody"]
                .into_iter()
                .find_map(|name| User::from_name(name).ok()?)
                .context("PostgreSQL won't run as root, and there is no user postgres or nobody")
        };
        Ok(Self { bin, user: Uid::effective().is_root().then(someone).transpose()? })
    }

    pub fn unprivileged(&self, mut command: Command) -> Command {
        if let Some(user) = &self.user {
            command.uid(user.uid.as_raw()).gid(user.gid.as_raw());
        }
        command.current_dir("/");
        command
    }

    /// Makes a directory for PostgreSQL, and says whether its user can get to it.
    pub fn make_dir(&self, dir: &Path) -> Result<bool> {
        std::os::unix::fs::DirBuilderExt::mode(&mut std::fs::DirBuilder::new(), 0o700).recursive(true).create(dir)?;
        self.give(dir)?;
        Ok(self.unprivileged(Command::new("sh")).args(["-c", r#"test -w "$0""#]).arg(dir).status()?.success())
    }

    pub fn give(&self, path: &Path) -> Result<()> {
        Ok(std::os::unix::fs::chown(
            path,
            self.user.as_ref().map(|user| user.uid.as_raw()),
            self.user.as_ref().map(|user| user.gid.as_raw()),
        )?)
    }

    pub fn run<S: AsRef<OsStr>>(&self, program: &str, arguments: impl IntoIterator<Item = S>) -> Result<()> {
        let ended = self
            .unprivileged(Command::new(self.bin.join(program)))
            .args(arguments)
            .output()
            .with_context(|| format!("cannot run {program}"))?;
        ensure!(ended.status.success(), "{program} failed: {}", String::from_utf8_lossy(&ended.stderr).trim());
        Ok(())
    }

    pub fn server(&self, data: &Path, host: &str, port: u16) -> Command {
        let mut command = self.unprivileged(tethered(self.bin.join("postgres"), "INT"));
        command.arg("-D").arg(data).args(["-h", host, "-p", &port.to_string(), "-k", ""]);
        command
    }
}
