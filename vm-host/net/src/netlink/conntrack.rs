//! The kernel's table of tracked connections.

use std::{io, net::IpAddr};

use super::{Attributes, DUMP, Family, Message, Socket, find, octets};

const GET: u16 = 0x101;
const DELETE: u16 = 0x102;
const CTA_TUPLE_ORIG: u16 = 1;
const CTA_TUPLE_IP: u16 = 1;
const CTA_IP_V4_SRC: u16 = 1;
const CTA_IP_V6_SRC: u16 = 3;

/// Forgets the connections made from `source`, so that its next holder inherits none of them.
pub fn forget(source: IpAddr) -> io::Result<()> {
    let fixed = [Family::of(source) as u8, 0, 0, 0];
    let field = if source.is_ipv4() { CTA_IP_V4_SRC } else { CTA_IP_V6_SRC };
    let source = octets(source);

    let mut socket = Socket::netfilter()?;
    let mut deletions = Vec::new();
    socket.query(&[Message::new(GET, DUMP, &fixed, Attributes::new())], |reply| {
        let entry = &reply[fixed.len()..];
        if find(entry, &[CTA_TUPLE_ORIG, CTA_TUPLE_IP, field]) == Some(&source) {
            deletions.push(Message::new(DELETE, 0, &fixed, entry.into()));
        }
    })?;
    deletions.into_iter().try_for_each(|deletion| match socket.change(&[deletion]) {
        // It expired in the meantime.
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    })
}
