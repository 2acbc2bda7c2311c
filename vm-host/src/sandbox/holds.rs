//! Keeps the store's garbage collection away from the images that sandboxes may still need.
//!
//! A sandbox whose blobs are in the cache runs without the store, so a failure here only warns.

use std::{sync::Weak, time::Duration};

use crate::{error::Result, host::Core, state::Record};

/// Well within the life of a hold.
const RENEWAL: Duration = Duration::from_hours(24);

/// Long enough that a command's embedded host has exited by then.
const FIRST_RENEWAL: Duration = Duration::from_mins(1);

impl Core {
    pub(super) async fn hold_images(&self, record: &Record) {
        let hold = async {
            Result::Ok(
                self.store
                    .hold(&record.tenant, record.id.as_str(), &record.pinned_images()?)
                    .await?,
            )
        };
        if needs_hold(record)
            && let Err::<(), crate::error::Error>(error) = hold.await
        {
            tracing::warn!(%error, id = %record.id, "cannot keep a sandbox's images from garbage collection");
        }
    }

    pub(crate) async fn release_images(&self, record: &Record) {
        if needs_hold(record)
            && let Err(error) = self.store.release(&record.tenant, record.id.as_str()).await
        {
            tracing::warn!(%error, id = %record.id, "cannot release a sandbox's images");
        }
    }
}

/// A tethered sandbox never starts again, so it needs the store only while it is loading.
fn needs_hold(record: &Record) -> bool {
    !record.tethered || record.status.lazy
}

pub(crate) async fn renew_holds(core: Weak<Core>) {
    tokio::time::sleep(FIRST_RENEWAL).await;
    while let Some(core) = core.upgrade() {
        for record in core
            .sandboxes
            .all()
            .await
            .inspect_err(|error| tracing::warn!(%error))
            .unwrap_or_default()
        {
            core.hold_images(&record).await;
        }
        drop(core);
        tokio::time::sleep(RENEWAL).await;
    }
}
