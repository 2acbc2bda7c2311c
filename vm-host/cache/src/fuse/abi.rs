//! The kernel's side of the protocol, version 7.40, under the kernel's names.

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const MAJOR: u32 = 7;
pub const MINOR: u32 = 40;

pub const LOOKUP: u32 = 1;
pub const FORGET: u32 = 2;
pub const GETATTR: u32 = 3;
pub const OPEN: u32 = 14;
pub const READ: u32 = 15;
pub const RELEASE: u32 = 18;
pub const INIT: u32 = 26;
pub const INTERRUPT: u32 = 36;
pub const BATCH_FORGET: u32 = 42;

pub const NOTIFY_RESEND: i32 = 7;

pub const ASYNC_READ: u32 = 1 << 0;
pub const PARALLEL_DIROPS: u32 = 1 << 18;
/// In `flags2`.
pub const HAS_RESEND: u32 = 1 << 7;

pub const FOPEN_KEEP_CACHE: u32 = 1 << 1;
pub const FOPEN_NOFLUSH: u32 = 1 << 5;

#[derive(FromBytes)]
#[repr(C)]
pub struct InHeader {
    _len: u32,
    pub opcode: u32,
    pub unique: u64,
    pub nodeid: u64,
    _uid_and_gid: [u32; 2],
    pub pid: u32,
    _padding: u32,
}

#[derive(FromBytes)]
#[repr(C)]
pub struct InitIn {
    _version: [u32; 2],
    pub max_readahead: u32,
    _flags: u32,
    pub flags2: u32,
}

#[derive(FromBytes)]
#[repr(C)]
pub struct ReadIn {
    _fh: u64,
    pub offset: u64,
    pub size: u32,
    _read_flags: u32,
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub struct OutHeader {
    pub len: u32,
    pub error: i32,
    pub unique: u64,
}

#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
pub struct InitOut {
    pub major: u32,
    pub minor: u32,
    pub max_readahead: u32,
    pub flags: u32,
    pub max_background: u16,
    pub congestion_threshold: u16,
    pub max_write: u32,
    pub unused: [u32; 10],
}

#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
pub struct Attr {
    pub ino: u64,
    pub size: u64,
    pub blocks: u64,
    pub times: [u64; 3],
    pub times_nsec: [u32; 3],
    pub mode: u32,
    pub nlink: u32,
    pub unused: [u32; 5],
}

#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
pub struct EntryOut {
    pub nodeid: u64,
    pub generation: u64,
    pub entry_valid: u64,
    pub attr_valid: u64,
    pub valid_nsec: [u32; 2],
    pub attr: Attr,
}

#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
pub struct AttrOut {
    pub attr_valid: u64,
    pub unused: [u32; 2],
    pub attr: Attr,
}

#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
pub struct OpenOut {
    pub fh: u64,
    pub open_flags: u32,
    pub unused: u32,
}
