//! One host or supervisor, from its hello until it hangs up.

use std::{io, os::fd::OwnedFd, sync::Arc};

use futures::{
    StreamExt, TryStreamExt,
    future::{join_all, pending},
    stream,
};
use rustix::process::geteuid;

use super::{Server, node::Node, start::Start};
use crate::{
    Error, Result,
    fuse::Connection,
    lazy::wire::{Hello, Notice, VERSION, Wire},
    lock,
};

const PARALLEL_BLOBS: usize = 16;

pub(super) struct Client {
    pub pid: u32,
    pub nodes: Vec<Arc<Node>>,
    wire: Wire,
}

impl Client {
    pub async fn fail(&self, error: Error) {
        self.tell(&Notice::Failed(error)).await;
    }

    async fn tell(&self, notice: &Notice) {
        if let Err(error) = self.wire.send(notice, &[]).await {
            tracing::warn!(%error, ?notice, self.pid, "cannot tell a client");
        }
    }

    /// Waits until it hangs up.
    async fn stay(&self, awaits_whole: bool) {
        let announce = async {
            if awaits_whole {
                join_all(self.nodes.iter().map(|node| node.whole())).await;
                self.tell(&Notice::Whole).await;
            }
            pending().await
        };
        let hangup = async { while self.wire.receive::<Hello>().await.is_ok() {} };
        tokio::select! { () = announce => {}, () = hangup => {} }
    }
}

impl Server {
    pub(super) async fn serve_client(self: Arc<Self>, socket: OwnedFd) -> io::Result<()> {
        let wire = Wire::new(socket)?;
        let peer = wire.peer()?;
        if peer.uid != geteuid() {
            return Err(io::Error::other("it is another user's"));
        }
        let (hello, fds) = wire.receive::<Hello>().await?;
        let held = (!fds.is_empty()).then(|| Connection::received(fds)).transpose()?;
        let (connection, nodes) = match self.register(&hello, held).await {
            Ok(registered) => registered,
            Err(error) => return wire.send(&Notice::Failed(error), &[]).await,
        };

        let client = Arc::new(Client { pid: peer.pid.as_raw_pid().cast_unsigned(), nodes, wire });
        lock(&self.clients).retain(|client| client.strong_count() > 0);
        lock(&self.clients).push(Arc::downgrade(&client));
        client.wire.send(&Notice::Ready, &connection.descriptors()).await?;

        let hangup = client.stay(hello.awaits_whole);
        Start::new(&self.cache.store, &self.traffic, &hello, &client.nodes).follow(hangup).await;
        Ok(())
    }

    async fn register(
        self: &Arc<Self>,
        hello: &Hello,
        held: Option<Connection>,
    ) -> Result<(Connection, Vec<Arc<Node>>)> {
        if hello.version > VERSION {
            return Err(Error::unsupported("its fault server is of an older release"));
        }
        let connection = self.connection(held).await?;
        let nodes = stream::iter(hello.blobs.clone()).map(|blob| self.open_node(blob));
        Ok((connection, nodes.buffered(PARALLEL_BLOBS).try_collect().await?))
    }
}
