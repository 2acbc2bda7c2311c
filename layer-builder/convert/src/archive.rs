//! Reads a tar, in any of its forms, as a sequence of entries.
//!
//! Where the forms leave room, this does as Go's `archive/tar` does, which is what Docker and
//! containerd unpack with. `tar-core` decodes the header blocks. Its parser is not used: that needs
//! a whole sparse map in one buffer, and refuses negative times and xattr names that are not UTF-8.

mod acl;
mod header;
mod pax;
mod source;
mod sparse;
mod xattrs;

use std::io::BufRead;
use std::ops::Range;

use lamina_erofs::{Attributes, Content};
use tar_core::Header;

use self::header::{attributes, bad_field, device, type_flag};
use self::pax::Pax;
use self::source::Source;
use crate::limits::Budget;
use crate::warnings::Warnings;
use crate::{Error, Limits};

pub struct Entry {
    /// As the tar spells it.
    pub path: Vec<u8>,
    pub attributes: Attributes,
    pub kind: Kind,
}

pub enum Kind {
    /// Its data comes next, from [`Archive::copy`]: all of it, or that of the sparse `regions`.
    File {
        size: u64,
        regions: Option<Vec<Range<u64>>>,
    },
    Hardlink {
        target: Vec<u8>,
    },
    Directory,
    /// A symlink, a device or a FIFO.
    Special(Content),
}

pub struct Archive<'a> {
    source: Source<'a>,
    limits: &'a Limits,
    warnings: &'a mut Warnings,
}

/// The headers that come before an entry's own, and override its fields.
#[derive(Default)]
struct Extensions {
    pax: Vec<u8>,
    long_name: Option<Vec<u8>>,
    long_link: Option<Vec<u8>>,
}

impl<'a> Archive<'a> {
    pub fn new(tar: &'a mut dyn BufRead, limits: &'a Limits, warnings: &'a mut Warnings) -> Self {
        Self { source: Source::new(tar, limits), limits, warnings }
    }

    /// The next entry, or `None` once the stream has been read to its very end.
    pub fn next_entry(&mut self) -> Result<Option<Entry>, Error> {
        self.source.start_entry()?;
        let mut extensions: Option<Extensions> = None;
        loop {
            let Some(mut block) = self.source.first_block()? else {
                return if extensions.is_some() { Err(Error::cut_short()) } else { Ok(None) };
            };
            let header = header::parse(&mut block)?;
            let mut body = || self.source.header_body(header.entry_size().map_err(bad_field)?);
            match type_flag(header) {
                b'x' | b'X' => extensions.get_or_insert_default().pax = body()?,
                b'L' => extensions.get_or_insert_default().long_name = Some(until_nul(body()?)),
                b'K' => extensions.get_or_insert_default().long_link = Some(until_nul(body()?)),
                // Global PAX headers and volume labels.
                b'g' | b'V' => drop(body()?),
                _ => return self.entry(header, extensions.unwrap_or_default()).map(Some),
            }
        }
    }

    /// Gives `sink` the next `len` bytes of the current file's data.
    pub fn copy(
        &mut self,
        len: u64,
        sink: impl FnMut(&[u8]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.source.data(len, sink)
    }

    fn entry(&mut self, header: &Header, extensions: Extensions) -> Result<Entry, Error> {
        let pax = Pax::parse(&extensions.pax).map_err(|error| error.at(header.path_bytes()))?;
        let path = pax.sparse.name.or(pax.path).map(<[u8]>::to_vec).or(extensions.long_name);
        let path = path.unwrap_or_else(|| match header.prefix() {
            Some(prefix @ [_, ..]) => [prefix, b"/", header.path_bytes()].concat(),
            _ => header.path_bytes().to_vec(),
        });
        let target = pax.link_path.or(extensions.long_link.as_deref());
        let target = target.unwrap_or(header.link_name_bytes());

        let mut describe = || {
            let kind = self.kind(header, &pax, &path, target)?;
            let mut attributes = attributes(header, &pax, &kind)?;
            let budget = Budget::new("xattr size", self.limits.xattr_size);
            let warn = |message| self.warnings.add(&path, message);
            xattrs::apply(&pax, &kind, &mut attributes, budget, warn)?;
            Ok((kind, attributes))
        };
        let (kind, attributes) = describe().map_err(|error: Error| error.at(&path))?;
        Ok(Entry { path, attributes, kind })
    }

    fn kind(
        &mut self,
        header: &Header,
        pax: &Pax,
        path: &[u8],
        target: &[u8],
    ) -> Result<Kind, Error> {
        let stored_size = || pax.size.map_or_else(|| header.entry_size().map_err(bad_field), Ok);
        // Only files have data, whatever size the other kinds' headers give.
        Ok(match type_flag(header) {
            // How tars older than the directory type write one.
            b'\0' | b'0' if path.ends_with(b"/") && stored_size()? == 0 => Kind::Directory,
            b'\0' | b'0' | b'7' | b'S' => {
                sparse::file(&mut self.source, header, &pax.sparse, stored_size()?)?
            }
            b'1' => Kind::Hardlink { target: target.to_vec() },
            b'2' => Kind::Special(Content::Symlink(target.into())),
            b'3' => Kind::Special(Content::CharDevice(device(header)?)),
            b'4' => Kind::Special(Content::BlockDevice(device(header)?)),
            b'5' => Kind::Directory,
            b'6' => Kind::Special(Content::Fifo),
            // An incremental backup's folder, whose data lists its names.
            b'D' => self.source.expect_data(stored_size()?).map(|()| Kind::Directory)?,
            other => {
                let flag = other.escape_ascii();
                return Err(Error::malformed(format!("unsupported tar entry type '{flag}'")));
            }
        })
    }
}

fn until_nul(mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.truncate(bytes.iter().position(|&byte| byte == 0).unwrap_or(bytes.len()));
    bytes
}
