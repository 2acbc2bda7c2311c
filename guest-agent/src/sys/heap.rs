//! Gives back the memory that a burst of calls leaves free in the heap, which the C library would keep.
#![allow(unsafe_code)]

use std::time::Duration;

use tokio::{sync::Notify, time};

/// Long enough for the threads that did file work to have ended.
const DELAY: Duration = Duration::from_secs(2);

static USED: Notify = Notify::const_new();

/// Must come before any thread starts. The heaps that threads get of their own are never fully trimmed.
pub fn share_between_threads() {
    // SAFETY: this sets a limit, and no other thread is allocating.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
}

pub fn note_use() {
    USED.notify_one();
}

/// Sets no timer while nothing happens.
pub async fn trim_after_use() {
    loop {
        USED.notified().await;
        time::sleep(DELAY).await;
        // SAFETY: this only releases pages that hold no allocation.
        unsafe { libc::malloc_trim(0) };
    }
}
