//! A sandbox's names and addresses, which all follow from its place in the IPv4 pool.

use std::net::{Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

use crate::{Config, Error};

/// How every tap's name begins.
pub const TAP_PREFIX: &str = "lamina";

const IPV4_PREFIX: u8 = 30;
const IPV6_PREFIX: u8 = 126;
/// An IPv6 subnet ends with the bits of its IPv4 subnet.
const IPV6_POOL_PREFIX: u8 = 96;
const GATEWAY: u32 = 1;
const GUEST: u32 = 2;

#[derive(Clone, Copy)]
pub struct Subnet {
    ipv4: Ipv4Addr,
    ipv6_pool: Option<Ipv6Addr>,
}

impl Subnet {
    /// Every subnet of the pool, from the `start`th round to the one before it.
    pub fn all(
        config: &Config,
        ipv6: bool,
        start: u32,
    ) -> Result<impl Iterator<Item = Self>, Error> {
        let ipv6_pool = config.ipv6_pool.into();
        for (pool, needed) in
            [(config.ipv4_pool.into(), IPV4_PREFIX), (ipv6_pool, IPV6_POOL_PREFIX)]
        {
            if IpNet::prefix_len(&pool) > needed {
                return Err(Error::PoolTooSmall { pool, needed });
            }
        }
        let count = 1 << (IPV4_PREFIX - config.ipv4_pool.prefix_len());
        Ok((0..count).map(move |step| Self {
            ipv4: (config.ipv4_pool.network().to_bits() + start.wrapping_add(step) % count * 4)
                .into(),
            ipv6_pool: ipv6.then(|| config.ipv6_pool.network()),
        }))
    }

    pub fn tap_name(self) -> String {
        format!("{TAP_PREFIX}{:08x}", self.ipv4.to_bits())
    }

    pub fn has_ipv6(self) -> bool {
        self.ipv6_pool.is_some()
    }

    /// The host's addresses.
    pub fn gateways(self) -> impl Iterator<Item = IpNet> {
        self.addresses(GATEWAY)
    }

    /// The guest's addresses.
    pub fn guests(self) -> impl Iterator<Item = IpNet> {
        self.addresses(GUEST)
    }

    pub fn nameserver(self) -> Ipv4Addr {
        (self.ipv4.to_bits() + GATEWAY).into()
    }

    /// The guest's hardware address, from the locally administered range.
    pub fn mac(self) -> [u8; 6] {
        let [a, b, c, d] = self.ipv4.octets();
        [0x02, b'L', a, b, c, d]
    }

    /// The link-local address that the guest derives from its hardware address (RFC 4291).
    pub fn guest_link_local(self) -> Ipv6Addr {
        let [a, b, c, d, e, f] = self.mac();
        [0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 0x02, b, c, 0xff, 0xfe, d, e, f].into()
    }

    fn addresses(self, offset: u32) -> impl Iterator<Item = IpNet> {
        let bits = self.ipv4.to_bits() + offset;
        let ipv6 = self.ipv6_pool.map(|pool| Ipv6Addr::from(pool.to_bits() | u128::from(bits)));
        std::iter::once(Ipv4Net::new_assert(bits.into(), IPV4_PREFIX).into())
            .chain(ipv6.map(|address| Ipv6Net::new_assert(address, IPV6_PREFIX).into()))
    }
}
