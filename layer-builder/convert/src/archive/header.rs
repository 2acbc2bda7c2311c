//! The fields of a header block.

use lamina_erofs::{Attributes, Content, Device, Timestamp};
use tar_core::{Header, HeaderError};

use super::Kind;
use super::pax::Pax;
use super::source::Block;
use crate::Error;

const MAGIC: usize = 257;
const USTAR: &[u8] = b"ustar\x0000";

/// Checks `block`, and corrects the label of a USTAR header that does not quite say it is one.
/// Otherwise the first part of a long path would be lost.
pub fn parse(block: &mut Block) -> Result<&Header, Error> {
    let header = Header::from_bytes(block);
    // Some old tars add the bytes up as signed ones.
    let high_bytes = || block.iter().filter(|byte| !byte.is_ascii()).count() as u64;
    match header.verify_checksum() {
        Ok(()) => {}
        Err(HeaderError::ChecksumMismatch { expected, computed })
            if expected + 256 * high_bytes() == computed => {}
        Err(_) => return Err(Error::malformed("it is not a tar, or a header's checksum is wrong")),
    }
    let is_ustar = match header.try_as_gnu() {
        // Go before 1.8 put a path's prefix where the GNU format has these times.
        Some(gnu) => gnu.atime().is_err() || gnu.ctime().is_err(),
        None => header.as_ustar().magic == *b"ustar\0",
    };
    if is_ustar {
        block[MAGIC..][..USTAR.len()].copy_from_slice(USTAR);
    }
    Ok(Header::from_bytes(block))
}

pub fn type_flag(header: &Header) -> u8 {
    header.as_ustar().typeflag[0]
}

pub fn attributes(header: &Header, pax: &Pax, kind: &Kind) -> Result<Attributes, Error> {
    let permissions = match kind {
        Kind::Special(Content::Symlink(_)) => 0o777,
        _ => (header.mode().map_err(bad_field)? & 0o7777) as u16,
    };
    // In base 256 a time before 1970 is in two's complement.
    let whole = |seconds: u64| Timestamp { seconds: seconds.cast_signed(), nanoseconds: 0 };
    Ok(Attributes {
        permissions,
        uid: owner(pax.uid.map_or_else(|| header.uid(), Ok).map_err(bad_field)?)?,
        gid: owner(pax.gid.map_or_else(|| header.gid(), Ok).map_err(bad_field)?)?,
        mtime: pax.mtime.map_or_else(|| header.mtime().map(whole), Ok).map_err(bad_field)?,
        ..Attributes::default()
    })
}

fn owner(id: u64) -> Result<u32, Error> {
    // In base 256 a negative ID is in two's complement, below the bit that marks the form.
    let signed = i32::try_from((id << 1).cast_signed() >> 1).map(i32::cast_unsigned);
    match u32::try_from(id).or(signed) {
        // A Mac's `nogroup`. To `chown` it means "no change", so unpacking leaves root.
        Ok(u32::MAX) => Ok(0),
        Ok(id) => Ok(id),
        Err(_) => Err(Error::malformed(format!("the owner ID {id} is over 32 bits"))),
    }
}

pub fn device(header: &Header) -> Result<Device, Error> {
    let major = header.device_major().map_err(bad_field)?.unwrap_or(0);
    let minor = header.device_minor().map_err(bad_field)?.unwrap_or(0);
    Device::new(major, minor)
        .ok_or_else(|| Error::malformed(format!("Linux has no device {major}:{minor}")))
}

pub fn bad_field(error: HeaderError) -> Error {
    Error::malformed(format!("bad tar header: {error}"))
}
