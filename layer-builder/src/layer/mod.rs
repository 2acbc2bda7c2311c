//! From a layer's bytes to its published record.

mod locks;
mod merge;
mod metrics;
mod workers;

use std::{
    io::Write,
    num::NonZeroU16,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use bytes::Bytes;
use futures::Stream;
use lamina_blobstore::{Blob, BlobWriter, Copier, LayerRecord, Publisher};
use lamina_convert::{BLOCK_SIZE, Limits, REVISION, convert_expecting};
use lamina_proto::v1::{LayerSource, layer_progress::Phase};
use lamina_types::{Digest, Scope, Tenant};
use tokio::sync::Semaphore;

pub(crate) use self::workers::Peer;
use self::{
    locks::{Key, LayerLock, LayerLocks},
    metrics::Metrics,
    workers::{Slot, Workers},
};
use crate::{
    error::{Error, Result},
    events::Events,
    pipe::{self, Reader},
};

/// What a layer's bytes must turn out to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ExpectedLayer {
    pub digest: Digest,
    pub size: u64,
    pub diff_id: Digest,
}

impl ExpectedLayer {
    pub fn of(layer: &LayerRecord) -> Self {
        Self { digest: layer.digest, size: layer.size, diff_id: layer.diff_id }
    }

    pub fn parse(source: &LayerSource) -> Result<Self> {
        let (digest, diff_id) = (source.digest.parse()?, source.diff_id.parse()?);
        Ok(Self { digest, size: source.size_bytes, diff_id })
    }

    pub fn source(self) -> LayerSource {
        let (digest, diff_id) = (self.digest.to_string(), self.diff_id.to_string());
        LayerSource { digest, size_bytes: self.size, diff_id }
    }

    /// The scope's record of the layer. One that contradicts this is an error.
    pub async fn find(self, publisher: &Publisher, scope: &Scope) -> Result<Option<LayerRecord>> {
        let layer = publisher.layer(scope, self.digest, REVISION).await?;
        layer.map(|layer| self.check(Self::of(&layer)).map(|()| layer)).transpose()
    }

    fn check(self, actual: Self) -> Result<()> {
        if actual.digest != self.digest {
            Err(Error::WrongDigest { what: "digest", expected: self.digest, actual: actual.digest })
        } else if actual.size != self.size {
            Err(Error::WrongSize { expected: self.size, actual: actual.size })
        } else if actual.diff_id != self.diff_id {
            Err(Error::WrongDigest {
                what: "diff ID",
                expected: self.diff_id,
                actual: actual.diff_id,
            })
        } else {
            Ok(())
        }
    }
}

/// The call that layers are converted for.
#[derive(Clone, Copy)]
pub(crate) struct CallContext<'a> {
    pub tenant: &'a Tenant,
    pub publisher: &'a Publisher,
    pub events: &'a Events,
    pub peer: Peer,
    pub open_layers: &'a Arc<Semaphore>,
}

/// The work that all calls queue for.
pub(crate) struct Converter {
    locks: LayerLocks,
    workers: Arc<Workers>,
    metrics: Metrics,
    /// Gets the blobs of pulled layers, which a host is about to need.
    copier: Option<Copier>,
}

impl Converter {
    pub fn new(workers: NonZeroU16, copier: Option<Copier>) -> Self {
        let workers = Arc::new(Workers::new(workers));
        Self { locks: LayerLocks::default(), workers, metrics: Metrics::new(), copier }
    }

