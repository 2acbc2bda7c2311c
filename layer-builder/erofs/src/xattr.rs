//! Extended attributes, and their form after an inode.

use zerocopy::{FromBytes, IntoBytes};

use crate::format::{XATTR_ALIGN, XATTR_HEADER_SIZE, XATTR_NAMESPACES, XattrEntry};

/// An extended attribute that EROFS can hold.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Xattr {
    namespace: u8,
    prefix_len: u8,
    name_len: u8,
    value_len: u16,
    /// The whole name, then the value.
    bytes: Box<[u8]>,
}

impl Xattr {
    pub const MAX_NAME_LEN: usize = u8::MAX as usize;
    pub const MAX_VALUE_LEN: usize = u16::MAX as usize;

    /// `None` if the name or value is too long, or the name is in no namespace that EROFS knows.
    pub fn new(name: &[u8], value: &[u8]) -> Option<Self> {
        // A prefix that ends in a dot needs more after it, and an ACL's is the whole name.
        let (namespace, prefix) = XATTR_NAMESPACES.into_iter().find(|(_, prefix)| {
            name.strip_prefix(*prefix).is_some_and(|rest| rest.is_empty() != prefix.ends_with(b"."))
        })?;
        if name.contains(&0) {
            return None;
        }
        Some(Self {
            namespace,
            prefix_len: prefix.len().try_into().ok()?,
            name_len: name.len().try_into().ok()?,
            value_len: value.len().try_into().ok()?,
            bytes: [name, value].concat().into(),
        })
    }

    pub fn name(&self) -> &[u8] {
        &self.bytes[..self.name_len.into()]
    }

    pub fn value(&self) -> &[u8] {
        &self.bytes[self.name_len.into()..]
    }

    fn stored_bytes(&self) -> &[u8] {
        &self.bytes[self.prefix_len.into()..]
    }

    fn stored_size(&self) -> usize {
        (size_of::<XattrEntry>() + self.stored_bytes().len()).next_multiple_of(XATTR_ALIGN)
    }
}

/// An inode's xattrs, sorted by name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Xattrs(Vec<Xattr>);

impl Xattrs {
    /// Adds `xattr`, in place of any other of its name.
    pub fn set(&mut self, xattr: Xattr) {
        match self.position(xattr.name()) {
            Ok(index) => self.0[index] = xattr,
            // Most inodes with an xattr have one, and a first `insert` would make room for four.
            Err(_) if self.0.is_empty() => self.0 = vec![xattr],
            Err(index) => self.0.insert(index, xattr),
        }
    }

    pub fn contains(&self, name: &[u8]) -> bool {
        self.position(name).is_ok()
    }

    pub fn retain(&mut self, keep: impl FnMut(&Xattr) -> bool) {
        self.0.retain(keep);
    }

    pub fn iter(&self) -> impl Iterator<Item = &Xattr> {
        self.0.iter()
    }

    /// The bytes that these take in an image.
    pub fn stored_size(&self) -> usize {
        match self.0.iter().map(Xattr::stored_size).sum() {
            0 => 0,
            entries => XATTR_HEADER_SIZE + entries,
        }
    }

    fn position(&self, name: &[u8]) -> Result<usize, usize> {
        self.0.binary_search_by(|xattr| xattr.name().cmp(name))
    }

    /// The stored size as an inode states it, if it can.
    pub(crate) fn count(&self) -> Option<u16> {
        match self.stored_size() {
            0 => Some(0),
            size => ((size - XATTR_HEADER_SIZE) / XATTR_ALIGN + 1).try_into().ok(),
        }
    }

    /// The inverse of [`Self::count`].
    pub(crate) fn size_from_count(count: u16) -> usize {
        usize::from(count).checked_sub(1).map_or(0, |n| XATTR_HEADER_SIZE + n * XATTR_ALIGN)
    }

    /// Fills the start of `out`, which is zeroed.
    pub(crate) fn encode(&self, out: &mut [u8]) {
        let mut offset = XATTR_HEADER_SIZE;
        for xattr in &self.0 {
            let entry = XattrEntry {
                name_len: xattr.name_len - xattr.prefix_len,
                namespace: xattr.namespace,
                value_len: xattr.value_len.into(),
            };
            let (header, rest) = out[offset..].split_at_mut(size_of::<XattrEntry>());
            header.copy_from_slice(entry.as_bytes());
            rest[..xattr.stored_bytes().len()].copy_from_slice(xattr.stored_bytes());
            offset += xattr.stored_size();
        }
    }

    pub(crate) fn decode(stored: &[u8]) -> Option<Self> {
        let mut xattrs = Vec::new();
        let mut rest = stored.get(XATTR_HEADER_SIZE..).unwrap_or_default();
        while !rest.is_empty() {
            let (entry, body) = XattrEntry::read_from_prefix(rest).ok()?;
            let (_, prefix) = XATTR_NAMESPACES.into_iter().find(|(n, _)| *n == entry.namespace)?;
            let (suffix, body) = body.split_at_checked(entry.name_len.into())?;
            let value = body.get(..entry.value_len.into())?;
            let xattr = Xattr::new(&[prefix, suffix].concat(), value)?;
            rest = rest.get(xattr.stored_size()..)?;
            xattrs.push(xattr);
        }
        xattrs.is_sorted_by(|a, b| a.name() < b.name()).then_some(Self(xattrs))
    }
}
