//! The process's memory as the GPU sees it. CUDA gives a buffer the same address on both sides.
//!
//! All access goes through the kernel, so a buffer that is freed meanwhile causes no crash. A
//! container's usual seccomp profile forbids `process_vm_readv`, so the bytes pass through a file.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::fs::File;
use std::os::fd::{FromRawFd, IntoRawFd};
use std::sync::{Mutex, PoisonError};

const PAGE: u64 = 4096;
const LARGEST: u64 = 256 << 20;

pub fn file(name: &CStr) -> File {
    // SAFETY: this makes a new descriptor, which nothing else owns.
    unsafe { File::from_raw_fd(libc::memfd_create(name.as_ptr(), libc::MFD_CLOEXEC)) }
}

fn transfer(from: u64, to: u64, length: usize) -> bool {
    gather(&[from], to, length)
}

/// Copies `length` bytes from each of the addresses, one after the other.
fn gather(from: &[u64], to: u64, length: usize) -> bool {
    let span = |&address: &u64| libc::iovec {
        iov_base: address as *mut c_void,
        iov_len: length,
    };
    let (spans, length) = (Vec::from_iter(from.iter().map(span)), from.len() * length);
    /// By process, since a forked child must not share it.
    static BOUNCE: Mutex<(u32, i32)> = Mutex::new((0, -1));
    let mut bounce = BOUNCE.lock().unwrap_or_else(PoisonError::into_inner);
    if bounce.0 != std::process::id() {
        *bounce = (std::process::id(), file(c"bounce").into_raw_fd());
    }
    // SAFETY: each span is either a slice of the caller's or one that libcuda gave the GPU.
    unsafe {
        libc::pwritev(bounce.1, spans.as_ptr(), spans.len() as i32, 0) == length as isize
            && libc::pread(bounce.1, to as *mut c_void, length, 0) == length as isize
    }
}

/// Reads only what is mapped already.
pub fn peek<const N: usize>(address: u64) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    transfer(address, bytes.as_mut_ptr() as u64, N).then_some(bytes)
}

/// The same for many words, with no more system calls than for one.
pub fn peek_all(addresses: &[u64]) -> Option<Vec<u64>> {
    let mut words = vec![0; addresses.len()];
    gather(addresses, words.as_mut_ptr() as u64, 8).then_some(words)
}

/// Device memory is only a reserved range of the process. This backs it on first use.
fn back(address: u64, length: u64) -> bool {
    let access = libc::PROT_READ | libc::PROT_WRITE;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
    let pages = (address / PAGE * PAGE..address + length).step_by(PAGE as usize);
    let mut missing = pages.filter(|&page| peek::<1>(page).is_none());
    address != 0
        && missing.all(|page| {
            let (page, size) = (page as *mut c_void, PAGE as usize);
            // SAFETY: nothing can be using a page that cannot be read, and no mapping is replaced.
            unsafe {
                libc::mprotect(page, size, access) == 0
                    || libc::mmap(page, size, access, flags, -1, 0) != libc::MAP_FAILED
            }
        })
}

pub fn read(address: u64, length: u64) -> Option<Vec<u8>> {
    let mut bytes = vec![0; (length <= LARGEST).then_some(length as usize)?];
    let start = bytes.as_mut_ptr() as u64;
    let attempt = || transfer(address, start, length as usize);
    (attempt() || back(address, length) && attempt()).then_some(bytes)
}

pub fn write(address: u64, bytes: &[u8]) {
    let attempt = || transfer(bytes.as_ptr() as u64, address, bytes.len());
    if !attempt() && back(address, bytes.len() as u64) {
        attempt();
    }
}

pub fn words(address: u64, count: u64) -> Option<Vec<u32>> {
    let bytes = read(address, count * 4)?;
    let (words, _) = bytes.as_chunks();
    Some(words.iter().copied().map(u32::from_le_bytes).collect())
}

pub fn read_u64(address: u64) -> Option<u64> {
    Some(u64::from_le_bytes(read(address, 8)?.try_into().ok()?))
}

pub fn copy(source: u64, target: u64, length: u64) {
    if let Some(bytes) = read(source, length) {
        write(target, &bytes);
    }
}

pub fn fill(target: u64, pattern: &[u8], count: u64) {
    let length = count * pattern.len() as u64;
    let (first, end) = (
        target.next_multiple_of(PAGE),
        (target + length) / PAGE * PAGE,
    );
    // Each new context clears 64 MiB of device memory. Pages that we drop read as zeros too.
    if pattern.iter().all(|&it| it == 0) && first < end && peek::<1>(first).is_none() {
        // SAFETY: the pages are within the span that libcuda wants cleared.
        unsafe { libc::madvise(first as _, (end - first) as usize, libc::MADV_DONTNEED) };
        write(target, &vec![0; (first - target) as usize]);
        write(end, &vec![0; (target + length - end) as usize]);
    } else if length <= LARGEST {
        write(target, &pattern.repeat(count as usize));
    }
}

/// The GPU's clock. The simulated driver tells the same time.
pub fn now() -> u64 {
    let elapsed = std::time::UNIX_EPOCH.elapsed();
    elapsed.unwrap_or_default().as_nanos() as u64
}

/// A value that the GPU stores once some work is done.
#[derive(Default)]
pub struct Semaphore {
    pub address: u64,
    pub payload: u64,
    pub wide: bool,
    pub with_time: bool,
    /// Every reduction is taken for an increment.
    pub reduces: bool,
}

impl Semaphore {
    pub fn release(self) {
        let before = || words(self.address, 1).map_or(0, |words| words[0]);
        let payload = match (self.reduces, self.wide) {
            (true, _) => before().wrapping_add(1).into(),
            (false, true) => self.payload,
            (false, false) => self.payload & 0xffff_ffff,
        };
        if self.with_time {
            write(self.address + 8, &now().to_le_bytes());
        }
        // The payload goes last, because it is what the CPU waits for.
        let size = if self.wide || self.with_time { 8 } else { 4 };
        write(self.address, &payload.to_le_bytes()[..size]);
    }
}

pub fn bits(word: impl Into<u64>, high: u32, low: u32) -> u64 {
    word.into() >> low & ((1 << (high - low + 1)) - 1)
}

pub fn bit(word: u32, index: u32) -> bool {
    word >> index & 1 == 1
}

pub fn join(high: impl Into<u64>, low: u32) -> u64 {
    high.into() << 32 | u64::from(low)
}
