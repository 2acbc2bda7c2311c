//! The address ranges that are not the internet.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

/// No policy opens these.
pub const RESERVED: [IpNet; 15] = [
    v4([0, 0, 0, 0], 8),
    v4([127, 0, 0, 0], 8),
    // Link-local, where most clouds serve their credentials.
    v4([169, 254, 0, 0], 16),
    v4([192, 0, 0, 0], 24),
    // Multicast, future use and broadcast.
    v4([224, 0, 0, 0], 3),
    // Loopback, and IPv4 addresses in IPv6 form: mapped and NAT64, then Teredo and 6to4.
    v6([0, 0], 0, 3),
    v6([0x2001, 0], 0, 32),
    v6([0x2002, 0], 0, 16),
    // Link-local, site-local and multicast.
    v6([0xfe80, 0], 0, 10),
    v6([0xfec0, 0], 0, 10),
    v6([0xff00, 0], 0, 8),
    // Metadata services that are not link-local: Alibaba's, Azure's, Amazon's and Google's.
    v4([100, 100, 100, 200], 32),
    v4([168, 63, 129, 16], 32),
    v6([0xfd00, 0xec2], 0, 32),
    v6([0xfd20, 0xce], 0x254, 128),
];

/// Only an allow list's entry that lies within one of these opens it.
pub const PRIVATE: [IpNet; 6] = [
    v4([10, 0, 0, 0], 8),
    v4([100, 64, 0, 0], 10),
    v4([172, 16, 0, 0], 12),
    v4([192, 168, 0, 0], 16),
    v4([198, 18, 0, 0], 15),
    v6([0xfc00, 0], 0, 7),
];

/// All of IPv4 and IPv6.
pub const EVERYTHING: [IpNet; 2] = [v4([0, 0, 0, 0], 0), v6([0, 0], 0, 0)];

/// Whether one of `ranges` holds all of `inner`.
pub fn within(ranges: &[IpNet], inner: impl Into<IpNet>) -> bool {
    let inner = inner.into();
    ranges.iter().any(|range| range.contains(&inner))
}

/// Whether `address` is on the internet.
pub fn is_public(address: IpAddr) -> bool {
    !within(&RESERVED, address) && !within(&PRIVATE, address)
}

const fn v4(octets: [u8; 4], prefix: u8) -> IpNet {
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::from_octets(octets)), prefix)
}

const fn v6([first, second]: [u16; 2], last: u16, prefix: u8) -> IpNet {
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(first, second, 0, 0, 0, 0, 0, last)), prefix)
}
