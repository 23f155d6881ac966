//! The C library's functions that this library replaces.
//!
//! Each has the contract of its namesake, which is the reason behind all the `unsafe` here. On
//! x86-64 a variadic function takes its first arguments just as a fixed one does.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_ulong};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::OnceLock;

use crate::{memory, objects};

const NVIDIA_IOCTL: c_ulong = 0x46;
const ALLOCATE_EVENT: u8 = 0xce;
const NVIDIA_MAJOR: u32 = 195;
const UVM_MAJOR: u32 = 511;

#[unsafe(no_mangle)]
unsafe extern "C" fn ioctl(fd: c_int, request: c_ulong, argument: u64) -> c_int {
    let (number, is_nvidias) = (request as u8, request >> 8 & 0xff == NVIDIA_IOCTL);
    if is_nvidias && objects::is_idle_poll(number, argument) {
        return sched_yield();
    }
    // SAFETY: the caller's own call.
    let result = unsafe { libc::syscall(libc::SYS_ioctl, fd, request, argument) } as c_int;
    let error = io::Error::last_os_error().raw_os_error().unwrap_or(0);
    match (result, is_nvidias) {
        (0, true) if number == ALLOCATE_EVENT => silence(fd),
        (0, true) => drop(objects::watch(number, request >> 16 & 0x3fff, argument)),
        // Callers zero the status field, so no answer means success.
        (-1, true) if error == libc::ENOTTY && path(fd).ends_with("[eventfd]") => return 0,
        (-1, false) if error == libc::ENOTTY && is_unified_memory(fd) => return 0,
        _ => {}
    }
    // SAFETY: the pointer is to this thread's errno.
    unsafe { *libc::__errno_location() = error };
    result
}

/// libcuda yields while it waits for the GPU, so its thread may as well do the work.
#[unsafe(no_mangle)]
extern "C" fn sched_yield() -> c_int {
    if objects::try_serve() {
        return 0;
    }
    // SAFETY: the caller's own call.
    unsafe { libc::syscall(libc::SYS_sched_yield) as c_int }
}

/// libcuda polls this file for the GPU's faults. A zero device is always ready, which would read
/// as endless faults.
fn silence(fd: c_int) {
    // SAFETY: this makes a new descriptor, which nothing else owns.
    replace(fd, &unsafe {
        OwnedFd::from_raw_fd(libc::eventfd(0, libc::EFD_CLOEXEC))
    });
}

/// Unified memory is mapped at an offset equal to its address, so on first use its device is
/// swapped for a sparse file that large.
fn is_unified_memory(fd: c_int) -> bool {
    let path = path(fd);
    if path.ends_with("/nvidia-uvm") {
        let file = memory::file(c"nvidia-uvm");
        file.set_len(1 << 47).ok();
        replace(fd, &file);
    }
    path.contains("nvidia-uvm")
}

fn path(fd: c_int) -> String {
    let link = std::fs::read_link(format!("/proc/thread-self/fd/{fd}"));
    link.unwrap_or_default().display().to_string()
}

fn replace(fd: c_int, with: &impl AsRawFd) {
    // SAFETY: `fd` stays open, and only its caller's ioctls, polls and mappings use it.
    unsafe { libc::dup3(with.as_raw_fd(), fd, libc::O_CLOEXEC) };
}

/// libcuda opens a device only if it has NVIDIA's numbers, which no simulated node can have.
/// Programs built for an old glibc, as NVIDIA's are, call `stat` by this name.
#[unsafe(no_mangle)]
unsafe extern "C" fn __xstat(_: c_int, path: *const c_char, status: *mut libc::stat) -> c_int {
    // SAFETY: the caller's own call. If it succeeds, both pointers are valid.
    unsafe {
        if libc::syscall(libc::SYS_stat, path, status) != 0 {
            return -1;
        }
        if let Some((major, minor)) = device_numbers(CStr::from_ptr(path)) {
            (*status).st_rdev = libc::makedev(major, minor);
        }
    }
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __xstat64(v: c_int, path: *const c_char, status: *mut libc::stat) -> c_int {
    // SAFETY: the two are the same on x86-64.
    unsafe { __xstat(v, path, status) }
}

fn device_numbers(path: &CStr) -> Option<(u32, u32)> {
    match path.to_str().ok()?.strip_prefix("/dev/nvidia")? {
        "ctl" => Some((NVIDIA_MAJOR, 255)),
        "-uvm" => Some((UVM_MAJOR, 0)),
        minor => Some((NVIDIA_MAJOR, minor.parse().ok()?)),
    }
}

/// Supplies two files that no container runtime lets us mount. The second is what NVIDIA's runtime
/// shows a container, and keeps libcuda from making device files.
#[unsafe(no_mangle)]
unsafe extern "C" fn fopen(path: *const c_char, mode: *const c_char) -> *mut libc::FILE {
    type Open = unsafe extern "C" fn(*const c_char, *const c_char) -> *mut libc::FILE;
    // SAFETY: the next `fopen` has this type, and the text is static and only read.
    unsafe {
        let name = (!path.is_null()).then(|| CStr::from_ptr(path).to_bytes());
        let text = match name {
            Some(b"/proc/devices") => "Character devices:\n195 nvidia\n511 nvidia-uvm\n",
            Some(b"/proc/driver/nvidia/params") if libc::access(path, libc::F_OK) != 0 => {
                "ModifyDeviceFiles: 0\n"
            }
            _ => {
                let next = libc::dlsym(libc::RTLD_NEXT, c"fopen".as_ptr());
                return std::mem::transmute::<*mut libc::c_void, Open>(next)(path, mode);
            }
        };
        libc::fmemopen(text.as_ptr().cast_mut().cast(), text.len(), c"r".as_ptr())
    }
}

/// For as long as its program runs, ncu polls with no timeout, which takes a core from the other
/// tests. After many empty polls in a row, each may wait a millisecond for its event.
#[unsafe(no_mangle)]
unsafe extern "C" fn epoll_wait(fd: c_int, events: u64, most: c_int, timeout: c_int) -> c_int {
    thread_local!(static EMPTY_POLLS: Cell<u8> = const { Cell::new(0) });
    let is_spinning = timeout == 0 && EMPTY_POLLS.get() == u8::MAX;
    type Wait = unsafe extern "C" fn(c_int, u64, c_int, c_int) -> c_int;
    static NEXT: OnceLock<Wait> = OnceLock::new();
    // SAFETY: the next `epoll_wait` has this type, and this is the caller's own call.
    let ready = unsafe {
        let find = || libc::dlsym(libc::RTLD_NEXT, c"epoll_wait".as_ptr());
        let next = NEXT.get_or_init(|| std::mem::transmute::<*mut libc::c_void, Wait>(find()));
        next(fd, events, most, if is_spinning { 1 } else { timeout })
    };
    let was_empty = timeout == 0 && ready == 0;
    EMPTY_POLLS.set(if was_empty {
        EMPTY_POLLS.get().saturating_add(1)
    } else {
        0
    });
    ready
}
