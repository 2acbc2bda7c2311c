//! A loopback proxy that can cut a server off, or make it go silent.

use std::{
    fs, io,
    net::TcpListener,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy},
    net::TcpStream,
    sync::watch,
};

pub struct Gate {
    pub address: String,
    rules: watch::Sender<Rules>,
    callers: Arc<AtomicU64>,
}

#[derive(Clone, Copy)]
struct Rules {
    open: bool,
    allowance: u64,
}

impl Gate {
    pub fn to(server: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, server) = (listener.local_addr().unwrap().to_string(), server.to_owned());
        let (rules, watched) = watch::channel(Rules { open: true, allowance: u64::MAX });
        let callers = Arc::default();
        let counted = Arc::clone(&callers);
        thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            runtime.block_on(serve(listener, server, watched, &counted))
        });
        Self { address, rules, callers }
    }

    /// While it is shut, it drops every connection, in the middle of an answer if need be.
    pub fn set_open(&self, open: bool) {
        self.rules.send_modify(|rules| rules.open = open);
    }

    /// How many connections it has had, open or shut.
    pub fn callers(&self) -> u64 {
        self.callers.load(Relaxed)
    }

    /// Holds the server's answers back once that many bytes have passed in all.
    pub fn stall_after(&self, bytes: u64) {
        self.rules.send_modify(|rules| rules.allowance = bytes);
    }

    /// Whether the process has a connection to it.
    pub fn is_used_by(&self, pid: u32) -> bool {
        let port: u16 = self.address.rsplit(':').next().unwrap().parse().unwrap();
        let table = fs::read_to_string("/proc/net/tcp").unwrap();
        let rows = table.lines().map(|row| Vec::from_iter(row.split_whitespace()));
        let ours = rows.filter(|row| row[2].ends_with(&format!(":{port:04X}")));
        let sockets = Vec::from_iter(ours.map(|row| format!("socket:[{}]", row[9])));
        let mut held = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
        held.any(|fd| {
            fs::read_link(fd.path()).is_ok_and(|it| sockets.iter().any(|ours| it == *ours))
        })
    }
}

/// Ends when the gate is dropped.
async fn serve(
    listener: TcpListener,
    server: String,
    rules: watch::Receiver<Rules>,
    callers: &AtomicU64,
) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let (listener, passed) = (tokio::net::TcpListener::from_std(listener)?, Arc::default());
    let mut life = rules.clone();
    loop {
        let (client, _) = tokio::select! {
            accepted = listener.accept() => accepted?,
            _ = life.wait_for(|_| false) => return Ok(()),
        };
        callers.fetch_add(1, Relaxed);
        let carried = carry(client, server.clone(), rules.clone(), Arc::clone(&passed));
        let mut rules = rules.clone();
        tokio::spawn(async move {
            tokio::select! {
                biased;
                _ = rules.wait_for(|rules| !rules.open) => {}
                _ = carried => {}
            }
        });
    }
}

async fn carry(
    mut client: TcpStream,
    server: String,
    mut rules: watch::Receiver<Rules>,
    passed: Arc<AtomicU64>,
) -> io::Result<()> {
    let mut server = TcpStream::connect(server).await?;
    let ((mut requests, mut to_client), (mut answers, mut to_server)) =
        (client.split(), server.split());
    let answer = async {
        let mut buffer = vec![0; 64 << 10];
        while let size @ 1.. = answers.read(&mut buffer).await? {
            let total = passed.fetch_add(size as u64, Relaxed);
            rules
                .wait_for(|rules| total < rules.allowance)
                .await
                .map(drop)
                .map_err(io::Error::other)?;
            to_client.write_all(&buffer[..size]).await?;
        }
        Ok(())
    };
    tokio::select! {
        ended = copy(&mut requests, &mut to_server) => ended.map(drop),
        ended = answer => ended,
    }
}
