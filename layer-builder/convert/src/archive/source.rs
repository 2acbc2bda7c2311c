//! A tar's framing: 512-byte blocks, padding and the end marker, read within the limits.

use std::io::BufRead;

use crate::limits::Budget;
use crate::stream::unwrap_error;
use crate::{Error, Limits};

pub const BLOCK_BYTES: u64 = 512;
pub type Block = [u8; 512];

/// Tars are padded to their record size, which is 10 KiB by default and seldom over 1 MiB.
const TRAILER: Budget = Budget::new("size of what follows the tar's end", 64 << 20);

pub struct Source<'a> {
    input: &'a mut dyn BufRead,
    position: u64,
    /// Where the current entry's data ends.
    data_end: u64,
    tar_size: Budget,
    header_size: Budget,
    max_header_size: Budget,
}

impl<'a> Source<'a> {
    pub fn new(input: &'a mut dyn BufRead, limits: &Limits) -> Self {
        let header_size = Budget::new("header size", limits.header_size);
        let tar_size = Budget::new("data size", limits.data_size);
        Self {
            input,
            position: 0,
            data_end: 0,
            tar_size,
            header_size,
            max_header_size: header_size,
        }
    }

    /// Skips what is left of the last entry. Some writers leave out the final padding.
    pub fn start_entry(&mut self) -> Result<(), Error> {
        self.header_size = self.max_header_size;
        self.data(self.data_end.saturating_sub(self.position), |_| Ok(()))?;
        self.skip_padding()
    }

    /// A header block, or `None` at the end marker or where some writers leave it out.
    pub fn first_block(&mut self) -> Result<Option<Block>, Error> {
        let (block, len) = self.up_to_a_block()?;
        if block == [0; _] {
            return self.finish().map(|()| None);
        }
        self.spend_on_header(BLOCK_BYTES)?;
        if len == BLOCK_BYTES { Ok(Some(block)) } else { Err(Error::cut_short()) }
    }

    /// One more block of the current entry's headers.
    pub fn header_block(&mut self) -> Result<Block, Error> {
        self.spend_on_header(BLOCK_BYTES)?;
        match self.up_to_a_block()? {
            (block, BLOCK_BYTES) => Ok(block),
            _ => Err(Error::cut_short()),
        }
    }

    /// The content of an extension header.
    pub fn header_body(&mut self, len: u64) -> Result<Vec<u8>, Error> {
        self.spend_on_header(len)?;
        let mut body = Vec::new();
        self.data(len, |bytes| {
            body.extend_from_slice(bytes);
            Ok(())
        })?;
        self.skip_padding().map(|()| body)
    }

    /// Notes that `len` bytes of data come next, and refuses them now if they are too many.
    pub fn expect_data(&mut self, len: u64) -> Result<(), Error> {
        self.tar_size.spend(len)?;
        self.data_end = self.position.saturating_add(len);
        Ok(())
    }

    pub fn data(
        &mut self,
        len: u64,
        sink: impl FnMut(&[u8]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        if self.up_to(len, sink)? == len { Ok(()) } else { Err(Error::cut_short()) }
    }

    /// Reads on from the first block of the end marker, so that the hashes cover everything.
    fn finish(&mut self) -> Result<(), Error> {
        if self.up_to_a_block()?.0 != [0; _] {
            return Err(Error::malformed("it goes on after a lone block of zeros"));
        }
        let mut trailer = TRAILER;
        self.up_to(u64::MAX, |bytes| trailer.spend(bytes.len() as u64)).map(drop)
    }

    fn spend_on_header(&mut self, len: u64) -> Result<(), Error> {
        self.header_size.spend(len)?;
        self.tar_size.spend(len)
    }

    fn skip_padding(&mut self) -> Result<(), Error> {
        let padding = self.position.next_multiple_of(BLOCK_BYTES) - self.position;
        self.tar_size.spend(padding)?;
        self.up_to(padding, |_| Ok(())).map(drop)
    }

    /// A block, zeroed past the end of the stream, and how much of it was there.
    fn up_to_a_block(&mut self) -> Result<(Block, u64), Error> {
        let (mut block, mut filled) = ([0; _], 0);
        let len = self.up_to(BLOCK_BYTES, |bytes| {
            block[filled..][..bytes.len()].copy_from_slice(bytes);
            filled += bytes.len();
            Ok(())
        })?;
        Ok((block, len))
    }

    /// Gives `sink` the next `len` bytes, or all that are left. Returns their number.
    fn up_to(
        &mut self,
        len: u64,
        mut sink: impl FnMut(&[u8]) -> Result<(), Error>,
    ) -> Result<u64, Error> {
        let mut left = len;
        while left > 0 {
            let bytes = self.input.fill_buf().map_err(unwrap_error)?;
            let count = bytes.len().min(left.try_into().unwrap_or(usize::MAX));
            if count == 0 {
                break;
            }
            sink(&bytes[..count])?;
            self.input.consume(count);
            self.position += count as u64;
            left -= count as u64;
        }
        Ok(len - left)
    }
}
