//! Brings chunks into a blob's file, from the cache if it has them and else from the store.

use std::{io, sync::Arc};

use lamina_blobstore::{Blob, ChunkList, Store};

use crate::{
    Error, Result, blob_file::BlobFile, blocking, donors::Donors, entry::Entry, metrics::Event,
};

#[derive(Debug)]
pub(crate) struct Filler {
    store: Store,
    file: Arc<BlobFile>,
    donors: Arc<Donors>,
}

impl Filler {
    /// Asks the store for nothing if the cache has seen the blob before.
    pub async fn open(store: &Store, entry: &Entry, blob: &Blob) -> Result<Self> {
        let chunks = match entry.with(Entry::chunk_list).await? {
            Some(chunks) => chunks,
            None => store.chunk_list(blob).await?,
        };
        let open = |entry: &Entry| {
            let file = BlobFile::open(entry.clone(), chunks)?;
            Ok((Arc::new(Donors::find(&file)?), Arc::new(file)))
        };
        let (donors, file) = entry.with(open).await?;
        Ok(Self { store: store.clone(), file, donors })
    }

    pub fn file(&self) -> &Arc<BlobFile> {
        &self.file
    }

    pub fn chunks(&self) -> &ChunkList {
        &self.file.chunks
    }

    /// Makes one chunk present.
    pub async fn fill(&self, index: usize) -> Result<()> {
        let (chunk, donors) = (self.chunks()[index], Arc::clone(&self.donors));
        let fill_locally = move |file: &BlobFile| {
            if file.has(index)? {
                return Ok(true);
            }
            let Some(bytes) = donors.read(&file.entry, chunk) else { return Ok(false) };
            Event::Shared(chunk.size).count();
            file.put(index, &bytes).map(|()| true)
        };
        if self.with_file(fill_locally).await? {
            return Ok(());
        }
        let bytes = self.store.read_chunk(&self.file.entry.scope, chunk).await?;
        Event::Fetched(chunk.size).count();
        self.with_file(move |file| file.put(index, &bytes)).await
    }

    /// Runs `work` on a blocking thread, and names the blob in its error.
    pub async fn with_file<T: Send + 'static>(
        &self,
        work: impl FnOnce(&BlobFile) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let file = Arc::clone(&self.file);
        blocking(move || work(&file).map_err(|error| Error::file(&file.entry.whole(), &error)))
            .await
    }
}
