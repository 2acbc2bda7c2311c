//! Maps files over a VMM's placeholders: blobs over its pmem device, and saved memory over its RAM.
//!
//! A VMM backs each with exactly one file. Preloaded into it, this library watches for that file's
//! `mmap`, and then replaces the result. Two variables name the placeholders and inherited descriptors:
//!
//! ```text
//! LAMINA_PACK     DEVICE:INODE FD:SIZE FD:SIZE ...         blobs, end to end
//! LAMINA_MEMORY   DEVICE:INODE TABLE FD FD ...             files of pages, and where those belong
//! ```
//!
//! The table is a file of [`Piece`]s. This library overwrites its start with the address of the RAM.
//!
//! Nothing here allocates, since an allocator may itself call `mmap`.

use std::{
    ffi::{CStr, c_int, c_void},
    mem::MaybeUninit,
    str::{FromStr, SplitWhitespace},
    sync::atomic::{AtomicBool, Ordering},
};

use libc::{MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, MAP_SHARED, PROT_READ, PROT_WRITE, off_t};

use crate::{
    remap,
    sys::{map, replace, variable},
};

const WRITABLE: c_int = PROT_READ | PROT_WRITE;

/// Replaces the `usize` bytes at the pointer, as the rest of its variable says.
type Filler = unsafe fn(*mut c_void, usize, Words) -> Option<()>;
type Words = SplitWhitespace<'static>;

/// A descriptor, an offset in its file, an offset in the RAM, a size, and 1 to map it or 0 to copy it.
type Piece = [usize; 5];

/// Once a flag is set, its calls only pass through: crosvm's jailed processes die of any extra one.
static PLACEHOLDERS: [(&CStr, Filler, AtomicBool); 2] = [
    (c"LAMINA_PACK", map_blobs, AtomicBool::new(false)),
    (c"LAMINA_MEMORY", map_memory, AtomicBool::new(false)),
];

/// Stands in for the C library's `mmap`.
///
/// # Safety
/// As for `mmap`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mmap(
    at: *mut c_void,
    len: usize,
    prot: c_int,
    flags: c_int,
    fd: c_int,
    offset: off_t,
) -> *mut c_void {
    // SAFETY: the caller's own request, unchanged.
    let base = unsafe { map(at, len, prot, flags, fd, offset) };
    if base == MAP_FAILED || fd < 0 || offset != 0 {
        return base;
    }
    for (variable, fill, done) in &PLACEHOLDERS {
        if !done.load(Ordering::Relaxed)
            && let Some(words) = words_for(variable, fd)
        {
            done.store(true, Ordering::Relaxed);
            // SAFETY: `base` is a new mapping of `len` bytes that nobody has seen yet.
            return unsafe { fill(base, len, words) }.map_or(MAP_FAILED, |()| base);
        }
    }
    base
}

/// The name that programs built with large-file support call.
///
/// # Safety
/// As for `mmap`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mmap64(
    at: *mut c_void,
    len: usize,
    prot: c_int,
    flags: c_int,
    fd: c_int,
    offset: off_t,
) -> *mut c_void {
    // SAFETY: the same contract.
    unsafe { mmap(at, len, prot, flags, fd, offset) }
}

/// The rest of `variable`, if `fd` is its placeholder.
fn words_for(name: &CStr, fd: c_int) -> Option<Words> {
    let mut words = variable(name)?.split_whitespace();
    let mut stat = MaybeUninit::uninit();
    // SAFETY: `fstat` fills the structure whenever it succeeds.
    let stat = unsafe { (libc::fstat(fd, stat.as_mut_ptr()) == 0).then(|| stat.assume_init()) }?;
    (pair(words.next()?)? == (stat.st_dev, stat.st_ino)).then_some(words)
}

/// # Safety
/// Nothing may rely on what the `len` bytes at `base` hold.
unsafe fn map_blobs(base: *mut c_void, len: usize, blobs: Words) -> Option<()> {
    // A read of the placeholder's padding would allocate a page. A read of this does not.
    // SAFETY: the caller's contract.
    unsafe { replace(base, len, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) }?;
    let mut start = 0_usize;
    for blob in blobs {
        let (fd, size) = pair(blob)?;
        let end = start.checked_add(size).filter(|&end| end <= len)?;
        // SAFETY: the range lies within the mapping, and the descriptor was passed for this alone.
        unsafe {
            replace(base.add(start), size, PROT_READ, MAP_SHARED, fd, 0)?;
            libc::close(fd);
        }
        start = end;
    }
    // SAFETY: a VMM keeps its device mapped.
    unsafe { remap::listen(base, len) }
}

/// The VMM takes the result for shared, and so leaves it out of a migration. What it discards goes
/// back to the host, and the holes that it punches go into the placeholder.
///
/// # Safety
/// Nothing may rely on what the `len` bytes at `base` hold.
unsafe fn map_memory(base: *mut c_void, len: usize, words: Words) -> Option<()> {
    let mut fds = words.filter_map(|word| word.parse::<c_int>().ok());
    let (table, mut pieces) = (fds.next()?, [Piece::default(); 128]);
    // SAFETY: the caller's contract. Each buffer has the size that is given with it, and the
    // descriptors were passed for this alone.
    unsafe {
        replace(base, len, WRITABLE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)?;
        for at in (0..).step_by(size_of_val(&pieces)) {
            let read = libc::pread(table, pieces.as_mut_ptr().cast(), size_of_val(&pieces), at);
            match usize::try_from(read).ok()? / size_of::<Piece>() {
                0 => break,
                count => pieces[..count].iter().try_for_each(|&piece| place(base, len, piece))?,
            }
        }
        let address = base.addr().to_ne_bytes();
        (libc::pwrite(table, address.as_ptr().cast(), address.len(), 0) > 0).then_some(())?;
        fds.chain([table]).for_each(|fd| _ = libc::close(fd));
    }
    Some(())
}

/// # Safety
/// As for [`map_memory`].
unsafe fn place(
    base: *mut c_void,
    len: usize,
    [fd, offset, start, size, is_mapped]: Piece,
) -> Option<()> {
    let (fd, offset) = (fd.try_into().ok()?, offset.try_into().ok()?);
    start.checked_add(size).filter(|&end| end <= len)?;
    // SAFETY: the range lies within the mapping.
    unsafe {
        if is_mapped == 1 {
            return replace(base.add(start), size, WRITABLE, MAP_PRIVATE, fd, offset);
        }
        (libc::pread(fd, base.add(start), size, offset).try_into() == Ok(size)).then_some(())
    }
}

fn pair<A: FromStr, B: FromStr>(text: &str) -> Option<(A, B)> {
    let (first, second) = text.split_once(':')?;
    Some((first.parse().ok()?, second.parse().ok()?))
}
