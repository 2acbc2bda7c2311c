//! Keeps the store's garbage collection away from the images that sandboxes may still need.
//!
//! A sandbox whose blobs are in the cache runs without the store, so a failure here only warns.

use std::time::Duration;

use tokio::time::timeout;

use crate::{
    error::{Context, Result},
    host::Core,
    state::Record,
};

/// A hold that is not released runs out by itself, so a delete need not wait long for the store.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(3);

impl Core {
    pub(crate) async fn hold_images(&self, record: &Record) {
        let hold = async || -> Result<()> {
            let images = record.pinned_images()?;
            Ok(self.store.hold(&record.tenant, record.id.as_str(), &images).await?)
        };
        if needs_hold(record)
            && let Err(error) = hold().await
        {
            tracing::warn!(%error, id = %record.id, "cannot hold a sandbox's images");
        }
    }

    pub(crate) async fn release_images(&self, record: &Record) {
        let release = async || -> Result<()> {
            let released = self.store.release(&record.tenant, record.id.as_str());
            Ok(timeout(RELEASE_TIMEOUT, released).await.doing(|| "reach the store")??)
        };
        if needs_hold(record)
            && let Err(error) = release().await
        {
            tracing::warn!(%error, id = %record.id, "cannot release a sandbox's images");
        }
    }
}

/// A tethered sandbox never starts again, so it needs the store only while it is loading.
fn needs_hold(record: &Record) -> bool {
    !record.tethered || record.status.lazy
}
