//! QEMU's monitor: lines of JSON, with answers in the order of their commands and events between.

use std::{
    io,
    os::{
        fd::{BorrowedFd, OwnedFd},
        unix,
    },
};

use futures::{SinkExt, StreamExt};
use lamina_host_common::socket::send_with_fds;
use serde_json::{Value, json};
use tokio::{io::Interest, net::UnixStream};
use tokio_util::codec::{Framed, LinesCodec};

/// A guest may have taken its VMM over.
const MAX_MESSAGE_BYTES: usize = 64 * 1024;
const MAX_QUOTED_CHARS: usize = 200;

pub(super) struct Monitor {
    lines: Framed<UnixStream, LinesCodec>,
    /// The guest may have been paused unheard: before the negotiation, or during a command.
    must_ask: bool,
}

impl Monitor {
    /// Also returns QEMU's end.
    pub fn pair() -> io::Result<(Self, OwnedFd)> {
        let (near, far) = unix::net::UnixStream::pair()?;
        near.set_nonblocking(true)?;
        let codec = LinesCodec::new_with_max_length(MAX_MESSAGE_BYTES);
        let mut lines = Framed::new(UnixStream::from_std(near)?, codec);
        lines.write_buffer_mut().extend(b"{\"execute\": \"qmp_capabilities\"}\n");
        Ok((Self { lines, must_ask: true }, far.into()))
    }

    pub async fn execute(&mut self, command: &str) -> io::Result<()> {
        self.call(command, json!({})).await.map(drop)
    }

    pub async fn call(&mut self, command: &str, arguments: Value) -> io::Result<Value> {
        self.send(command, arguments).await?;
        self.answer(command).await
    }

    /// Hands QEMU a descriptor, which later commands know as `name`.
    pub async fn give(&mut self, name: &str, fd: BorrowedFd<'_>) -> io::Result<()> {
        SinkExt::<String>::flush(&mut self.lines).await.map_err(io::Error::other)?;
        let (socket, line) = (self.lines.get_ref(), line("getfd", json!({ "fdname": name })));
        let send = || send_with_fds(socket, line.as_bytes(), &[fd]);
        socket.async_io(Interest::WRITABLE, send).await?;
        self.answer("getfd").await.map(drop)
    }

    /// Waits until QEMU says that the guest runs.
    pub async fn until_resumed(&mut self) -> io::Result<()> {
        while self.receive().await?["event"] != "RESUME" {}
        Ok(())
    }

    /// Waits until the guest is paused, and returns QEMU's word for why. Fails when QEMU exits.
    pub async fn until_paused(&mut self) -> io::Result<String> {
        loop {
            if self.must_ask {
                self.send("query-status", json!({})).await?;
                self.must_ask = false;
            }
            let message = self.receive().await?;
            match message["return"]["status"].as_str() {
                None => self.must_ask = message["event"] == "STOP",
                Some("running" | "prelaunch") => {}
                Some(status) => return Ok(quote(status)),
            }
        }
    }

    async fn send(&mut self, command: &str, arguments: Value) -> io::Result<()> {
        self.lines.send(line(command, arguments)).await.map_err(io::Error::other)
    }

    async fn answer(&mut self, command: &str) -> io::Result<Value> {
        self.must_ask = true;
        loop {
            let message = self.receive().await?;
            if message["id"] == command {
                return match message["error"]["desc"].as_str() {
                    Some(why) => Err(io::Error::other(quote(why))),
                    None => Ok(message["return"].clone()),
                };
            }
        }
    }

    async fn receive(&mut self) -> io::Result<Value> {
        let line = self.lines.next().await.ok_or(io::ErrorKind::UnexpectedEof)?;
        Ok(serde_json::from_str(&line.map_err(io::Error::other)?)?)
    }
}

fn line(command: &str, arguments: Value) -> String {
    json!({ "execute": command, "arguments": arguments, "id": command }).to_string()
}

fn quote(text: &str) -> String {
    text.escape_default().take(MAX_QUOTED_CHARS).collect()
}
