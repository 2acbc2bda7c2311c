//! Decompresses a layer and hashes it before and after, each step on a thread of its own.
//!
//! ```text
//! read, hash ─► inflate ─► hash ─► the caller
//! ```
//!
//! Inflating is the slowest step and cannot be split, so its thread does nothing else. An error
//! travels down the pipes in place of data, and a step that stops closes the pipe above it.

mod codec;
mod pipe;

use std::io::{self, BufRead, Read};
use std::panic;
use std::thread::{Builder, Scope, ScopedJoinHandle, scope};

use sha2::{Digest, Sha256};

use self::codec::Codec;
pub use self::codec::unwrap_error;
use self::pipe::pipe;
use crate::Error;

pub struct Hashes {
    pub raw: [u8; 32],
    pub raw_size: u64,
    pub plain: [u8; 32],
}

/// Calls `consume` with the plain bytes of `layer`. It must read them to their end or fail, and
/// pass their errors through [`unwrap_error`].
pub fn decode<T>(
    mut layer: impl Read + Send,
    consume: impl FnOnce(&mut dyn BufRead) -> Result<T, Error>,
) -> Result<(T, Hashes), Error> {
    scope(|scope| {
        let (to_raw, mut raw) = pipe();
        let reading = spawn(scope, "layer-read", move || {
            let (mut hasher, mut size) = (Sha256::new(), 0);
            let wrap = |error| io::Error::other(Error::Read(error));
            to_raw.fill_from(&mut layer, wrap, |bytes| {
                hasher.update(bytes);
                size += bytes.len() as u64;
            });
            (hasher.finalize().into(), size)
        })?;

        let (result, plain_hash) = match Codec::detect(raw.fill_buf().map_err(unwrap_error)?)? {
            None => (consume(&mut raw)?, None),
            Some(codec) => {
                let mut decoder = codec.decoder(raw).map_err(Error::Read)?;
                let (to_inflated, inflated) = pipe();
                let (to_hashed, mut hashed) = pipe();
                spawn(scope, "layer-inflate", move || {
                    to_inflated.fill_from(&mut decoder, |error| error, |_| ());
                })?;
                let hashing = spawn(scope, "layer-hash", move || {
                    let mut hasher = Sha256::new();
                    to_hashed.forward(inflated, |bytes| hasher.update(bytes));
                    hasher.finalize().into()
                })?;
                (consume(&mut hashed)?, Some(join(hashing)))
            }
        };
        let (raw, raw_size) = join(reading);
        Ok((result, Hashes { raw, raw_size, plain: plain_hash.unwrap_or(raw) }))
    })
}

fn spawn<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    name: &str,
    work: impl FnOnce() -> T + Send + 'scope,
) -> Result<ScopedJoinHandle<'scope, T>, Error> {
    Builder::new().name(name.into()).spawn_scoped(scope, work).map_err(Error::Read)
}

fn join<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|payload| panic::resume_unwind(payload))
}
