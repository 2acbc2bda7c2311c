//! Keeps the cache within its budget, and never takes a blob that is in use.
//!
//! A blob is in use while a process holds a [`Pin`] on it, it is mounted, or the record of a sandbox
//! that has not stopped names it. A start pins its blobs until its record is written, and an eviction looks at
//! pins before records, so there is no moment at which it sees neither.
//!
//! The blobs of stopped sandboxes go only as a last resort, and only if the store has them.

mod victims;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::MetadataExt,
    path::Path,
    sync::Arc,
    time::SystemTime,
};

use bytesize::ByteSize;
use lamina_blobstore::Blob;

pub(crate) use self::victims::Usage;
use self::victims::{Holding, Lack, Need, Room};
use crate::{
    Cache, Config, Error, ErrorKind, Result,
    blob_file::locked,
    entry::{self, Entry},
    error::if_found,
    sys,
};

/// Lists the blobs that sandboxes need. It may block.
pub type Needs = Arc<dyn Fn() -> io::Result<Needed> + Send + Sync>;

/// The blobs that sandboxes need.
#[derive(Debug, Default)]
pub struct Needed {
    /// Those of sandboxes that have not stopped.
    pub now: BTreeSet<Blob>,
    /// Those that stopped sandboxes will need to start again.
    pub later: BTreeSet<Blob>,
}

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
            return self.make_room(needs, true).await.map(|()| pin);
        }
        // Other files may have filled the disk. That is no reason to refuse blobs that are here,
        // nor to make their start wait for the store.
        if self.in_folder(free_bytes).await? < self.config.min_free.as_u64()
            && let Err(error) = self.make_room(needs, false).await
        {
            tracing::warn!(%error);
        }
        Ok(pin)
    }

    /// Evicts every blob that no sandbox needs.
    pub async fn prune(&self, needs: Needs) -> Result<Freed> {
        self.in_folder(move |folder| {
            let _barred = entry::bar_pins(folder)?;
            let mut holdings = survey(folder)?;
            let Needed { now, later } = needs()?;
            protect(&mut holdings, now.union(&later), Need::Now);
            evict(holdings.iter().filter(|(_, holding)| holding.need == Need::Unused))
        })
        .await
    }

    /// Opens `blob` if it is whole. It must be pinned, and is not evicted for as long as that stays open.
    pub async fn open_to_mount(&self, blob: &Blob) -> Result<Option<File>> {
        let open = |entry: &Entry| {
            let file = if_found(File::open(entry.whole()))?;
            file.map(|file| sys::mark_mounted(&file).map(|()| file)).transpose()
        };
        if self.is_whole(blob).await? { self.entry(blob).with(open).await } else { Ok(None) }
    }

    /// Keeps `blobs` from eviction, and makes no room for them.
    pub async fn pin(&self, blobs: &[Blob]) -> Result<Pin> {
        let distinct = BTreeSet::from_iter(blobs).into_iter();
        let entries: Vec<_> = distinct.map(|blob| (self.entry(blob), blob.size)).collect();
        self.in_folder(move |folder| {
            let _barred = entry::bar_evictions(folder)?;
            let locks = entries.iter().map(|(entry, size)| mark_used(entry, *size));
            Ok(Pin { _locks: locks.collect::<io::Result<_>>()? })
        })
        .await
    }

    /// Asks the store about each blob of a stopped sandbox before it goes, and with no lock held.
    async fn make_room(&self, needs: Needs, last_resort: bool) -> Result<()> {
        let mut stored = BTreeMap::new();
        loop {
            let (config, needs, known) = (self.config.clone(), needs.clone(), stored.clone());
            let may_go =
                move |blob: &Blob| if last_resort { known.get(blob).copied() } else { Some(false) };
            match self
                .in_folder(move |folder| try_to_make_room(folder, &config, &needs, may_go))
                .await?
            {
                Attempt::Done => return Ok(()),
                Attempt::Lacks(lack) => return Err(self.no_space(&lack)),
                Attempt::Unsure(blobs) => {
                    for blob in blobs {
                        let has_it = self.store.has_blob(&blob).await?;
                        stored.insert(blob, has_it);
                    }
                }
            }
        }
    }

    fn no_space(&self, lack: &Lack) -> Error {
        let Config { max_size, min_free, .. } = self.config;
        let complaint = match *lack {
            Lack::Budget(bytes) => {
                format!("would exceed its `max_size` of {max_size} by {}", ByteSize(bytes))
            }
            Lack::Floor(bytes) => format!(
                "would leave its disk {} short of its `min_free` of {min_free}",
                ByteSize(bytes)
            ),
        };
        let message = format_args!("with only the blobs that it must keep, the cache {complaint}");
        let is_budget = matches!(lack, Lack::Budget(_));
        Error::new(if is_budget { ErrorKind::OverBudget } else { ErrorKind::NoSpace }, message)
    }
}

