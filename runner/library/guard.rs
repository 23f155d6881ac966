//! Stands between an armed pod's program and nsys's library, which ends a process that cannot reach nsys's daemon.
//!
//! CUDA and NVTX load this in that library's place. It passes their call on only if the daemon is there, so a
//! worker that starts after nsys has died runs untraced. It has no `std`, which would tie it to this machine's glibc.

#![no_std]

#[path = "shared/address.rs"]
mod address;
#[path = "../../crates/loading/library/shared/libc.rs"]
mod libc;

use core::ffi::{CStr, c_char, c_int, c_void};

use address::{AF_INET, Address, LOOPBACK};
use libc::{O_CLOEXEC, close, getenv, open, read};

const SOCK_STREAM: c_int = 1;
const DAEMON: &[u8] = b"--start-agent";

unsafe extern "C" {
    fn atoi(text: *const c_char) -> c_int;
    fn connect(fd: c_int, address: *const Address, length: u32) -> c_int;
    fn memmem(text: *const u8, length: usize, part: *const u8, of: usize) -> *const u8;
    fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int;
}

fn variable(name: &CStr) -> Option<*const c_char> {
    // SAFETY: the name ends in a zero byte.
    Some(unsafe { getenv(name.as_ptr()) }).filter(|value| !value.is_null())
}

/// Its port alone could be another program's by now, and its process alone could be in another network.
fn reach_daemon() -> Option<()> {
    let command_line = variable(c"NSYS_GUARD_DAEMON")?;
    let port = variable(c"NSYS_GUARD_PORT")?;
    let mut words = core::mem::MaybeUninit::<[u8; 1024]>::uninit();
    let words = words.as_mut_ptr().cast::<u8>();
    // SAFETY: both texts are the environment's, the lengths are the buffers' own, and each descriptor is closed
    // once. A call on -1 only fails.
    unsafe {
        let file = open(command_line, O_CLOEXEC);
        let length = usize::try_from(read(file, words.cast(), 1024)).unwrap_or(0);
        close(file);
        if memmem(words, length, DAEMON.as_ptr(), DAEMON.len()).is_null() {
            return None;
        }
        let address = Address {
            family: AF_INET,
            port: (atoi(port) as u16).to_be(),
            host: LOOPBACK,
            padding: [0; 8],
        };
        let stream = socket(AF_INET.into(), SOCK_STREAM | O_CLOEXEC, 0);
        let connected = connect(stream, &address, size_of::<Address>() as u32) == 0;
        close(stream);
        connected.then_some(())
    }
}

fn pass_on(name: &CStr, argument: *mut c_void) -> Option<c_int> {
    reach_daemon()?;
    let found = libc::named_by(c"NSYS_GUARD_LIBRARY", name);
    // SAFETY: each of these functions takes at most one pointer. Null becomes None.
    let function: Option<extern "C" fn(*mut c_void) -> c_int> =
        unsafe { core::mem::transmute(found) };
    Some(function?(argument))
}

#[unsafe(export_name = "InitializeInjection")]
extern "C" fn cuda() -> c_int {
    pass_on(c"InitializeInjection", core::ptr::null_mut()).unwrap_or(1)
}

/// After a 0, NVTX's calls do nothing.
#[unsafe(export_name = "InitializeInjectionNvtx")]
extern "C" fn old_nvtx(table: *mut c_void) -> c_int {
    pass_on(c"InitializeInjectionNvtx", table).unwrap_or(0)
}

#[unsafe(export_name = "InitializeInjectionNvtx2")]
extern "C" fn nvtx(table: *mut c_void) -> c_int {
    pass_on(c"InitializeInjectionNvtx2", table).unwrap_or(0)
}

#[unsafe(export_name = "InitializeInjectionNvtxExtension")]
extern "C" fn nvtx_extension(module: *mut c_void) -> c_int {
    pass_on(c"InitializeInjectionNvtxExtension", module).unwrap_or(0)
}
