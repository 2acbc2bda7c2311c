//! Emptying a host: it takes no new sandboxes, and stops the rest at a deadline.

use std::{
    sync::{Arc, Weak},
    time::{Duration, SystemTime},
};

use futures::{StreamExt, TryFutureExt, stream};
use lamina_proto::{describe, inner::v1::StopRequest, v1::sandbox::State};
use tokio::time::sleep;

use crate::{
    error::{Error, Result},
    host::Core,
    sandbox::spec::{self, DEFAULT_GRACE},
    state::Record,
    task::blocking,
};

const DEFAULT_DEADLINE: Duration = Duration::from_hours(1);
const MAX_DEADLINE: Duration = Duration::from_hours(365 * 24);
/// Another process may move the deadline, or end the drain.
const POLL: Duration = Duration::from_secs(1);
const PARALLEL_STOPS: usize = 64;

/// A stopped sandbox may start until the deadline, so that its owner can save what it holds.
pub(crate) fn admit(record: &Record, deadline: Option<SystemTime>) -> Result<()> {
    let is_new = record.status.start_time.is_none();
    match deadline {
        Some(deadline) if is_new || deadline <= SystemTime::now() => Err(Error::Draining),
        _ => Ok(()),
    }
}

impl Core {
    pub(crate) async fn drain(&self, span: Option<prost_types::Duration>) -> Result<()> {
        let file = self.file.clone();
        blocking(move || {
            let deadline = match (span, file.drain_deadline()?) {
                (None, Some(running)) => Some(running),
                (None, None) => Some(SystemTime::now() + DEFAULT_DEADLINE),
                _ => spec::duration(span)
                    .filter(|span| *span <= MAX_DEADLINE)
                    .map(|span| SystemTime::now() + span),
            };
            let invalid = || Error::Invalid("the deadline must be from 0 to 365 days".into());
            file.set_drain_deadline(Some(deadline.ok_or_else(invalid)?))
        })
        .await
    }

    pub(crate) async fn undrain(&self) -> Result<()> {
        let file = self.file.clone();
        blocking(move || file.set_drain_deadline(None)).await
    }

    /// The deadline of the drain, if there is one. Whoever finds one also sees to it.
    pub(crate) async fn attend_to_drain(self: &Arc<Self>) -> Result<Option<SystemTime>> {
        let deadline = self.drain_deadline().await?;
        if deadline.is_some()
            && let Ok(duty) = self.drain_duty.clone().try_lock_owned()
        {
            tokio::spawn(enforce(Arc::downgrade(self), duty));
        }
        Ok(deadline)
    }

    async fn drain_deadline(&self) -> Result<Option<SystemTime>> {
        let file = self.file.clone();
        blocking(move || file.drain_deadline()).await
    }

    /// Says whether the drain goes on.
    async fn stop_overdue(&self) -> Result<bool> {
        let Some(deadline) = self.drain_deadline().await? else { return Ok(false) };
        if deadline <= SystemTime::now() {
            let mut records = self.sandboxes.all().await?;
            records.retain(|record| record.state() == State::Running);
            let stop = |record| self.stop_for_drain(record);
            stream::iter(records).for_each_concurrent(PARALLEL_STOPS, stop).await;
        }
        Ok(true)
    }

    async fn stop_for_drain(&self, record: Record) {
        let order = StopRequest { grace: DEFAULT_GRACE.try_into().ok(), drained: true };
        // A supervisor that hangs must not hold the drain up for ever.
        let kill = |_| self.halt(&record, StopRequest { grace: None, ..order });
        if let Err(error) = self.halt(&record, order).or_else(kill).await {
            tracing::warn!(error = describe(&error), id = %record.id, "cannot stop a sandbox");
        }
    }
}

async fn enforce(core: Weak<Core>, _duty: impl Send) {
    while let Some(core) = core.upgrade() {
        match core.stop_overdue().await {
            Ok(true) => {}
            Ok(false) => return,
            Err(error) => tracing::warn!(error = describe(&error), "cannot go on with the drain"),
        }
        sleep(POLL).await;
    }
}