enum Attempt {
    Done,
    Lacks(Lack),
    /// Nothing has gone, since it is not known whether these may.
    Unsure(Vec<Blob>),
}

/// `may_go` is asked about blobs that only stopped sandboxes need.
fn try_to_make_room(
    folder: &Path,
    config: &Config,
    needs: &Needs,
    may_go: impl Fn(&Blob) -> Option<bool>,
) -> io::Result<Attempt> {
    let _barred = entry::bar_pins(folder)?;
    let mut holdings = survey(folder)?;
    let (budget, floor) = (config.max_size.as_u64(), config.min_free.as_u64());
    let room = Room { budget, floor, free: free_bytes(folder)? };
    if room.victims(&holdings).is_ok_and(|victims| victims.is_empty()) {
        return Ok(Attempt::Done);
    }
    let Needed { now, later } = needs()?;
    protect(&mut holdings, &later, Need::Later);
    let kept = later.iter().filter(|blob| may_go(blob) == Some(false));
    protect(&mut holdings, now.iter().chain(kept), Need::Now);
    let victims = match room.victims(&holdings) {
        Ok(victims) => victims,
        Err(lack) => return Ok(Attempt::Lacks(lack)),
    };
    let going = BTreeSet::from_iter(victims.iter().map(|(entry, _)| (&entry.scope, entry.id)));
    let is_unsure = |it: &Blob| going.contains(&(&it.scope, it.id)) && may_go(it).is_none();
    let unsure = Vec::from_iter(later.into_iter().filter(is_unsure));
    if unsure.is_empty() {
        evict(victims).map(|_| Attempt::Done)
    } else {
        Ok(Attempt::Unsure(unsure))
    }
}

pub(crate) fn usage(folder: &Path) -> io::Result<Usage> {
    survey(folder).map(|holdings| victims::usage(&holdings))
}

pub(crate) fn free_bytes(folder: &Path) -> io::Result<u64> {
    let disk = rustix::fs::statvfs(folder)?;
    Ok(disk.f_bavail.saturating_mul(disk.f_frsize))
}

pub(crate) fn mark_used(entry: &Entry, size: u64) -> io::Result<File> {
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
    let is_mounted = if_found(File::open(entry.whole()).and_then(|it| sys::is_mounted(&it)))?;
    let need = if in_use || is_mounted == Some(true) { Need::Now } else { Need::Unused };
    Ok(Holding { size, allocated, last_use, need })
}

fn protect<'a>(
    holdings: &mut [(Entry, Holding)],
    needed: impl IntoIterator<Item = &'a Blob>,
    need: Need,
) {
    let needed: BTreeSet<_> = needed.into_iter().map(|blob| (&blob.scope, blob.id)).collect();
    for (entry, holding) in holdings {
        if needed.contains(&(&entry.scope, entry.id)) {
            holding.need = holding.need.max(need);
        }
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
