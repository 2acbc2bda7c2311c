//! Objects under keys. A write is atomic, and every later read and listing sees it.

mod folder;
mod s3;

use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use futures::FutureExt;
use opentelemetry::{KeyValue, global, metrics::Counter};
use serde::{Serialize, de::DeserializeOwned};
use tracing::Instrument;

use self::folder::Folder;
pub(crate) use self::s3::S3;
use crate::{Location, Result, blob::Codec, key::Key, versioned};

/// How many requests one operation keeps in flight.
pub(crate) const PARALLEL_REQUESTS: usize = 16;

static REQUESTS: LazyLock<Counter<u64>> = LazyLock::new(|| {
    let meter = global::meter("lamina");
    meter.u64_counter("lamina.store.requests").with_description("Requests to the store").build()
});

/// Stands for an object's content, as it was when it was read.
pub(crate) type Tag = String;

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

/// Whether what has been written is worth its place in the page cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reuse {
    Likely,
    Unlikely,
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
            Self::Folder(folder) => observed("get", key, folder.run(key, Folder::get)).await,
            Self::S3(_) => Ok(self.get_tagged(key).await?.map(|(bytes, _)| bytes)),
        }
    }

    pub async fn get_tagged(&self, key: &Key) -> Result<Option<(Bytes, Tag)>> {
        match self {
            Self::Folder(folder) => observed("get", key, folder.run(key, Folder::get_tagged)).await,
            Self::S3(s3) => observed("get", key, s3.get(key)).await,
        }
    }

    /// The object's size, if it exists.
    pub async fn size(&self, key: &Key) -> Result<Option<u64>> {
        match self {
            Self::Folder(folder) => observed("size", key, folder.run(key, Folder::size)).await,
            Self::S3(s3) => observed("size", key, s3.size(key)).await,
        }
    }

    /// Stores the concatenation of `parts`.
    pub async fn put(&self, key: &Key, parts: Vec<Bytes>, durability: Durability) -> Result<()> {
        match self {
            Self::Folder(folder) => {
                let put = folder.run(key, move |folder, key| folder.put(key, &parts, durability));
                observed("put", key, put).await
            }
            Self::S3(s3) => observed("put", key, s3.put(key, parts.concat().into())).await,
        }
    }

    /// Stores `bytes` only in place of the content `replaced`, or of nothing, and says if it has.
    pub async fn swap(&self, key: &Key, replaced: Option<Tag>, bytes: Bytes) -> Result<bool> {
        match self {
            Self::Folder(folder) => {
                let swap = folder.run(key, move |folder, key| folder.swap(key, replaced, bytes));
                observed("swap", key, swap).await
            }
            Self::S3(s3) => observed("swap", key, s3.swap(key, replaced, bytes)).await,
        }
    }

    /// Makes objects of one folder durable.
    pub async fn sync(&self, keys: Vec<Key>, reuse: Reuse) -> Result<()> {
        match (self, keys.first().cloned()) {
            (Self::Folder(folder), Some(first)) => {
                folder.run(&first, move |folder, _| folder.sync(&keys, reuse)).await
            }
            _ => Ok(()),
        }
    }

    /// Deleting what does not exist succeeds.
    pub async fn delete(&self, key: &Key) -> Result<()> {
        match self {
            Self::Folder(folder) => observed("delete", key, folder.run(key, Folder::delete)).await,
            Self::S3(s3) => observed("delete", key, s3.delete(key)).await,
        }
    }

    /// Deletes the object only if its content is still that of `tag`.
    pub async fn delete_tagged(&self, key: &Key, tag: Tag) -> Result<()> {
        match self {
            Self::Folder(folder) => {
                let delete = folder.run(key, |folder, key| folder.delete_tagged(key, tag));
                observed("delete", key, delete).await
            }
            Self::S3(s3) => observed("delete", key, s3.delete_tagged(key, tag)).await,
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
                let page = root.run(folder, move |root, key| root.page(key, after.as_ref(), limit));
                observed("list", folder, page).await
            }
            Self::S3(s3) => observed("list", folder, s3.page(folder, after, limit)).await,
        }
    }

    /// The folders right under `folder`.
    pub async fn folders(&self, folder: &Key) -> Result<Vec<Key>> {
        match self {
            Self::Folder(root) => {
                observed("list", folder, root.run(folder, |root, key| root.folders(key))).await
            }
            Self::S3(s3) => observed("list", folder, s3.folders(folder)).await,
        }
    }

    pub async fn list(&self, folder: &Key) -> Result<Vec<Object>> {
        self.page(folder, None, usize::MAX).await
    }

    /// Adds up `weigh` of the size of each object under `folder`.
    pub async fn sum(&self, folder: &Key, weigh: impl Fn(u64) -> u64) -> Result<u64> {
        let limit = match self {
            // Each of its pages costs a walk of the whole folder.
            Self::Folder(_) => usize::MAX,
            Self::S3(_) => 10_000,
        };
        let (mut sum, mut after) = (0, None);
        loop {
            let mut page = self.page(folder, after, limit).await?;
            sum += page.iter().map(|object| weigh(object.size)).sum::<u64>();
            if page.len() < limit {
                return Ok(sum);
            }
            after = page.pop().map(|object| object.key);
        }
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
        self.get(key).await?.map(|json| versioned::decode(key, &json)).transpose()
    }

    pub async fn put_record(&self, key: &Key, record: &impl Serialize) -> Result<()> {
        self.put(key, vec![versioned::encode(key, record)?], Durability::Now).await
    }
}

/// Gives a request its span, and counts it.
fn observed<T>(
    operation: &'static str,
    key: &Key,
    request: impl Future<Output = Result<T>>,
) -> impl Future<Output = Result<T>> {
    let count = move |result: &Result<T>| {
        let outcome = KeyValue::new("outcome", if result.is_ok() { "ok" } else { "error" });
        REQUESTS.add(1, &[KeyValue::new("operation", operation), outcome]);
    };
    let span = tracing::info_span!("store", otel.kind = "client", operation, %key);
    // The SDK's futures are large, and each caller's would hold several.
    Box::pin(request).inspect(count).instrument(span)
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
