//! The end of what a guest's console, its VMM and their helpers have printed.

use std::{
    collections::VecDeque,
    io::{self, PipeWriter},
    time::Duration,
};

use tokio::{io::AsyncReadExt, net::unix::pipe, task::JoinHandle};
use tokio_util::sync::CancellationToken;

use crate::error::{Context, Result};

/// Small enough to fit a gRPC status, which travels in a header.
const TAIL_BYTES: usize = 2048;

/// How long a process that escaped the kill may keep the pipe open.
const LINGER: Duration = Duration::from_secs(1);

/// A guest that floods its console then spends its own CPU on that, not the supervisor's.
const FLOOD_PAUSE: Duration = Duration::from_millis(5);

pub(crate) struct Console {
    writer: PipeWriter,
    reader: JoinHandle<VecDeque<u8>>,
    give_up: CancellationToken,
}

impl Console {
    pub fn new() -> Result<Self> {
        let open = || {
            let (reader, writer) = io::pipe()?;
            io::Result::Ok((pipe::Receiver::from_owned_fd(reader.into())?, writer))
        };
        let (mut pipe, writer) = open().doing(|| "make the console's pipe")?;
        let give_up = CancellationToken::new();
        let cancelled = give_up.clone();
        let reader = tokio::spawn(async move {
            let (mut tail, mut buffer) = (VecDeque::new(), [0; TAIL_BYTES]);
            while let Some(Ok(count @ 1..)) =
                cancelled.run_until_cancelled(pipe.read(&mut buffer)).await
            {
                tail.extend(&buffer[..count]);
                tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
                if count == buffer.len() {
                    tokio::time::sleep(FLOOD_PAUSE).await;
                }
            }
            tail
        });
        Ok(Self { writer, reader, give_up })
    }

    pub(super) fn writer(&self) -> Result<PipeWriter> {
        self.writer.try_clone().doing(|| "share the console's pipe")
    }

    /// The tail, once its writers have ended. The guest chose these bytes, so only plain text is kept.
    pub async fn into_tail(self) -> String {
        let Self { writer, reader, give_up } = self;
        drop(writer);
        tokio::spawn(async move {
            tokio::time::sleep(LINGER).await;
            give_up.cancel();
        });
        let plain = |&byte: &u8| byte.is_ascii_graphic() || matches!(byte, b' ' | b'\n' | b'\t');
        let tail: String =
            reader.await.unwrap_or_default().into_iter().filter(plain).map(char::from).collect();
        tail.trim().into()
    }
}
