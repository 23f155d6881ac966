//! The controls that describe a chip. NVIDIA's tools pick their metrics by these answers.
//!
//! Commands and layouts are those of `ctrl0080gpu.h` and `ctrl2080{bus,ce,fb,gpu,gr,grmgr,mc,tmr}.h`.

use gpuprof_simulator_model::Gpu;
use rustix::time::{ClockId, clock_gettime};

use super::caller::Caller;
use super::ioctls::Outcome;
use super::objects::class;
use crate::bytes::Struct;

const CLASS_LIST: u32 = 0x80_0201;
const SUBDEVICE_COUNT: u32 = 0x80_0280;
const CLASS_LIST_V2: u32 = 0x80_0292;
const NAME: u32 = 0x2080_0110;
const UUID: u32 = 0x2080_014a;
const ENGINES: u32 = 0x2080_0170;
const TIME: u32 = 0x2080_0403;
const TIME_CORRELATION: u32 = 0x2080_0406;
const GRAPHICS_INFO: u32 = 0x2080_1201;
const SM_MAP: u32 = 0x2080_120f;
const SM_ORDER: u32 = 0x2080_121b;
const GRAPHICS_INFO_V2: u32 = 0x2080_1228;
const GPC_MASK: u32 = 0x2080_122a;
const TPC_MASK: u32 = 0x2080_122b;
const MEMORY_INFO: u32 = 0x2080_1303;
const MEMORY_UNITS: u32 = 0x2080_1346;
const ARCHITECTURE: u32 = 0x2080_1701;
const PCI_INFO: u32 = 0x2080_1801;
const COPY_ENGINES: u32 = 0x2080_2a0a;
const GRAPHICS_UNITS: u32 = 0x2080_3801;

const SMS_PER_TPC: u32 = 2;
const PES_PER_GPC: u32 = 3;
const LTCS_PER_FBP: u32 = 2;
const SLICES_PER_LTC: u32 = 4;
const FBP_SLICES: u32 = LTCS_PER_FBP * SLICES_PER_LTC;

/// Memory, address spaces, channel groups, the debugger and their like, which every chip has.
const COMMON_CLASSES: [u32; 15] = [
    0x40, 0x503b, 0x503c, 0x50a0, 0x83de, 0x902d, 0x9067, 0x90e6, 0x90f1, 0xa06c, 0xa140, 0xb1cc,
    0xc076, 0xc361, 0xc369,
];

/// A whole chip. Real products have some units fused off.
pub struct Chip {
    pci_device: u32,
    architecture: [u32; 2],
    sm_version: u32,
    gpcs: u32,
    tpcs_per_gpc: u32,
    cpcs_per_gpc: u32,
    warps_per_sm: u32,
    fbps: u32,
    fbpas_per_fbp: u32,
    memory_gib: u32,
    l2_mib: u32,
    /// Channel, compute, graphics, copy, doorbell, and an older channel.
    pub classes: [u32; 6],
}

const AD102: Chip = Chip {
    pci_device: 0x26ba,
    architecture: [0x190, 2],
    sm_version: 0x809,
    gpcs: 12,
    tpcs_per_gpc: 6,
    cpcs_per_gpc: 0,
    warps_per_sm: 48,
    fbps: 6,
    fbpas_per_fbp: 1,
    memory_gib: 48,
    l2_mib: 96,
    classes: [0xc56f, 0xc9c0, 0xc997, 0xc7b5, 0xc561, 0xc46f],
};

const GH100: Chip = Chip {
    pci_device: 0x2330,
    architecture: [0x180, 0],
    sm_version: 0x900,
    gpcs: 8,
    tpcs_per_gpc: 9,
    cpcs_per_gpc: 3,
    warps_per_sm: 64,
    fbps: 12,
    fbpas_per_fbp: 2,
    memory_gib: 80,
    l2_mib: 50,
    classes: [0xc86f, 0xcbc0, 0xcb97, 0xc8b5, 0xc661, 0xc56f],
};

fn mask(bits: u32) -> u32 {
    (1 << bits) - 1
}

