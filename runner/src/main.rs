//! The static program in the user's pod: it waits at the gate, runs the profiler and hands over the result.

mod check;
mod enter;
mod files;
mod gate;
mod gpu;
mod input;
mod load;
mod log;
mod memory;
mod mounted;
mod mounts;
mod output;
mod pack;
mod process;
mod program;
mod secrets;
mod session;
mod standby;
mod tool;
mod user;
mod workspace;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};
use gpuprof_session::wire::{NO_SHELL_EXIT_CODE, OWN_TOOL_EXIT_CODE, REMOTE_DATA_EXIT_CODE, SHELL};

use crate::workspace::Workspace;

/// Runs inside a ProfilingSession's pod. It is not meant to be started by hand.
#[derive(Parser)]
#[command(name = "gpuprof-runner", version)]
struct Cli {
    /// The pod's shared volume.
    #[arg(long)]
    dir: PathBuf,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run one of the image's programs, or idle in a collector's container.
    Enter {
        #[arg(last = true)]
        words: Vec<OsString>,
    },
    /// Copy this program into the volume.
    Install {
        /// A piece of one of the session's files, as NUMBER:MODE:BASE64.
        #[arg(long)]
        file: Vec<String>,
    },
    /// Copy this image's profiler into the volume.
    Stage {
        /// The name of its program, such as ncu.
        tool: String,
    },
    /// Fail if this image has that release of the profiler, so that no other image is pulled for it.
    CheckOwn { tool: String, release: String },
    /// Fail if this image has no shell.
    CheckShell,
    /// Fail if anything that is mounted in these volumes can be written.
    CheckReadOnly { volumes: PathBuf },
    /// Fail if this container's variables or files lead to remote data.
    CheckRemote { guard: String },
    /// Write down who this container runs as.
    NoteUser,
    /// Become that user, keeping one capability, and run a command.
    BecomeUser {
        capability: String,
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },
    /// Wait until a server answers, then run its load.
    Drive {
        /// The same as for `run`.
        plan: String,
    },
    /// Copy this image's nsys into an armed pod's volume, if it has one.
    StageStandby,
    /// Become the program, with nsys on standby beside it.
    Standby {
        #[arg(last = true, required = true)]
        program: Vec<OsString>,
    },
    /// Listen at an armed pod's gate.
    ServeStandby,
    /// Idle, as the process that an armed pod's nsys launches.
    HoldPlace,
    /// Wait at the gate, then profile the program.
    Run {
        /// What to collect, as JSON.
        #[arg(long)]
        plan: String,
        #[arg(last = true)]
        program: Vec<OsString>,
    },
}

fn run(cli: Cli) -> Result<()> {
    let workspace = Workspace::new(cli.dir.clone());
    match cli.command {
        Command::Enter { words } => enter::run(&words),
        Command::Install { file } => {
            files::write(&cli.dir, &file).context("cannot write the session's files")?;
            secrets::note_variables(&cli.dir).context("cannot write to the pod's volume")?;
            workspace.install_runner()
        }
        Command::Stage { tool } => tool::stage(&tool, &workspace),
        Command::CheckOwn { tool, release } => match tool::check_own(&tool, &release, &workspace) {
            Ok(()) => std::process::exit(OWN_TOOL_EXIT_CODE.into()),
            Err(why) => {
                println!("The image's own profiler is not used: {why:#}");
                Ok(())
            }
        },
        Command::CheckShell if Path::new(SHELL).exists() => Ok(()),
        Command::CheckShell => std::process::exit(NO_SHELL_EXIT_CODE.into()),
        Command::CheckReadOnly { volumes } => mounts::check_read_only(&volumes),
        Command::CheckRemote { guard } => check::check_remote(&serde_json::from_str(&guard)?)
            .or_else(|cause| {
                println!("{}", cause.evidence);
                std::process::exit(REMOTE_DATA_EXIT_CODE.into())
            }),
        Command::NoteUser => user::note(&workspace),
        Command::BecomeUser {
            capability,
            command,
        } => user::assume(&workspace, &capability, &command),
        Command::StageStandby => {
            standby::stage(&cli.dir);
            Ok(())
        }
        Command::Standby { program } => {
            let (name, arguments) = program.split_first().context("there is no program")?;
            standby::run(&cli.dir, name, arguments)
        }
        Command::ServeStandby => standby::serve(&cli.dir),
        Command::HoldPlace => standby::hold_place(&cli.dir),
        Command::Drive { plan } => load::drive(&workspace, &serde_json::from_str(&plan)?),
        Command::Run { plan, program } => {
            let plan = serde_json::from_str(&plan).context("cannot read --plan")?;
            session::run(workspace, plan, program)
        }
    }
}

fn main() -> ExitCode {
    // Mounted as the shell of an image that has none, it exits as `system` reports a missing shell.
    let name: PathBuf = std::env::args_os().next().unwrap_or_default().into();
    if name.ends_with("sh") {
        return ExitCode::from(127);
    }
    match run(Cli::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("gpuprof-runner: {error:#}");
            ExitCode::FAILURE
        }
    }
}
