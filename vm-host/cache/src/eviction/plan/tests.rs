use std::time::{Duration, UNIX_EPOCH};

use super::*;

/// Four whole blobs of 10 bytes, of which the oldest is in use, and 10 bytes that are to come.
fn victims(budget: u64, free: u64) -> Result<String, Lack> {
    let blob = |time, allocated, in_use| {
        let last_use = Some(UNIX_EPOCH + Duration::from_secs(time));
        Holding { size: 10, allocated, last_use, in_use }
    };
    let all = [
        ('c', blob(4, 10, false)),
        ('a', blob(2, 10, false)),
        ('x', blob(1, 10, true)),
        ('b', blob(3, 10, false)),
        ('y', blob(5, 0, true)),
    ];
    let victims = Room { budget, floor: 100, free }.victims(&all)?;
    Ok(victims.into_iter().map(|(name, _)| name).collect())
}

#[test]
fn the_budget_takes_the_oldest_that_are_not_in_use() {
    assert_eq!(victims(50, 999).unwrap(), "");
    assert_eq!(victims(49, 999).unwrap(), "a");
    assert_eq!(victims(20, 999).unwrap(), "abc");
    assert_eq!(victims(17, 999), Err(Lack::Budget(3)));
}

#[test]
fn the_floor_counts_what_is_still_to_come() {
    assert_eq!(victims(999, 110).unwrap(), "");
    assert_eq!(victims(49, 99).unwrap(), "ab");
    assert_eq!(victims(999, 79), Err(Lack::Floor(1)));
}
