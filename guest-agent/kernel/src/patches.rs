//! Our changes to the kernel's source. Each file begins with its reason.

use std::ops::Range;

use crate::{
    Architecture,
    source::{OLDEST, Version},
};

const EVERY_RELEASE: Range<Version> = OLDEST..Version(u32::MAX, 0, 0);

pub struct Patch {
    pub name: &'static str,
    pub text: &'static str,
    pub releases: Range<Version>,
}

macro_rules! patch {
    ($name:literal, $releases:expr) => {
        Patch {
            name: $name,
            text: include_str!(concat!("../patches/", $name)),
            releases: $releases,
        }
    };
}

const COMMON: &[Patch] = &[
    patch!("dax-remote-write.patch", OLDEST..Version(6, 15, 0)),
    patch!("erofs-seek-holes.patch", OLDEST..Version(6, 13, 0)),
    // It only saves time and memory, so other releases, whose EROFS differs, go without.
    patch!("erofs-in-place.patch", Version(6, 12, 7)..Version(6, 13, 0)),
];

const ARM64: &[Patch] = &[
    patch!("dax-cache-maintenance.patch", EVERY_RELEASE),
    patch!("ivshmem-pmem.patch", EVERY_RELEASE),
];

pub fn of(architecture: Architecture) -> impl Iterator<Item = &'static Patch> {
    COMMON.iter().chain(if architecture == Architecture::Arm64 { ARM64 } else { &[] })
}

/// The lines that the patches add and remove.
pub fn changes(architecture: Architecture) -> impl Iterator<Item = &'static str> {
    let lines = of(architecture).flat_map(|patch| patch.text.lines());
    lines.filter(|line| line.starts_with(['+', '-']))
}
