//! `gpuprof exec`: runs a profiler, and pauses this host's collectors while it needs the counters.

mod backend;
mod capture;
mod command;
mod end;
mod flags;
mod hold;
mod late;
mod observer;
mod run;
mod running;
mod say;
mod script;
mod supervise;
mod watchdog;

use std::ffi::OsString;
use std::fs::{DirBuilder, File, TryLockError};
use std::io::Write;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use gpuprof_diagnosis::Finding;
use gpuprof_pause::hold::HoldLimits;
use gpuprof_pause::obstacles::Obstacles;

use self::backend::HostBackend;
use self::command::UserCommand;
use self::end::FAILED;
use self::hold::Hold;
use self::observer::HostObserver;
use self::say::{report, say};
use crate::answer::Answer;
use crate::collectors::HostCollectors;
use crate::{output, values};

/// Not the agent's folder, since an agent would adopt our records as its own.
const STATE_DIR: &str = "/var/lib/gpuprof/exec";

#[derive(clap::Args)]
#[command(after_help = "Examples:
  sudo gpuprof exec --dry-run -- ncu -o report ./app
  sudo gpuprof exec -- ncu -o report ./app
  sudo gpuprof exec --restore")]
pub struct Args {
    /// Name what would be paused, and stop there
    #[arg(long)]
    dry_run: bool,

    /// Use only this GPU, by UUID or by the N of /dev/nvidiaN. It sets CUDA_VISIBLE_DEVICES
    #[arg(long, value_name = "GPU", value_delimiter = ',')]
    gpu: Vec<String>,

    /// The longest that collectors stay paused, in all. The command is told to stop 10 s before
    #[arg(long, value_name = "SECONDS", default_value_t = 1800, value_parser = clap::value_parser!(u64).range(15..=604_800))]
    max_pause: u64,

    /// Bring monitoring back after this long with no launch to profile
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = values::seconds)]
    idle: u32,

    /// Pause before ncu starts and until it ends, as for any other command
    #[arg(long, conflicts_with = "idle")]
    pause_first: bool,

    /// How long collectors may take to collect again
    #[arg(long, value_name = "SECONDS", default_value_t = 180, value_parser = clap::value_parser!(u64).range(1..=3600))]
    restore_timeout: u64,

    /// More collectors, and changes to the known ones [default: /etc/gpuprof/collectors.yaml]
    #[arg(long, value_name = "FILE")]
    collectors: Option<PathBuf>,

    /// Only restore what an earlier exec has left paused
    #[arg(long, conflicts_with_all = ["dry_run", "gpu", "command"])]
    restore: bool,

    /// The profiler and its arguments
    #[arg(
        value_name = "COMMAND",
        trailing_var_arg = true,
        required_unless_present = "restore"
    )]
    command: Vec<OsString>,
}

pub fn run(args: &Args) -> Result<Answer> {
    let collectors = HostCollectors::load(args.collectors.as_deref())?;
    ensure!(
        rustix::process::geteuid().is_root(),
        "exec must see other users' processes and pause them: run it with sudo"
    );
    let found = args.command.split_first().map(UserCommand::find);
    let mut command = match found.transpose() {
        Ok(command) => command,
        Err(code) => return Ok(Answer::Exit(code)),
    };
    let observer = HostObserver::new(collectors, &args.gpu)?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let limits = HoldLimits {
        max_hold: Duration::from_secs(args.max_pause),
        restore: Duration::from_secs(args.restore_timeout),
    };
    let backend = HostBackend::new(Path::new(STATE_DIR), observer)?;
    let mut hold = Hold::new(backend, limits, runtime);
    if let Some(command) = &mut command {
        if !args.dry_run {
            command.show_only(&hold.backend.observer.chosen);
        }
        if command.needs_counters()
            && let Err(cause) = command.check_libcuda()
        {
            return without_libcuda(command, cause, args.dry_run);
        }
        if let Err(cause) = command.check_metrics() {
            report(&cause);
            return Ok(Answer::Undecided);
        }
        match (args.dry_run, command.needs_counters()) {
            (true, true) => return dry_run(&mut hold),
            (true, false) => return plan("Nothing would be paused: a trace needs no counters.\n"),
            (false, false) => return run::unpaused(&mut hold, command).map(Answer::Exit),
            (false, true) => {}
        }
    }

    let turn = take_turn(Path::new(STATE_DIR))?;
    let all_back = hold.recover()?;
    let Some(command) = command else {
        return Ok(Answer::bad_if(!all_back || !hold.is_all_readable()));
    };
    if !all_back {
        return Ok(Answer::Bad);
    }
    Ok(Answer::Exit(match run_paused(&mut hold, &command, args)? {
        None => {
            drop(turn);
            run::unpaused(&mut hold, &command)?
        }
        Some(code) => code,
    }))
}

/// Returns the exit code, or none if nothing needs a pause and the command has yet to run.
fn run_paused(hold: &mut Hold, command: &UserCommand, args: &Args) -> Result<Option<u8>> {
    if !args.pause_first && command.waits_at_the_lock() {
        // What no pause would mend is said before the program loads.
        let code = match hold.look() {
            Obstacles::Clear { .. } => return Ok(None),
            Obstacles::Blocked(cause) => {
                report(&cause);
                Some(FAILED)
            }
            Obstacles::Pausable { .. } => {
                run::pausing_late(hold, command, Duration::from_secs(args.idle.into()))?
            }
        };
        if code.is_some() {
            return Ok(code);
        }
    }
    run::pausing_first(hold, command)
}

/// The command still runs: it may only read a report, and otherwise says for itself how it fails.
fn without_libcuda(command: &UserCommand, cause: Finding, dry_run: bool) -> Result<Answer> {
    let cause = cause.with_fix(
        "Nothing is paused for it. sudo drops LD_LIBRARY_PATH, so set that after sudo: `sudo LD_LIBRARY_PATH=FOLDER gpuprof exec ...`.",
    );
    if dry_run {
        return plan(&output::finding(&cause)).map(|_| Answer::Bad);
    }
    report(&cause);
    Ok(Answer::Exit(command.replace_us()))
}

fn dry_run(hold: &mut Hold) -> Result<Answer> {
    match hold.look() {
        Obstacles::Clear { tested: true } => {
            plan("Nothing would be paused: the counters are free.\n")
        }
        Obstacles::Clear { tested: false } => {
            plan("Nothing would be paused: no collector was found.\n")
        }
        Obstacles::Blocked(cause) => plan(&output::finding(&cause)).map(|_| Answer::Bad),
        Obstacles::Pausable { options, .. } => {
            let observer = &hold.backend.observer;
            let line = |pauses: &Vec<_>| format!("Would pause {}\n", observer.describe(pauses));
            plan(&options.iter().map(line).collect::<String>())
        }
    }
}

fn plan(text: &str) -> Result<Answer> {
    write!(std::io::stdout(), "{}", output::printable(text))?;
    Ok(Answer::Fine)
}

/// One exec at a time: a second would take the first's pause for free counters, and lose them mid-run.
fn take_turn(dir: &Path) -> Result<File> {
    let open = || {
        std::fs::create_dir_all(dir.parent().unwrap_or(dir))?;
        DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
        File::open(dir)
    };
    let lock = open().with_context(|| format!("cannot use {}", dir.display()))?;
    match lock.try_lock() {
        Err(TryLockError::WouldBlock) => {
            say("waiting for another gpuprof exec to end");
            lock.lock()?;
        }
        other => other?,
    }
    Ok(lock)
}
