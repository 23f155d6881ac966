//! A stand-in for ncu's collection step, the one part of it that needs a GPU.
//!
//! It lives in Nsight Compute's target folder, with the real ncu as `ncu.real` and NVIDIA's sample
//! reports beside it. The real one judges every command line and does all that is not a collection.

mod collect;
mod injection;
mod options;

use std::ffi::OsString;
use std::io::Write;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};

pub use injection::{Injection, Mark, SOCKET};
use options::Options;

/// The workload's kernels, in the order of their launches: the name, and the sample that has it.
pub const KERNELS: [(&str, &str); 3] = [
    ("Sobel", "sobelFloat.ncu-rep"),
    ("transposeCoalesced", "transposeCoalesced.ncu-rep"),
    ("addConstDouble", "addConstDouble.ncu-rep"),
];

/// Set when this program is the real ncu's target, in a check of the flags.
const CHECKING: &str = "GPU_SIM_CHECKING_FLAGS";

pub fn run(arguments: &[OsString]) -> Result<u8> {
    if std::env::var_os(CHECKING).is_some() {
        return Ok(0);
    }
    let this = std::env::current_exe()?;
    let real = this.with_file_name("ncu.real");
    let options = Options::parse(arguments);
    if !options.is_collection() || !options.program_exists() {
        let error = Command::new(&real).args(arguments).exec();
        bail!("cannot run {}: {error}", real.display());
    }
    crate::stamp("profiler-starts");
    if let Some(code) = rejection(&real, &options, &this)? {
        return Ok(code);
    }
    let locks = matches!(options.get("clock-control"), Some("base" | "boost"));
    if locks {
        lock_clocks(true)?;
    }
    let code = collect::run(&options, this.parent().context("no folder")?);
    if locks {
        lock_clocks(false)?;
    }
    crate::stamp("profiler-ends");
    code
}

fn lock_clocks(lock: bool) -> Result<()> {
    let mut gpus = crate::client::visible_gpus()?.into_iter();
    gpus.try_for_each(|gpu| crate::client::Attached::to(gpu)?.lock_clocks(lock))
}

/// Has the real ncu launch a program with these flags. With no driver it cannot get further than
/// saying so; with one, it finds no kernels.
fn rejection(real: &Path, options: &Options, target: &Path) -> Result<Option<u8>> {
    let launch = || {
        Command::new(real)
            .args(options.flags)
            .arg(target)
            .env(CHECKING, "1")
            .stdin(Stdio::null())
            .output()
            .with_context(|| format!("cannot run {}", real.display()))
    };
    let mut output = launch()?;
    // It crashes about once in thousands of launches, which is no verdict on the flags.
    if output.status.signal() == Some(libc::SIGSEGV) {
        output = launch()?;
    }
    let launched = String::from_utf8_lossy(&output.stderr).contains("connect to the CUDA driver");
    if launched || output.status.success() {
        return Ok(None);
    }
    std::io::stdout().write_all(&output.stdout)?;
    std::io::stderr().write_all(&output.stderr)?;
    Ok(Some(crate::exit_code(output.status)))
}
