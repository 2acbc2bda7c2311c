//! Turns a stream of bytes into a stored blob.

use std::{collections::VecDeque, io, sync::Arc};

use bytes::Bytes;
use futures::executor::block_on;
use lamina_types::{ChunkId, Scope};
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;
use tracing::{Instrument, Span};

use crate::{
    Blob, ChunkList, Error, Publisher, Result,
    backend::{PARALLEL_REQUESTS, Reuse},
    blob::Chunker,
    key::Key,
};

/// Chunks are synced in batches of at least so many as they come, which leaves little for the end.
const SYNC_BATCH: usize = 32;

/// Takes a blob's plain bytes on their way to the store. It may block, and may give up unnoticed.
pub trait BlobCopy: Send {
    /// The next bytes after the blob's head.
    fn append(&mut self, bytes: &[u8]);

    /// The blob is `head`, and then all that was appended. One that is abandoned has its copy dropped.
    fn finish(self: Box<Self>, head: &[u8], blob: &Blob, chunks: &ChunkList);
}

/// Begins a copy of a blob whose head will have so many bytes.
pub type Copier = Arc<dyn Fn(usize) -> Box<dyn BlobCopy> + Send + Sync>;

/// Cuts what is written to it into chunks, and stores those that the store lacks.
///
/// Every call blocks, so it belongs on a blocking thread. Chunks are hashed, compressed and sent
/// on the runtime, and at most 18 MiB are held at a time. It needs no buffering in front of it.
pub struct BlobWriter {
    publisher: Publisher,
    scope: Scope,
    runtime: Handle,
    /// The writer is used on another thread than the one that made it.
    span: Span,
    chunker: Chunker,
    in_flight: VecDeque<(AbortOnDropHandle<Result<ChunkId>>, u32)>,
    stored: Vec<(ChunkId, u32)>,
    unsynced: Vec<Key>,
    syncing: Option<AbortOnDropHandle<Result<()>>>,
    failure: Option<Error>,
    copy: Option<Box<dyn BlobCopy>>,
    reuse: Reuse,
}

impl BlobWriter {
    pub(super) fn new(publisher: Publisher, scope: Scope, runtime: Handle) -> Self {
        let (chunker, in_flight, stored) = Default::default();
        Self {
            publisher,
            scope,
            runtime,
            span: Span::current(),
            chunker,
            in_flight,
            stored,
            unsynced: Vec::new(),
            syncing: None,
            failure: None,
            copy: None,
            reuse: Reuse::Likely,
        }
    }

    /// Gives `copy` all that is written, which must not have begun.
    pub fn copy_to(&mut self, copy: Box<dyn BlobCopy>) {
        // Whoever has a copy will not read the chunks.
        (self.copy, self.reuse) = (Some(copy), Reuse::Unlikely);
    }

    /// Ends the current chunk here, so that what follows can be read without what came before.
    pub fn cut(&mut self) -> Result<()> {
        let chunk = self.chunker.cut();
        self.send(chunk)
    }

    /// The store's error, if that is why a write failed. Every later call fails with it too.
    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    /// Stores the blob that is `head`, in chunks of its own, followed by all that was written.
    pub fn finish(mut self, head: &[u8]) -> Result<Blob> {
        self.cut()?;
        let (copy, mut rest) = (self.copy.take(), head);
        let body_chunks = self.stored.len() + self.in_flight.len();
        while !rest.is_empty() {
            rest = &rest[self.push(rest)?..];
        }
        self.cut()?;
        self.settle(0)?;
        self.stored.rotate_left(body_chunks);

        let list = ChunkList::new(std::mem::take(&mut self.stored));
        let (publisher, scope, bytes) = (self.publisher.clone(), self.scope.clone(), list.encode());
        let id =
            self.wait(self.spawn(async move { publisher.put_chunk(&scope, bytes.into()).await }))?;
        self.unsynced.push(Key::chunk(&self.scope, id));
        self.begin_sync()?;
        let (scope, size) = (self.scope.clone(), list.blob_size());
        let blob = Blob { scope, id: (*id.as_bytes()).into(), size };
        copy.into_iter().for_each(|copy| copy.finish(head, &blob, &list));
        self.end_sync().map(|()| blob)
    }

    fn push(&mut self, bytes: &[u8]) -> Result<usize> {
        let (taken, chunk) = self.chunker.push(bytes);
        self.send(chunk).map(|()| taken)
    }

    fn send(&mut self, chunk: Option<Bytes>) -> Result<()> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        let Some(chunk) = chunk else { return Ok(()) };
        self.copy.iter_mut().for_each(|copy| copy.append(&chunk));
        self.settle(PARALLEL_REQUESTS - 1)?;
        let is_idle = self.syncing.as_ref().is_none_or(AbortOnDropHandle::is_finished);
        if is_idle && self.unsynced.len() >= SYNC_BATCH {
            self.begin_sync()?;
        }
        let size = u32::try_from(chunk.len()).expect("the chunker bounds its chunks");
        let (publisher, scope) = (self.publisher.clone(), self.scope.clone());
        let task = self.spawn(async move { publisher.put_chunk(&scope, chunk).await });
        self.in_flight.push_back((task, size));
        Ok(())
    }

    /// Waits until at most `allowed` chunks are in flight.
    fn settle(&mut self, allowed: usize) -> Result<()> {
        while self.in_flight.len() > allowed
            && let Some((task, size)) = self.in_flight.pop_front()
        {
            let id = self.wait(task)?;
            self.stored.push((id, size));
            self.unsynced.push(Key::chunk(&self.scope, id));
        }
        Ok(())
    }

    fn begin_sync(&mut self) -> Result<()> {
        self.end_sync()?;
        let (publisher, keys) = (self.publisher.clone(), std::mem::take(&mut self.unsynced));
        let reuse = self.reuse;
        self.syncing =
            Some(self.spawn(async move { publisher.store().backend.sync(keys, reuse).await }));
        Ok(())
    }

    fn end_sync(&mut self) -> Result<()> {
        self.syncing.take().map_or(Ok(()), |task| self.wait(task))
    }

    fn spawn<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> AbortOnDropHandle<T> {
        AbortOnDropHandle::new(self.runtime.spawn(work.instrument(self.span.clone())))
    }

    fn wait<T>(&mut self, task: AbortOnDropHandle<Result<T>>) -> Result<T> {
        block_on(task)
            .unwrap_or_else(|error| {
                Err(Error::unavailable(self.publisher.store().location(), error))
            })
            .inspect_err(|error| self.failure = Some(error.clone()))
    }
}

impl io::Write for BlobWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.push(bytes).map_err(io::Error::other)
    }

    /// Does nothing: where chunks end must not depend on when a caller flushes.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
