//! Values that follow the files that they are made from.

use std::{
    os::unix::fs::MetadataExt,
    path::PathBuf,
    sync::{Arc, Mutex, PoisonError},
};

use tokio::task::spawn_blocking;

use crate::Error;

/// Looks at its files at each use, so it needs no signal, watcher or timer.
pub(crate) struct Reloading<T> {
    paths: Vec<PathBuf>,
    load: Box<dyn Fn() -> Result<T, Error> + Send + Sync>,
    current: Mutex<(Vec<Stamp>, Arc<T>)>,
}

/// A file's inode, size and change time, if it exists.
type Stamp = Option<(u64, u64, i64, i64)>;

impl<T: Send + Sync + 'static> Reloading<T> {
    /// Loads the value for the first time, which blocks.
    pub fn new(
        paths: impl IntoIterator<Item = PathBuf>,
        load: impl Fn() -> Result<T, Error> + Send + Sync + 'static,
    ) -> Result<Arc<Self>, Error> {
        let paths = Vec::from_iter(paths);
        let current = Mutex::new((stamps(&paths), Arc::new(load()?)));
        Ok(Arc::new(Self { paths, load: Box::new(load), current }))
    }

    /// Files that do not load, such as a new key beside an old certificate, leave the value as it was.
    pub async fn get(self: &Arc<Self>) -> std::io::Result<Arc<T>> {
        let this = Arc::clone(self);
        Ok(spawn_blocking(move || this.refresh()).await?)
    }

    fn refresh(&self) -> Arc<T> {
        let mut current = self.current.lock().unwrap_or_else(PoisonError::into_inner);
        let now = stamps(&self.paths);
        if now != current.0 {
            // A failure may pass, so the next use tries again.
            match (self.load)() {
                Ok(value) => *current = (now, Arc::new(value)),
                Err(error) => tracing::error!(%error, "keeping what was loaded before"),
            }
        }
        Arc::clone(&current.1)
    }
}

fn stamps(paths: &[PathBuf]) -> Vec<Stamp> {
    let files = paths.iter().map(|path| path.metadata().ok());
    files.map(|file| file.map(|it| (it.ino(), it.len(), it.ctime(), it.ctime_nsec()))).collect()
}
