//! Collects the status of every child, orphans included.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use rustix::process::{Pid, WaitOptions, WaitStatus};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::watch,
};

use crate::{
    error::{Context, Result},
    sys::lock,
};

/// Empty until the child has been reaped. After that its PID may be another's.
pub type Status = watch::Receiver<Option<WaitStatus>>;

#[derive(Clone, Default)]
pub struct Reaper(Arc<Mutex<BTreeMap<i32, watch::Sender<Option<WaitStatus>>>>>);

impl Reaper {
    pub fn start() -> Result<Self> {
        let mut deaths = signal(SignalKind::child()).doing("watch for SIGCHLD")?;
        let reaper = Self::default();
        let task = reaper.clone();
        tokio::spawn(async move {
            while deaths.recv().await.is_some() {
                task.reap();
            }
        });
        Ok(reaper)
    }

    /// Call this before the next `await` after the fork. Reaping happens on the same thread, so it
    /// cannot come first.
    pub fn watch(&self, pid: Pid) -> Status {
        let (sender, status) = watch::channel(None);
        lock(&self.0).insert(pid.as_raw_pid(), sender);
        status
    }

    fn reap(&self) {
        // The only error is that no children are left.
        while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
            // A child that has asked its parent to trace it is reported when it stops, too.
            if !status.stopped()
                && let Some(watcher) = lock(&self.0).remove(&pid.as_raw_pid())
            {
                watcher.send_replace(Some(status));
            }
        }
    }
}
