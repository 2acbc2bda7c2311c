//! Takes a blob from a builder in this process as that converts it, which spares a fetch.
//!
//! The blob's size is unknown until its end, so nothing can be evicted for it. Where room is short,
//! or anything else goes wrong, the copy is dropped and the blob is fetched as usual.

use std::{
    fs::{self, File},
    io,
    os::{
        fd::AsRawFd,
        unix::fs::{FileExt, PermissionsExt},
    },
    sync::Arc,
};

use lamina_blobstore::{Blob, BlobCopy, ChunkList, Copier};
use rustix::fs::{Advice, AtFlags, CWD, Mode, OFlags, fadvise, linkat, openat};

use crate::{
    Cache,
    blob_file::locked,
    entry,
    eviction::{self, Usage},
};

/// A copy leaves so many times `min_free`. The store may be on the same disk, and cannot evict.
const HEADROOM: u64 = 10;

struct EarlyCopy {
    cache: Cache,
    draft: io::Result<Draft>,
}

struct Draft {
    /// It has no name, so no crash leaves it behind.
    file: File,
    size: u64,
    /// That of the other blobs, when this one began.
    others: Usage,
}

impl Cache {
    /// For a builder whose blobs this cache is about to need.
    pub fn copier(&self) -> Copier {
        let cache = self.clone();
        Arc::new(move |head_size| {
            let draft = Draft::new(&cache, head_size as u64);
            Box::new(EarlyCopy { cache: cache.clone(), draft })
        })
    }
}

impl BlobCopy for EarlyCopy {
    fn append(&mut self, bytes: &[u8]) {
        if let Ok(draft) = &mut self.draft
            && let Err(error) = draft.append(&self.cache, bytes)
        {
            self.draft = Err(error);
        }
    }

    fn finish(self: Box<Self>, head: &[u8], blob: &Blob, chunks: &ChunkList) {
        if let Err(error) = self.draft.and_then(|it| it.publish(&self.cache, head, blob, chunks)) {
            tracing::debug!(%error, blob = %blob.id, "the blob must be fetched");
        }
    }
}

impl Draft {
    fn new(cache: &Cache, head_size: u64) -> io::Result<Self> {
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let file = openat(entry::open_root(&cache.folder)?, ".", flags, Mode::RUSR)?.into();
        Ok(Self { file, size: head_size, others: eviction::usage(&cache.folder)? })
    }

    fn check_room(&self, Cache { folder, config, .. }: &Cache) -> io::Result<()> {
        let floor = config.min_free.as_u64().saturating_mul(HEADROOM);
        let fits = self.others.size + self.size <= config.max_size.as_u64()
            && eviction::free_bytes(folder)? >= floor.saturating_add(self.others.to_come);
        fits.then_some(()).ok_or(io::ErrorKind::StorageFull.into())
    }

    fn append(&mut self, cache: &Cache, bytes: &[u8]) -> io::Result<()> {
        self.check_room(cache)?;
        self.file.write_all_at(bytes, self.size)?;
        // The pages are dirty, so this only starts their write, which shortens the final sync.
        fadvise(&self.file, self.size, None, Advice::DontNeed)?;
        self.size += bytes.len() as u64;
        Ok(())
    }

    fn publish(
        mut self,
        cache: &Cache,
        head: &[u8],
        blob: &Blob,
        chunks: &ChunkList,
    ) -> io::Result<()> {
        if self.size != blob.size {
            return Err(io::Error::other("its head is not of the size that was announced"));
        }
        self.file.write_all_at(head, 0)?;
        self.file.set_permissions(fs::Permissions::from_mode(0o444))?;
        self.file.sync_data()?;

        let (entry, _barred) = (cache.entry(blob), entry::bar_pins(&cache.folder)?);
        self.others = eviction::usage(&cache.folder)?;
        self.check_room(cache)?;
        eviction::mark_used(&entry, blob.size)?;
        let _lock = locked(&entry.blobs_folder())?;
        if entry.data().try_exists()? || entry.whole().try_exists()? {
            return Err(io::ErrorKind::AlreadyExists.into());
        }
        fs::write(entry.chunks(), chunks.encode())?;
        let unnamed = format!("/proc/self/fd/{}", self.file.as_raw_fd());
        Ok(linkat(CWD, unnamed, CWD, entry.whole(), AtFlags::SYMLINK_FOLLOW)?)
    }
}
