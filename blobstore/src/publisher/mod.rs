//! Writing to a store, safely beside garbage collection.

mod writer;

use std::{
    collections::HashSet,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use bytes::Bytes;
use lamina_types::{ChunkId, Digest, Platform, SandboxId, Scope, Tenant};
use serde::{Serialize, de::DeserializeOwned};
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;

pub use self::writer::{BlobCopy, BlobWriter, Copier};
use crate::{
    Blob, Error, ErrorKind, ImageRecord, LayerRecord, Quotas, RefRecord, Result, Revision,
    SnapshotRecord, Store, StoredImage,
    backend::{Durability, blocking},
    custody::UPLOAD_TERM,
    gc::InUse,
    key::Key,
    lease::Lease,
    marked::Marked,
    quota::{Charge, Meter},
    record::HoldRecord,
    versioned,
};

/// One pull, import or commit. What it writes or finds stays in the store while any clone of it
/// lives. After that only a ref keeps it, so write blobs, then layers, then the image, then the ref.
#[derive(Clone, Debug)]
pub struct Publisher(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    store: Store,
    runtime: Handle,
    lease: Lease,
    in_use: Arc<InUse>,
    _following_rounds: AbortOnDropHandle<()>,
    quotas: Option<Arc<Quotas>>,
    /// The markers that `Store::verify` has left.
    damaged: Mutex<HashSet<Key>>,
}

impl Store {
    /// Starts to write, with no limit.
    pub async fn publisher(&self) -> Result<Publisher> {
        self.start_publisher(None, None).await
    }

    /// Starts to write within `quotas`. A collection that has to wait for it names it as `work`.
    pub async fn publisher_for(&self, work: String, quotas: Arc<Quotas>) -> Result<Publisher> {
        self.start_publisher(Some(work), Some(quotas)).await
    }

    async fn start_publisher(
        &self,
        work: Option<String>,
        quotas: Option<Arc<Quotas>>,
    ) -> Result<Publisher> {
        // The lease comes first: a second pass either waits for it, or has its list out already.
        let lease = Lease::take(self, &Key::publishers(), work).await?;
        let markers = Key::damaged();
        let (marked, damaged) =
            tokio::try_join!(Marked::current(self), self.backend.list(&markers))?;
        if let Some(marked) = &marked {
            lease.acknowledger().acknowledge(&marked.round);
        }
        let in_use = Arc::new(InUse::new(self.clone(), marked));
        let following = tokio::spawn(in_use.clone().follow_rounds(lease.acknowledger()));
        Ok(Publisher(Arc::new(Inner {
            store: self.clone(),
            runtime: Handle::current(),
            lease,
            in_use,
            _following_rounds: AbortOnDropHandle::new(following),
            quotas,
            damaged: Mutex::new(damaged.into_iter().map(|marker| marker.key).collect()),
        })))
    }
}

impl Publisher {
    /// The store that it writes to.
    pub fn store(&self) -> &Store {
        &self.0.store
    }

    /// A converted layer, unless it is missing or known to be damaged.
    pub async fn layer(
        &self,
        scope: &Scope,
        digest: Digest,
        revision: Revision,
    ) -> Result<Option<LayerRecord>> {
        let layer: Option<LayerRecord> = self.reuse(&Key::layer(scope, digest, revision)).await?;
        Ok(layer.filter(|layer| self.is_sound(&layer.blob)))
    }

    /// A converted image, unless it is missing or known to be damaged.
    pub async fn image(
        &self,
        tenant: &Tenant,
        digest: Digest,
        revision: Revision,
    ) -> Result<Option<ImageRecord>> {
        let image: Option<ImageRecord> = self.reuse(&Key::image(tenant, digest, revision)).await?;
        Ok(image.filter(|image| image.blobs().all(|blob| self.is_sound(blob))))
    }

    /// Whether the scope's quota leaves room for `size` more bytes.
    pub async fn has_room(&self, scope: &Scope, size: u64) -> Result<bool> {
        let Some(meter) = self.meter(scope) else { return Ok(true) };
        match meter.check(self.store(), size).await {
            Err(error) if error.kind() == ErrorKind::QuotaExceeded => Ok(false),
            other => other.map(|()| true),
        }
    }

    /// Starts a blob.
    pub fn blob_writer(&self, scope: Scope) -> BlobWriter {
        BlobWriter::new(self.clone(), scope, self.0.runtime.clone())
    }

    /// Publishes a layer in its blob's scope. Both of its digests must have been checked.
    pub async fn put_layer(&self, layer: &LayerRecord, revision: Revision) -> Result<()> {
        self.put_record(&Key::layer(&layer.blob.scope, layer.digest, revision), layer).await
    }

    /// Publishes an image.
    pub async fn put_image(&self, tenant: &Tenant, image: &ImageRecord) -> Result<()> {
        self.put_record(&Key::image(tenant, image.digest, image.revision), image).await
    }

    /// Points a name at an image for `platform` that this publisher has written or found. The image
    /// that the name has for the other kind of host keeps it only if it `stays`.
    pub async fn put_ref(
        &self,
        tenant: &Tenant,
        reference: &RefRecord,
        platform: &Platform,
        stays: impl FnOnce(&StoredImage) -> bool,
    ) -> Result<()> {
        let (store, (own, other)) =
            (self.store(), Key::reference(tenant, &reference.name, platform));
        self.put_record(&own, reference).await?;
        let goes = match store.image_at(tenant, other.clone()).await {
            Ok(None) => false,
            // The first release kept an arm64 image under the plain key.
            Ok(Some(image)) => {
                image.record.platform.parse().is_ok_and(|it| platform.is_akin_to(&it))
                    || !stays(&image)
            }
            Err(error) if error.kind() == ErrorKind::Corrupt => true,
            Err(error) => return Err(error),
        };
        if goes { store.backend.delete(&other).await } else { Ok(()) }
    }

    /// Publishes a snapshot whose contents this publisher has written, unless its name is taken.
    pub async fn put_snapshot(&self, tenant: &Tenant, snapshot: &SnapshotRecord) -> Result<bool> {
        let (backend, key) = (&self.store().backend, Key::snapshot(tenant, &snapshot.name));
        let (json, _charge) = self.prepare(&key, snapshot).await?;
        // The store's client may have tried again after a write that had worked.
        Ok(backend.swap(&key, None, json.clone()).await? || backend.get(&key).await? == Some(json))
    }

    /// Keeps `blobs`, which this publisher has written, until the sandbox's custody can name them.
    pub async fn put_upload(&self, tenant: &Tenant, id: SandboxId, blobs: &[Blob]) -> Result<()> {
        let hold = HoldRecord::new(&id.to_string(), &[], Some(UPLOAD_TERM));
        self.put_record(&Key::upload(tenant, id), &HoldRecord { blobs: blobs.into(), ..hold }).await
    }

    /// Drops this clone. If it is the last, waits until its lease is removed: a process that
    /// exits sooner holds garbage collection up for three minutes.
    pub async fn close(self) {
        if let Some(inner) = Arc::into_inner(self.0) {
            inner.lease.end().await;
        }
    }

    /// Stores a chunk unless the store has it.
    async fn put_chunk(&self, scope: &Scope, plain: Bytes) -> Result<ChunkId> {
        let backend = &self.store().backend;
        let codec = backend.codec();
        let (id, plain) = blocking(move || (ChunkId::of(&plain), plain)).await;
        let key = Key::chunk(scope, id);
        self.0.in_use.add(&key).await?;

        let marker = Key::damaged().marker(&key);
        let damaged = self.damaged().contains(&marker);
        if !damaged && backend.size(&key).await?.is_some_and(|size| codec.fits(plain.len(), size)) {
            return Ok(id);
        }
        let parts = blocking(move || codec.encode(plain)).await;
        let parts = parts.map_err(|error| Error::io(self.store().location(), &error))?;
        let size = parts.iter().map(|part| part.len() as u64).sum();
        // A repair only puts back what was counted before.
        let _charge = match self.meter(scope).filter(|_| !damaged) {
            Some(meter) => Some(meter.charge(self.store(), size).await?),
            None => None,
        };
        backend.put(&key, parts, Durability::Later).await?;
        if damaged {
            backend.delete(&marker).await?;
            self.damaged().remove(&marker);
        }
        Ok(id)
    }

    async fn reuse<T: DeserializeOwned>(&self, key: &Key) -> Result<Option<T>> {
        self.0.in_use.add(key).await?;
        match self.store().backend.get_record(key).await {
            Err(error) if error.kind() == ErrorKind::Corrupt => {
                tracing::warn!(%error, "replacing a damaged record");
                Ok(None)
            }
            other => other,
        }
    }

    async fn put_record(&self, key: &Key, record: &impl Serialize) -> Result<()> {
        let (json, _charge) = self.prepare(key, record).await?;
        self.store().backend.put(key, vec![json], Durability::Now).await
    }

    /// All that must come just before a record is written.
    async fn prepare(&self, key: &Key, record: &impl Serialize) -> Result<(Bytes, Option<Charge>)> {
        self.0.in_use.add(key).await?;
        let (backend, json) = (&self.store().backend, versioned::encode(key, record)?);
        // Only growth is charged, so a tenant at its quota can still pull what it has.
        let charge = match key.classify().and_then(|(scope, _)| self.meter(&scope)) {
            Some(meter) => {
                let replaced = backend.size(key).await?;
                meter.charge_growth(self.store(), replaced, json.len() as u64).await?
            }
            None => None,
        };
        self.0.lease.check().map(|()| (json, charge))
    }

    fn meter(&self, scope: &Scope) -> Option<Arc<Meter>> {
        self.0.quotas.as_ref()?.meter(scope)
    }

    fn is_sound(&self, blob: &Blob) -> bool {
        let list = Key::chunk(&blob.scope, blob.id.list_chunk());
        !self.damaged().contains(&Key::damaged().marker(&list))
    }

    fn damaged(&self) -> MutexGuard<'_, HashSet<Key>> {
        self.0.damaged.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
