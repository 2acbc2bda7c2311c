//! Carries a TCP connection over a `ForwardPort` call.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll},
};

use futures::{Stream, StreamExt, stream, stream::BoxStream};
use lamina_proto::{
    MAX_DATA_BYTES,
    v1::{
        ForwardPortRequest, ForwardPortResponse,
        forward_port_request::{Part, Target},
    },
};
use tokio::{io::AsyncWriteExt, net::TcpStream};
use tokio_util::io::ReaderStream;
use tonic::{Response, Status, Streaming};

/// Why a connection ended early.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The guest's side failed.
    #[error("{}", .0.message())]
    Call(#[from] Status),
    /// The client's side failed.
    #[error(transparent)]
    Client(#[from] io::Error),
}

/// What the client sends. The compiler cannot prove a call `Send` that takes the bare box.
pub struct Requests(BoxStream<'static, ForwardPortRequest>);

impl Stream for Requests {
    type Item = ForwardPortRequest;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(cx)
    }
}

/// Returns when the guest has finished sending. If one side breaks off, the other is reset, so that
/// neither takes a part for the whole.
pub async fn carry<F>(
    client: TcpStream,
    target: Target,
    call: impl FnOnce(Requests) -> F,
) -> Result<(), Error>
where
    F: Future<Output = Result<Response<Streaming<ForwardPortResponse>>, Status>>,
{
    client.set_nodelay(true)?;
    let (reader, mut writer) = client.into_split();
    let data = ReaderStream::with_capacity(reader, MAX_DATA_BYTES / 4);
    let parts = stream::iter([Part::Target(target)])
        .chain(data.map(|read| read.map_or(Part::Reset(true), Part::Data)));
    let carried = async {
        let requests = parts.map(|part| ForwardPortRequest { part: Some(part) });
        let mut responses = call(Requests(requests.boxed())).await?.into_inner();
        while let Some(response) = responses.message().await? {
            writer.write_all(&response.data).await?;
        }
        Ok(())
    };
    let carried = carried.await;
    if carried.is_err() {
        // Disconnecting sends a reset at once, whoever else holds the socket.
        rustix::net::connect_unspec(writer.as_ref()).map_err(io::Error::from)?;
    }
    carried
}
