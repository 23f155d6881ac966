//! Follows the driver's answers, to learn which command rings and buffers exist.
//!
//! Layouts are those of `nvos.h` and `alloc_channel.h` in NVIDIA's open kernel modules.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::engine::{self, Channel};
use crate::memory::{self, join};

const PIN_MEMORY: u8 = 0x27;
const FREE: u8 = 0x29;
const CONTROL: u8 = 0x2a;
const ALLOCATE: u8 = 0x2b;
const CHANNEL_CLASSES: [u32; 2] = [0xc56f, 0xc86f];
const SERVICE_INTERRUPTS: u32 = 0x2080_1702;
const RESERVE_HWPM: u32 = 0xb0cc_0101;
const LARGEST_COUNT_BUFFER: u64 = 2 << 20;

/// A client's handle, and that of one of its objects.
pub type Handle = (u32, u32);

pub struct Objects {
    parents: BTreeMap<Handle, u32>,
    pub channels: Vec<(Handle, Channel)>,
    has_profiled: bool,
    /// Where ncu's patched copy of a kernel counts its instructions. This is a guess: the newest
    /// small buffer that was pinned after the first reservation.
    count_buffer: Option<(Handle, u64)>,
}

static OBJECTS: Mutex<Objects> = Mutex::new(Objects {
    parents: BTreeMap::new(),
    channels: Vec::new(),
    has_profiled: false,
    count_buffer: None,
});

pub fn lock() -> MutexGuard<'static, Objects> {
    OBJECTS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// libcuda makes this call while it waits for the GPU.
pub fn is_idle_poll(number: u8, argument: u64) -> bool {
    let command = || memory::peek(argument + 8).map(u32::from_le_bytes);
    number == CONTROL && command() == Some(SERVICE_INTERRUPTS)
}

/// Returns whether there was any work, in a process that has channels and is not serving them already.
pub fn try_serve() -> bool {
    let objects = OBJECTS.try_lock();
    objects.is_ok_and(|mut it| !it.channels.is_empty() && it.serve())
}

/// Takes note of an ioctl that the driver has answered.
pub fn watch(number: u8, size: u64, argument: u64) -> Option<()> {
    [PIN_MEMORY, FREE, CONTROL, ALLOCATE]
        .contains(&number)
        .then_some(())?;
    let call = memory::words(argument, size / 4).filter(|words| words.len() >= 4)?;
    let (handle, mut objects) = ((call[0], call[2]), lock());
    match (number, call.len()) {
        (FREE, _) => objects.free(handle),
        (CONTROL, _) => objects.has_profiled |= call[2] == RESERVE_HWPM,
        (PIN_MEMORY, 10..) => {
            objects.parents.insert(handle, call[1]);
            if objects.has_profiled && join(call[9], call[8]) < LARGEST_COUNT_BUFFER {
                objects.count_buffer = Some((handle, join(call[7], call[6])));
            }
        }
        (ALLOCATE, words @ (8 | 12)) if call[if words == 8 { 7 } else { 10 }] == 0 => {
            objects.parents.insert(handle, call[1]);
            if CHANNEL_CLASSES.contains(&call[3]) {
                let channel = memory::words(join(call[5], call[4]), 5)?;
                let channel = Channel::new(join(channel[3], channel[2]), channel[4]);
                objects.channels.push((handle, channel));
                engine::start();
            }
        }
        _ => {}
    }
    Some(())
}

impl Objects {
    /// Returns whether there was any work.
    pub fn serve(&mut self) -> bool {
        let count_buffer = self.count_buffer.map(|(_, address)| address);
        let slots = Vec::from_iter(self.channels.iter().map(|(_, it)| it.slot()));
        // If a ring is not mapped, each channel must look for itself.
        let entries = memory::peek_all(&slots).unwrap_or(vec![1; slots.len()]);
        let channels = self.channels.iter_mut().zip(entries);
        channels.fold(false, |busy, ((_, channel), entry)| {
            entry != 0 && channel.serve(count_buffer) || busy
        })
    }

    /// Forgets an object and all below it.
    fn free(&mut self, gone: Handle) {
        self.parents.remove(&gone);
        self.channels.retain(|(handle, _)| *handle != gone);
        self.count_buffer.take_if(|(handle, _)| *handle == gone);
        let is_child = |child: &Handle, parent: &mut u32| (child.0, *parent) == gone;
        let children: Vec<(Handle, u32)> = self.parents.extract_if(.., is_child).collect();
        for (child, _) in children {
            self.free(child);
        }
    }
}
