//! Listening, and serving gRPC with health and reflection.

use std::{convert::Infallible, io, path::Path};

use futures::{Stream, StreamExt, stream};
use lamina_proto::channel::{CONNECTION_WINDOW, STREAM_WINDOW};
use tokio::net::{TcpListener, UnixListener};
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{
    body::Body,
    server::NamedService,
    service::Routes,
    transport::{
        self, Channel, Server,
        server::{Connected, TcpIncoming},
    },
};
use tonic_health::ServingStatus;
use tower::Service;

use crate::{Address, client, unix};

/// The gRPC services of one process.
#[derive(Clone, Default)]
pub struct Services {
    routes: Routes,
    names: Vec<&'static str>,
}

impl Services {
    /// Adds a service.
    #[must_use]
    pub fn with<S>(mut self, service: S) -> Self
    where
        S: Service<http::Request<Body>, Response = http::Response<Body>, Error = Infallible>,
        S: NamedService + Clone + Send + Sync + 'static,
        S::Future: Send + 'static,
    {
        self.names.push(S::NAME);
        Self { routes: self.routes.add_service(service), ..self }
    }

    /// Serves these alone, with no health or reflection, until `shutdown` and the last call's end.
    pub async fn serve_bare<Io>(
        self,
        incoming: impl Stream<Item = io::Result<Io>>,
        shutdown: impl Future<Output = ()>,
    ) -> Result<(), transport::Error>
    where
        Io: tokio::io::AsyncRead + tokio::io::AsyncWrite + Connected + Send + Unpin + 'static,
    {
        server().serve_with_incoming_shutdown(self.routes, incoming, shutdown).await
    }
}

fn server() -> Server {
    Server::builder()
        .max_frame_size(client::MAX_FRAME_BYTES)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
}

/// A bound socket.
pub struct Listener {
    address: Address,
    socket: Socket,
}

enum Socket {
    Unix(UnixListener),
    Tcp(TcpListener),
}

/// A service could not listen, or could not go on.
#[derive(Debug, thiserror::Error)]
#[error("cannot serve on {address}")]
pub struct ListenError {
    address: Address,
    source: io::Error,
}

impl Listener {
    /// Binds `address`. A Unix socket that a dead process left behind is replaced.
    pub async fn bind(address: &Address) -> Result<Self, ListenError> {
        let bound = async {
            match address {
                Address::Unix(path) => {
                    remove_if_stale(path).await?;
                    Ok(Self {
                        address: address.clone(),
                        socket: Socket::Unix(unix::bind(path).await?),
                    })
                }
                Address::Tcp(authority) => {
                    let listener = TcpListener::bind(authority.as_str()).await?;
                    let authority =
                        listener.local_addr()?.to_string().parse().map_err(io::Error::other)?;
                    Ok(Self { address: Address::Tcp(authority), socket: Socket::Tcp(listener) })
                }
            }
        };
        bound.await.map_err(|source| ListenError { address: address.clone(), source })
    }

    /// The address, with the port that was picked if it was 0.
    pub fn address(&self) -> &Address {
        &self.address
    }
}

async fn remove_if_stale(path: &Path) -> io::Result<()> {
    use std::os::unix::fs::FileTypeExt;

    let is_socket =
        tokio::fs::symlink_metadata(path).await.is_ok_and(|file| file.file_type().is_socket());
    if is_socket
        && unix::connect(path)
            .await
            .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
    {
        tokio::fs::remove_file(path).await?;
    }
    Ok(())
}

/// Serves until `shutdown`, and then until the calls under way have ended.
pub async fn serve(
    listener: Listener,
    services: Services,
    shutdown: impl Future<Output = ()>,
) -> Result<(), ListenError> {
    let Listener { address, socket } = listener;
    let served = async {
        let (reporter, health) = tonic_health::server::health_reporter();
        for name in &services.names {
            reporter.set_service_status(name, ServingStatus::Serving).await;
        }
        let services = services.with(health);
        let reflection = || {
            let builder = tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(lamina_proto::v1::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET);
            services.names.iter().fold(builder, |builder, name| builder.with_service_name(*name))
        };
        let current = reflection().build_v1().map_err(io::Error::other)?;
        let alpha = reflection().build_v1alpha().map_err(io::Error::other)?;
        let services = services.with(current).with(alpha);

        match socket {
            Socket::Unix(socket) => {
                services.serve_bare(UnixListenerStream::new(socket), shutdown).await
            }
            Socket::Tcp(socket) => {
                // Without pings, a vanished client would keep its tethered sandbox for ever.
                let incoming = TcpIncoming::from(socket).with_nodelay(Some(true));
                let server = server().http2_keepalive_interval(Some(client::KEEPALIVE));
                server.serve_with_incoming_shutdown(services.routes, incoming, shutdown).await
            }
        }
        .map_err(io::Error::other)
    };
    served.await.map_err(|source| ListenError { address, source })
}

/// Serves within this process, for as long as the returned channel or a call on it lives.
pub fn serve_in_memory(services: Services) -> Channel {
    let (near, far) = tokio::io::duplex(STREAM_WINDOW as usize);
    tokio::spawn(async move {
        let incoming = stream::iter([far]).map(Ok::<_, io::Error>);
        if let Err(error) = server().serve_with_incoming(services.routes, incoming).await {
            tracing::error!(%error, "an embedded service failed");
        }
    });
    client::connect_over(near)
}
