use std::io::{self, Read};

use sha2::{Digest, Sha256};

use crate::Error;

/// The caller's reader. What it gives is counted and hashed, and its errors are wrapped so that
/// they can be told from a decoder's.
pub struct Input<R> {
    reader: R,
    hasher: Sha256,
    size: u64,
    failed: bool,
}

impl<R: Read> Input<R> {
    pub fn new(reader: R) -> Self {
        Self { reader, hasher: Sha256::new(), size: 0, failed: false }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// The SHA-256 of what has been read.
    pub fn digest(&self) -> [u8; 32] {
        self.hasher.clone().finalize().into()
    }

    /// Reads on, and returns whether the end came without an error and within `max` more bytes.
    pub fn drain(&mut self, max: u64) -> bool {
        !self.failed && io::copy(&mut self.take(max), &mut io::sink()).is_ok_and(|len| len < max)
    }
}

impl<R: Read> Read for Input<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        match self.reader.read(out) {
            Ok(count) => {
                self.hasher.update(&out[..count]);
                self.size += count as u64;
                Ok(count)
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => Err(error),
            Err(error) => {
                self.failed = true;
                Err(io::Error::other(Error::Read(error)))
            }
        }
    }
}