/// The GPU's clock is the wall clock.
fn nanoseconds(clock: ClockId) -> u64 {
    let now = clock_gettime(clock);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

/// A UUID as text that ends in a zero byte, or as its 16 bytes.
pub fn uuid(gpu: &Gpu, flags: u32) -> Vec<u8> {
    const BINARY: u32 = 2;
    if flags & BINARY == 0 {
        return format!("{}\0", gpu.uuid).into_bytes();
    }
    let digits = gpu.uuid.trim_start_matches("GPU-").replace('-', "");
    let number = u128::from_str_radix(&digits, 16).unwrap_or(0);
    number.to_be_bytes().into()
}

impl Chip {
    /// To CUDA, every GPU but a Hopper is an Ada.
    pub fn of(gpu: &Gpu) -> &'static Self {
        match gpu.compute_capability {
            (9, _) => &GH100,
            _ => &AD102,
        }
    }

    pub fn pci_id(&self) -> u32 {
        self.pci_device << 16 | 0x10de
    }

    fn tpcs(&self) -> u32 {
        self.gpcs * self.tpcs_per_gpc
    }

    fn sms(&self) -> u32 {
        self.tpcs() * SMS_PER_TPC
    }

    /// Any other command succeeds, and leaves its parameters as they came.
    pub fn describe(&self, gpu: &Gpu, caller: &Caller, command: u32, data: &mut Struct) -> Outcome {
        let strict = [
            class::MEMORY,
            class::SUBDEVICE,
            class::LEGACY_PROFILER,
            class::PROFILER,
        ];
        let classes = [&self.classes[..], &COMMON_CLASSES, &strict].concat();
        match command {
            CLASS_LIST => {
                // Callers first ask for the count, with no buffer.
                if data.u64(8) != 0 {
                    caller.write(
                        data.u64(8),
                        Struct::zeroed(classes.len() * 4).set_all(0, &classes),
                    )?;
                }
                data.set_u32(0, classes.len() as u32)
            }
            CLASS_LIST_V2 => data.set_u32(0, classes.len() as u32).set_all(4, &classes),
            SUBDEVICE_COUNT => data.set_u32(0, 1),
            NAME => data.set(4, format!("{}\0", gpu.model).as_bytes()),
            UUID => {
                let uuid = uuid(gpu, data.u32(4));
                data.set_u32(8, uuid.len() as u32).set(12, &uuid)
            }
            // A count, graphics, and four for copies.
            ENGINES => data.set_all(0, &[5, 1, 9, 10, 11, 12]),
            // Two bytes of abilities each, and a mask. The last two work beside graphics, to and from the
            // host. With no such engine, CUPTI crashes its program when it reuses a buffer.
            COPY_ENGINES => data
                .set(0, &[0xe3, 3, 0xe3, 3, 0xe4, 3, 0xe8, 3])
                .set_u64(128, mask(4).into()),
            TIME => data.set_u64(0, nanoseconds(ClockId::Realtime)),
            TIME_CORRELATION => correlate_time(data),
            ARCHITECTURE => data.set_all(0, &self.architecture).set_u32(8, 0xa1),
            PCI_INFO => data.set_u32(0, self.pci_id()),
            GRAPHICS_INFO => {
                let mut pairs = caller.read(data.u64(8), data.u32(0) as usize * 8)?;
                fill(&mut pairs, 0, data.u32(0), |index| {
                    self.graphics_info(index)
                });
                return Ok(caller.write(data.u64(8), &pairs)?);
            }
            GRAPHICS_INFO_V2 => fill(data, 4, data.u32(0), |index| self.graphics_info(index)),
            MEMORY_INFO => fill(data, 4, data.u32(0), |index| self.memory_info(index)),
            GPC_MASK => data.set_u32(16, mask(self.gpcs)),
            TPC_MASK => data.set_u32(20, mask(self.tpcs_per_gpc)),
            SM_MAP => self.sm_map(data),
            SM_ORDER => self.sm_order(data),
            GRAPHICS_UNITS => {
                answer_queries(data, 20, |kind, input| self.graphics_unit(kind, input))
            }
            MEMORY_UNITS => {
                answer_queries(data, 32, |kind, input| self.memory_unit(kind, input[0]))
            }
            _ => data,
        };
        Ok(())
    }

    fn graphics_info(&self, index: u32) -> u32 {
        match index {
            0x07 | 0x14 => self.gpcs,
            0x09 => self.tpcs(),
            0x0a => 4,   // register banks in an SM
            0x0b => 512, // registers in a bank
            0x0c => self.sm_version,
            0x0d => self.warps_per_sm,
            0x0e => 32, // threads in a warp
            0x15 => self.fbps,
            0x17 => self.tpcs_per_gpc,
            0x1b => self.fbps * self.fbpas_per_fbp,
            0x1c => PES_PER_GPC,
            0x1d => self.sms() * 128, // cores
            0x1e => self.tpcs_per_gpc.div_ceil(PES_PER_GPC),
            0x20 => SMS_PER_TPC,
            0x24 => 8, // graphics engines
            0x25 => self.fbps * LTCS_PER_FBP,
            0x26 => self.fbps * FBP_SLICES,
            0x28 => LTCS_PER_FBP,
            0x29 => 3, // ROPs in a GPC
            0x2b => self.fbpas_per_fbp,
            0x2c => 64, // subcontexts
            0x32 => SLICES_PER_LTC,
            0x3a => self.cpcs_per_gpc,
            _ => 1,
        }
    }

    fn memory_info(&self, index: u32) -> u32 {
        match index {
            0x04 => self.fbps * self.fbpas_per_fbp,
            // Memory, heap and aperture, whole and free, in KiB.
            0x05 | 0x07..=0x09 | 0x16 | 0x1d | 0x20 => self.memory_gib << 20,
            0x0b => self.fbps * 64, // the bus's width
            0x19 => self.fbps,
            0x1a => mask(self.fbps),
            0x1b => self.l2_mib << 20,
            0x22 => self.fbps * LTCS_PER_FBP,
            0x23 => self.fbps * FBP_SLICES,
            // "Has no memory" and "memory is broken" are among the rest.
            _ => 0,
        }
    }

    /// Which graphics units exist: the word of the query that takes the answer, and the answer.
    fn graphics_unit(&self, kind: u16, input: [u32; 2]) -> Option<(usize, u32)> {
        Some(match kind {
            1 => (0, self.gpcs),
            2 => (1, input[0]), // a GPC's physical number
            3 => (1, mask(self.tpcs_per_gpc)),
            4 | 10 => (1, mask(PES_PER_GPC)), // PPCs, ROPs
            5 => (2, input[1]),               // the same within a partition
            6 => (0, mask(8)),                // pipes
            8 | 12 => (2, mask(self.gpcs)),
            11 => (0, 1), // graphics pipes
            _ => return None,
        })
    }

    /// The same for memory units.
    fn memory_unit(&self, kind: u16, fbp: u32) -> Option<(usize, u32)> {
        Some(match kind {
            1 => (2, mask(self.fbps)),
            2 | 5 => (1, mask(LTCS_PER_FBP)), // LTCs, ROPs
            3 => (1, mask(FBP_SLICES)),
            4 => (1, mask(self.fbpas_per_fbp)),
            10 | 14 => (1, mask(2 * self.fbpas_per_fbp)), // subpartitions, PACs
            12 => (1, fbp),                               // its physical number
            15 => (2, mask(LTCS_PER_FBP) << (LTCS_PER_FBP * fbp)),
            18 => (2, 1), // systems
            _ => return None,
        })
    }

    /// A GPC and a TPC for each SM. The count follows the table, 24 bytes before the end.
    fn sm_map<'a>(&self, data: &'a mut Struct) -> &'a mut Struct {
        for sm in 0..self.sms() {
            let tpc = sm / SMS_PER_TPC;
            data.set_all(
                sm as usize * 8,
                &[tpc / self.tpcs_per_gpc, tpc % self.tpcs_per_gpc],
            );
        }
        data.set_u32(data.0.len() - 24, self.sms())
    }

    /// A table of 512 entries, and two counts. Entries grow between releases, so the size tells.
    fn sm_order<'a>(&self, data: &'a mut Struct) -> &'a mut Struct {
        let stride = data.0.len() / 1024 * 2;
        let halves = |values: &[u32]| -> Vec<u8> {
            let bytes = values
                .iter()
                .flat_map(|&value| (value as u16).to_le_bytes());
            bytes.collect()
        };
        for sm in 0..self.sms() {
            let tpc = sm / SMS_PER_TPC;
            let (gpc, local_tpc) = (tpc / self.tpcs_per_gpc, tpc % self.tpcs_per_gpc);
            let entry = halves(&[gpc, local_tpc, sm % SMS_PER_TPC, tpc, gpc]);
            data.set(sm as usize * stride, &entry);
        }
        data.set(512 * stride, &halves(&[self.sms(), self.tpcs()]))
    }
}

