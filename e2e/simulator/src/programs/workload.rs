//! A CUDA program. It launches its kernels at once and then runs on for a while.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use gpuprof_simulator_model::private::create_context;
use signal_hook::consts::SIGTERM;

use crate::client::{Attached, visible_gpus};
use crate::ncu::{Injection, KERNELS};

/// Marks the child that `LEAVE_CHILD` starts.
const LEFT_BEHIND: &str = "GPU_SIM_LEFT_BEHIND";

fn setting<T: FromStr>(name: &str, default: T) -> Result<T> {
    match std::env::var(name) {
        Ok(text) => text
            .parse()
            .map_err(|_| anyhow!("{name} cannot be {text:?}")),
        Err(_) => Ok(default),
    }
}

fn is_on(name: &str) -> bool {
    std::env::var(name).is_ok_and(|value| !["", "0", "false"].contains(&value.as_str()))
}

pub fn run(arguments: &[OsString]) -> Result<u8> {
    crate::stamp("program-starts");
    let mut signals = super::stop_signals()?;
    std::thread::spawn(move || {
        for signal in signals.forever() {
            if signal != SIGTERM || !is_on("IGNORE_SIGTERM") {
                std::process::exit(128 + signal);
            }
        }
    });
    if is_on(LEFT_BEHIND) {
        rustix::process::setsid()?;
        loop {
            std::thread::park();
        }
    }
    let duration = Duration::try_from_secs_f64(setting("RUN_SECONDS", 1.0)?)?;
    let (kernels, exit_code) = (setting("KERNELS", 1)?, setting("EXIT_CODE", 0)?);
    println!("arguments: {arguments:?}");

    let attached = Attached::to(visible_gpus()?.swap_remove(0))?;
    create_context(&attached.node)?;
    println!("running on {}", attached.gpu.uuid);
    let mut injection = if is_on("NO_INJECTION") {
        None
    } else {
        Injection::connect()?
    };
    if let Some(injection) = &mut injection {
        for kernel in (0..KERNELS.len()).cycle().take(kernels) {
            injection.launch(kernel, &attached)?;
        }
    }
    if let Some(trace) = crate::nsys::Trace::connect()? {
        let mut launches = KERNELS.iter().cycle().take(kernels);
        launches.try_for_each(|(name, _)| trace.launch(name))?;
    }
    if is_on("LEAVE_CHILD") {
        let awaited = setting("LEAVE_CHILD", String::new())? == "awaited";
        leave_child(&attached, injection.as_ref().filter(|_| awaited))?;
    }
    println!("ready");
    std::thread::sleep(duration);
    if let Some(path) = std::env::var_os("RUN_UNTIL") {
        while !std::fs::exists(&path)? {
            std::thread::sleep(Duration::from_millis(100));
        }
    }
    Ok(exit_code)
}

/// The child inherits the control file, and with it whatever counters this process took.
fn leave_child(attached: &Attached, awaited_by: Option<&Injection>) -> Result<()> {
    let line_to_profiler = match awaited_by {
        Some(injection) => OwnedFd::from(injection.stream.try_clone()?).into(),
        None => Stdio::null(),
    };
    Command::new(std::env::current_exe()?)
        .arg0("workload")
        .env(LEFT_BEHIND, "1")
        .stdin(attached.control.try_clone()?)
        .stdout(attached.node.try_clone()?)
        .stderr(line_to_profiler)
        .spawn()
        .context("cannot leave a child behind")?;
    Ok(())
}
