//! Writes tars entry by entry, with none of a tar library's objections.

use tar::{EntryType, Header};

pub const MTIME: i64 = 1_700_000_000;

#[derive(Clone)]
pub struct Entry {
    pub header: Header,
    records: Vec<u8>,
    data: Vec<u8>,
}

pub fn entry(flag: u8, path: impl AsRef<[u8]>, data: impl AsRef<[u8]>) -> Entry {
    let (path, data) = (path.as_ref(), data.as_ref().to_vec());
    let mut header = Header::new_gnu();
    header.set_entry_type(EntryType::new(flag));
    header.set_mode(if flag == b'5' { 0o755 } else { 0o644 });
    header.set_mtime(MTIME.cast_unsigned());
    header.set_size(data.len() as u64);
    let fits = put(&mut header.as_old_mut().name, path);
    let entry = Entry { header, records: Vec::new(), data };
    if fits { entry } else { entry.pax("path", path) }
}

pub fn file(path: impl AsRef<[u8]>, data: impl AsRef<[u8]>) -> Entry {
    entry(b'0', path, data)
}

pub fn folder(path: impl AsRef<[u8]>) -> Entry {
    entry(b'5', path, "")
}

pub fn symlink(path: impl AsRef<[u8]>, target: impl AsRef<[u8]>) -> Entry {
    entry(b'2', path, "").target(target.as_ref())
}

pub fn hardlink(path: impl AsRef<[u8]>, target: impl AsRef<[u8]>) -> Entry {
    entry(b'1', path, "").target(target.as_ref())
}

pub fn char_device(path: &str, major: u32, minor: u32) -> Entry {
    entry(b'3', path, "").with(|header| {
        header.set_device_major(major).unwrap();
        header.set_device_minor(minor).unwrap();
    })
}

/// A file of `size` bytes in PAX's sparse format 0.1.
pub fn sparse(path: &str, size: u64, regions: &[(u64, &[u8])]) -> Entry {
    let map: Vec<_> = regions.iter().map(|(at, data)| format!("{at},{}", data.len())).collect();
    file(path, regions.iter().flat_map(|(_, data)| data.to_vec()).collect::<Vec<_>>())
        .pax("GNU.sparse.size", size.to_string())
        .pax("GNU.sparse.map", map.join(","))
}

pub fn tar(entries: impl IntoIterator<Item = Entry>) -> Vec<u8> {
    let mut out = Vec::new();
    entries.into_iter().for_each(|entry| out.extend(entry.bytes()));
    out.extend([0; 1024]);
    out
}

impl Entry {
    pub fn with(mut self, change: impl FnOnce(&mut Header)) -> Self {
        change(&mut self.header);
        self
    }

    pub fn mode(self, mode: u32) -> Self {
        self.with(|header| header.set_mode(mode))
    }

    pub fn uid(self, uid: u64) -> Self {
        self.with(|header| header.set_uid(uid))
    }

    pub fn xattr(self, name: &str, value: impl AsRef<[u8]>) -> Self {
        self.pax(format!("SCHILY.xattr.{name}"), value)
    }

    pub fn pax(mut self, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Self {
        let rest = [b" ", key.as_ref(), b"=", value.as_ref(), b"\n"].concat();
        let len = (rest.len()..).find(|len| len.to_string().len() + rest.len() == *len).unwrap();
        self.records.extend([len.to_string().as_bytes(), &rest].concat());
        self
    }

    pub fn bytes(mut self) -> Vec<u8> {
        let mut out = Vec::new();
        if !self.records.is_empty() {
            out = entry(b'x', "pax", &self.records).bytes();
        }
        self.header.set_cksum();
        out.extend([self.header.as_bytes(), &self.data[..]].concat());
        out.resize(out.len().next_multiple_of(512), 0);
        out
    }

    fn target(mut self, target: &[u8]) -> Self {
        let fits = put(&mut self.header.as_old_mut().linkname, target);
        if fits { self } else { self.pax("linkpath", target) }
    }
}

fn put(field: &mut [u8], value: &[u8]) -> bool {
    let place = field.get_mut(..value.len()).filter(|_| !value.contains(&0));
    place.map(|place| place.copy_from_slice(value)).is_some()
}
