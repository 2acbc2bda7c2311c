//! Mount points, which must exist in the root but are not the workload's writes.
//!
//! Each entry that making one adds to the upper is marked with a note of its attributes. The mark
//! lasts as long as the entry, across restarts and clones, and an export leaves out the entries
//! that still match theirs.

use std::{
    fs::{self, File, FileTimes, Metadata},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use super::Upper;
use crate::{
    error::{Context, Result},
    files,
    sys::xattr,
};

/// overlayfs hides its own namespace from the workload, and ignores the names that it does not know.
const MARK: &[u8] = b"trusted.overlay.lamina.injected";

impl Upper {
    /// Makes sure of a folder at `path`, and returns where that is after symbolic links.
    pub fn make_folder_mount_point(&self, path: &Path) -> Result<PathBuf> {
        self.inject(path, |path| fs::create_dir_all(path))
    }

    /// The same for an empty file.
    pub fn make_file_mount_point(&self, path: &Path) -> Result<PathBuf> {
        self.inject(path, |path| {
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            File::create_new(path).map(drop)
        })
    }

    fn inject(&self, path: &Path, create: impl FnOnce(&Path) -> io::Result<()>) -> Result<PathBuf> {
        let path = files::resolve(path).at(path)?;
        let Some(parent) =
            path.ancestors().find(|ancestor| ancestor.exists()).filter(|&found| found != path)
        else {
            return Ok(path);
        };
        let upper = self.enter()?;
        let counterparts = path.ancestors().filter_map(|ancestor| ancestor.strip_prefix("/").ok());
        let added: Vec<_> =
            counterparts.map(|name| upper.join(name)).filter(|entry| !entry.exists()).collect();

        let modified = fs::metadata(parent).and_then(|parent| parent.modified()).at(parent)?;
        create(&path).at(&path)?;
        // What lands within another mount never reaches the upper.
        let mut landed = added.iter().filter(|entry| entry.exists()).peekable();
        if landed.peek().is_some() {
            File::open(parent)
                .and_then(|parent| parent.set_times(FileTimes::new().set_modified(modified)))
                .at(parent)?;
        }
        landed.try_for_each(|entry| mark(entry)).at(&path)?;
        Ok(path)
    }
}

pub fn mark(entry: &Path) -> io::Result<()> {
    xattr::set(entry, MARK, &fingerprint(entry, &fs::symlink_metadata(entry)?)?)
}

/// Whether the agent made `entry`, and the workload has left its attributes alone.
pub fn is_untouched(entry: &Path, metadata: &Metadata) -> io::Result<bool> {
    xattr::get(entry, MARK)?.map_or(Ok(false), |mark| Ok(mark == fingerprint(entry, metadata)?))
}

fn fingerprint(entry: &Path, metadata: &Metadata) -> io::Result<Vec<u8>> {
    let size = if metadata.is_dir() { 0 } else { metadata.len() };
    let mut note =
        format!("{:o} {}:{} {size}", metadata.mode(), metadata.uid(), metadata.gid()).into_bytes();
    for (name, value) in xattr::portable(entry)? {
        note.extend([&b" "[..], &name, b"=", &value].concat());
    }
    Ok(note)
}
