//! Channels to a service.

use std::{io, time::Duration};

use futures::TryFutureExt;
use hyper_util::rt::TokioIo;
use lamina_proto::channel::{CONNECTION_WINDOW, STREAM_WINDOW};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};
use tonic::transport::{Channel, Endpoint};

use crate::{Address, unix};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// Eight times HTTP/2's default, since each frame costs a system call or a guest's interrupt.
pub(crate) const MAX_FRAME_BYTES: u32 = 128 * 1024;

/// How long a TCP peer may be silent during a call before it is pinged.
pub(crate) const KEEPALIVE: Duration = Duration::from_secs(30);

/// A channel that connects at its first call, and again whenever it must.
pub fn connect(address: &Address) -> Channel {
    let named = {
        let address = address.to_string();
        move |error: io::Error| io::Error::new(error.kind(), format!("{address}: {error}"))
    };
    match address.clone() {
        Address::Unix(path) => dial(endpoint(), move || {
            let path = path.clone();
            async move { unix::connect(&path).await }.map_err(named.clone())
        }),
        Address::Tcp(authority) => {
            dial(endpoint().http2_keep_alive_interval(KEEPALIVE), move || {
                let authority = authority.clone();
                async move {
                    let stream = TcpStream::connect(authority.as_str()).await?;
                    stream.set_nodelay(true)?;
                    Ok(stream)
                }
                .map_err(named.clone())
            })
        }
    }
}

/// A channel over a connection that exists already. Once that ends, every call fails.
pub fn connect_over(io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> Channel {
    let mut io = Some(io);
    dial(endpoint(), move || {
        std::future::ready(io.take().ok_or_else(|| io::Error::other("the connection has ended")))
    })
}

fn endpoint() -> Endpoint {
    Endpoint::from_static("http://localhost")
        .connect_timeout(CONNECT_TIMEOUT)
        .max_frame_size(MAX_FRAME_BYTES)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
}

fn dial<Io, F>(endpoint: Endpoint, mut open: impl FnMut() -> F + Send + 'static) -> Channel
where
    F: Future<Output = io::Result<Io>> + Send,
    Io: AsyncRead + AsyncWrite + Send + Unpin + 'static,
{
    endpoint.connect_with_connector_lazy(tower::service_fn(move |_| open().map_ok(TokioIo::new)))
}
