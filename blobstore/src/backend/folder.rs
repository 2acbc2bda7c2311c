//! A store in a folder, which any number of processes may share.

use std::{
    fs::{self, File},
    io::{self, ErrorKind::NotFound, Read, Write},
    os::unix::fs::{DirBuilderExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use rustix::fs::{Advice, fadvise};

use super::{Durability, Object, Reuse, Tag, blocking};
use crate::{Error, Result, key::Key};

/// Where objects are written before they get their names.
const STAGING: &str = "staging";
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);
/// What is this large is on its way into a host's cache, and should not be in memory twice.
const BULK_BYTES: usize = 256 << 10;

#[derive(Debug)]
pub(crate) struct Folder {
    root: PathBuf,
}

impl Folder {
    pub fn new(root: &Path) -> Self {
        Self { root: root.into() }
    }

    pub async fn run<T: Send + 'static>(
        self: &Arc<Self>,
        key: &Key,
        work: impl FnOnce(&Self, &Key) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let (folder, key) = (Arc::clone(self), key.clone());
        blocking(move || work(&folder, &key).map_err(|e| Error::io(folder.root.display(), &e)))
            .await
    }

    fn path(&self, key: &Key) -> PathBuf {
        self.root.join(key.as_str())
    }

    pub fn get(&self, key: &Key) -> io::Result<Option<Bytes>> {
        let Some(mut file) = if_found(File::open(self.path(key)))? else { return Ok(None) };
        let mut bytes = Vec::new();
        if file.read_to_end(&mut bytes)? >= BULK_BYTES {
            fadvise(&file, 0, None, Advice::DontNeed)?;
        }
        Ok(Some(bytes.into()))
    }

    pub fn get_tagged(&self, key: &Key) -> io::Result<Option<(Bytes, Tag)>> {
        Ok(self.get(key)?.map(|bytes| (bytes.clone(), blake3::hash(&bytes).to_string())))
    }

    pub fn swap(&self, key: &Key, replaced: Option<Tag>, bytes: Bytes) -> io::Result<bool> {
        self.if_unchanged(key, replaced, || self.put(key, &[bytes], Durability::Now))
    }

    pub fn delete_tagged(&self, key: &Key, tag: Tag) -> io::Result<()> {
        self.if_unchanged(key, Some(tag), || self.delete(key)).map(drop)
    }

    fn if_unchanged(
        &self,
        key: &Key,
        tag: Option<Tag>,
        change: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<bool> {
        let root_lock = in_folder(&self.root, || File::open(&self.root))?;
        root_lock.lock()?;
        if self.get_tagged(key)?.map(|(_, tag)| tag) != tag {
            return Ok(false);
        }
        change().map(|()| true)
    }

    pub fn size(&self, key: &Key) -> io::Result<Option<u64>> {
        Ok(if_found(fs::metadata(self.path(key)))?.map(|metadata| metadata.len()))
    }

    pub fn put(&self, key: &Key, parts: &[Bytes], durability: Durability) -> io::Result<()> {
        let staging = self.root.join(STAGING);
        let mut builder = tempfile::Builder::new();
        // The umask decides whether the group may use the store.
        builder.permissions(fs::Permissions::from_mode(0o666));
        let mut file = in_folder(&staging, || builder.tempfile_in(&staging))?;
        parts.iter().try_for_each(|part| file.write_all(part))?;
        match durability {
            Durability::Now => file.as_file().sync_data()?,
            // Starts the write to disk without waiting for it. Dirty pages stay in memory.
            Durability::Later => fadvise(&file, 0, None, Advice::DontNeed)?,
        }

        let path = self.path(key);
        in_folder(parent(&path), || fs::rename(&file, &path))?;
        file.disable_cleanup(true);
        if durability == Durability::Now { sync_folder(parent(&path)) } else { Ok(()) }
    }

    pub fn sync(&self, keys: &[Key], reuse: Reuse) -> io::Result<()> {
        for key in keys {
            let file = File::open(self.path(key))?;
            file.sync_data()?;
            if reuse == Reuse::Unlikely {
                fadvise(&file, 0, None, Advice::DontNeed)?;
            }
        }
        keys.first().map_or(Ok(()), |key| sync_folder(parent(&self.path(key))))
    }

    pub fn delete(&self, key: &Key) -> io::Result<()> {
        let path = self.path(key);
        if_found(fs::remove_file(&path))?;
        // Folders go with their last object, down to v1/<scope>/<kind>, which stays.
        let depth = key.as_str().matches('/').count().saturating_sub(3);
        for folder in path.ancestors().skip(1).take(depth) {
            if fs::remove_dir(folder).is_err() {
                break;
            }
        }
        Ok(())
    }

    pub fn clear_staging(&self) -> io::Result<()> {
        for entry in if_found(fs::read_dir(self.root.join(STAGING)))?.into_iter().flatten() {
            let path = entry?.path();
            let modified = if_found(fs::metadata(&path).and_then(|metadata| metadata.modified()))?;
            if modified.is_some_and(|time| time + ABANDONED_AFTER < SystemTime::now()) {
                if_found(fs::remove_file(path))?;
            }
        }
        Ok(())
    }

    pub fn page(&self, folder: &Key, after: Option<&Key>, limit: usize) -> io::Result<Vec<Object>> {
        let mut objects = Vec::new();
        let mut folders = vec![folder.clone()];
        while let Some(folder) = folders.pop() {
            for entry in if_found(fs::read_dir(self.path(&folder)))?.into_iter().flatten() {
                let entry = entry?;
                let key = folder.join(entry.file_name().display());
                if entry.file_type()?.is_dir() {
                    folders.push(key.join('/'));
                } else if after.is_none_or(|after| key > *after)
                    && let Some(metadata) = if_found(entry.metadata())?
                {
                    objects.push(Object { key, size: metadata.len() });
                }
            }
        }
        objects.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        objects.truncate(limit);
        Ok(objects)
    }

    pub fn folders(&self, folder: &Key) -> io::Result<Vec<Key>> {
        let mut folders = Vec::new();
        for entry in if_found(fs::read_dir(self.path(folder)))?.into_iter().flatten() {
            let entry = entry?;
            if entry.file_type()?.is_dir() {
                folders.push(folder.join(entry.file_name().display()).join('/'));
            }
        }
        Ok(folders)
    }
}

fn if_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == NotFound => Ok(None),
        other => other.map(Some),
    }
}

fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

fn sync_folder(folder: &Path) -> io::Result<()> {
    if_found(File::open(folder))?.map_or(Ok(()), |folder| folder.sync_all())
}

/// Runs `create`, making `folder` if it is missing. A delete may remove it again at any moment.
fn in_folder<T>(folder: &Path, mut create: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    const ATTEMPTS: usize = 8;
    for _ in 0..ATTEMPTS {
        if let Some(created) = if_found(create())? {
            return Ok(created);
        }
        let missing = folder.ancestors().take_while(|folder| !folder.exists()).count();
        // Others stay out, as VMMs that run as users of their own must.
        if_found(fs::DirBuilder::new().recursive(true).mode(0o770).create(folder))?;
        folder.ancestors().skip(1).take(missing).try_for_each(sync_folder)?;
    }
    create()
}
