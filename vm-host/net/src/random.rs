use std::io;

use rustix::rand::{GetRandomFlags, getrandom};

/// A few unpredictable bytes. The kernel never cuts short a request for up to 256.
pub fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom(&mut bytes, GetRandomFlags::empty())?;
    Ok(bytes)
}
