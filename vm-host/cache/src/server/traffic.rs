//! Keeps background fetches slow enough, and out of the way of those that a guest waits for.

use std::{sync::Mutex, time::Duration};

use tokio::{
    sync::{Semaphore, SemaphorePermit, watch},
    time::{Instant, sleep_until, timeout},
};

use crate::lock;

/// Few, since a fault shares the link with those that are under way.
pub(super) const BACKGROUND_FETCHES: usize = 4;
/// Faults come in runs, with gaps shorter than this.
const CALM: Duration = Duration::from_millis(50);

pub(super) struct Traffic {
    /// In bytes a second.
    pub background_rate: u64,
    urgent: watch::Sender<Urgency>,
    slots: Semaphore,
    next_start: Mutex<Instant>,
}

struct Urgency {
    fetches: usize,
    calm_from: Instant,
}

/// Holds background fetches back until it is dropped.
pub(super) struct Urgent<'a>(&'a Traffic);

impl Traffic {
    pub fn new(background_rate: u64) -> Self {
        Self {
            background_rate,
            urgent: watch::Sender::new(Urgency { fetches: 0, calm_from: Instant::now() }),
            slots: Semaphore::new(BACKGROUND_FETCHES),
            next_start: Mutex::new(Instant::now()),
        }
    }

    pub fn urgent(&self) -> Urgent<'_> {
        self.urgent.send_modify(|urgency| urgency.fetches += 1);
        Urgent(self)
    }

    /// Waits until a background fetch of `size` bytes may start. The rate must not be zero.
    pub async fn background(&self, size: u32) -> Option<SemaphorePermit<'_>> {
        let slot = self.slots.acquire().await.ok();
        let start = {
            let mut next_start = lock(&self.next_start);
            let start = Instant::now().max(*next_start);
            *next_start = start
                + Duration::from_nanos(u64::from(size) * 1_000_000_000 / self.background_rate);
            start
        };
        sleep_until(start).await;

        let mut urgent = self.urgent.subscribe();
        loop {
            let calm_from = urgent.wait_for(|urgency| urgency.fetches == 0).await.ok()?.calm_from;
            let wait = calm_from.saturating_duration_since(Instant::now());
            if wait.is_zero() || timeout(wait, urgent.changed()).await.is_err() {
                return slot;
            }
        }
    }
}

impl Drop for Urgent<'_> {
    fn drop(&mut self) {
        self.0.urgent.send_modify(|urgency| {
            *urgency = Urgency { fetches: urgency.fetches - 1, calm_from: Instant::now() + CALM };
        });
    }
}

#[cfg(test)]
mod tests;
