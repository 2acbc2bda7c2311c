//! The sockets that the guest's queries arrive on.

use std::{io, net::Ipv4Addr, sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use tokio::{
    net::{TcpListener, TcpStream, UdpSocket},
    task::JoinSet,
    time::{sleep, timeout},
};

use super::{MAX_DATAGRAM, Resolver, framing};
use crate::nftables::Protocol;

const CONCURRENT_DATAGRAMS: usize = 64;
const CONCURRENT_CONNECTIONS: usize = 16;
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);
/// What every client accepts. A larger answer goes over TCP.
const PLAIN_DATAGRAM: u16 = 512;

/// It listens on spare ports, since another server may hold port 53 on all of the host's addresses.
pub struct Server {
    udp: UdpSocket,
    tcp: TcpListener,
    pub ports: [(Protocol, u16); 2],
}

impl Server {
    pub fn bind(address: Ipv4Addr) -> io::Result<Self> {
        let udp = std::net::UdpSocket::bind((address, 0))?;
        let tcp = std::net::TcpListener::bind((address, 0))?;
        udp.set_nonblocking(true)?;
        tcp.set_nonblocking(true)?;
        let ports =
            [(Protocol::Udp, udp.local_addr()?.port()), (Protocol::Tcp, tcp.local_addr()?.port())];
        Ok(Self { udp: udp.try_into()?, tcp: tcp.try_into()?, ports })
    }

    /// Serves until the tasks are dropped.
    pub fn spawn(self, resolver: &Arc<Resolver>) -> JoinSet<()> {
        let mut tasks = JoinSet::new();
        tasks.spawn(serve_datagrams(self.udp, resolver.clone()));
        tasks.spawn(serve_connections(self.tcp, resolver.clone()));
        tasks
    }
}

async fn serve_datagrams(socket: UdpSocket, resolver: Arc<Resolver>) {
    let receive = || async {
        let mut request = Vec::with_capacity(MAX_DATAGRAM.into());
        let (_, client) = socket.recv_buf_from(&mut request).await?;
        Ok((request, client))
    };
    let (socket, resolver) = (&socket, &resolver);
    serve(CONCURRENT_DATAGRAMS, receive, |(request, client)| async move {
        let response = resolver.respond(&request, PLAIN_DATAGRAM).await?;
        socket.send_to(&response, client).await.map(drop)
    })
    .await;
}

async fn serve_connections(listener: TcpListener, resolver: Arc<Resolver>) {
    let accept = || listener.accept();
    serve(CONCURRENT_CONNECTIONS, accept, |(stream, _)| converse(stream, &resolver)).await;
}

async fn converse(mut stream: TcpStream, resolver: &Resolver) -> io::Result<()> {
    loop {
        let request = match timeout(IDLE_TIMEOUT, framing::receive(&mut stream)).await? {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(()),
            request => request?,
        };
        let response = resolver.respond(&request, u16::MAX).await?;
        timeout(IDLE_TIMEOUT, framing::send(&mut stream, &response)).await??;
    }
}

/// Handles up to `limit` clients at once. The rest wait in the kernel's bounded queue.
async fn serve<Client, Next, Handled>(
    limit: usize,
    next: impl Fn() -> Next,
    handle: impl Fn(Client) -> Handled,
) where
    Next: Future<Output = io::Result<Client>>,
    Handled: Future<Output = io::Result<()>>,
{
    let handle = &handle;
    let clients = stream::repeat(()).then(|()| next());
    let handled = clients.for_each_concurrent(limit, |client| async move {
        if let Err(error) = async { handle(client?).await }.await {
            tracing::debug!(%error, "a DNS request went unanswered");
            // Out of descriptors, the next attempt would fail at once too.
            sleep(PAUSE_AFTER_ERROR).await;
        }
    });
    handled.await;
}
