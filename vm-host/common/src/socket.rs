//! Unix sockets: those in a sandbox's folder, and messages with descriptors.

use std::{
    fs::Permissions,
    io::{self, IoSlice},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::fs::PermissionsExt,
    },
    path::Path,
};

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use tokio::net::UnixListener;

use crate::error::{Context, Result};

/// Listens at `path`, in place of any socket from the sandbox's last run.
pub async fn listen(path: &Path) -> Result<UnixListener> {
    replace(path, lamina_service::unix::bind).await
}

/// The same for any kind of socket, which `bind` makes.
pub async fn replace<S>(path: &Path, bind: impl AsyncFnOnce(&Path) -> io::Result<S>) -> Result<S> {
    tokio::fs::remove_file(path).await.optional().at("remove", path)?;
    let listener = bind(path).await.at("listen on", path)?;
    // The VMM's user can reach the folder, whatever the umask.
    tokio::fs::set_permissions(path, Permissions::from_mode(0o600)).await.at("protect", path)?;
    Ok(listener)
}

/// One `sendmsg`, so it is for a packet or for a few bytes of a stream.
pub fn send_with_fds(socket: impl AsFd, bytes: &[u8], fds: &[BorrowedFd<'_>]) -> io::Result<()> {
    let rights = SendAncillaryMessage::ScmRights(fds);
    let mut space = vec![MaybeUninit::uninit(); rights.size()];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() && !control.push(rights) {
        return Err(io::Error::other("the descriptors do not fit their buffer"));
    }
    let sent = sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL)?;
    if sent == bytes.len() { Ok(()) } else { Err(io::ErrorKind::WriteZero.into()) }
}
