//! Makes a process that asks to listen on every address listen on the loopback address.
//!
//! nsys's daemon has no setting for that, and an armed pod cannot count on an agent to close its port. Only
//! nsys's own processes load this. It has no `std`, which would tie it to this machine's glibc.

#![no_std]

#[path = "shared/address.rs"]
mod address;
#[path = "../../crates/loading/library/shared/libc.rs"]
mod libc;

use core::ffi::{c_int, c_long};

use address::{AF_INET, Address, LOOPBACK};

#[cfg(target_arch = "x86_64")]
const SYS_BIND: c_long = 49;
#[cfg(target_arch = "aarch64")]
const SYS_BIND: c_long = 200;

unsafe extern "C" {
    fn syscall(number: c_long, ...) -> c_long;
}

#[unsafe(no_mangle)]
unsafe extern "C" fn bind(socket: c_int, address: *const Address, length: u32) -> c_int {
    let is_whole = !address.is_null() && length as usize >= size_of::<Address>();
    // SAFETY: the caller has `length` bytes there.
    let given = is_whole.then(|| unsafe { address.read_unaligned() });
    let given = given.filter(|it| it.family == AF_INET && it.host == [0; 4]);
    let private = given.map(|it| Address {
        host: LOOPBACK,
        ..it
    });
    let (address, length) = match &private {
        Some(private) => (&raw const *private, size_of::<Address>()),
        None => (address, length as usize),
    };
    // SAFETY: the caller's own call, with its address or with one that outlives the call.
    unsafe { syscall(SYS_BIND, c_long::from(socket), address, length) as c_int }
}
