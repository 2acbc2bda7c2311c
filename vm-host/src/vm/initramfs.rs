//! The archive that carries the agent into a guest, in the kernel's "newc" cpio form.

use std::fs::File;

use super::child::memory_file;
use crate::error::Result;

static AGENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/lamina-guest-agent"));

const DIRECTORY: u32 = 0o040_755;
const CONSOLE: u32 = 0o020_600;
const PROGRAM: u32 = 0o100_755;

pub(super) fn build() -> Result<File> {
    let padding = &[0; 3][..AGENT.len().next_multiple_of(4) - AGENT.len()];
    memory_file(
        "lamina-initramfs",
        &[
            &header("dev", DIRECTORY, (0, 0), 0),
            &header("dev/console", CONSOLE, (5, 1), 0),
            &header("init", PROGRAM, (0, 0), AGENT.len()),
            AGENT,
            padding,
            &header("TRAILER!!!", 0, (0, 0), 0),
        ],
    )
}

fn header(name: &str, mode: u32, (major, minor): (u32, u32), size: usize) -> Vec<u8> {
    let (zero, links, name_size) = ("00000000", 1, name.len() + 1);
    let mut header = format!(
        "070701{zero}{mode:08x}{zero}{zero}{links:08x}{zero}{size:08x}{zero}{zero}{major:08x}{minor:08x}{name_size:08x}{zero}{name}\0"
    )
    .into_bytes();
    header.resize(header.len().next_multiple_of(4), 0);
    header
}
