//! Tells a layer's compression from its first bytes, since media types are often wrong.

use std::io::{self, BufRead, Read};

use flate2::bufread::GzDecoder;

use super::pipe::Receiver;
use crate::Error;

/// What `zstd --long` and `zstd --ultra` need, and the most that zstd itself accepts by default.
const ZSTD_WINDOW_BITS: u32 = 27;
/// The bindings give libzstd's errors as text only.
const ZSTD_WINDOW_ERROR: &str = "Frame requires too much memory for decoding";

pub enum Codec {
    Gzip,
    Zstd,
}

impl Codec {
    /// `None` for a plain tar.
    pub fn detect(start: &[u8]) -> Result<Option<Self>, Error> {
        let unsupported = |name| Error::malformed(format!("it is {name}, not tar, gzip or zstd"));
        match start {
            [0x1f, 0x8b, 0x08, ..] => Ok(Some(Self::Gzip)),
            // A frame, or a skippable one.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
                Ok(Some(Self::Zstd))
            }
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Err(unsupported("xz")),
            [b'B', b'Z', b'h', _, b'1', b'A', b'Y', b'&', ..] => Err(unsupported("bzip2")),
            _ => Ok(None),
        }
    }

    pub fn decoder(self, input: Receiver) -> io::Result<Box<dyn Read + Send>> {
        Ok(match self {
            Self::Gzip => Box::new(GzipMembers(Some(GzDecoder::new(input)))),
            Self::Zstd => {
                let mut decoder = zstd::Decoder::with_buffer(input)?;
                decoder.window_log_max(ZSTD_WINDOW_BITS)?;
                Box::new(decoder)
            }
        })
    }
}

/// Recovers the layer's own read error, or else blames the compressed data.
pub fn unwrap_error(error: io::Error) -> Error {
    match error.downcast() {
        Ok(ours) => ours,
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Error::cut_short(),
        Err(error) if error.to_string() == ZSTD_WINDOW_ERROR => {
            Error::Limit { name: "zstd window size", max: 1 << ZSTD_WINDOW_BITS }
        }
        Err(error) => Error::malformed(format!("cannot decompress it: {error}")),
    }
}

/// Reads every member of a gzip file. Unlike flate2's own reader it allows zeros after a member,
/// with which bsdtar pads what it writes to a pipe.
struct GzipMembers(Option<GzDecoder<Receiver>>);

impl Read for GzipMembers {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        while let Some(member) = &mut self.0 {
            let count = member.read(out)?;
            if count > 0 || out.is_empty() {
                return Ok(count);
            }
            let more = skip_zeros(member.get_mut())?;
            self.0 = self.0.take().filter(|_| more).map(|done| GzDecoder::new(done.into_inner()));
        }
        Ok(0)
    }
}

/// Returns whether anything follows the zeros.
fn skip_zeros(input: &mut impl BufRead) -> io::Result<bool> {
    loop {
        let bytes = input.fill_buf()?;
        match bytes.iter().take_while(|&&byte| byte == 0).count() {
            0 => return Ok(!bytes.is_empty()),
            zeros => input.consume(zeros),
        }
    }
}