    /// The layer's record in `scope`. `content` is read only if nobody has converted it yet.
    #[tracing::instrument(name = "layer", skip_all, fields(digest = %expected.digest))]
    pub async fn ensure(
        &self,
        call: CallContext<'_>,
        scope: &Scope,
        expected: ExpectedLayer,
        content: impl Stream<Item = Result<Bytes>>,
    ) -> Result<LayerRecord> {
        let CallContext { tenant, publisher, events, peer, .. } = call;
        let progress = events.progress(expected.digest, Phase::Convert, expected.size);
        let reuse = |layer| {
            self.metrics.reused();
            progress.finish(true);
            Ok(layer)
        };
        if let Some(layer) = expected.find(publisher, scope).await? {
            return reuse(layer);
        }
        let key = Key { scope: tenant.clone().into(), digest: expected.digest, peer };
        let lock =
            self.locks.acquire(key.clone(), |done_bytes| progress.advance_to(done_bytes)).await;
        if let Some(layer) = expected.find(publisher, scope).await? {
            return reuse(layer);
        }
        let advance_to = |done_bytes| {
            progress.advance_to(done_bytes);
            lock.advance_to(done_bytes);
        };

        // Other tenants wait for the shared lock, so it is never held in this tenant's queues.
        let slot = self.open(call).await?;
        let shared_lock = SharedLock::default();
        if *scope == Scope::Shared {
            let lock = self.locks.acquire(Key { scope: Scope::Shared, ..key }, advance_to);
            let lock = slot.wait_for(lock).await;
            *shared_lock.get() = Some(lock);
        }
        if let Some(layer) = expected.find(publisher, scope).await? {
            return reuse(layer);
        }

        let content = slot.clone().receive(content, || *shared_lock.get() = None);
        let content = pipe::exactly(expected.size, content, |done_bytes| {
            advance_to(done_bytes);
            shared_lock.get().iter().for_each(|lock| lock.advance_to(done_bytes));
        });
        let mut writer = publisher.blob_writer(scope.clone());
        let copier = self.copier.clone().filter(|_| peer == Peer::Registry);
        let layer = pipe::feed(content, move |reader| {
            let _slot = slot;
            copier.into_iter().for_each(|begin| writer.copy_to(begin(BLOCK_SIZE)));
            convert(expected, reader, writer)
        })
        .await?;
        publisher.put_layer(&layer, REVISION).await?;

        self.metrics.converted(expected.size);
        tracing::info!(digest = %expected.digest, %scope, size = expected.size, "converted a layer");
        for warning in &layer.warnings {
            events.warn(format!("layer {}: {warning}", expected.digest));
        }
        progress.finish(false);
        Ok(layer)
    }

    /// Waits until the call may start on one more stream of bytes.
    pub async fn open(&self, call: CallContext<'_>) -> Result<Slot> {
        self.workers.open(call.tenant, call.peer, call.open_layers.clone()).await
    }
}

/// The lock on a layer of the shared scope, which may be given up early.
#[derive(Default)]
struct SharedLock(Mutex<Option<LayerLock>>);

impl SharedLock {
    fn get(&self) -> MutexGuard<'_, Option<LayerLock>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn convert(
    expected: ExpectedLayer,
    content: Reader,
    mut writer: BlobWriter,
) -> Result<LayerRecord> {
    let limits = Limits::default();
    let converted = convert_expecting(expected.digest.as_bytes(), content, &mut writer, &limits);
    let converted = converted.map_err(|error| match error {
        lamina_convert::Error::WrongDigest { actual } => {
            Error::WrongDigest { what: "digest", expected: expected.digest, actual: actual.into() }
        }
        lamina_convert::Error::Write(error) => Error::of_writer(&writer, &error),
        error => error.into(),
    })?;
    let (digest, diff_id) = (converted.digest.into(), converted.diff_id.into());
    expected.check(ExpectedLayer { digest, size: converted.size, diff_id })?;

    // A merge reads the metadata alone, so it shares no chunk with file data.
    writer.cut()?;
    let blob = finish(writer, &converted.head, &converted.metadata)?;
    Ok(LayerRecord {
        digest,
        size: converted.size,
        diff_id,
        metadata_offset: blob.size - converted.metadata.len() as u64,
        blob,
        opaque_root: converted.opaque_root,
        lower_links: converted.lower_links,
        disk: converted.disk,
        warnings: converted.warnings,
    })
}

fn finish(mut writer: BlobWriter, head: &[u8], tail: &[u8]) -> Result<Blob> {
    writer.write_all(tail).map_err(|error| Error::of_writer(&writer, &error))?;
    Ok(writer.finish(head)?)
}
