//! A host's blobs, one file each.
//!
//! A whole blob is a plain read-only file. One that is still arriving can be used all the same, as
//! a FUSE file whose pages are fetched when they are touched:
//!
//! ```text
//! host: Cache::prepare ──plan──► supervisor: BlobPlan::attach ──paths──► VMM
//!                                   │ holds the FUSE connection           │ page fault
//!                                   ▼ open, and revives                   ▼
//!                                fault server ◄──────────────────────── kernel
//!                                   └─► store ─► the blob's partial file
//! ```
//!
//! Any number of processes may share one cache.

mod blob_file;
mod cache;
mod config;
mod donors;
mod early_copy;
mod entry;
mod error;
mod eviction;
mod filler;
mod fuse;
mod lazy;
mod metrics;
mod scrub;
mod server;
mod sys;

pub use cache::{Cache, OnProgress, Progress, Status};
pub use config::Config;
pub use error::{Error, ErrorKind, Result};
pub use eviction::{Freed, Needed, Needs, Pin};
pub use lazy::{Attachment, BlobPlan, FetchMode};
pub use scrub::{Damage, ScrubReport};
pub use server::run_if_helper;

/// Runs `work` off the async workers.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await.map_err(|error| error.try_into_panic()) {
        Ok(value) => value,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and is about to drop this task too.
        Err(Err(_)) => std::future::pending().await,
    }
}

/// No critical section in this crate can leave its data half changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
