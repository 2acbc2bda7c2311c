//! Which blobs must go.

#[cfg(test)]
mod tests;

use std::time::SystemTime;

/// A blob in the cache. One that is still arriving counts at the size that it will have.
#[derive(Clone, Copy, Debug)]
pub(super) struct Holding {
    pub size: u64,
    pub allocated: u64,
    pub last_use: Option<SystemTime>,
    pub need: Need,
}

/// How much a blob would be missed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Need {
    Unused,
    /// Only stopped sandboxes need it, and they can fetch it again.
    Later,
    /// It must stay.
    Now,
}

/// What the cache's blobs take, or have been promised.
pub(crate) struct Usage {
    pub size: u64,
    /// The part of that which is not on the disk yet.
    pub to_come: u64,
}

pub(super) fn usage<K>(all: &[(K, Holding)]) -> Usage {
    let size = all.iter().map(|(_, it)| it.size).sum();
    Usage { size, to_come: all.iter().map(|(_, it)| it.size - it.allocated).sum() }
}

pub(super) struct Room {
    pub budget: u64,
    pub floor: u64,
    pub free: u64,
}

/// By how many bytes a limit would be missed.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Lack {
    Budget(u64),
    Floor(u64),
}

impl Room {
    /// The fewest that leave room, of the least needed and then of the least recently used. If all
    /// would not, none goes.
    pub fn victims<'a, K>(&self, all: &'a [(K, Holding)]) -> Result<Vec<&'a (K, Holding)>, Lack> {
        let Usage { size, to_come } = usage(all);
        let over_budget = size.saturating_sub(self.budget);
        let under_floor = self.floor.saturating_add(to_come).saturating_sub(self.free);

        let mut candidates: Vec<_> = all.iter().filter(|(_, it)| it.need != Need::Now).collect();
        candidates.sort_by_key(|(_, it)| (it.need, it.last_use));
        let (mut victims, mut freed) = (Vec::new(), 0);
        for victim in candidates {
            if freed < over_budget.max(under_floor) {
                freed += victim.1.size;
                victims.push(victim);
            }
        }
        if freed < under_floor {
            Err(Lack::Floor(under_floor - freed))
        } else if freed < over_budget {
            Err(Lack::Budget(over_budget - freed))
        } else {
            Ok(victims)
        }
    }
}
