//! Tells which sandboxes may have changed, whichever process changed them.

use std::{convert::Infallible, io, mem::MaybeUninit, time::Duration};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use tokio::{
    net::unix::pipe::Receiver,
    sync::{OnceCell, broadcast},
};
use tokio_util::task::AbortOnDropHandle;

use super::{SandboxId, Sandboxes, split_name};
use crate::error::{Context, Result};

const BACKLOG: usize = 1024;

/// The kernel reports that a file was closed just before it frees the file's lock.
const UNLOCK_DELAY: Duration = Duration::from_millis(20);

/// One sandbox, or `None` when events were lost and any of them may have changed.
type Change = Option<SandboxId>;

/// One inotify instance for all watchers, made when the first one asks.
#[derive(Default)]
pub(crate) struct Changes(OnceCell<(broadcast::Sender<Change>, AbortOnDropHandle<()>)>);

impl Changes {
    pub async fn subscribe(&self, sandboxes: &Sandboxes) -> Result<broadcast::Receiver<Change>> {
        let start = || async {
            let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
            let events = WatchFlags::MOVED_TO | WatchFlags::DELETE | WatchFlags::CLOSE_WRITE;
            inotify::add_watch(&inotify, sandboxes.root(), events)?;
            // Tokio polls any readable descriptor as it does a pipe.
            let inotify = Receiver::from_owned_fd_unchecked(inotify)?;
            let sender = broadcast::Sender::new(BACKLOG);
            let publisher = sender.clone();
            let task = tokio::spawn(async move {
                let Err(error) = publish(inotify, publisher).await;
                tracing::error!(%error, "sandboxes can no longer be watched");
            });
            io::Result::Ok((sender, AbortOnDropHandle::new(task)))
        };
        Ok(self.0.get_or_try_init(start).await.at("watch", sandboxes.root())?.0.subscribe())
    }
}

async fn publish(inotify: Receiver, watchers: broadcast::Sender<Change>) -> io::Result<Infallible> {
    loop {
        inotify.readable().await?;
        let mut changes = Vec::new();
        match inotify.try_io(|| read_all(&inotify, &mut changes)) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
        changes.dedup();
        tokio::time::sleep(UNLOCK_DELAY).await;
        for change in changes {
            if watchers.send(change).is_err() {
                break;
            }
        }
    }
}

fn read_all(inotify: &Receiver, changes: &mut Vec<Change>) -> io::Result<Infallible> {
    let mut buffer = [MaybeUninit::uninit(); 4096];
    let mut reader = inotify::Reader::new(inotify, &mut buffer);
    loop {
        let event = reader.next()?;
        if event.events().contains(ReadFlags::QUEUE_OVERFLOW) {
            changes.push(None);
        } else if let Some((id, _)) =
            event.file_name().and_then(|name| split_name(name.to_str().ok()?))
        {
            changes.push(Some(id));
        }
    }
}
