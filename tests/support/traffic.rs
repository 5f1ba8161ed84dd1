//! Clients that write, delete, read and list, and know what each answer should be. Every key has
//! one client, and is left alone after a write whose outcome is unknown.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread::JoinHandle,
    time::{Duration, Instant},
};

use super::{Cluster, Http, Reply, until};

const KEYS_EACH: usize = 60;

#[derive(Debug, Default)]
pub struct Report {
    pub requests: u64,
    pub failures: Vec<String>,
    pub wrong: Vec<String>,
    pub longest_write: Duration,
    /// Documents that acknowledged writes have replaced.
    pub replaced: Vec<String>,
    /// Documents that are certainly stored.
    pub live: Vec<String>,
}

impl Report {
    #[track_caller]
    pub fn correct(self) -> Self {
        assert!(
            self.wrong.is_empty(),
            "{} wrong answers, such as {:#?}",
            self.wrong.len(),
            &self.wrong[..self.wrong.len().min(5)]
        );
        self
    }

    #[track_caller]
    pub fn flawless(self) -> Self {
        assert!(
            self.failures.is_empty(),
            "{} failures, such as {:#?}",
            self.failures.len(),
            &self.failures[..self.failures.len().min(5)]
        );
        self.correct()
    }
}

#[derive(Default)]
struct Shared {
    stop: AtomicBool,
    answered: AtomicU64,
}

struct Client {
    proxies: Vec<Http>,
    bucket: String,
    /// Servers of an `http` ring need not list.
    lists: bool,
    /// What each key may hold.
    model: BTreeMap<String, Vec<Option<String>>>,
    report: Report,
}

impl Client {
    fn send(&mut self, method: &str, path: &str, body: &str) -> Reply {
        let (since, path) = (Instant::now(), format!("{}{path}", self.bucket));
        let reply = self.proxies[fastrand::usize(..self.proxies.len())].send(method, &path, body);
        self.report.requests += 1;
        if method != "GET" {
            self.report.longest_write = self.report.longest_write.max(since.elapsed());
        }
        if !matches!(reply.status, 200..300 | 404) {
            self.report.failures.push(format!("{method} {path}: {reply:?}"));
            std::thread::sleep(Duration::from_millis(10));
        }
        reply
    }

    fn check(&mut self, what: &str, name: &str, seen: &dyn Fn(&Option<String>) -> bool) {
        let allowed = self.model.get(name).map_or(&[None][..], Vec::as_slice);
        if !allowed.iter().any(seen) {
            self.report.wrong.push(format!("{}/{name}: {what}, but it holds one of {allowed:?}", self.bucket));
        }
    }

    fn read(&mut self, name: &str) -> bool {
        let reply = self.send("GET", &format!("/{name}"), "");
        let found = (reply.status == 200).then(|| reply.text());
        let answered = matches!(reply.status, 200 | 404);
        answered.then(|| self.check(&format!("read {found:?}"), name, &|doc| *doc == found)).is_some()
    }

    fn write(&mut self, name: &str, doc: Option<String>) -> bool {
        let reply = self.send(
            if doc.is_some() { "PUT" } else { "DELETE" },
            &format!("/{name}"),
            doc.as_deref().unwrap_or_default(),
        );
        let applied = matches!(reply.status, 200..300 | 404);
        if applied {
            self.check(&format!("a write got {}", reply.status), name, &|old| {
                old.is_none() == matches!(reply.status, 201 | 404)
            });
            self.report.replaced.extend(self.model.insert(name.into(), vec![doc]).into_iter().flatten().flatten());
        } else if reply.status != 503 {
            self.model.entry(name.into()).or_insert(vec![None]).push(doc);
        }
        applied
    }

    fn list(&mut self) -> bool {
        let (mut names, mut marker) = (Vec::<String>::new(), Some(String::new()));
        while let Some(after) = marker {
            let reply = self.send("GET", &format!("?limit=25&marker={after}"), "");
            let page = reply.json();
            let Some(objects) = page["objects"].as_array() else { return false };
            names.extend(objects.iter().map(|object| object["name"].as_str().unwrap().to_owned()));
            marker = page["next_marker"].as_str().map(Into::into);
        }
        if !names.is_sorted_by(|a, b| a < b) {
            self.report.wrong.push(format!("a listing is out of order: {names:?}"));
        }
        for name in self.model.keys().chain(&names).cloned().collect::<Vec<_>>() {
            self.check(&format!("listed: {}", names.contains(&name)), &name, &|doc| {
                doc.is_some() == names.contains(&name)
            });
        }
        true
    }

    fn run(mut self, shared: &Shared) -> Report {
        while !shared.stop.load(Relaxed) {
            let is_certain = |name: &String| self.model.get(name).is_none_or(|allowed| allowed.len() == 1);
            let name =
                (0..).map(|number| format!("k{number}")).filter(is_certain).nth(fastrand::usize(..KEYS_EACH)).unwrap();
            let answered = match fastrand::u8(..50) {
                0 if self.lists => self.list(),
                0..20 => self.read(&name),
                20..27 => self.write(&name, None),
                _ => self.write(&name, Some(format!(r#"{{"blob": "{:032x}"}}"#, fastrand::u128(..)))),
            };
            shared.answered.fetch_add(answered.into(), Relaxed);
            // The processes under test share these cores.
            std::thread::sleep(Duration::from_millis(5));
        }
        for name in self.model.keys().cloned().collect::<Vec<_>>() {
            until("a key can be read at the end", || self.read(&name));
        }
        self.report.live = self.model.into_values().filter(|allowed| allowed.len() == 1).flatten().flatten().collect();
        self.report
    }
}

pub struct Traffic {
    shared: Arc<Shared>,
    clients: Vec<JoinHandle<Report>>,
}

impl Traffic {
    pub fn through(proxies: &[Http], clients: usize, lists: bool) -> Self {
        let shared = Arc::<Shared>::default();
        let start = |_| {
            let own = |proxy: &Http| proxy.with_own_connections();
            let bucket = format!("/traffic/buckets/{:x}/objects", fastrand::u64(..));
            let (client, shared) = (
                Client {
                    proxies: proxies.iter().map(own).collect(),
                    bucket,
                    lists,
                    model: BTreeMap::new(),
                    report: Report::default(),
                },
                Arc::clone(&shared),
            );
            std::thread::spawn(move || client.run(&shared))
        };
        let traffic = Self { clients: (0..clients).map(start).collect(), shared };
        traffic.flow();
        traffic
    }

    pub fn start(cluster: &Cluster) -> Self {
        Self::through(&cluster.proxies.iter().map(|proxy| proxy.http.clone()).collect::<Vec<_>>(), 3, true)
    }

    /// Waits until many more requests have been answered.
    #[track_caller]
    pub fn flow(&self) {
        let goal = self.shared.answered.load(Relaxed) + 60;
        until("traffic flows", || self.shared.answered.load(Relaxed) >= goal);
    }

    /// Ends by reading every key back.
    pub fn stop(mut self) -> Report {
        self.flow();
        self.shared.stop.store(true, Relaxed);
        self.clients.drain(..).map(|client| client.join().unwrap()).fold(Report::default(), |sum, part| Report {
            requests: sum.requests + part.requests,
            failures: [sum.failures, part.failures].concat(),
            wrong: [sum.wrong, part.wrong].concat(),
            longest_write: sum.longest_write.max(part.longest_write),
            replaced: [sum.replaced, part.replaced].concat(),
            live: [sum.live, part.live].concat(),
        })
    }
}

impl Drop for Traffic {
    fn drop(&mut self) {
        self.shared.stop.store(true, Relaxed);
    }
}
