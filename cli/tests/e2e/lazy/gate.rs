//! A loopback proxy that can cut a server off.

use std::{io, net::TcpListener};

use tokio::{io::copy_bidirectional, runtime::Runtime, sync::watch};

pub struct Gate {
    pub address: String,
    open: watch::Sender<bool>,
    _runtime: Runtime,
}

impl Gate {
    pub fn to(server: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let (runtime, (open, is_open)) = (Runtime::new().unwrap(), watch::channel(true));
        runtime.spawn(carry(listener, server.to_owned(), is_open));
        Self { address, open, _runtime: runtime }
    }

    /// While it is shut, it drops every connection, in the middle of an answer if need be.
    pub fn set_open(&self, open: bool) {
        self.open.send_replace(open);
    }
}

async fn carry(
    listener: TcpListener,
    server: String,
    open: watch::Receiver<bool>,
) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let listener = tokio::net::TcpListener::from_std(listener)?;
    loop {
        let (mut client, _) = listener.accept().await?;
        let (mut server, mut open) = (tokio::net::TcpStream::connect(&server).await?, open.clone());
        tokio::spawn(async move {
            tokio::select! {
                biased;
                _ = open.wait_for(|open| !open) => {}
                _ = copy_bidirectional(&mut client, &mut server) => {}
            }
        });
    }
}
