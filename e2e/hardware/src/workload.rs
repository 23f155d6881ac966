//! The program that the checks profile. It does the steps that its arguments name, in order.
//!
//! | Step | Does |
//! |---|---|
//! | `fp16=N`, `fp32=N`, `fp64=N` | Launches that kernel N times |
//! | `graph` | Launches `fp32` and `fp64` as one CUDA graph |
//! | `start`, `stop` | Calls the profiler API |
//! | `push=NAME`, `pop` | Marks an NVTX range |
//! | `mark=FILE`, `await=FILE` | Writes its PID there; waits until that exists |
//! | `trickle=FILE` | Launches `fp32` every 50 ms until that exists |
//! | `rate` | Prints how many kernels it launches in half a second |

mod cuda;
mod nvtx;

use std::ffi::OsString;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail};

use self::cuda::Context;
pub use self::cuda::{Device, devices};
use self::nvtx::Nvtx;
use crate::bench::{self, LONG, poll};

/// Of each kernel's name.
pub const PREFIX: &str = "gpuprof_";
const BLOCKS: u32 = 256;
const THREADS_A_BLOCK: u32 = 256;
/// Each is one fused multiply-add in each thread.
const ROUNDS: u32 = 4096;

/// Each kernel, with the floating-point operations of one launch. `fp16` works on pairs.
pub const KNOWN_WORK: [(&str, f64); 3] = {
    let operations = 2.0 * (BLOCKS * THREADS_A_BLOCK * ROUNDS) as f64;
    [
        ("fp16", 2.0 * operations),
        ("fp32", operations),
        ("fp64", operations),
    ]
};

pub fn program(steps: &[&str]) -> Result<Vec<OsString>> {
    let mut program = vec![std::env::current_exe()?.into(), "workload".into()];
    program.extend(steps.iter().map(OsString::from));
    Ok(program)
}

pub fn run(steps: &[String]) -> Result<()> {
    let context = Context::new()?;
    let mut nvtx = None;
    for step in steps {
        match step.split_once('=').unwrap_or((step, "")) {
            (kernel @ ("fp16" | "fp32" | "fp64"), count) => {
                (0..count.parse::<u32>()?).try_for_each(|_| context.launch(kernel))?;
            }
            ("graph", _) => context.launch_graph(&["fp32", "fp64"])?,
            ("start", _) => cudarc::driver::profiler_start()?,
            ("stop", _) => cudarc::driver::profiler_stop()?,
            ("push", name) => nvtx.insert(Nvtx::connect()?).push(name)?,
            ("pop", _) => nvtx.as_ref().context("no range is open")?.pop(),
            ("mark", file) => bench::mark(Path::new(file))?,
            // It gives up by itself, so that no accident leaves the counters held.
            ("await", file) => {
                poll(LONG, || Path::new(file).exists().then_some(())).context("nobody came")?
            }
            ("trickle", file) => {
                while !Path::new(file).exists() {
                    context.launch("fp32")?;
                    std::thread::sleep(Duration::from_millis(50));
                }
            }
            ("rate", _) => {
                let (start, mut launches) = (Instant::now(), 0);
                while start.elapsed() < Duration::from_millis(500) {
                    context.launch("fp32")?;
                    launches += 1;
                }
                println!("{launches} launches in half a second");
            }
            _ => bail!("{step} is no step"),
        }
    }
    Ok(())
}
