//! Bounds the starts that are under way. Booting many VMs at once makes all of them late.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit};

use crate::{
    Config,
    error::{Error, Result},
};

const BOOTS_PER_CPU: usize = 2;

pub(crate) struct Boots {
    tickets: Arc<Semaphore>,
    turns: Semaphore,
}

/// A place among the starts, from the pull to the end of the boot.
pub(crate) type Ticket = OwnedSemaphorePermit;

impl Boots {
    pub fn new(config: &Config) -> Self {
        let usual = crate::machine::cpus() * BOOTS_PER_CPU;
        Self {
            tickets: Arc::new(Semaphore::new(config.max_starts.get().into())),
            turns: Semaphore::new(config.concurrent_boots.map_or(usual, |it| it.get().into())),
        }
    }

    pub fn ticket(&self) -> Result<Ticket> {
        let full = |_| Error::Overloaded("too many sandboxes are starting (`max_starts`)".into());
        self.tickets.clone().try_acquire_owned().map_err(full)
    }

    /// Waits for a turn to boot. The semaphore is never closed, so there always is one.
    pub async fn turn(&self) -> Option<SemaphorePermit<'_>> {
        self.turns.acquire().await.ok()
    }
}
