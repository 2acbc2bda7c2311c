//! The packed device: the cache's own blob files, mapped end to end inside the VMM.
//!
//! The VMM is given an empty placeholder, and the preload library maps the blobs over it.

mod remap;
#[cfg(test)]
mod tests;

use std::{
    fs::File,
    ops::Range,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd},
        unix::{fs::MetadataExt, net::UnixDatagram},
    },
    path::{Path, PathBuf},
};

use lamina_host_common::{Context, Error, Result};

pub use self::remap::Remapper;
use crate::{
    child::{inherited_path, memory_file},
    hardware::page_bytes,
    placeholder::Placeholder,
};

static PRELOAD: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/liblamina_preload.so"));

/// What a VMM must inherit to map the pack.
pub(crate) struct Pack {
    preload: File,
    placeholder: Placeholder,
    files: Vec<File>,
    layout: Layout,
    places: Vec<Range<u64>>,
    /// Our end and the VMM's, for a [`Remapper`].
    sockets: (UnixDatagram, UnixDatagram),
}

impl Pack {
    /// Takes each blob's path and size. The rest of a blob's last page reads as zeros.
    pub fn open(blobs: &[(PathBuf, u64)], device_bytes: u64) -> Result<Self> {
        let (mut files, mut layout, mut places, mut start) = (vec![], vec![], vec![], 0);
        for (path, size) in blobs {
            let (file, extent) = open_blob(path, *size)?;
            places.push(start..start + size);
            start += extent.size;
            layout.push(extent);
            files.push(file);
        }
        Ok(Self {
            preload: memory_file("lamina-preload", &[PRELOAD])?,
            placeholder: Placeholder::new("lamina-pack", device_bytes)?,
            files,
            layout: Layout(layout),
            places,
            sockets: UnixDatagram::pair().doing(|| "make the pack's socket")?,
        })
    }

    pub fn placeholder_path(&self) -> String {
        inherited_path(&self.placeholder.file)
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let files = [&self.preload, &self.placeholder.file].into_iter().chain(&self.files);
        files.map(AsFd::as_fd).chain([self.sockets.1.as_fd()])
    }

    pub fn environment(&self) -> [(&'static str, String); 3] {
        let mut pack = self.placeholder.identity.clone();
        for (file, extent) in self.files.iter().zip(&self.layout.0) {
            pack += &format!(" {}:{}", file.as_raw_fd(), extent.size);
        }
        [
            ("LD_PRELOAD", inherited_path(&self.preload)),
            ("LAMINA_PACK", pack),
            ("LAMINA_REMAP", self.sockets.1.as_raw_fd().to_string()),
        ]
    }

    /// What is still of use once the VMM has started.
    pub fn hand_over(self) -> Result<(Layout, Remapper)> {
        Ok((self.layout, Remapper::new(self.sockets.0, self.places)?))
    }
}

/// Reading past the end of a mapped file would kill the VMM.
fn open_blob(path: &Path, size: u64) -> Result<(File, Extent)> {
    let file = File::open(path).at("open", path)?;
    let found = file.metadata().at("inspect", path)?;
    if found.len() != size {
        return Err(Error::Damaged(
            path.into(),
            format!("it has {} bytes, not {size}", found.len()),
        ));
    }
    Ok((file, Extent { inode: found.ino(), size: size.next_multiple_of(page_bytes()) }))
}

/// What the VMM's memory map must show. Device numbers are left out, since overlayfs and btrfs
/// report others there than in `stat`.
pub(crate) struct Layout(Vec<Extent>);

#[derive(Clone, Copy, PartialEq)]
struct Extent {
    inode: u64,
    size: u64,
}

impl Layout {
    /// Checks the text of `/proc/PID/maps`. Without the blobs the guest would read only zeros.
    pub fn check(&self, maps: &str) -> Result<()> {
        let mappings: Vec<_> = maps.lines().filter_map(shared_mapping).collect();
        let is_pack = |window: &[(u64, Extent)]| {
            window.iter().map(|(_, extent)| extent).eq(&self.0)
                && window.windows(2).all(|pair| pair[0].0 + pair[0].1.size == pair[1].0)
        };
        if self.0.is_empty() || mappings.windows(self.0.len()).any(is_pack) {
            return Ok(());
        }
        Err(Error::Boot(
            "the VMM did not map the image's blobs, so it ignores the preload library: it must be dynamically \
             linked, not setuid, and not wrapped in anything that drops LD_PRELOAD"
                .into(),
        ))
    }
}

/// The address and extent of a line that maps a file from its start, shared and read-only.
fn shared_mapping(line: &str) -> Option<(u64, Extent)> {
    let [range, "r--s", "00000000", _device, inode] =
        line.split_whitespace().take(5).collect::<Vec<_>>()[..]
    else {
        return None;
    };
    let (start, end) = range.split_once('-')?;
    let (start, end) = (u64::from_str_radix(start, 16).ok()?, u64::from_str_radix(end, 16).ok()?);
    Some((start, Extent { inode: inode.parse().ok()?, size: end.checked_sub(start)? }))
}
