//! A disk upper: a sparse ext4 file. Once a guest has had it, the host only ever copies its bytes.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    os::unix::fs::{FileExt, MetadataExt},
    path::Path,
    process::Command,
};

use rustix::{fs, io::Errno};

use crate::error::{Context, Error, Result};

/// ext4 leaves these first bytes alone, for a boot loader.
const UNUSED_HEAD: [u8; 1024] = [0; 1024];

/// Writes as little as it can: a new file reads as zeros, so tables and journal need no clearing,
/// and the file system never grows or needs a backup superblock.
pub(super) fn format(mke2fs: &Path, disk: &Path, size: u64) -> Result<()> {
    File::create_new(disk).and_then(|file| file.set_len(size - size % 4096)).at("create", disk)?;
    let output = Command::new(mke2fs)
        .args(["-q", "-F", "-t", "ext4", "-b", "4096", "-I", "256", "-i", "8192", "-m", "0"])
        .args([
            "-O",
            "sparse_super2,^resize_inode",
            "-E",
            "num_backup_sb=0,lazy_journal_init=1,root_owner=0:0",
        ])
        .arg(disk)
        .output()
        .at("run", mke2fs)?;
    if output.status.success() {
        return Ok(());
    }
    let complaint = String::from_utf8_lossy(&output.stderr);
    Err(Error::Io(format!("format {}", disk.display()), io::Error::other(complaint.trim())))
}

/// crosvm guesses a disk's format from its first bytes, and a qcow header that a guest had put
/// there could name any file of the host.
pub(super) fn keep_raw(disk: &Path) -> Result<()> {
    File::options()
        .write(true)
        .open(disk)
        .and_then(|file| file.write_all_at(&UNUSED_HEAD, 0))
        .at("prepare", disk)
}

pub(super) fn allocated_bytes(disk: &Path) -> Result<u64> {
    Ok(disk.metadata().at("inspect", disk)?.blocks() * 512)
}

/// Shares the blocks where the file system can, and else copies all but the holes.
pub(super) fn copy(from: &Path, to: &Path) -> Result<()> {
    let copy = || -> io::Result<()> {
        let (mut source, mut target) = (File::open(from)?, File::create_new(to)?);
        if fs::ioctl_ficlone(&target, &source).is_err() {
            target.set_len(source.metadata()?.len())?;
            let mut end = 0;
            while let Some(start) = next_data(&source, end)? {
                end = fs::seek(&source, fs::SeekFrom::Hole(start))?;
                source.seek(SeekFrom::Start(start))?;
                target.seek(SeekFrom::Start(start))?;
                io::copy(&mut (&source).take(end - start), &mut target)?;
            }
        }
        target.sync_all()
    };
    copy().at("copy", from)
}

fn next_data(file: &File, offset: u64) -> io::Result<Option<u64>> {
    match fs::seek(file, fs::SeekFrom::Data(offset)) {
        Err(Errno::NXIO) => Ok(None),
        found => Ok(Some(found?)),
    }
}
