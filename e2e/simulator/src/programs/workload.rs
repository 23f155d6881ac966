//! A CUDA program. It loads, launches its kernels, and then runs on for a while.

use std::ffi::{CString, OsString};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow};
use gpuprof_simulator_model::Counter;
use signal_hook::consts::SIGTERM;

use crate::cuda::nvtx::Ranges;
use crate::cuda::{Context, KERNELS};

fn setting<T: FromStr>(name: &str, default: T) -> Result<T> {
    match std::env::var(name) {
        Ok(text) => text
            .parse()
            .map_err(|_| anyhow!("{name} cannot be {text:?}")),
        Err(_) => Ok(default),
    }
}

fn seconds(name: &str, default: f64) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(setting(name, default)?)?)
}

fn is_on(name: &str) -> bool {
    std::env::var(name).is_ok_and(|value| !["", "0", "false"].contains(&value.as_str()))
}

pub fn run(arguments: &[OsString]) -> Result<u8> {
    if is_on("NO_INJECTION") {
        return Err(crate::sys::restart_with_no_environment().into());
    }
    if is_on("GPU_SIM_STAMPS") {
        let now = std::time::UNIX_EPOCH.elapsed()?;
        println!("stamp program-starts {}", now.as_millis());
    }
    let mut signals = super::stop_signals()?;
    std::thread::spawn(move || {
        for signal in signals.forever() {
            if signal != SIGTERM || !is_on("IGNORE_SIGTERM") {
                signal_hook::low_level::exit(128 + signal);
            }
        }
    });
    let (loading, running) = (seconds("LOAD_SECONDS", 0.0)?, seconds("RUN_SECONDS", 1.0)?);
    let (kernels, exit_code) = (setting("KERNELS", 1)?, setting("EXIT_CODE", 0)?);
    println!("arguments: {arguments:?}");

    let names: String = setting("NAMES", KERNELS.join(" "))?;
    let names: Vec<&str> = names.split_whitespace().collect();
    let blocks: String = setting("BLOCKS", "1".into())?;
    let blocks: Vec<u32> = blocks
        .split(' ')
        .map(str::parse)
        .collect::<Result<_, _>>()?;
    let context = Context::with_kernels(0, &names)?;
    println!("running on {}", context.uuid);
    std::thread::sleep(loading);
    if let Ok(name) = std::env::var("RANGE")
        && let Some(ranges) = Ranges::connect()?
    {
        ranges.push(&CString::new(name)?);
    }
    let mark = |on| is_on("PROFILER_API").then(|| context.set_profiling(on));
    let graph = is_on("GRAPH").then(|| context.graph()).transpose()?;
    mark(true).transpose()?;
    for (number, kernel) in names.iter().cycle().take(kernels).enumerate() {
        if number > 0 {
            std::thread::sleep(seconds("GAP_SECONDS", 0.0)?);
        }
        if let Some(folder) = std::env::var_os("LAUNCH_ON") {
            await_file(&Path::new(&folder).join(format!("launch-{}", number + 1)))?;
        }
        match graph {
            Some(graph) if *kernel != names[0] => context.launch_graph(graph)?,
            _ => context.launch_blocks(kernel, blocks[number % blocks.len()])?,
        }
    }
    mark(false).transpose()?;
    if is_on("LEAVE_CHILD") {
        leave_child()?;
    }
    let gpus = is_on("HOLD_COUNTERS").then(super::attach_all).transpose()?;
    for gpu in gpus.iter().flatten() {
        if let Err(error) = gpu.reserve(&Counter::ALL) {
            println!("no counters: {error}");
        }
    }
    println!("ready");
    std::thread::sleep(running);
    if let Some(path) = std::env::var_os("RUN_UNTIL") {
        await_file(path.as_ref())?;
    }
    Ok(exit_code)
}

fn await_file(path: &Path) -> Result<()> {
    while !std::fs::exists(path)? {
        std::thread::sleep(Duration::from_millis(100));
    }
    Ok(())
}

/// Returns once a child, in a process group of its own, has taken the counters for good.
fn leave_child() -> Result<()> {
    let mut child = Command::new(std::env::args_os().next().context("no name")?)
        .arg0("gpu-sim")
        .args(["daemon", "--hold"])
        .process_group(0)
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()?;
    let mut output = child.stdout.take().context("no pipe")?;
    std::io::Read::read_exact(&mut output, &mut [0]).context("the child got no counters")
}
