//! Bounds the starts that are under way. Booting many VMs at once makes all of them late.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError},
};

use lamina_blobstore::Tenant;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::{
    Config,
    error::{Error, Result},
};

const BOOTS_PER_CPU: usize = 2;

pub(crate) struct Boots {
    /// Each ticket is a further reference to its tenant's entry.
    tickets: Mutex<HashMap<Tenant, Ticket>>,
    max_starts: usize,
    max_tenant_starts: usize,
    pub concurrent: usize,
    turns: Semaphore,
}

/// A place among the starts, from the pull to the end of the boot.
#[derive(Clone, Default)]
pub(crate) struct Ticket(Arc<()>);

impl Ticket {
    fn issued(&self) -> usize {
        Arc::strong_count(&self.0) - 1
    }
}

impl Boots {
    pub fn new(config: &Config) -> Self {
        let usual = crate::machine::cpus() * BOOTS_PER_CPU;
        let concurrent = config.concurrent_boots.map_or(usual, |it| it.get().into());
        Self {
            concurrent,
            tickets: Mutex::default(),
            max_starts: config.max_starts.get().into(),
            max_tenant_starts: config.max_tenant_starts.get().into(),
            turns: Semaphore::new(concurrent),
        }
    }

    pub fn starts(&self) -> usize {
        self.tickets
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .values()
            .map(Ticket::issued)
            .sum()
    }

    pub fn ticket(&self, tenant: &Tenant) -> Result<Ticket> {
        let mut tickets = self.tickets.lock().unwrap_or_else(PoisonError::into_inner);
        tickets.retain(|_, ticket| ticket.issued() > 0);
        let limit = if tickets.values().map(Ticket::issued).sum::<usize>() >= self.max_starts {
            "max_starts"
        } else if tickets.get(tenant).is_some_and(|own| own.issued() >= self.max_tenant_starts) {
            "max_tenant_starts"
        } else {
            return Ok(tickets.entry(tenant.clone()).or_default().clone());
        };
        Err(Error::Overloaded(format!("too many sandboxes are starting (`{limit}`)")))
    }

    /// Waits for a turn to boot. The semaphore is never closed, so there always is one.
    pub async fn turn(&self) -> Option<SemaphorePermit<'_>> {
        self.turns.acquire().await.ok()
    }
}
