//! Writes a local tree as a tar.

use std::{
    collections::{HashMap, hash_map::Entry},
    fs,
    io::Write,
    os::unix::fs::MetadataExt,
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
    tar.follow_symlinks(false);
    tar.sparse(false);
    let mut first_names: HashMap<(u64, u64), PathBuf> = HashMap::new();
    let mut pending = vec![(source.to_owned(), name.to_owned())];
    while let Some((path, name)) = pending.pop() {
        let mut append = || -> std::io::Result<()> {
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
                Ok(())
            } else {
                tar.append_path_with_name(&path, &name)
            }
        };
        append().with_context(|| format!("cannot copy {}", path.display()))?;
    }
    Ok(tar.into_inner()?.flush()?)
}

fn hardlink(metadata: &fs::Metadata) -> Header {
    let mut header = Header::new_gnu();
    header.set_metadata(metadata);
    header.set_entry_type(EntryType::Link);
    header.set_size(0);
    header
}
