//! The bytes of a blob: that they never change, and how little space they take.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt};

use lamina_convert::{BLOCK_SIZE, Limits, REVISION};
use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};
use sha2::{Digest, Sha256};

use crate::support::kernel::Mounts;
use crate::support::*;

/// Every kind of inode, in every layout.
fn varied() -> Vec<u8> {
    let entries = [
        folder("./").mode(0o751),
        file("data", noise(1, 600_001)).uid(70_000).pax("mtime", "-1.5"),
        file("empty", "").xattr("user.a", "1").xattr("user.b", noise(2, 9000)),
        file("zeros", [noise(3, 10), vec![0; 300_000], noise(4, 10)].concat()),
        sparse("holes", 3 << 20, &[(5, b"start"), (2 << 20, b"middle")]),
        symlink("short", "data"),
        symlink("long", "n/".repeat(2047)),
        hardlink("unlisted/link", "data"),
        char_device("null", 1, 3),
        entry(b'6', "fifo", ""),
        file("gone/.wh.file", ""),
        file("opaque/.wh..wh..opq", ""),
    ];
    let many = (0..400).map(|n| file(format!("many/{n}{}", "-".repeat(n % 250)), ""));
    tar(entries.into_iter().chain(many))
}

struct ShortReads<'a>(&'a [u8], usize);

impl Read for ShortReads<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let len = out.len().min(self.1);
        self.0.read(&mut out[..len])
    }
}

/// If these hashes change, stored blobs are out of date: raise `REVISION` along with them.
#[test]
fn hashes_are_pinned_whatever_the_cores_and_read_sizes() {
    let check = || {
        // A plain layer takes two threads, and a compressed one four.
        for layer in [varied(), gzip(&varied())] {
            for size in [1, 511, 4097, usize::MAX] {
                let blob = Blob::try_of(ShortReads(&layer, size), &Limits::default()).unwrap();
                let hashes = [&blob.bytes.clone(), &merged_image(&[blob])].map(Sha256::digest);
                assert_eq!(
                    (REVISION, &*hex::encode(hashes[0]), &*hex::encode(hashes[1])),
                    (
                        1,
                        "36b519cde83e119a2c6baa3521a4701bf15229fada7b5fb7638b658ddce6ae44",
                        "b7e5e012b4c5ff964b2ffd7d1252883dd4e4ee6f8292170e0dc6515edb9ed36c"
                    )
                );
            }
        }
    };
    check();
    let mut one_core = CpuSet::new();
    one_core.set(sched_getcpu());
    sched_setaffinity(None, &one_core).unwrap();
    check();
}

#[test]
fn every_layout_passes_fsck() {
    let blob = Blob::of(&varied());
    fsck(&blob.bytes);
    fsck(&merged_image(&[blob]));
}

#[test]
#[ignore = "needs root"]
fn the_kernel_reads_every_layout_as_root() {
    let blobs = [Blob::of(&varied())];
    let expected = merged_tree(&blobs);
    let (stacked, merged) = (Mounts::stacked(&blobs), Mounts::new(&[&merged_image(&blobs)]));
    Snapshot::of_folder(&stacked.overlay()).assert_is(&expected, "stacked");
    Snapshot::of_folder(&merged.image()).assert_is(&expected, "merged");
    // Its own two, and the `..` of each of its four folders.
    assert_eq!(merged.image().metadata().unwrap().nlink(), 6);
}

const LASTLOG_SIZE: u64 = 292 * u32::MAX as u64;

fn lastlog() -> Blob {
    Blob::of(&tar([sparse("lastlog", LASTLOG_SIZE, &[(0, b"root"), (LASTLOG_SIZE - 4, b"last")])]))
}

#[test]
fn holes_and_zeros_take_no_space() {
    assert!(lastlog().bytes.len() < 8 << 20);
    assert_eq!(Blob::of(&tar([sparse("f", 1 << 40, &[])])).data(), b"");
    assert_eq!(Blob::of(&tar([file("f", vec![0; 20 << 20])])).data(), b"");
    let island = [vec![0; 10 << 20], vec![1], vec![0; 10 << 20]].concat();
    assert_eq!(Blob::of(&tar([file("f", island)])).data().len(), 64 << 10);
    let scattered: Vec<_> = (0..100).map(|n| (n << 20, &b"x"[..])).collect();
    assert_eq!(Blob::of(&tar([sparse("f", 100 << 20, &scattered)])).data().len(), 100 * BLOCK_SIZE);
}

#[test]
#[ignore = "needs root"]
fn the_kernel_reads_a_terabyte_of_holes_as_root() {
    let mounts = Mounts::new(&[&merged_image(&[lastlog()])]);
    let file = File::open(mounts.image().join("lastlog")).unwrap();
    assert_eq!(file.metadata().unwrap().len(), LASTLOG_SIZE);
    for (offset, expected) in [(0, b"root"), (1 << 39, &[0; 4]), (LASTLOG_SIZE - 4, b"last")] {
        let mut got = [1; 4];
        file.read_exact_at(&mut got, offset).unwrap();
        assert_eq!(&got, expected);
    }
}

#[test]
fn equal_runs_of_files_give_equal_runs_of_blocks() {
    let holed = [noise(2, 5), vec![0; 200_000], noise(3, 5)].concat();
    let run = |folder: &str, uid| {
        let files = [noise(1, 5000), holed.clone(), noise(4, 1)].into_iter().enumerate();
        files.map(|(n, data)| file(format!("{folder}/{n}"), data).uid(uid)).collect::<Vec<_>>()
    };
    let alone = Blob::of(&tar(run("a", 0)));
    let later = Blob::of(&tar([vec![file("new", noise(5, 4097))], run("renamed", 7)].concat()));
    assert!(later.data()[2 * BLOCK_SIZE..] == *alone.data());
}
