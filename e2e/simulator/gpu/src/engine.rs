//! Reads a channel's command buffers, does their copies and releases their semaphores.
//!
//! A method is a register of an engine, named by its byte offset, and the last one of a group acts.
//! The numbers are those of `clc56f.h`, `clc7b5.h` and `clc6c0.h` in NVIDIA's open kernel modules.
//! Waits are ignored: the channels are served in turn, and nothing takes time.

use std::collections::BTreeMap;
use std::sync::Once;
use std::time::{Duration, Instant};

use crate::memory::{self, Semaphore, bit, bits, join};
use crate::{kernel, objects};

const HOST_METHODS_END: u32 = 0x100;
const COPY_SUBCHANNEL: u32 = 4;

const OLD_SEMAPHORE_EXECUTE: u32 = 0x1c;
const SEMAPHORE_EXECUTE: u32 = 0x6c;
const COPY_LAUNCH: u32 = 0x300;
const REPORT_EXECUTE: u32 = 0x168;
const INLINE_LAUNCH: u32 = 0x1b0;
const INLINE_DATA: u32 = 0x1b4;
const SEND_KERNEL: u32 = 0x2b4;
const KERNEL_SIZE: u32 = 0x318;
const KERNEL_POINTER: u32 = 0x31c;
const KERNEL_WORDS: u32 = 0x320;
const OLD_REPORT_EXECUTE: u32 = 0x1b0c;

/// Starts the thread that serves the channels, for work that libcuda does not wait for in a call
/// that we replace. It looks less often the longer nothing comes.
pub fn start() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        std::thread::spawn(|| {
            let mut worked = Instant::now();
            loop {
                if objects::lock().serve() {
                    worked = Instant::now();
                }
                let (least, most) = (Duration::from_micros(100), Duration::from_millis(100));
                std::thread::sleep((worked.elapsed() / 8).clamp(least, most));
            }
        });
    });
}

pub struct Channel {
    /// Each entry points to a command buffer.
    ring: u64,
    entries: u32,
    position: u32,
    /// The part of a buffer's address that does not fit into an entry.
    address_top: u64,
    /// By subchannel and method.
    registers: BTreeMap<(u32, u32), u32>,
    /// The data so far of a write that comes in the commands.
    inline: Vec<u8>,
}

/// One engine's registers.
#[derive(Clone, Copy)]
struct Registers<'a>(&'a BTreeMap<(u32, u32), u32>, u32);

impl Registers<'_> {
    fn get(self, method: u32) -> u32 {
        self.0.get(&(self.1, method)).copied().unwrap_or(0)
    }

    fn pair(self, high: u32, low: u32) -> u64 {
        join(self.get(high), self.get(low))
    }
}

impl Channel {
    pub fn new(ring: u64, entries: u32) -> Self {
        Self {
            ring,
            entries,
            position: 0,
            address_top: 0,
            registers: BTreeMap::new(),
            inline: Vec::new(),
        }
    }

    /// The address of the entry that comes next.
    pub fn slot(&self) -> u64 {
        self.ring + u64::from(self.position) * 8
    }

    /// Returns whether there was any work. The doorbell is a plain store, which nothing can see.
    /// So used entries are zeroed, and one that is not zero is new.
    pub fn serve(&mut self, count_buffer: Option<u64>) -> bool {
        const SET_ADDRESS_TOP: u64 = 4;
        let mut worked = false;
        loop {
            let slot = self.slot();
            let entry = memory::peek(slot).map_or(0, u64::from_le_bytes);
            let (low, length) = (bits(entry, 31, 2) << 2, bits(entry, 62, 42));
            // The two halves of an entry are stored one after the other.
            if entry >> 32 == 0 {
                return worked;
            }
            memory::write(slot, &[0; 8]);
            (self.position, worked) = ((self.position + 1) % self.entries, true);
            if length > 0 {
                let address = self.address_top | bits(entry, 39, 32) << 32 | low;
                let words = memory::words(address, length).unwrap_or_default();
                self.run_buffer(&words, count_buffer);
            } else if bits(entry, 39, 32) == SET_ADDRESS_TOP {
                self.address_top = bits(entry, 24, 8) << 40;
            }
        }
    }

    /// Each header names a method, a count of values, and how the method moves on between them.
    fn run_buffer(&mut self, words: &[u32], count_buffer: Option<u64>) {
        let mut words = words.iter().copied();
        while let Some(header) = words.next() {
            let field = |high, low| bits(header, high, low) as u32;
            let (count, subchannel, first) = (field(28, 16), field(15, 13), field(11, 0));
            let most_steps = match field(31, 29) {
                1 => u32::MAX,
                3 => 0,
                5 => 1,
                // The count is the value.
                4 => {
                    self.run(subchannel, first * 4, count, count_buffer);
                    continue;
                }
                _ => continue,
            };
            for (index, value) in (0..count).zip(&mut words) {
                let method = (first + index.min(most_steps)) * 4;
                self.run(subchannel, method, value, count_buffer);
            }
        }
    }

