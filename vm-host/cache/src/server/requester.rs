//! What `/proc` says of the thread behind a request.

use std::{fs, io, time::Duration};

use rustix::process::Signal;

use crate::blocking;

const POLL: Duration = Duration::from_millis(250);

/// A thread's ID, or 0 for one that cannot be seen from here.
#[derive(Clone, Copy, Debug)]
pub(super) struct Requester(pub u32);

impl Requester {
    /// Waits until the thread is gone, or is only kept from going by its request.
    pub async fn killed(self) {
        loop {
            tokio::time::sleep(POLL).await;
            if self.0 != 0 && blocking(move || self.is_killed()).await {
                return;
            }
        }
    }

    fn is_killed(self) -> bool {
        match status(self.0) {
            Ok(status) => {
                let pending =
                    field(&status, "SigPnd").and_then(|set| u64::from_str_radix(set, 16).ok());
                pending.is_some_and(|set| set & (1 << (Signal::KILL.as_raw() - 1)) != 0)
            }
            Err(error) => error.kind() == io::ErrorKind::NotFound,
        }
    }

    /// The thread's process, then that one's parent, and so on.
    pub fn lineage(self) -> Vec<u32> {
        let related = |pid, relation| field(&status(pid).ok()?, relation)?.parse().ok();
        std::iter::successors(related(self.0, "Tgid"), |&pid| related(pid, "PPid")).collect()
    }
}

fn status(id: u32) -> io::Result<String> {
    fs::read(format!("/proc/{id}/status")).map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
}

fn field<'a>(status: &'a str, name: &str) -> Option<&'a str> {
    status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).map(str::trim)
}
