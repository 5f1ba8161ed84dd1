//! A value that is read from files, and read again when they change. It stays as it was for as long
//! as the files are unusable.

use std::{path::PathBuf, sync::Arc};

use arc_swap::{ArcSwap, Guard};
use parking_lot::Mutex;

pub(crate) trait Source {
    type Value;
    /// What the log calls it.
    const NAME: &str;

    fn files(&self) -> impl Iterator<Item = &PathBuf>;

    fn read(&self) -> Result<Self::Value, String>;
}

struct Seen {
    contents: Vec<Option<Vec<u8>>>,
    usable: bool,
}

pub(crate) struct Reloading<S: Source> {
    pub source: S,
    value: ArcSwap<S::Value>,
    seen: Mutex<Seen>,
}

fn contents(source: &impl Source) -> Vec<Option<Vec<u8>>> {
    source.files().map(|file| std::fs::read(file).ok()).collect()
}

impl<S: Source> Reloading<S> {
    pub fn new(source: S) -> Result<Self, String> {
        let seen = Mutex::new(Seen { contents: contents(&source), usable: true });
        Ok(Self { value: ArcSwap::from_pointee(source.read()?), source, seen })
    }

    pub fn get(&self) -> Guard<Arc<S::Value>> {
        self.value.load()
    }

    pub fn has_files(&self) -> bool {
        self.source.files().next().is_some()
    }

    /// Says whether the value is now the one in the files.
    pub fn refresh(&self) -> bool {
        let mut seen = self.seen.lock();
        let contents = contents(&self.source);
        if contents != seen.contents {
            let read = self.source.read().map(|value| self.value.store(Arc::new(value)));
            match &read {
                Ok(()) => tracing::info!("reloaded {}", S::NAME),
                Err(why) => tracing::warn!("cannot reload {}, so the old ones stay in force: {why}", S::NAME),
            }
            *seen = Seen { contents, usable: read.is_ok() };
        }
        seen.usable
    }
}
