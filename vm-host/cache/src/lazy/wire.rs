//! What the fault server and its clients say: JSON, one message a packet, with descriptors.
//!
//! A client sends one [`Hello`], with the FUSE connection if it holds one, and then only listens.
//! A server outlives and precedes clients of other releases, so fields are only ever added.

use std::{
    io::{self, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{BorrowedFd, OwnedFd},
};

use lamina_blobstore::Blob;
use lamina_host_common::socket::send_with_fds;
use lamina_types::{Digest, Tenant};
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, UCred};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::io::{Interest, unix::AsyncFd};

use crate::{Error, sys};

pub(crate) const VERSION: u32 = 1;
const MAX_MESSAGE: usize = 256 << 10;
const CONTROL_SIZE: usize = rustix::cmsg_space!(ScmRights(2));

/// Asks for blobs to be served for as long as the socket stays open.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Hello {
    pub version: u32,
    pub tenant: Tenant,
    /// The image whose recorded start applies.
    pub image: Digest,
    pub blobs: Vec<Blob>,
    /// A guest is about to start on these blobs.
    pub is_sandbox: bool,
    /// The client understands [`Notice::Whole`].
    #[serde(default)]
    pub awaits_whole: bool,
}

impl Hello {
    pub fn new(tenant: Tenant, image: Digest, blobs: Vec<Blob>) -> Self {
        Self { version: VERSION, tenant, image, blobs, is_sandbox: false, awaits_whole: true }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Notice {
    /// The blobs are served, on the FUSE connection that comes with this.
    Ready,
    /// The blobs cannot be served, or a read by one of the client's processes is about to fail.
    Failed(Error),
    /// Each of the blobs has become a plain file in the cache.
    Whole,
}

/// One end of a connection.
#[derive(Debug)]
pub(crate) struct Wire(AsyncFd<OwnedFd>);

impl Wire {
    pub fn new(socket: OwnedFd) -> io::Result<Self> {
        sys::watch(socket).map(Self)
    }

    pub fn peer(&self) -> io::Result<UCred> {
        Ok(net::sockopt::socket_peercred(&self.0)?)
    }

    pub async fn send(&self, message: &impl Serialize, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        let json = serde_json::to_vec(message)?;
        self.0.async_io(Interest::WRITABLE, |socket| send_with_fds(socket, &json, fds)).await
    }

    /// The next message. The other end's going away is an error. Safe to cancel.
    pub async fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<OwnedFd>)> {
        let receive = |socket: &OwnedFd| {
            let mut json = vec![0; MAX_MESSAGE];
            let mut space = [MaybeUninit::uninit(); CONTROL_SIZE];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let buffers = &mut [IoSliceMut::new(&mut json)];
            let size = net::recvmsg(socket, buffers, &mut control, RecvFlags::CMSG_CLOEXEC)?.bytes;
            if size == 0 {
                return Err(io::Error::new(
                    io::ErrorKind::UnexpectedEof,
                    "it closed the connection",
                ));
            }
            let mut fds = Vec::new();
            for message in control.drain() {
                if let RecvAncillaryMessage::ScmRights(received) = message {
                    fds.extend(received);
                }
            }
            Ok((serde_json::from_slice(&json[..size])?, fds))
        };
        self.0.async_io(Interest::READABLE, receive).await
    }
}
