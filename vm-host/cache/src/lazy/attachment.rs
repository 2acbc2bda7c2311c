//! Keeps a sandbox's lazy blobs readable, whatever becomes of the fault server.

use std::{
    fs::File,
    future::pending,
    io,
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use rustix::fs::{Advice, fadvise};
use tokio::{
    sync::{oneshot, watch},
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{
    BlobPlan,
    launch::Launcher,
    plan::Source,
    wire::{Hello, Notice, Wire},
};
use crate::{
    Error, Result, blocking,
    entry::Entry,
    fuse::{Connection, file_name},
};

/// A server that is exiting for want of clients drops those that come just then.
const FIRST_ATTEMPTS: u32 = 5;
const RETRY_DELAY: Duration = Duration::from_millis(100);
const GREETING_TIMEOUT: Duration = Duration::from_secs(60);

/// A sandbox's blobs as files. Keep it until nothing has them open or mapped.
#[derive(Debug)]
pub struct Attachment {
    paths: Vec<PathBuf>,
    /// The index of each lazy blob, and the plain file that it will be.
    arriving: Vec<(usize, PathBuf)>,
    news: watch::Receiver<News>,
    /// Stops the keeper.
    stop: DropGuard,
    _root: Option<Arc<OwnedFd>>,
}

/// What the fault server has said.
#[derive(Debug, Default)]
struct News {
    failure: Option<Error>,
    is_whole: bool,
}

impl BlobPlan {
    /// Makes the blobs readable in this process.
    pub async fn attach(&self) -> Result<Attachment> {
        let ((report, news), stop) = (watch::channel(News::default()), CancellationToken::new());
        let guard = stop.clone().drop_guard();
        let (mut root, mut arriving) = (None, Vec::new());
        if let Some((launcher, hello)) = self.server.clone() {
            arriving = self.plain_files(&launcher.settings.cache);
            root = Some(Keeper { launcher, hello }.start(report, stop).await?);
        }
        let folder = root.as_ref().map(|root| Connection::path_of(root)).unwrap_or_default();
        let paths = self.sources.iter().map(|source| match source {
            Source::Whole(path) => path.clone(),
            Source::Lazy(blob) => folder.join(file_name(blob)),
        });
        Ok(Attachment { paths: paths.collect(), arriving, news, stop: guard, _root: root })
    }

    fn plain_files(&self, cache: &Path) -> Vec<(usize, PathBuf)> {
        let files = self.sources.iter().enumerate().filter_map(|(index, source)| match source {
            Source::Whole(_) => None,
            Source::Lazy(blob) => Some((index, Entry::new(cache, &blob.scope, blob.id).whole())),
        });
        files.collect()
    }
}

impl Attachment {
    /// A path for each blob of the plan, in order. They are valid in this process alone.
    pub fn paths(&self) -> &[PathBuf] {
        &self.paths
    }

    /// Waits until a read by this process or a descendant cannot be served, and says why.
    ///
    /// The reader is held for a few seconds more, and should be killed in that time.
    pub async fn failure(&self) -> Error {
        self.wait_for(|news| news.failure.clone()).await
    }

    /// Waits until all of the lazy blobs have arrived, which is never if there are none. Returns the
    /// index of each, and its plain file.
    pub async fn arrival(&self) -> &[(usize, PathBuf)] {
        self.wait_for(|news| news.is_whole.then_some(&self.arriving[..])).await
    }

    /// Lets go of the fault server, once nothing reads the lazy paths any more. Their pages are then
    /// a second copy, so those that no other process has mapped leave memory.
    pub async fn release(&self) -> Result<()> {
        let paths =
            Vec::from_iter(self.arriving.iter().map(|(index, _)| self.paths[*index].clone()));
        let forget = |path| Ok(fadvise(File::open(path)?, 0, None, Advice::DontNeed)?);
        let forgotten: io::Result<()> =
            blocking(move || paths.into_iter().try_for_each(forget)).await;
        self.stop.token().cancel();
        forgotten.map_err(Error::server)
    }

    async fn wait_for<T>(&self, find: impl Fn(&News) -> Option<T>) -> T {
        let mut news = self.news.clone();
        let found = news.wait_for(|it| find(it).is_some()).await.ok().and_then(|it| find(&it));
        match found {
            Some(found) => found,
            None => pending().await,
        }
    }
}

/// Holds the FUSE connection open, and hands it to a new server whenever the last one dies.
struct Keeper {
    launcher: Launcher,
    hello: Hello,
}

impl Keeper {
    /// Returns the root of the file system.
    ///
    /// It has a thread of its own, since any other may be blocked on a file that has no server.
    async fn start(
        self,
        report: watch::Sender<News>,
        stop: CancellationToken,
    ) -> Result<Arc<OwnedFd>> {
        let (ready, root) = oneshot::channel();
        let run = move || -> io::Result<()> {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            runtime.block_on(stop.run_until_cancelled(self.run(ready, &report)));
            Ok(())
        };
        std::thread::Builder::new().name("keeper".into()).spawn(run).map_err(Error::server)?;
        root.await.map_err(|_| Error::server("its client cannot start"))?
    }

    async fn run(
        mut self,
        ready: oneshot::Sender<Result<Arc<OwnedFd>>>,
        report: &watch::Sender<News>,
    ) {
        let (mut wire, connection) = match self.attach().await {
            Ok(attached) => attached,
            Err(error) => return drop(ready.send(Err(error))),
        };
        drop(ready.send(Ok(connection.root())));
        self.hello.is_sandbox = false;
        loop {
            while let Ok((notice, _)) = wire.receive().await {
                match notice {
                    Notice::Failed(error) => report.send_modify(|news| news.failure = Some(error)),
                    Notice::Whole => report.send_modify(|news| news.is_whole = true),
                    Notice::Ready => {}
                }
            }
            match self.revive(&connection).await {
                Ok(revived) => wire = revived,
                // Once every holder has let go, the kernel fails the reads that are waiting.
                Err(error) => return report.send_modify(|news| news.failure = Some(error)),
            }
        }
    }

    async fn attach(&self) -> Result<(Wire, Connection)> {
        let mut attempt = 1;
        loop {
            match self.greet(None).await {
                Ok(answer) => return answer,
                Err(error) if attempt == FIRST_ATTEMPTS => return Err(self.lost(&error)),
                Err(_) => sleep(RETRY_DELAY * (attempt - 1)).await,
            }
            attempt += 1;
        }
    }

    async fn revive(&self, connection: &Connection) -> Result<Wire> {
        let (since, outage_timeout) =
            (Instant::now(), self.launcher.settings.config.outage_timeout);
        loop {
            let answer = self.greet(Some(connection)).await.unwrap_or_else(|e| Err(self.lost(&e)));
            match answer {
                Err(_) if since.elapsed() < outage_timeout => sleep(RETRY_DELAY).await,
                answer => return answer.map(|(wire, _)| wire),
            }
        }
    }

    /// The server's answer, or the reason that none came.
    async fn greet(&self, held: Option<&Connection>) -> io::Result<Result<(Wire, Connection)>> {
        let wire = Wire::new(self.launcher.connect()?)?;
        wire.send(&self.hello, &held.map(Connection::descriptors).unwrap_or_default()).await?;
        Ok(match timeout(GREETING_TIMEOUT, wire.receive()).await?? {
            (Notice::Ready, fds) => Ok((wire, Connection::received(fds)?)),
            (Notice::Failed(error), _) => Err(error),
            (Notice::Whole, _) => Err(Error::server("it spoke before its greeting")),
        })
    }

    fn lost(&self, cause: &io::Error) -> Error {
        Error::server(format_args!("{cause}; see {}", self.launcher.log().display()))
    }
}
