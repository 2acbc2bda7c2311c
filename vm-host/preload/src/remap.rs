//! Maps another file over a part of the pack while the guest runs.
//!
//! The supervisor sends an offset, a size and a descriptor to the socket that `LAMINA_REMAP` names, and
//! gets one byte back: 1 if the file is in place. A signal handler does the work, because crosvm refuses
//! to fork its devices from a process that has a second thread.

use std::{
    ffi::{c_int, c_void},
    mem, ptr,
    sync::OnceLock,
};

use libc::{MAP_SHARED, PROT_READ};

use crate::sys::{replace, variable};

/// Neither VMM uses it.
const SIGNAL: c_int = libc::SIGURG;
const F_SETSIG: c_int = 10;

static PACK: OnceLock<Pack> = OnceLock::new();

struct Pack {
    socket: c_int,
    address: usize,
    len: usize,
}

/// A control message with one descriptor.
#[repr(C)]
struct Control {
    header: libc::cmsghdr,
    fd: c_int,
}

/// # Safety
/// The `len` bytes at `base` must be the pack, and stay mapped.
pub unsafe fn listen(base: *mut c_void, len: usize) -> Option<()> {
    let socket = variable(c"LAMINA_REMAP")?.parse().ok()?;
    PACK.set(Pack { socket, address: base.expose_provenance(), len }).ok()?;
    // SAFETY: all zeros is a valid `sigaction`, the handler makes only system calls, and the socket
    // was passed for this alone.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        action.sa_sigaction = serve as *const () as usize;
        action.sa_flags = libc::SA_RESTART;
        let results = [
            libc::sigaction(SIGNAL, &raw const action, ptr::null_mut()),
            libc::fcntl(socket, F_SETSIG, SIGNAL),
            libc::fcntl(socket, libc::F_SETOWN, libc::getpid()),
            libc::fcntl(socket, libc::F_SETFL, libc::O_ASYNC | libc::O_NONBLOCK),
        ];
        (results == [0; 4]).then_some(())
    }
}

extern "C" fn serve(_: c_int) {
    let Some(pack) = PACK.get() else { return };
    // SAFETY: `errno` is this thread's. The range lies within the pack, and the supervisor sends only
    // a file with the bytes that are there already.
    unsafe {
        let errno = *libc::__errno_location();
        while let Some(([offset, size], fd)) = receive(pack.socket) {
            let at = ptr::with_exposed_provenance_mut(pack.address.wrapping_add(offset));
            let fits = offset.checked_add(size).is_some_and(|end| end <= pack.len);
            let answer =
                u8::from(fits && replace(at, size, PROT_READ, MAP_SHARED, fd, 0).is_some());
            libc::close(fd);
            libc::send(pack.socket, (&raw const answer).cast(), 1, libc::MSG_NOSIGNAL);
        }
        *libc::__errno_location() = errno;
    }
}

/// The descriptor is -1 if none came.
fn receive(socket: c_int) -> Option<([usize; 2], c_int)> {
    let mut range = [0_usize; 2];
    let mut data =
        libc::iovec { iov_base: range.as_mut_ptr().cast(), iov_len: size_of_val(&range) };
    // SAFETY: all zeros is valid for both structures, and each buffer has the size that is given with it.
    unsafe {
        let mut control = Control { header: mem::zeroed(), fd: -1 };
        let message = &mut libc::msghdr {
            msg_iov: &raw mut data,
            msg_iovlen: 1,
            msg_control: (&raw mut control).cast(),
            msg_controllen: size_of::<Control>(),
            ..mem::zeroed()
        };
        (libc::recvmsg(socket, message, libc::MSG_CMSG_CLOEXEC) > 0).then_some((range, control.fd))
    }
}
