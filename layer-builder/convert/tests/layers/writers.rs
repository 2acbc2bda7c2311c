//! A real folder, packed by real tar programs in each of their formats, must come back the same.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, symlink};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, UNIX_EPOCH};

use rustix::fs::{CWD, Mode, XattrFlags, mkfifoat, setxattr};
use tempfile::TempDir;

use crate::support::{Snapshot, noise, output, root};

/// How much a format can hold. Each adds to the one before.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Holds {
    Files,
    /// And FIFOs.
    SplitNames,
    /// And negative times.
    LongNames,
    /// And fractions of a second.
    Xattrs,
}

/// `user::rw-, user:424242:rwx, group::r--, mask::rwx, other::---`
const ACL: &[u8] = b"\x02\0\0\0\x01\0\x06\0\xff\xff\xff\xff\x02\0\x07\0\x32\x79\x06\0\
    \x04\0\x04\0\xff\xff\xff\xff\x10\0\x07\0\xff\xff\xff\xff\x20\0\0\0\xff\xff\xff\xff";

fn source(holds: Holds) -> TempDir {
    // `/tmp` may be a file system without xattrs.
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let at = |name: &str| folder.path().join(name);
    fs::create_dir(at("d")).unwrap();
    fs::write(at("d/file"), noise(1, 10_000)).unwrap();
    fs::write(at("empty"), "").unwrap();
    fs::write(folder.path().join(OsStr::from_bytes(b"latin\xe4")), "x").unwrap();
    fs::hard_link(at("d/file"), at("hardlink")).unwrap();
    symlink("d/file", at("symlink")).unwrap();
    // Enough regions that every form of map needs more than one block.
    let holes = File::create(at("holes")).unwrap();
    (1..60).for_each(|n| holes.write_all_at(&noise(n, 5), n * 50_000).unwrap());
    holes.set_len(4_000_001).unwrap();
    File::create(at("hollow")).unwrap().set_len(1 << 20).unwrap();

    let long = format!("{}/{}", "p".repeat(90), "q".repeat(90));
    if holds >= Holds::SplitNames {
        fs::create_dir_all(at(&long)).unwrap();
        mkfifoat(CWD, at("fifo"), Mode::RUSR).unwrap();
    }
    if holds >= Holds::LongNames {
        let longer = format!("{long}/{}", "r".repeat(250));
        fs::rename(at("holes"), at(&longer)).unwrap();
        fs::hard_link(at(&longer), at(&format!("{longer}2"))).unwrap();
        symlink(&longer, at("long-symlink")).unwrap();
        let empty = File::open(at("empty")).unwrap();
        empty.set_modified(UNIX_EPOCH - Duration::from_secs(1000)).unwrap();
    }
    if holds >= Holds::Xattrs {
        let set = |path, name, value| setxattr(at(path), name, value, XattrFlags::empty()).unwrap();
        set("d", "user.binary", b"\0\n=\xff");
        set("d", "user.a=b%20 ü", b"odd name");
        set("d", "system.posix_acl_default", ACL);
        set("empty", "system.posix_acl_access", ACL);
    }
    folder
}

#[track_caller]
fn assert_round_trip(holds: Holds, program: &str, arguments: &[&str]) {
    let source = source(holds);
    let mut command = Command::new(program);
    command.args(arguments).current_dir(source.path()).env("LC_ALL", "C.UTF-8");
    let mut got = root(&[output(&mut command)]);
    let mut expected = Snapshot::of_folder(source.path());
    if holds < Holds::Xattrs {
        got.0.values_mut().chain(expected.0.values_mut()).for_each(|node| node.mtime.1 = 0);
    }
    got.assert_is(&expected, &format!("{command:?}"));
}

#[test]
fn gnu_tar() {
    let pax = "--format=pax --xattrs --xattrs-include=user.* --acls";
    for (holds, options) in [
        (Holds::Files, "--format=v7"),
        (Holds::SplitNames, "--format=ustar"),
        (Holds::LongNames, "--format=oldgnu --sparse"),
        (Holds::LongNames, "--format=gnu --sparse --label=volume --gzip"),
        (Holds::LongNames, "--format=gnu --incremental --blocking-factor=2048"),
        (Holds::Xattrs, "--format=pax --xattrs --xattrs-include=*"),
        (Holds::Xattrs, &format!("{pax} --sparse --sparse-version=0.0")),
        (Holds::Xattrs, &format!("{pax} --sparse --sparse-version=0.1")),
        (Holds::Xattrs, &format!("{pax} --sparse --sparse-version=1.0")),
    ] {
        let arguments: Vec<_> = options.split(' ').chain(["-cf", "-", "."]).collect();
        assert_round_trip(holds, "tar", &arguments);
    }
}

#[test]
fn bsdtar() {
    for (holds, options) in [
        (Holds::Files, "--format=v7tar"),
        (Holds::SplitNames, "--format=ustar"),
        (Holds::LongNames, "--format=paxr --gzip"),
        (Holds::Xattrs, "--format=pax"),
        (Holds::Xattrs, "--format=pax --options=xattrheader=LIBARCHIVE"),
    ] {
        let arguments: Vec<_> = options.split(' ').chain(["-cf", "-", "."]).collect();
        assert_round_trip(holds, "bsdtar", &arguments);
    }
}

const FORMATS: [(Holds, &str); 3] =
    [(Holds::SplitNames, "USTAR"), (Holds::LongNames, "GNU"), (Holds::LongNames, "PAX")];

fn packer(name: &str) -> String {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/layers/writers")
        .join(name)
        .display()
        .to_string()
}

#[test]
fn python() {
    for (holds, format) in FORMATS {
        assert_round_trip(holds, "python3", &[&packer("pack.py"), format]);
    }
}

#[test]
#[ignore = "needs Go"]
fn go() {
    // Go writes no name outside ASCII as USTAR.
    for (holds, format) in &FORMATS[1..] {
        assert_round_trip(*holds, "go", &["run", &packer("pack.go"), format]);
    }
}
