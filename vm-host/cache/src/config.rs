//! What an operator decides about a cache.

use std::time::Duration;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

/// How much a cache holds, and how blobs are loaded on demand.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Config {
    /// The most that the blobs take together.
    pub max_size: ByteSize,
    /// What they leave free of the disk.
    pub min_free: ByteSize,
    /// The size from which the automatic fetch mode loads a blob on demand.
    pub lazy_threshold: ByteSize,
    /// How many plain bytes a second arrive in the background. Zero fetches only what is read.
    pub fill_rate: ByteSize,
    /// How long a guest waits for a store that is down before its sandbox fails.
    #[serde(with = "humantime_serde")]
    pub outage_timeout: Duration,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            max_size: ByteSize::gib(100),
            min_free: ByteSize::gib(1),
            lazy_threshold: ByteSize::mib(64),
            fill_rate: ByteSize::mib(100),
            outage_timeout: Duration::from_secs(120),
        }
    }
}
