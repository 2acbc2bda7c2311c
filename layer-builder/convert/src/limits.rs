use crate::Error;

/// Bounds on the time, memory and space that a layer can cost. The defaults are far above real
/// images. A limit never changes the bytes of a layer that is within it.
#[derive(Clone, Debug)]
pub struct Limits {
    /// The bytes of the plain tar, and also those of the file data stored from it.
    pub data_size: u64,
    /// The sum of the files' sizes, holes included.
    pub expanded_size: u64,
    /// A layer's entries, together with the parent folders that it does not list.
    pub entries: u64,
    /// The bytes of all names, link targets, xattrs and maps of holes.
    pub metadata_size: u64,
    /// The folders above an entry, plus one.
    pub path_depth: u64,
    /// The bytes of one entry's headers, its sparse map included.
    pub header_size: u64,
    /// The bytes of the xattrs that one entry keeps.
    pub xattr_size: u64,
    /// The entries of all the layers in a merge.
    pub image_entries: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            data_size: 128 << 30,
            // A `lastlog` that has seen the highest user ID is 1.25 TB.
            expanded_size: 4 << 40,
            entries: 4_000_000,
            metadata_size: 512 << 20,
            path_depth: 1024,
            header_size: 8 << 20,
            xattr_size: 128 << 10,
            image_entries: 8_000_000,
        }
    }
}

/// A running total that must stay within a limit.
#[derive(Clone, Copy)]
pub(crate) struct Budget {
    name: &'static str,
    max: u64,
    spent: u64,
}

impl Budget {
    pub const fn new(name: &'static str, max: u64) -> Self {
        Self { name, max, spent: 0 }
    }

    pub fn spend(&mut self, amount: u64) -> Result<(), Error> {
        self.spent = self.spent.saturating_add(amount);
        if self.spent > self.max {
            return Err(Error::Limit { name: self.name, max: self.max });
        }
        Ok(())
    }

    /// Whether `len` more would fit.
    pub fn check(mut self, len: usize) -> Result<(), Error> {
        self.spend(len as u64)
    }
}
