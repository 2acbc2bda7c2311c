//! Interfaces and their addresses. The layouts are those of `ifaddrmsg` and `ifinfomsg`.

use std::io;

use ipnet::IpNet;
use libc::{IFA_LOCAL, RTM_NEWADDR, RTM_SETLINK};

use super::{Attributes, CREATE, Family, Message, Socket, octets};

const NO_DUPLICATE_DETECTION: u8 = 0x02;

pub struct Routes(Socket);

impl Routes {
    pub fn open() -> io::Result<Self> {
        Socket::open(None).map(Self)
    }

    pub fn index_of(&self, interface: &str) -> io::Result<u32> {
        Ok(rustix::net::netdevice::name_to_index(&self.0, interface)?)
    }

    pub fn add_address(&mut self, interface: u32, address: IpNet) -> io::Result<()> {
        let family = Family::of(address.addr()) as u8;
        let fixed =
            [[family, address.prefix_len(), NO_DUPLICATE_DETECTION, 0], interface.to_ne_bytes()];
        let attributes = Attributes::new().bytes(IFA_LOCAL, &octets(address.addr()));
        self.0.change(&[Message::new(RTM_NEWADDR, CREATE, fixed.as_flattened(), attributes)])
    }

    pub fn bring_up(&mut self, interface: u32) -> io::Result<()> {
        let up = libc::IFF_UP.to_ne_bytes();
        let fixed = [[0; 4], interface.to_ne_bytes(), up, up];
        self.0.change(&[Message::new(RTM_SETLINK, 0, fixed.as_flattened(), Attributes::new())])
    }
}
