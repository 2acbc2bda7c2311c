//! This process's standard streams, unbuffered and off the async workers.
//!
//! A parent may hand them over in non-blocking mode, which is not ours to change.

use std::{io, os::fd::BorrowedFd, thread};

use bytes::Bytes;
use lamina_proto::{
    MAX_DATA_BYTES,
    v1::{Output, output::Stream},
};
use rustix::{
    event::{PollFd, PollFlags, poll},
    io::Errno,
    stdio::{stderr, stdin, stdout},
};
use tokio::{sync::mpsc, task};

/// Standard input, to its end. A read cannot be cancelled, so a thread that nobody joins makes them.
pub fn input() -> mpsc::Receiver<io::Result<Bytes>> {
    let (sender, receiver) = mpsc::channel(1);
    thread::spawn(move || {
        let mut buffer = vec![0; MAX_DATA_BYTES];
        loop {
            let read = when_ready(stdin(), PollFlags::IN, |fd| rustix::io::read(fd, &mut buffer));
            let failed = read.is_err();
            if matches!(read, Ok(0))
                || sender
                    .blocking_send(read.map(|size| Bytes::copy_from_slice(&buffer[..size])))
                    .is_err()
                || failed
            {
                return;
            }
        }
    });
    receiver
}

/// Writes to the stream that the command wrote to.
pub async fn replay(output: Output) -> io::Result<()> {
    write(if output.stream() == Stream::Stderr { stderr() } else { stdout() }, output.data).await
}

pub async fn write(stream: BorrowedFd<'static>, data: Bytes) -> io::Result<()> {
    task::spawn_blocking(move || {
        let mut rest = &data[..];
        while !rest.is_empty() {
            rest = &rest[when_ready(stream, PollFlags::OUT, |fd| rustix::io::write(fd, rest))?..];
        }
        Ok(())
    })
    .await?
}

fn when_ready(
    fd: BorrowedFd<'_>,
    readiness: PollFlags,
    mut transfer: impl FnMut(BorrowedFd<'_>) -> rustix::io::Result<usize>,
) -> io::Result<usize> {
    loop {
        match transfer(fd) {
            Err(Errno::INTR) => {}
            Err(Errno::AGAIN) => {
                _ = rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&fd, readiness)], None))?
            }
            done => return Ok(done?),
        }
    }
}
