//! Calls that never allocate. `mmap` is the kernel's own, since this library has taken libc's name for it.

use std::ffi::{CStr, c_int, c_void};

use libc::{MAP_FAILED, MAP_FIXED, off_t};

/// One of the variables that the supervisor sets for this library.
pub fn variable(name: &CStr) -> Option<&'static str> {
    // SAFETY: a VMM never changes these variables, so their text stays in place.
    let text = unsafe {
        let value = libc::getenv(name.as_ptr());
        (!value.is_null()).then(|| CStr::from_ptr(value))
    };
    text?.to_str().ok()
}

/// # Safety
/// As for `mmap` with `MAP_FIXED`.
pub unsafe fn replace(
    at: *mut c_void,
    len: usize,
    prot: c_int,
    flags: c_int,
    fd: c_int,
    offset: off_t,
) -> Option<()> {
    // SAFETY: the same contract.
    (unsafe { map(at, len, prot, flags | MAP_FIXED, fd, offset) } != MAP_FAILED).then_some(())
}

/// # Safety
/// As for `mmap`.
pub unsafe fn map(
    at: *mut c_void,
    len: usize,
    prot: c_int,
    flags: c_int,
    fd: c_int,
    offset: off_t,
) -> *mut c_void {
    let [prot, flags, fd] = [prot, flags, fd].map(libc::c_long::from);
    // SAFETY: the caller's contract. On failure `syscall` sets errno and returns `MAP_FAILED`.
    unsafe { libc::syscall(libc::SYS_mmap, at, len, prot, flags, fd, offset) as *mut c_void }
}
