//! Has a running VMM map another file in place of one of its blobs. The preload library does that.

use std::{
    fs::File,
    io,
    ops::Range,
    os::{fd::AsFd, unix::net},
    path::Path,
};

use lamina_host_common::{Context, Error, Result, blocking, socket::send_with_fds};
use tokio::{io::Interest, net::UnixDatagram};

use super::open_blob;

const DONE: u8 = 1;

/// The supervisor's end of the socket, for one VMM.
pub struct Remapper {
    socket: UnixDatagram,
    /// Where each blob is in the pack, without the rest of its last page.
    blobs: Vec<Range<u64>>,
}

impl Remapper {
    pub(super) fn new(socket: net::UnixDatagram, blobs: Vec<Range<u64>>) -> Result<Self> {
        let socket = socket.set_nonblocking(true).and_then(|()| UnixDatagram::from_std(socket));
        Ok(Self { socket: socket.doing(|| "watch the pack's socket")?, blobs })
    }

    /// The file at `path` must have the same bytes as the blob at `index`. The guest notices nothing.
    pub async fn replace(&self, index: usize, path: &Path) -> Result<()> {
        let no_blob = || Error::Invalid(format!("the pack has no blob {index}"));
        let Range { start, end } = *self.blobs.get(index).ok_or_else(no_blob)?;
        let owned = path.to_owned();
        let (file, _) = blocking(move || open_blob(&owned, end - start)).await?;
        self.ask([start, end - start], &file).await.at("have the VMM map", path)
    }

    async fn ask(&self, range: [u64; 2], file: &File) -> io::Result<()> {
        let range = range.map(u64::to_ne_bytes);
        let send = || send_with_fds(&self.socket, range.as_flattened(), &[file.as_fd()]);
        self.socket.async_io(Interest::WRITABLE, send).await?;
        let mut answer = [0];
        self.socket.recv(&mut answer).await?;
        if answer == [DONE] { Ok(()) } else { Err(io::Error::other("it could not")) }
    }
}
