//! One blob that is being served, and fetched in the background.

use std::{
    collections::BTreeSet,
    fs::File,
    ops::{Deref, Range},
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::{StreamExt, future::try_join_all, stream};
use lamina_blobstore::{Blob, ChunkList};
use tokio::{
    sync::{Notify, OnceCell},
    time::{Instant, sleep},
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::traffic::{BACKGROUND_FETCHES, Traffic};
use crate::{Cache, Result, blob_file::BlobFile, filler::Filler, lock};

/// The most chunks that are fetched ahead of a reader that goes through the blob in order.
const MAX_AHEAD: usize = 8;
const EVICTION_INTERVAL: Duration = Duration::from_secs(1);
const FIRST_RETRY: Duration = Duration::from_secs(1);
const SLOWEST_RETRY: Duration = Duration::from_secs(30);

/// Dropping it ends the background work.
pub(super) struct Node {
    content: Arc<Content>,
    _background: AbortOnDropHandle<()>,
}

pub(super) struct Content {
    pub blob: Blob,
    filler: Filler,
    traffic: Arc<Traffic>,
    /// Set for each chunk that is present. All who want one that is not share one fetch.
    arrived: Vec<OnceCell<()>>,
    reads: Mutex<Reads>,
    served: Notify,
    published: CancellationToken,
}

struct Reads {
    /// When each chunk was first read.
    first: Vec<Option<Instant>>,
    /// The chunks that have been read since the last eviction.
    recent: BTreeSet<usize>,
    /// The last chunk that was new to the readers, who will likely go on from there.
    cursor: usize,
}

impl Node {
    pub async fn open(cache: &Cache, traffic: &Arc<Traffic>, blob: Blob) -> Result<Arc<Self>> {
        let filler = Filler::open(&cache.store, &cache.entry(&blob), &blob).await?;
        let prepare = |file: &BlobFile| {
            File::create(file.entry.lazy_mark())?;
            file.disable_readahead()?;
            file.missing()
        };
        let count = filler.chunks().len();
        let mut arrived = vec![OnceCell::from(()); count];
        for index in filler.with_file(prepare).await? {
            arrived[index] = OnceCell::new();
        }
        let reads =
            Mutex::new(Reads { first: vec![None; count], recent: BTreeSet::new(), cursor: 0 });
        let content = Arc::new(Content {
            blob,
            filler,
            traffic: Arc::clone(traffic),
            arrived,
            reads,
            served: Notify::new(),
            published: CancellationToken::new(),
        });
        let background = Arc::clone(&content);
        let background = tokio::spawn(async move {
            tokio::join!(background.fill_rest(), background.evict_served());
        });
        Ok(Arc::new(Self { content, _background: AbortOnDropHandle::new(background) }))
    }

    /// The bytes in `range`, up to the end of the blob.
    pub async fn read(&self, range: Range<u64>) -> Result<Vec<u8>> {
        let range = range.start.min(self.blob.size)..range.end.min(self.blob.size);
        let indexes = self.chunks().covering(range.clone());
        for ahead in indexes.clone().flat_map(|index| self.note_read(index)) {
            let content = Arc::clone(&self.content);
            // A failure is met again by whoever needs the chunk.
            tokio::spawn(async move { content.fetch_urgently(ahead).await });
        }
        try_join_all(indexes.clone().map(|index| self.fetch_urgently(index))).await?;
        let bytes = self.filler.with_file(|file| file.read(range)).await?;
        lock(&self.reads).recent.extend(indexes);
        self.served.notify_one();
        Ok(bytes)
    }
}

impl Deref for Node {
    type Target = Content;

    fn deref(&self) -> &Content {
        &self.content
    }
}

impl Content {
    pub fn chunks(&self) -> &ChunkList {
        self.filler.chunks()
    }

    pub fn is_whole(&self) -> bool {
        self.published.is_cancelled()
    }

    /// Waits until the blob is a plain file.
    pub async fn whole(&self) {
        self.published.cancelled().await;
    }

    /// When each chunk was first read.
    pub fn first_reads(&self) -> Vec<Option<Instant>> {
        lock(&self.reads).first.clone()
    }

    pub async fn fetch_urgently(&self, index: usize) -> Result<()> {
        let _urgent = (!self.arrived[index].initialized()).then(|| self.traffic.urgent());
        self.fetch(index).await
    }

    async fn fetch(&self, index: usize) -> Result<()> {
        self.arrived[index].get_or_try_init(|| self.filler.fill(index)).await.copied()
    }

    /// Returns the neighbours to fetch too: more of them, the longer the run that ends here.
    fn note_read(&self, index: usize) -> Range<usize> {
        let mut reads = lock(&self.reads);
        if reads.first[index].is_some() {
            return 0..0;
        }
        (reads.first[index], reads.cursor) = (Some(Instant::now()), index);
        let run = reads.first[..=index]
            .iter()
            .rev()
            .take(2 * MAX_AHEAD)
            .take_while(|read| read.is_some());
        index + 1..reads.first.len().min(index + 1 + run.count() / 2)
    }

    async fn fill_rest(&self) {
        let mut delay = FIRST_RETRY;
        while let Err(error) = self.sweep().await {
            tracing::warn!(%error, "cannot fill a blob yet");
            self.exit_if_chunks_are_lost();
            sleep(delay).await;
            delay = SLOWEST_RETRY.min(delay * 2);
        }
    }

    /// Fetches each missing chunk and publishes the blob. A damaged chunk does not hold up others.
    async fn sweep(&self) -> Result<()> {
        let mut left: BTreeSet<_> =
            self.filler.with_file(BlobFile::missing).await?.into_iter().collect();
        if self.traffic.background_rate == 0 && !left.is_empty() {
            return Ok(());
        }
        let order = std::iter::from_fn(|| {
            let cursor = lock(&self.reads).cursor;
            let next = *left.range(cursor..).next().or(left.first())?;
            left.take(&next)
        });
        let fetches = stream::iter(order).map(|index| async move {
            if self.filler.with_file(move |file| file.has(index)).await? {
                return Ok(());
            }
            let _slot = self.traffic.background(self.chunks()[index].size).await;
            self.fetch(index).await
        });
        let mut fetches = fetches.buffer_unordered(BACKGROUND_FETCHES);
        let mut outcome = Ok(());
        while let Some(fetched) = fetches.next().await {
            match fetched {
                Err(error) if error.is_transient() => return Err(error),
                fetched => outcome = outcome.and(fetched),
            }
        }
        outcome?;
        self.filler.with_file(BlobFile::publish).await.map(|()| self.published.cancel())
    }

    /// This server would go on serving them. Its successor reads the marks anew.
    fn exit_if_chunks_are_lost(&self) {
        if self.filler.file().has_lost_chunks() {
            std::process::exit(1);
        }
    }

    /// What was served is in the FUSE file's pages, so the backing file's are a second copy.
    async fn evict_served(&self) {
        loop {
            self.served.notified().await;
            sleep(EVICTION_INTERVAL).await;
            let served = Vec::from_iter(std::mem::take(&mut lock(&self.reads).recent));
            if !served.is_empty()
                && let Err(error) = self.filler.with_file(move |file| file.evict(&served)).await
            {
                tracing::warn!(%error, "cannot drop pages");
                self.exit_if_chunks_are_lost();
            }
        }
    }
}
