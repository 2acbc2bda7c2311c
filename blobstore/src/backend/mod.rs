//! Objects under keys. A write is atomic, and every later read and listing sees it.

mod folder;
mod s3;

use std::sync::Arc;

use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};

use self::folder::Folder;
pub(crate) use self::s3::S3;
use crate::{Error, Location, Result, blob::Codec, error::Flaw, key::Key, record};

/// How many requests one operation keeps in flight.
pub(crate) const PARALLEL_REQUESTS: usize = 16;

/// An entry of a listing.
#[derive(Debug)]
pub(crate) struct Object {
    pub key: Key,
    pub size: u64,
}

/// Whether a write must outlast a power cut by the time it returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Durability {
    Now,
    /// Only after [`Backend::sync`]. Until then a power cut may leave the object cut short.
    Later,
}

#[derive(Clone, Debug)]
pub(crate) enum Backend {
    Folder(Arc<Folder>),
    S3(Arc<S3>),
}

impl Backend {
    pub async fn open(location: &Location) -> Self {
        match location {
            Location::Folder(path) => Self::Folder(Arc::new(Folder::new(path))),
            Location::S3 { bucket, prefix } => {
                Self::S3(Arc::new(S3::from_environment(bucket, prefix).await))
            }
        }
    }

    /// Compression pays for itself over a network. On a local disk it would double a pull's time.
    pub fn codec(&self) -> Codec {
        match self {
            Self::Folder(_) => Codec::Plain,
            Self::S3(_) => Codec::Zstd,
        }
    }

    pub async fn get(&self, key: &Key) -> Result<Option<Bytes>> {
        match self {
            Self::Folder(folder) => folder.run(key, Folder::get).await,
            Self::S3(s3) => s3.get(key).await,
        }
    }

    /// The object's size, if it exists.
    pub async fn size(&self, key: &Key) -> Result<Option<u64>> {
        match self {
            Self::Folder(folder) => folder.run(key, Folder::size).await,
            Self::S3(s3) => s3.size(key).await,
        }
    }

    /// Stores the concatenation of `parts`.
    pub async fn put(&self, key: &Key, parts: Vec<Bytes>, durability: Durability) -> Result<()> {
        match self {
            Self::Folder(folder) => {
                folder.run(key, move |folder, key| folder.put(key, &parts, durability)).await
            }
            Self::S3(s3) => s3.put(key, parts.concat().into()).await,
        }
    }

    /// Makes objects of one folder durable.
    pub async fn sync(&self, keys: Vec<Key>) -> Result<()> {
        match (self, keys.first().cloned()) {
            (Self::Folder(folder), Some(first)) => {
                folder.run(&first, move |folder, _| folder.sync(&keys)).await
            }
            _ => Ok(()),
        }
    }

    /// Deleting what does not exist succeeds.
    pub async fn delete(&self, key: &Key) -> Result<()> {
        match self {
            Self::Folder(folder) => folder.run(key, Folder::delete).await,
            Self::S3(s3) => s3.delete(key).await,
        }
    }

    /// Up to `limit` objects at any depth under `folder`, in order of key, starting past `after`.
    pub async fn page(
        &self,
        folder: &Key,
        after: Option<Key>,
        limit: usize,
    ) -> Result<Vec<Object>> {
        match self {
            Self::Folder(root) => {
                root.run(folder, move |root, key| root.page(key, after.as_ref(), limit)).await
            }
            Self::S3(s3) => s3.page(folder, after, limit).await,
        }
    }

    pub async fn list(&self, folder: &Key) -> Result<Vec<Object>> {
        self.page(folder, None, usize::MAX).await
    }

    /// Removes what writers that died have left half written.
    pub async fn clear_staging(&self) -> Result<()> {
        match self {
            Self::Folder(folder) => {
                folder.run(&Key::root(), |folder, _| folder.clear_staging()).await
            }
            Self::S3(_) => Ok(()),
        }
    }

    pub async fn get_record<T: DeserializeOwned>(&self, key: &Key) -> Result<Option<T>> {
        let record = self.get(key).await?.map(|json| record::decode(&json));
        record.transpose().map_err(|flaw| Error::unreadable(key, flaw))
    }

    pub async fn put_record(&self, key: &Key, record: &impl Serialize) -> Result<()> {
        let json = record::encode(record).map_err(|e| Error::unreadable(key, Flaw::damaged(e)))?;
        self.put(key, vec![json], Durability::Now).await
    }
}

/// Runs `work` off the async workers.
pub(crate) async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await.map_err(|error| error.try_into_panic()) {
        Ok(value) => value,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and is about to drop this task too.
        Err(Err(_)) => std::future::pending().await,
    }
}
