//! Waiting between attempts.

use std::{
    hash::{BuildHasher, RandomState},
    time::Duration,
};

use tokio::time::sleep;

use super::{Error, Problem};

const FIRST_DELAY: Duration = Duration::from_millis(250);
const MAX_DELAY: Duration = Duration::from_secs(15);
/// A caller would rather hear of a longer wait than sit through it.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);

/// Counts the failures in a row of one request.
#[derive(Default)]
pub(super) struct Backoff {
    failures: u32,
}

impl Backoff {
    /// Waits until the next of `attempts` is due, or gives `error` back if there is to be none.
    pub async fn after(&mut self, mut error: Error, attempts: u32) -> Result<(), Error> {
        self.failures += 1;
        if !error.problem.is_transient() || self.failures >= attempts {
            return Err(error);
        }
        let delay = match &mut error.problem {
            Problem::Busy { answer, retry_after: Some(wait) } if *wait > MAX_RETRY_AFTER => {
                *answer = format!("{answer}, and asks for a wait of {} s", wait.as_secs());
                return Err(error);
            }
            Problem::Busy { retry_after: Some(wait), .. } => self.delay().max(*wait),
            _ => self.delay(),
        };
        tracing::info!(%error, ?delay, "trying again");
        sleep(delay).await;
        Ok(())
    }

    /// Doubles with each failure, plus up to a quarter so that parallel requests drift apart.
    fn delay(&self) -> Duration {
        let delay =
            FIRST_DELAY.saturating_mul(2u32.saturating_pow(self.failures - 1)).min(MAX_DELAY);
        let [jitter, ..] = RandomState::new().hash_one(()).to_le_bytes();
        delay + delay * u32::from(jitter) / 1024
    }
}
