//! The four ways in which a tar says where a sparse file's data goes.

use std::ops::Range;

use tar_core::{GnuExtSparseHeader, GnuSparseHeader, Header};
use zerocopy::transmute;

use super::Kind;
use super::header::{bad_field, type_flag};
use super::pax::{Sparse, decimal};
use super::source::{BLOCK_BYTES, Source};
use crate::Error;

/// Describes a regular file, sparse or not, and leaves `source` at the start of its data.
pub fn file(
    source: &mut Source,
    header: &Header,
    pax: &Sparse,
    mut stored: u64,
) -> Result<Kind, Error> {
    let (size, regions) = match (type_flag(header), pax.major, pax.size) {
        (b'S', ..) => {
            let (size, map) = gnu_map(source, header)?;
            (size, Some(regions(&map, size, stored)?))
        }
        (_, None, None) if pax.map.is_empty() => (stored, None),
        (_, None | Some(0), Some(size)) => (size, Some(regions(&pax.map, size, stored)?)),
        (_, Some(1), Some(size)) => {
            let map = map_in_data(source, &mut stored)?;
            (size, Some(regions(&map, size, stored)?))
        }
        _ => return Err(bad_map()),
    };
    source.expect_data(stored)?;
    Ok(Kind::File { size, regions })
}

/// The old GNU form: slots in the header, and in as many blocks after it as it takes.
fn gnu_map(source: &mut Source, header: &Header) -> Result<(u64, Vec<u64>), Error> {
    let header = header.try_as_gnu().ok_or_else(bad_map)?;
    let mut map = Vec::new();
    let mut add = |slots: &[GnuSparseHeader]| {
        slots.iter().take_while(|slot| !slot.is_empty()).try_for_each(|slot| {
            map.extend([slot.offset().map_err(bad_field)?, slot.length().map_err(bad_field)?]);
            Ok::<_, Error>(())
        })
    };
    add(&header.sparse)?;
    let mut more = header.is_extended();
    while more {
        let extension: GnuExtSparseHeader = transmute!(source.header_block()?);
        add(&extension.sparse)?;
        more = extension.is_extended();
    }
    Ok((header.real_size().map_err(bad_field)?, map))
}

/// PAX format 1.0: the data starts with a count and the map, a number a line, padded to a block.
fn map_in_data(source: &mut Source, stored: &mut u64) -> Result<Vec<u64>, Error> {
    let (mut count, mut map, mut line) = (None, Vec::new(), Vec::new());
    loop {
        *stored = stored.checked_sub(BLOCK_BYTES).ok_or_else(bad_map)?;
        for byte in source.header_block()? {
            if byte != b'\n' {
                line.push(byte);
                continue;
            }
            let number = decimal(&line).ok_or_else(bad_map)?;
            line.clear();
            match count {
                None => count = Some(number.saturating_mul(2)),
                Some(_) => map.push(number),
            }
            if count == Some(map.len() as u64) {
                return Ok(map);
            }
        }
    }
}

/// Checks that the offsets and lengths in `map` ascend, fit in `size` and add up to `stored`.
fn regions(map: &[u64], size: u64, stored: u64) -> Result<Vec<Range<u64>>, Error> {
    let (pairs, []) = map.as_chunks() else { return Err(bad_map()) };
    let mut regions = Vec::with_capacity(pairs.len());
    let (mut last_end, mut total) = (0, 0);
    for &[offset, len] in pairs {
        let end = offset.checked_add(len).filter(|&end| last_end <= offset && end <= size);
        last_end = end.ok_or_else(bad_map)?;
        total += len;
        regions.push(offset..last_end);
    }
    if total == stored { Ok(regions) } else { Err(bad_map()) }
}

fn bad_map() -> Error {
    Error::malformed("bad sparse map")
}
