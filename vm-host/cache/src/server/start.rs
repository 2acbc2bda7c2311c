//! Fetches what an image's last start read, and records what this one reads.

use std::{
    collections::{HashMap, HashSet},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use futures::{FutureExt, StreamExt, stream};
use lamina_blobstore::Store;
use lamina_types::ChunkId;
use tokio::time::{Instant, sleep, timeout};

use super::{node::Node, traffic::Traffic};
use crate::lazy::wire::Hello;

/// What is read this soon after the first read belongs to the start.
const WINDOW: Duration = Duration::from_secs(20);
const MAX_CHUNKS: usize = 256;
const PARALLEL_FETCHES: usize = 16;
const SAVE_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Start<'a> {
    store: &'a Store,
    traffic: &'a Traffic,
    hello: &'a Hello,
    nodes: &'a [Arc<Node>],
    /// The node and the index of each chunk.
    places: HashMap<ChunkId, (&'a Node, usize)>,
}

impl<'a> Start<'a> {
    pub fn new(
        store: &'a Store,
        traffic: &'a Traffic,
        hello: &'a Hello,
        nodes: &'a [Arc<Node>],
    ) -> Self {
        let places = nodes.iter().flat_map(|node| {
            node.chunks().iter().enumerate().map(|(index, chunk)| (chunk.id, (&**node, index)))
        });
        Self { store, traffic, hello, nodes, places: places.collect() }
    }

    /// Does both until `end`.
    pub async fn follow(&self, end: impl Future<Output = ()>) {
        let mut end = pin!(end.fuse());
        let start = async { tokio::join!(self.prefetch(), sleep(WINDOW)) };
        let ended = tokio::select! {
            () = &mut end => true,
            _ = start => false,
        };
        if self.hello.is_sandbox && timeout(SAVE_TIMEOUT, self.record()).await.is_err() {
            tracing::warn!("cannot record a start in time");
        }
        if !ended {
            end.await;
        }
    }

    async fn recorded(&self) -> Vec<ChunkId> {
        let recorded = self.store.recorded_start(&self.hello.tenant, self.hello.image).await;
        let mut chunks = recorded
            .inspect_err(|error| tracing::warn!(%error, "ignoring a recorded start"))
            .unwrap_or_default();
        chunks.truncate(MAX_CHUNKS);
        chunks
    }

    async fn prefetch(&self) {
        let _urgent = self.traffic.urgent();
        let fetch = |id| async move {
            if let Some(&(node, index)) = self.places.get(&id)
                && let Err(error) = node.fetch_urgently(index).await
            {
                tracing::debug!(%error, "cannot fetch ahead");
            }
        };
        stream::iter(self.recorded().await).for_each_concurrent(PARALLEL_FETCHES, fetch).await;
    }

    async fn record(&self) {
        let mut read = self.read_at_start();
        let recorded = self.recorded().await;
        let known: HashSet<_> = recorded.iter().collect();
        // No two starts are quite alike, and a record that nearly fits is not worth a write.
        if read.iter().filter(|id| !known.contains(id)).count() * 10 <= read.len() {
            return;
        }
        // Reads of a blob that is whole are not seen here, and another host may lack it.
        let seen = HashSet::<ChunkId>::from_iter(read.iter().copied());
        let may_be_unseen =
            |id: &&ChunkId| self.places.get(id).is_none_or(|(node, _)| node.is_whole());
        read.extend(recorded.iter().filter(may_be_unseen).filter(|id| !seen.contains(id)));
        read.truncate(MAX_CHUNKS);
        if let Err(error) =
            self.store.record_start(&self.hello.tenant, self.hello.image, read).await
        {
            tracing::warn!(%error, "cannot record a start");
        }
    }

    /// In the order of their first reads.
    fn read_at_start(&self) -> Vec<ChunkId> {
        let mut reads: Vec<(Instant, ChunkId)> = Vec::new();
        for node in self.nodes {
            let times = node.first_reads().into_iter().zip(node.chunks().iter());
            reads.extend(times.filter_map(|(time, chunk)| Some((time?, chunk.id))));
        }
        reads.sort_unstable();
        let early = reads.iter().take_while(|(time, _)| *time <= reads[0].0 + WINDOW);
        early.map(|&(_, id)| id).take(MAX_CHUNKS).collect()
    }
}
