//! An armed pod: its program runs as it always did, with nsys on standby beside it.
//!
//! ```text
//! program (the runner, until it execs)
//! └─ reaper       adopts nsys's orphans, and starts the helper again if it dies
//!    └─ helper    listens at the gate, and tells nsys to start and stop
//!       └─ nsys launch ─ placeholder
//! ```
//!
//! nsys traces whichever process has the variables that it gave the one it launched. So it launches only a
//! placeholder, and the program gets those variables. Nothing stands between the program and the kubelet: it
//! keeps its PID, signals, exit code, input and output, and no death below it can reach it. `library/` has the two
//! small libraries that keep it so.

mod family;
mod folder;
mod helper;
mod launch;
mod reaper;
mod refusals;
mod work;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use gpuprof_nsight::Nsys;
use gpuprof_session::arming::{RECORD, Record};
use signal_hook::consts::{SIGINT, SIGTERM};

use folder::Folder;
pub use helper::serve;
pub use launch::hold_place;

/// Copies this image's nsys into the volume. A failure is only noted, since the pod must start all the same.
pub fn stage(volume: &Path) {
    let folder = Folder::new(volume);
    let record = std::env::var(RECORD).unwrap_or_default();
    let record: Record = serde_json::from_str(&record).unwrap_or_default();
    let copy = || {
        if record.choices.graph_kernels {
            std::fs::write(folder.graph_kernels(), "")?;
        }
        anyhow::Ok(Nsys::find(None)?.copy_to(&folder.tool())?)
    };
    std::fs::remove_file(folder.staging_error()).ok();
    if let Err(error) = copy() {
        eprintln!("gpuprof-runner: the program will run without Nsight Systems: {error:#}");
        // A part of it would only fill the disk.
        std::fs::remove_dir_all(folder.tool()).ok();
        std::fs::write(folder.staging_error(), format!("{error:#}")).ok();
    }
}

/// Becomes the program, with or without nsys. It prints nothing unless the program cannot start.
pub fn run(volume: &Path, name: &OsString, arguments: &[OsString]) -> ! {
    let folder = Folder::new(volume);
    let is_renewed = folder.renew().is_ok();
    let words = [name].into_iter().chain(arguments);
    let words: Vec<&str> = words.map_while(|word| word.to_str()).collect();
    if let Some(nested) = gpuprof_crds::options::nested_profiler(&words) {
        launch::settle(&folder, Err(nested)).ok();
    }
    let has_reaper = is_renewed && reaper::start(&folder).is_ok();
    // A container's first process gets only the signals that it handles. The exec drops these handlers.
    for signal in [SIGTERM, SIGINT] {
        signal_hook::flag::register_conditional_shutdown(
            signal,
            128 + signal,
            Arc::new(true.into()),
        )
        .ok();
    }
    let mut program = Command::new(name);
    if has_reaper && let Ok(launched) = launch::await_verdict(&folder) {
        program.envs(launched.variables);
    }
    let error = program.args(arguments).exec();
    eprintln!("gpuprof-runner: cannot run {}: {error}", name.display());
    // As a shell does.
    std::process::exit(if error.kind() == std::io::ErrorKind::NotFound {
        127
    } else {
        126
    })
}
