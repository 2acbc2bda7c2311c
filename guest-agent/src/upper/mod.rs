//! The folder that takes the root's writes, seen from underneath the overlay.

mod export;
mod injected;

use std::{
    fs::File,
    io::{self, ErrorKind, Write},
    os::fd::OwnedFd,
    path::Path,
    sync::Arc,
};

pub use injected::mark as mark_injected;
use rustix::fs::AtFlags;
use tokio::sync::{Mutex, OwnedMutexGuard};

use crate::{
    error::{Context, Error, Result},
    sys::{blocking, ioctl, xattr},
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Backing {
    Memory,
    Disk,
    Share,
}

pub struct Upper {
    folder: Arc<File>,
    backing: Backing,
    lowers: Vec<OwnedFd>,
    /// A file system takes one freeze at a time.
    freezing: Arc<Mutex<()>>,
}

impl Upper {
    pub fn new(folder: File, backing: Backing, lowers: Vec<OwnedFd>) -> Self {
        Self { folder: folder.into(), backing, lowers, freezing: Arc::default() }
    }

    /// What a tmpfs upper holds. The host measures the other kinds itself.
    pub fn bytes_in_memory(&self) -> Result<u64> {
        if self.backing != Backing::Memory {
            return Ok(0);
        }
        let space = rustix::fs::fstatvfs(&self.folder).doing("measure the upper")?;
        Ok((space.f_blocks - space.f_bfree) * space.f_frsize)
    }

    pub async fn freeze(&self) -> Result<Frozen> {
        if self.backing != Backing::Disk {
            return Err(Error::UnsuitableUpper("only a disk upper can be frozen".into()));
        }
        let (folder, turn) = (self.folder.clone(), self.freezing.clone().lock_owned().await);
        blocking(move || {
            ioctl::freeze(&folder)
                .map(|()| Frozen { folder, _turn: turn })
                .doing("freeze the upper")
        })
        .await
    }

    /// Writes out all that the guest holds, volumes included, and gives free blocks back.
    pub fn flush(&self) -> Result<()> {
        rustix::fs::sync();
        if self.backing != Backing::Disk {
            return Ok(());
        }
        // Unlike `sync`, this reports errors.
        rustix::fs::syncfs(&self.folder).doing("flush the upper")?;
        // Discards are sent in the background, and would be lost with the VM.
        match ioctl::trim(&self.folder) {
            Err(error) if error.kind() == ErrorKind::Unsupported => Ok(()),
            trimmed => trimmed.doing("give the upper's free blocks back"),
        }
    }

    /// Writes the upper as an OCI layer.
    pub fn export(&self, out: impl Write) -> Result<()> {
        let in_a_lower = |path: &Path| {
            self.lowers
                .iter()
                .any(|root| rustix::fs::statat(root, path, AtFlags::SYMLINK_NOFOLLOW).is_ok())
        };
        export::write_layer(self.enter()?, in_a_lower, out)
    }

    /// A path to the upper. No absolute one leads there, and xattrs have no calls that start from a
    /// descriptor. The agent has no other use for its working folder.
    fn enter(&self) -> Result<&'static Path> {
        rustix::process::fchdir(&self.folder).doing("enter the upper")?;
        Ok(Path::new("."))
    }
}

/// Holds writes to the upper back until it is dropped.
pub struct Frozen {
    folder: Arc<File>,
    _turn: OwnedMutexGuard<()>,
}

impl Drop for Frozen {
    fn drop(&mut self) {
        if let Err(error) = ioctl::thaw(&self.folder) {
            eprintln!("lamina-guest-agent: cannot thaw the upper: {error}");
        }
    }
}

/// Whether a folder in a layer hides those below it.
pub fn is_opaque(folder: &Path) -> io::Result<bool> {
    Ok(xattr::get(folder, b"trusted.overlay.opaque")?.is_some_and(|value| value == b"y"))
}
