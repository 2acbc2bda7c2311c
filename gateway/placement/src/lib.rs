//! Which host gets a new sandbox. There is no I/O here, so a simulation runs this very code.
//!
//! Each image ranks the hosts in an order of its own, by rendezvous hashing. Its sandboxes go to the
//! first in that order that are not crowded, which therefore come to hold its bytes. The order
//! needs no memory and no agreement, and a host that comes or goes disturbs no other's images.

#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;

/// How many hosts are asked at a time what they hold.
pub const SAMPLE: usize = 3;

/// How many hosts one create may try.
const SHORTLIST: usize = 3 * SAMPLE;

/// A host is crowded past this many times the average load, plus [`SLACK`].
const IMBALANCE: f64 = 1.25;
/// Lets an image stay together in a fleet that is nearly empty.
const SLACK: f64 = 0.1;
/// Leaves room for the creates that reports do not show yet.
const NEARLY_FULL: f64 = 0.9;

/// What is known of a host.
#[derive(Clone, Copy, Debug)]
pub struct Host {
    /// The same in every gateway.
    pub id: u64,
    /// The used share of whatever it is shortest of. 1 is full.
    pub load: f64,
    /// The starts that are under way.
    pub starts: u64,
    /// How many of them it boots at once.
    pub concurrent_boots: u64,
}

/// The choice of a host for one sandbox.
#[derive(Clone, Copy, Debug)]
pub struct Placement {
    image: u64,
    load_limit: f64,
}

/// Less is better. All hosts that are not crowded are alike.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Crowding {
    is_full: bool,
    boots_ahead: u64,
    /// A float that is not negative sorts as its bits do.
    excess_load: u64,
}

impl Placement {
    /// For a sandbox of `image`, among all the `hosts` that take sandboxes.
    pub fn new(image: &str, hosts: &[Host]) -> Self {
        let average = hosts.iter().map(|host| host.load).sum::<f64>() / hosts.len().max(1) as f64;
        Self {
            image: image.bytes().fold(0, |hash, byte| mix(hash ^ u64::from(byte))),
            load_limit: (average * IMBALANCE + SLACK).min(NEARLY_FULL),
        }
    }

    /// The indexes of the hosts that are worth asking, best first.
    pub fn shortlist(&self, hosts: &[Host]) -> Vec<usize> {
        let rank = |(index, host)| (self.crowding(host), self.weight(host), index);
        let mut ranked: Vec<_> = hosts.iter().enumerate().map(rank).collect();
        if ranked.len() > SHORTLIST {
            ranked.select_nth_unstable(SHORTLIST);
            ranked.truncate(SHORTLIST);
        }
        ranked.sort_unstable();
        ranked.into_iter().map(|(.., index)| index).collect()
    }

    /// What it costs to use a host that has been asked, and lacks that much. The least wins.
    pub fn cost(&self, host: &Host, missing_bytes: u64) -> impl Ord + use<> {
        (self.crowding(host), missing_bytes, self.weight(host))
    }

    fn crowding(&self, host: &Host) -> Crowding {
        Crowding {
            is_full: host.load >= 1.,
            boots_ahead: host.starts / host.concurrent_boots.max(1),
            excess_load: if host.load > self.load_limit { host.load.to_bits() } else { 0 },
        }
    }

    fn weight(&self, host: &Host) -> u64 {
        mix(self.image ^ mix(host.id))
    }
}

/// SplitMix64. Gateways of different releases must agree, which the standard hasher does not promise.
fn mix(mut value: u64) -> u64 {
    value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}
