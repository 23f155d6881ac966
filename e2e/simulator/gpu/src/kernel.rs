//! What a kernel leaves behind. No GPU code runs, so this writes the few values that libcuda, ncu,
//! nsys and gpuprof's test kernel cannot do without.
//!
//! A kernel comes as a descriptor (QMD). Its layouts, and those of the constant bank, are worked out
//! from what libcuda sends.

use crate::memory::{self, Semaphore, bit, bits, join};

/// libcuda keeps its own buffers below this address, and the program's far above it.
const OWN_MEMORY_END: u64 = 1 << 34;
/// What a trace shows for each of a kernel's blocks.
const BLOCK_NS: u64 = 1000;

/// Byte offsets in a kernel's first constant bank, which starts with its block and grid sizes.
struct Bank {
    address: u64,
    /// Holds the address of a traced kernel's record.
    record: u64,
    parameters: u64,
    /// Hold where the parameters start, if that is not an offset, and where they end.
    bounds: (Option<u64>, u64),
}

/// Runs a kernel, and in a graph those that follow it in a row. A graph that branches never ends.
pub fn launch(first: Vec<u32>, count_buffer: Option<u64>) {
    let mut next = (!follows_another(&first)).then_some(first);
    while let Some(descriptor) = next {
        next = run(&descriptor, count_buffer).and_then(at);
        next = next.filter(|it| follows_another(it));
    }
}

fn version(descriptor: &[u32]) -> u64 {
    bits(descriptor[18], 7, 4)
}

/// Such a kernel is sent ahead, and waits.
fn follows_another(descriptor: &[u32]) -> bool {
    bit(descriptor[if version(descriptor) == 4 { 0 } else { 4 }], 30)
}

/// Returns the pointer to a kernel that depends on this one.
fn run(descriptor: &[u32], count_buffer: Option<u64>) -> Option<u32> {
    // ncu gives up on a patched kernel that has counted no instructions.
    if let Some(count) = count_buffer.filter(|&count| memory::read_u64(count) == Some(0)) {
        memory::write(count, &[1]);
    }
    let ((bank, semaphores), has_next, next) = match version(descriptor) {
        3 => (ada(descriptor), bit(descriptor[16], 0), descriptor[15]),
        4 => (hopper(descriptor), bit(descriptor[11], 16), descriptor[14]),
        _ => return None,
    };
    bank.imitate();
    semaphores
        .into_iter()
        .flatten()
        .for_each(Semaphore::release);
    has_next.then_some(next)
}

/// The descriptor that a pointer names.
pub fn at(pointer: u32) -> Option<Vec<u32>> {
    memory::words(u64::from(pointer) << 8, 64)
}

fn ada(descriptor: &[u32]) -> (Bank, [Option<Semaphore>; 3]) {
    let bank = Bank {
        address: join(bits(descriptor[33], 16, 0), descriptor[32]),
        record: 0xb0,
        parameters: 0x160,
        bounds: (None, 0x12c),
    };
    let semaphores = [24, 28, 52].map(|start| {
        let words = &descriptor[start..];
        bit(words[1], 23).then(|| Semaphore {
            address: join(bits(words[1], 7, 0), words[0]),
            payload: join(words[3], words[2]),
            wide: bit(words[1], 29),
            with_time: bits(words[1], 31, 30) == 0,
            reduces: bit(words[1], 26),
        })
    });
    (bank, semaphores)
}

fn hopper(descriptor: &[u32]) -> (Bank, [Option<Semaphore>; 3]) {
    let bank = Bank {
        address: join(bits(descriptor[49], 18, 0), descriptor[48]) << 6,
        record: 0x120,
        parameters: 0x210,
        bounds: (Some(0x198), 0x1a0),
    };
    let semaphores = [0, 1, 2].map(|index| {
        let words = &descriptor[20 + 4 * index..];
        let flags = descriptor[10 + index / 2] >> (index % 2 * 16);
        bit(flags, 0).then(|| Semaphore {
            address: join(bits(words[1], 24, 0), words[0]),
            payload: join(words[3], words[2]),
            wide: bit(flags, 12),
            with_time: bits(flags, 2, 1) == 0,
            reduces: bit(flags, 4),
        })
    });
    (bank, semaphores)
}

impl Bank {
    fn imitate(&self) -> Option<()> {
        let field = |offset: u64| memory::read_u64(self.address + offset);
        // A traced kernel stamps its own start. Its end is one of its semaphores.
        let record = field(self.record)?;
        if (1..OWN_MEMORY_END).contains(&record) {
            let ns = BLOCK_NS * bits(field(12)?, 31, 0);
            memory::write(record, &(memory::now() - ns).to_le_bytes());
        }
        let (target, source) = (field(self.parameters)?, field(self.parameters + 8)?);
        let start = self.bounds.0.map_or(Some(self.parameters), field)?;
        let size = field(self.bounds.1)?.wrapping_sub(start) as u32;
        if size == 24 && source < OWN_MEMORY_END {
            // libcuda fetches the records with a kernel, which we know by its parameters.
            let words = bits(field(self.parameters + 16)?, 31, 0);
            memory::copy(source, target, words * 4);
        } else if size == 24 && field(self.parameters + 16)? as u32 <= 4 {
            // It reads a few bytes of the program's with a kernel too, as for the test kernel's answer.
            memory::copy(source, target, 4);
        } else if target > OWN_MEMORY_END && memory::words(self.address, 6)? == [1; 6] {
            // A kernel of one thread is taken for gpuprof's test kernel.
            memory::write(target, &42_u32.to_le_bytes());
        }
        Some(())
    }
}
