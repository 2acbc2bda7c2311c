//! Keeps the cache within its budget, and never takes a blob that is in use.
//!
//! A blob is in use while a process holds a [`Pin`] on it, or a sandbox's record names it. A start
//! pins its blobs until its record is written, and an eviction looks at pins before records, so
//! there is no moment at which it sees neither.

mod plan;

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::MetadataExt,
    path::Path,
    sync::Arc,
    time::SystemTime,
};

use bytesize::ByteSize;
use lamina_blobstore::Blob;

use self::plan::{Holding, Room};
use crate::{
    Cache, Error, ErrorKind, Result,
    blob_file::locked,
    entry::{self, Entry},
    error::if_found,
};

/// Lists the blobs that sandboxes need. It may block.
pub type Needs = Arc<dyn Fn() -> io::Result<Vec<Blob>> + Send + Sync>;

/// Keeps blobs from eviction, and their room reserved, until it is dropped.
#[derive(Debug)]
pub struct Pin {
    _locks: Vec<File>,
}

/// What was evicted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Freed {
    /// How many blobs.
    pub blobs: u64,
    /// What they took on the disk.
    pub bytes: u64,
}

impl Cache {
    /// Pins `blobs`, and evicts the least recently used others until those that are missing fit.
    pub async fn reserve(&self, blobs: &[Blob], needs: Needs) -> Result<Pin> {
        let pin = self.pin(blobs).await?;
        if self.whole_among(blobs).await?.contains(&false) {
            return self.make_room(needs).await.map(|()| pin);
        }
        // Other files may have filled the disk. That is no reason to refuse blobs that are here.
        if self.in_folder(free_bytes).await? < self.config.min_free.as_u64()
            && let Err(error) = self.make_room(needs).await
        {
            tracing::warn!(%error);
        }
        Ok(pin)
    }

    /// Evicts every blob that is not in use.
    pub async fn prune(&self, needs: Needs) -> Result<Freed> {
        self.in_folder(move |folder| {
            let _barred = entry::bar_pins(folder)?;
            let mut holdings = survey(folder)?;
            protect(&mut holdings, &needs()?);
            evict(holdings.iter().filter(|(_, holding)| !holding.in_use))
        })
        .await
    }

    pub(crate) async fn pin(&self, blobs: &[Blob]) -> Result<Pin> {
        let distinct = BTreeSet::from_iter(blobs).into_iter();
        let entries: Vec<_> = distinct.map(|blob| (self.entry(blob), blob.size)).collect();
        self.in_folder(move |folder| {
            let _barred = entry::bar_evictions(folder)?;
            let locks = entries.iter().map(|(entry, size)| mark_used(entry, *size));
            Ok(Pin { _locks: locks.collect::<io::Result<_>>()? })
        })
        .await
    }

    async fn make_room(&self, needs: Needs) -> Result<()> {
        let (budget, floor) = (self.config.max_size, self.config.min_free);
        let lacking = self.in_folder(move |folder| {
            let _barred = entry::bar_pins(folder)?;
            let mut holdings = survey(folder)?;
            let free = free_bytes(folder)?;
            let room = Room { budget: budget.as_u64(), floor: floor.as_u64(), free };
            if room.victims(&holdings).is_ok_and(|victims| victims.is_empty()) {
                return Ok(None);
            }
            protect(&mut holdings, &needs()?);
            match room.victims(&holdings) {
                Ok(victims) => evict(victims).map(|_| None),
                Err(lack) => Ok(Some(lack)),
            }
        });
        let complaint = match lacking.await? {
            None => return Ok(()),
            Some(plan::Lack::Budget(bytes)) => {
                format!("would exceed its `max_size` of {budget} by {}", ByteSize(bytes))
            }
            Some(plan::Lack::Floor(bytes)) => {
                format!(
                    "would leave its disk {} short of its `min_free` of {floor}",
                    ByteSize(bytes)
                )
            }
        };
        let message = format_args!("with only the blobs that are in use, the cache {complaint}");
        Err(Error::new(ErrorKind::NoSpace, message))
    }
}

fn free_bytes(folder: &Path) -> io::Result<u64> {
    let disk = rustix::fs::statvfs(folder)?;
    Ok(disk.f_bavail.saturating_mul(disk.f_frsize))
}

fn mark_used(entry: &Entry, size: u64) -> io::Result<File> {
    entry.create_folders()?;
    let mut mark = File::options().write(true).create(true).truncate(false).open(entry.used())?;
    mark.lock_shared()?;
    // Rewriting it would fail on a full disk, where a whole blob is still of use.
    if mark.metadata()?.len() == 0 {
        mark.write_all(size.to_string().as_bytes())?;
    }
    mark.set_modified(SystemTime::now()).map(|()| mark)
}

fn survey(folder: &Path) -> io::Result<Vec<(Entry, Holding)>> {
    Entry::all(folder)?.into_iter().map(|entry| holding(&entry).map(|it| (entry, it))).collect()
}

fn holding(entry: &Entry) -> io::Result<Holding> {
    let mark = if_found(File::open(entry.used()))?;
    let in_use = mark.as_ref().is_some_and(|mark| mark.try_lock().is_err());
    let last_use = mark.map(|mark| mark.metadata()?.modified()).transpose()?;
    let file = if_found(fs::metadata(entry.data()).or_else(|_| fs::metadata(entry.whole())))?;
    let (size, allocated) = match file {
        Some(file) => (file.len(), file.len().min(file.blocks() * 512)),
        None if in_use => (fs::read_to_string(entry.used())?.parse().unwrap_or(0), 0),
        None => (0, 0),
    };
    Ok(Holding { size, allocated, last_use, in_use })
}

fn protect(holdings: &mut [(Entry, Holding)], needed: &[Blob]) {
    let needed: BTreeSet<_> = needed.iter().map(|blob| (&blob.scope, blob.id)).collect();
    for (entry, holding) in holdings {
        holding.in_use |= needed.contains(&(&entry.scope, entry.id));
    }
}

fn evict<'a>(victims: impl IntoIterator<Item = &'a (Entry, Holding)>) -> io::Result<Freed> {
    let mut freed = Freed::default();
    for (entry, holding) in victims {
        let _lock = locked(&entry.blobs_folder())?;
        // The state folder lists the blob, so it goes last.
        if_found(fs::remove_file(entry.whole()))?;
        fs::remove_dir_all(entry.state_folder())?;
        freed.blobs += u64::from(holding.size > 0);
        freed.bytes += holding.allocated;
    }
    Ok(freed)
}
