//! Writes a local tree as a tar.

use std::{
    collections::{HashMap, hash_map::Entry},
    fs::{self, File},
    io::{self, Read, Write},
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use tar::{Builder, EntryType, Header};

/// Writes the tree at `source` with its top named `name`, or without its top if that is empty.
pub fn pack(
    source: &Path,
    name: &Path,
    out: impl Write,
    mut warn: impl FnMut(String),
) -> Result<()> {
    let mut tar = Builder::new(out);
    let mut first_names: HashMap<(u64, u64), PathBuf> = HashMap::new();
    let mut pending = vec![(source.to_owned(), name.to_owned())];
    while let Some((path, name)) = pending.pop() {
        let mut visit = || -> io::Result<()> {
            let metadata = fs::symlink_metadata(&path)?;
            if metadata.is_dir() {
                for child in fs::read_dir(&path)? {
                    let child = child?;
                    pending.push((child.path(), name.join(child.file_name())));
                }
            } else if !metadata.is_file() && !metadata.is_symlink() {
                warn(format!("left out {}, which is a device, a socket or a FIFO", path.display()));
                return Ok(());
            } else if metadata.nlink() > 1 {
                match first_names.entry((metadata.dev(), metadata.ino())) {
                    Entry::Vacant(slot) => _ = slot.insert(name.clone()),
                    Entry::Occupied(first) => {
                        return tar.append_link(&mut hardlink(&metadata), &name, first.get());
                    }
                }
            }
            if name.as_os_str().is_empty() {
                return Ok(());
            }
            append(&mut tar, &path, &name, &metadata)
        };
        visit().with_context(|| format!("cannot copy {}", path.display()))?;
    }
    Ok(tar.into_inner()?.flush()?)
}

fn append(
    tar: &mut Builder<impl Write>,
    path: &Path,
    name: &Path,
    metadata: &fs::Metadata,
) -> io::Result<()> {
    let mut header = Header::new_gnu();
    header.set_metadata(metadata);
    if metadata.is_file() {
        // The header's size holds even if the file changes meanwhile.
        let content = File::open(path)?.chain(io::repeat(0)).take(metadata.len());
        return tar.append_data(&mut header, name, content);
    }
    if metadata.is_symlink() {
        let target = fs::read_link(path)?;
        // The crate tidies a short target, and leaves one that needs an entry of its own alone.
        if header.set_link_name_literal(target.as_os_str().as_bytes()).is_err() {
            return tar.append_link(&mut header, name, target);
        }
    }
    tar.append_data(&mut header, name, io::empty())
}

fn hardlink(metadata: &fs::Metadata) -> Header {
    let mut header = Header::new_gnu();
    header.set_metadata(metadata);
    header.set_entry_type(EntryType::Link);
    header.set_size(0);
    header
}
