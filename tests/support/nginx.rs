//! Other people's servers.

use std::path::PathBuf;

use super::{Cluster, Process, tethered};

/// Looks on `PATH`, and where Debian puts servers.
pub fn program(name: &str) -> PathBuf {
    let dirs = std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default())
        .chain(["/usr/sbin".into()])
        .collect::<Vec<_>>();
    dirs.iter()
        .map(|dir| dir.join(name))
        .find(|file| file.is_file())
        .unwrap_or_else(|| panic!("{name} is not installed; `make test` and `make bench` install what they need"))
}

/// `http` goes inside nginx's block of that name.
pub fn nginx(cluster: &Cluster, port: usize, http: &str) -> Process {
    let (name, address) = (format!("nginx-{port}"), cluster.address(port));
    let home = cluster.dir().join(&name);
    std::fs::create_dir_all(&home).unwrap();
    let scratch =
        ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path {kind};")).concat();
    let user = if nix::unistd::Uid::effective().is_root() { "user root;" } else { "" };
    let config = format!(
        "daemon off; master_process off; {user} pid nginx.pid; error_log stderr; events {{ worker_connections 4096; \
         }} http {{ access_log off; {scratch} {} }}",
        http.replace("LISTEN", &address)
    );
    let file = cluster.file(&format!("{name}.conf"), config);
    let mut process = Process::new(cluster.dir(), &name, &address, || tethered(program("nginx"), "KILL"));
    process.arguments = ["-e", "stderr", "-p", home.to_str().unwrap(), "-c", &file].map(Into::into).into();
    process.spawn().wait_listening();
    process
}
