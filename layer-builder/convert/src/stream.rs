//! Decompresses a layer and hashes it before and after, each step on a thread of its own.
//!
//! ```text
//! read, hash ─► inflate ─► hash ─► the caller
//! ```
//!
//! Inflating is the slowest step and cannot be split, so its thread does nothing else. An error
//! travels down the pipes in place of data, and a step that stops closes the pipe above it.

mod codec;
mod input;
mod pipe;

use std::io::{BufRead, Read};
use std::panic;
use std::thread::{Builder, Scope, ScopedJoinHandle, scope};

use sha2::{Digest, Sha256};

use self::codec::Codec;
pub use self::codec::unwrap_error;
pub use self::input::Input;
use self::pipe::pipe;
use crate::Error;

/// Calls `consume` with the plain bytes of `input`, and returns their SHA-256 with its result.
///
/// `consume` must read them to their end or fail, and pass their errors through [`unwrap_error`].
pub fn decode<T>(
    input: &mut Input<impl Read + Send>,
    consume: impl FnOnce(&mut dyn BufRead) -> Result<T, Error>,
) -> Result<(T, [u8; 32]), Error> {
    let (result, plain_hash) = scope(|scope| {
        let (to_raw, mut raw) = pipe();
        spawn(scope, "layer-read", || to_raw.fill_from(&mut *input))?;
        let Some(codec) = Codec::detect(raw.fill_buf().map_err(unwrap_error)?)? else {
            return Ok((consume(&mut raw)?, None));
        };

        let decoder = codec.decoder(raw).map_err(Error::Read)?;
        let (to_inflated, inflated) = pipe();
        spawn(scope, "layer-inflate", || to_inflated.fill_from(decoder))?;
        let (to_hashed, mut hashed) = pipe();
        let hashing = spawn(scope, "layer-hash", || {
            let mut hasher = Sha256::new();
            to_hashed.forward(inflated, |bytes| hasher.update(bytes));
            hasher.finalize().into()
        })?;

        let result = consume(&mut hashed)?;
        let hash = hashing.join().unwrap_or_else(|payload| panic::resume_unwind(payload));
        Ok::<_, Error>((result, Some(hash)))
    })?;
    Ok((result, plain_hash.unwrap_or_else(|| input.digest())))
}

fn spawn<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    name: &str,
    work: impl FnOnce() -> T + Send + 'scope,
) -> Result<ScopedJoinHandle<'scope, T>, Error> {
    Builder::new().name(name.into()).spawn_scoped(scope, work).map_err(Error::Read)
}