/// Answers pairs of an index and a value.
fn fill(data: &mut Struct, start: usize, count: u32, value: impl Fn(u32) -> u32) -> &mut Struct {
    for at in (start..).step_by(8).take(count as usize) {
        data.set_u32(at + 4, value(data.u32(at)));
    }
    data
}

/// A count, and from byte 8 the queries. Each has its kind first and its words from byte 8.
fn answer_queries(
    data: &mut Struct,
    stride: usize,
    answer: impl Fn(u16, [u32; 2]) -> Option<(usize, u32)>,
) -> &mut Struct {
    for at in (8..).step_by(stride).take(data.u32(0) as u16 as usize) {
        let input = [data.u32(at + 8), data.u32(at + 12)];
        if let Some((word, value)) = answer(data.u32(at) as u16, input) {
            data.set_u32(at + 8 + 4 * word, value);
        }
    }
    data
}

/// Pairs of a CPU's and the GPU's time, by which a tracer converts the kernels' timestamps.
fn correlate_time(data: &mut Struct) -> &mut Struct {
    for at in (8..).step_by(16).take(data.0[1].into()) {
        let gpu = nanoseconds(ClockId::Realtime);
        let cpu = match data.0[0] & 15 {
            1 => gpu / 1000,
            2 => crate::sys::cycles(),
            _ => nanoseconds(ClockId::Monotonic),
        };
        data.set_u64(at, cpu).set_u64(at + 8, gpu);
    }
    data
}
