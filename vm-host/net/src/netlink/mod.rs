//! Netlink, spoken directly: an nftables table can belong to a socket, but not to a run of `nft`.

pub mod conntrack;
mod message;
pub mod route;

use std::{
    io,
    net::IpAddr,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use rustix::{
    io::Errno,
    net::{self, AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType},
};

pub use self::message::{Attributes, CREATE, DUMP, Message, find};

/// The kernel sends no larger datagram.
const DATAGRAM_SIZE: usize = 32 << 10;
/// A transaction is one datagram, which must fit in the send buffer.
const SEND_BUFFER_SIZE: usize = 1 << 20;
const ERROR: u16 = 2;
const DONE: u16 = 3;

pub struct Socket(OwnedFd);

impl Socket {
    pub fn netfilter() -> io::Result<Self> {
        Self::open(Some(net::netlink::NETFILTER))
    }

    fn open(protocol: Option<Protocol>) -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, protocol)?;
        net::sockopt::set_socket_send_buffer_size(&socket, SEND_BUFFER_SIZE)?;
        Ok(Self(socket))
    }

    /// Makes the changes in `requests`.
    pub fn change(&mut self, requests: &[Message]) -> io::Result<()> {
        self.query(requests, |_| {})
    }

    /// Sends `requests` and gives `on_reply` the body of each reply.
    ///
    /// The kernel does its work inside `send` and `recv`, so an empty queue is the end of the replies.
    pub fn query(
        &mut self,
        requests: &[Message],
        mut on_reply: impl FnMut(&[u8]),
    ) -> io::Result<()> {
        let datagram: Vec<u8> = requests.iter().flat_map(Message::encode).collect();
        net::send(&self.0, &datagram, SendFlags::empty())?;
        let mut buffer = vec![0; DATAGRAM_SIZE];
        let mut outcome = Ok(());
        loop {
            let length = match net::recv(&self.0, &mut buffer[..], RecvFlags::empty()) {
                Err(Errno::AGAIN) => return outcome,
                received => received?.0,
            };
            for (kind, body) in message::split(&buffer[..length]) {
                match (kind, body.first_chunk().copied().map(i32::from_ne_bytes)) {
                    (ERROR | DONE, Some(code @ ..0)) => {
                        outcome = outcome.and(Err(io::Error::from_raw_os_error(-code)));
                    }
                    (ERROR | DONE, _) => {}
                    _ => on_reply(body),
                }
            }
        }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// An address family, by the number that both sockets and netfilter give it.
#[derive(Clone, Copy, PartialEq)]
pub enum Family {
    V4 = 2,
    V6 = 10,
}

impl Family {
    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }
}

pub fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}
