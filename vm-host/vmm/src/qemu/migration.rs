//! The state of a guest's devices, as a migration that leaves its memory out.

use std::{io, os::fd::AsFd, time::Duration};

use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
    time::sleep,
};

use super::qmp::Monitor;
use crate::arch::MACHINE_FAMILY;

const CHANNEL: &str = "migration";
const POLL: Duration = Duration::from_millis(2);
/// A hundred times what the devices of the largest guest take.
const MAX_STATE_BYTES: u64 = 64 << 20;

/// The guest runs until the last moment, so the state says that it is to run on.
pub(super) async fn save(monitor: &mut Monitor) -> io::Result<Vec<u8>> {
    let (mut channel, mut state) = (open_channel(monitor).await?.take(MAX_STATE_BYTES), Vec::new());
    // QEMU holds its main lock while it writes, so with the channel full it cannot even answer.
    tokio::try_join!(begin(monitor, "migrate"), channel.read_to_end(&mut state))?;
    loop {
        let migration = monitor.call("query-migrate", json!({})).await?;
        match migration["status"].as_str() {
            Some("completed") => break,
            Some("failed") => return Err(io::Error::other(migration["error-desc"].to_string())),
            _ => sleep(POLL).await,
        }
    }
    // Until this has passed too, QEMU would refuse to go on.
    while monitor.call("query-status", json!({})).await?["status"] == "finish-migrate" {
        sleep(POLL).await;
    }
    Ok(state)
}

/// The machine that `state` is of. After a magic number, a version and a tag, it has a name's length.
pub(super) fn machine(state: &[u8]) -> Option<&str> {
    let (length, rest) = state.strip_prefix(b"QEVM\0\0\0\x03\x07")?.split_first_chunk()?;
    let name = str::from_utf8(rest.get(..u32::from_be_bytes(*length) as usize)?).ok()?;
    let version = name.strip_prefix(MACHINE_FAMILY)?;
    version.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'.').then_some(name)
}

/// Returns once the guest runs. QEMU exits if it cannot load the state.
pub(super) async fn load(monitor: &mut Monitor, state: &[u8]) -> io::Result<()> {
    // Else QEMU would announce the saved guest's hardware address on this one's network.
    monitor.call("migrate-set-parameters", json!({ "announce-rounds": 0 })).await?;
    let mut channel = open_channel(monitor).await?;
    begin(monitor, "migrate-incoming").await?;
    channel.write_all(state).await?;
    drop(channel);
    monitor.until_resumed().await
}

async fn open_channel(monitor: &mut Monitor) -> io::Result<UnixStream> {
    let capabilities = json!([{ "capability": "x-ignore-shared", "state": true }]);
    monitor.call("migrate-set-capabilities", json!({ "capabilities": capabilities })).await?;
    let (near, far) = UnixStream::pair()?;
    monitor.give(CHANNEL, far.as_fd()).await.map(|()| near)
}

async fn begin(monitor: &mut Monitor, command: &str) -> io::Result<()> {
    monitor.call(command, json!({ "uri": format!("fd:{CHANNEL}") })).await.map(drop)
}

#[cfg(test)]
mod tests;