    fn run(&mut self, subchannel: u32, method: u32, value: u32, count_buffer: Option<u64>) {
        let is_hosts = method < HOST_METHODS_END;
        let engine = if is_hosts { 0 } else { subchannel };
        self.registers.insert((engine, method), value);
        let registers = Registers(&self.registers, engine);
        match method {
            _ if is_hosts => host(registers, method, value),
            COPY_LAUNCH if engine == COPY_SUBCHANNEL => copy(registers, value),
            _ if engine == COPY_SUBCHANNEL => {}
            INLINE_LAUNCH => self.inline.clear(),
            INLINE_DATA => write_inline(registers, &mut self.inline, value),
            _ => compute(registers, method, value, count_buffer),
        }
    }
}

fn host(registers: Registers, method: u32, value: u32) {
    let semaphore = match (method, bits(value, 2, 0)) {
        (SEMAPHORE_EXECUTE, 1) => Semaphore {
            address: registers.pair(0x60, 0x5c),
            payload: registers.pair(0x68, 0x64),
            wide: bit(value, 24),
            with_time: bit(value, 25),
            reduces: false,
        },
        (SEMAPHORE_EXECUTE, 6) => Semaphore {
            address: registers.pair(0x60, 0x5c),
            reduces: true,
            ..Semaphore::default()
        },
        (OLD_SEMAPHORE_EXECUTE, 2) => Semaphore {
            address: registers.pair(0x10, 0x14),
            payload: registers.get(0x18).into(),
            with_time: !bit(value, 24),
            ..Semaphore::default()
        },
        _ => return,
    };
    semaphore.release();
}

/// Copies or fills one line: two-dimensional copies are not done.
fn copy(registers: Registers, flags: u32) {
    let (source, target) = (registers.pair(0x400, 0x404), registers.pair(0x408, 0x40c));
    let count = registers.get(0x418).into();
    if bits(flags, 1, 0) != 0 && bit(flags, 10) {
        let unit = bits(registers.get(0x708), 17, 16) as usize + 1;
        memory::fill(target, &registers.get(0x700).to_le_bytes()[..unit], count);
    } else if bits(flags, 1, 0) != 0 {
        memory::copy(source, target, count);
    }
    if bits(flags, 4, 3) != 0 {
        let semaphore = Semaphore {
            address: registers.pair(0x240, 0x244),
            payload: registers.pair(0x24c, 0x248),
            wide: bit(flags, 27),
            with_time: bits(flags, 4, 3) == 2,
            reduces: false,
        };
        semaphore.release();
    }
}

fn write_inline(registers: Registers, data: &mut Vec<u8>, value: u32) {
    let length = registers.get(0x180) as usize;
    data.extend(value.to_le_bytes());
    if !(length..length + 4).contains(&data.len()) {
        return;
    }
    memory::write(registers.pair(0x188, 0x18c), &data[..length]);
    if bits(registers.get(INLINE_LAUNCH), 5, 4) == 2 {
        let semaphore = Semaphore {
            address: registers.pair(0x1dc, 0x1e0),
            payload: registers.get(0x1e4).into(),
            ..Semaphore::default()
        };
        semaphore.release();
    }
}

fn compute(registers: Registers, method: u32, value: u32, count_buffer: Option<u64>) {
    let releases = bits(value, 1, 0) == 0;
    let is_long = bit(registers.get(KERNEL_SIZE), 30);
    let last_word = KERNEL_WORDS + if is_long { 380 } else { 252 };
    match method {
        REPORT_EXECUTE if releases => Semaphore {
            address: registers.pair(0x164, 0x160),
            payload: registers.pair(0x15c, 0x158),
            wide: bit(value, 12),
            with_time: bits(value, 4, 3) == 0,
            reduces: false,
        }
        .release(),
        OLD_REPORT_EXECUTE if releases => Semaphore {
            address: registers.pair(0x1b00, 0x1b04),
            payload: registers.get(0x1b08).into(),
            with_time: !bit(value, 28),
            ..Semaphore::default()
        }
        .release(),
        SEND_KERNEL => {
            if let Some(descriptor) = kernel::at(value) {
                kernel::launch(descriptor, count_buffer);
            }
        }
        _ if method == last_word => {
            let word = |index: u32| registers.get(KERNEL_WORDS + 4 * index);
            let descriptor: Vec<u32> = (0..64).map(word).collect();
            let bytes: Vec<u8> = descriptor.iter().flat_map(|it| it.to_le_bytes()).collect();
            memory::write(u64::from(registers.get(KERNEL_POINTER)) << 8, &bytes);
            kernel::launch(descriptor, count_buffer);
        }
        _ => {}
    }
}
