//! Keeps the store's garbage collection away from the images that sandboxes may still need.
//!
//! A sandbox whose blobs are in the cache runs without the store, so for it a failure only warns.

use std::time::Duration;

use tokio::time::timeout;

use crate::{
    error::{Context, Result},
    host::Core,
    state::Record,
};

const TERM: Duration = Duration::from_hours(30 * 24);

/// Nobody releases the hold of a `lamina run` that is killed. This outlasts a day's renewal.
const TETHERED_TERM: Duration = Duration::from_hours(36);

/// How long a call waits for the store when it could do without.
const PATIENCE: Duration = Duration::from_secs(3);

impl Core {
    pub(super) async fn hold_images(&self, record: &Record) -> Result<()> {
        let (images, term) =
            (record.pinned_images()?, if record.tethered { TETHERED_TERM } else { TERM });
        Ok(self.store.hold(&record.tenant, record.id.as_str(), &images, term).await?)
    }

    pub(crate) async fn try_to_hold_images(&self, record: &Record) {
        if needs_hold(record)
            && let Err(error) = briefly(self.hold_images(record)).await
        {
            tracing::warn!(%error, id = %record.id, "cannot hold a sandbox's images");
        }
    }

    pub(crate) async fn release_images(&self, record: &Record) {
        let release = async { Ok(self.store.release(&record.tenant, record.id.as_str()).await?) };
        if needs_hold(record)
            && let Err(error) = briefly(release).await
        {
            tracing::warn!(%error, id = %record.id, "cannot release a sandbox's images");
        }
    }
}

pub(super) async fn briefly(call: impl Future<Output = Result<()>>) -> Result<()> {
    timeout(PATIENCE, call).await.doing(|| "reach the store")?
}

/// A tethered sandbox never starts again, so it needs the store only while it is loading.
fn needs_hold(record: &Record) -> bool {
    !record.tethered || record.status.lazy
}
