//! The calls that need `unsafe`.

#![allow(unsafe_code)]

use std::{io, os::fd::OwnedFd};

use rustix::thread::{UnshareFlags, unshare_unsafe};
use tokio::io::unix::AsyncFd;

/// Makes `fd` non-blocking, and has the runtime watch it.
pub(crate) fn watch(fd: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    rustix::io::ioctl_fionbio(&fd, true)?;
    // SAFETY: the result owns the descriptor, which therefore stays open and the same.
    Ok(unsafe { AsyncFd::register(fd) }?)
}

/// Moves this process, which must have one thread, into new user and mount namespaces.
pub(crate) fn unshare_user_and_mounts() -> io::Result<()> {
    // SAFETY: the descriptor table, which is what makes this call unsafe, stays shared.
    Ok(unsafe { unshare_unsafe(UnshareFlags::NEWUSER | UnshareFlags::NEWNS) }?)
}
