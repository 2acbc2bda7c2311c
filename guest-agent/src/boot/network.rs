//! Brings up the loopback and the network interface.

use std::{fs, io, net::IpAddr, os::fd::OwnedFd};

use lamina_proto::inner::v1::boot_request::Interface;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

use super::{netlink, system::set_sysctl};
use crate::{
    error::{Context, Error, Result},
    sys::{if_present, wait_for},
};

const LOOPBACK_INDEX: u32 = 1;
/// The kernel's name for its first Ethernet device.
const NAME: &str = "eth0";

pub fn configure(interface: Option<&Interface>) -> Result<()> {
    let socket = rustix::net::socket_with(
        AddressFamily::NETLINK,
        SocketType::RAW,
        SocketFlags::CLOEXEC,
        None,
    )
    .doing("open a netlink socket")?;
    ask(&socket, &netlink::link_up(LOOPBACK_INDEX)).doing("bring the loopback up")?;
    let Some(interface) = interface else { return Ok(()) };

    let index =
        wait_for(|| if_present(fs::read_to_string(format!("/sys/class/net/{NAME}/ifindex"))))
            .and_then(|index| index.trim().parse().map_err(io::Error::other))
            .doing("find the network interface")?;
    // The addresses are fixed. Probing for routers and duplicates would only wake an idle guest.
    for setting in ["accept_ra", "accept_dad"] {
        set_sysctl(&format!("net/ipv6/conf/{NAME}/{setting}"), "0")?;
    }
    ask(&socket, &netlink::link_up(index)).doing("bring the network interface up")?;
    for text in &interface.addresses {
        let (address, prefix) = parse_address(text).ok_or_else(|| malformed(text))?;
        ask(&socket, &netlink::add_address(index, address, prefix))
            .doing(format_args!("add the address {text}"))?;
    }
    for text in &interface.gateways {
        let gateway = text.parse().map_err(|_| malformed(text))?;
        ask(&socket, &netlink::add_default_route(index, gateway))
            .doing(format_args!("add the gateway {text}"))?;
    }
    Ok(())
}

fn parse_address(text: &str) -> Option<(IpAddr, u8)> {
    let (address, prefix) = text.split_once('/')?;
    Some((address.parse().ok()?, prefix.parse().ok()?))
}

fn malformed(address: &str) -> Error {
    Error::invalid(format!("the address {address:?} is malformed"))
}

fn ask(socket: &OwnedFd, request: &[u8]) -> io::Result<()> {
    rustix::net::send(socket, request, SendFlags::empty())?;
    let mut reply = [0; 256];
    let (size, _) = rustix::net::recv(socket, &mut reply, RecvFlags::empty())?;
    netlink::outcome(&reply[..size])
}
