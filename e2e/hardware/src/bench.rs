//! What a check has: the GPU under test, and the means to look at it and to write down what it saw.
//!
//! A check works in a folder of its own, and every file that it leaves there goes into the archive.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use gpuprof_diagnosis::GpuReadiness;
use gpuprof_nsight::Nsys;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde::{Deserialize, Serialize};

use crate::assumption::Assumption;
use crate::driver::{Device, Look};
use crate::family;
use crate::record::{Card, Gpu, Judgement};

pub const RESULTS: &str = "results.jsonl";
/// For a wait that only the check's own limit ends.
pub const LONG: Duration = Duration::from_secs(600);
pub const RELEASE_LIMIT: Duration = Duration::from_secs(5);

/// What the supervisor tells each check.
#[derive(Serialize, Deserialize)]
pub struct Bench {
    pub gpu: Option<Gpu>,
    pub gpus: Vec<Gpu>,
    pub ncu: Option<PathBuf>,
}

impl Bench {
    pub fn gpu(&self) -> Result<&Gpu> {
        self.gpu.as_ref().context("CUDA finds no GPU")
    }

    pub fn card(&self) -> Result<&Card> {
        self.gpu()?
            .card
            .as_ref()
            .context("the driver does not list this GPU")
    }

    /// The one that comes with this ncu, else the installed one.
    pub fn nsys(&self) -> Result<Nsys> {
        let bundled = || Nsys::find(self.ncu.as_ref()?.ancestors().nth(3)).ok();
        bundled()
            .or_else(|| Nsys::find(None).ok())
            .context("no Nsight Systems was found")
    }

    /// Tries each counter, and keeps the answers under `label`.
    pub fn look(&self, label: &str) -> Result<Look> {
        let look = Device::open(self.card()?)?.look()?;
        append(
            "looks.jsonl",
            &serde_json::json!({"when": label, "look": look}).to_string(),
        )?;
        Ok(look)
    }

    /// Looks until the counters are free, and says how long that took.
    pub fn time_to_free(&self, label: &str, limit: Duration) -> Result<Option<Duration>> {
        let start = Instant::now();
        let ended = poll(limit, || match self.look(label) {
            Ok(look) => look.is_free().then(|| Ok(start.elapsed())),
            Err(error) => Some(Err(error)),
        });
        ended.transpose()
    }

    pub fn require_free(&self) -> Result<()> {
        let look = self.look("before")?;
        ensure!(look.is_free(), "the counters are not to be had: {look:x?}");
        Ok(())
    }

    /// `gpuprof doctor`, with its answer in `NAME.json`.
    pub fn doctor(&self, name: &str, prove: bool) -> Result<GpuReadiness> {
        let uuid = &self.gpu()?.uuid;
        let mut command = Command::new(packed("gpuprof")?);
        command.args(["doctor", "-o", "json"]);
        command.args(
            self.ncu
                .iter()
                .flat_map(|ncu| [OsStr::new("--ncu"), ncu.as_ref()]),
        );
        if prove {
            command.args(["--prove", "--gpu", uuid]);
        }
        let json = output(&format!("{name}.json"), &mut command)?;
        let readiness: gpuprof_diagnosis::Readiness =
            serde_json::from_slice(&json).context("doctor gave no answer")?;
        let ours = readiness.gpus.into_iter().find(|gpu| gpu.uuid == *uuid);
        ours.context("doctor does not list this GPU")
    }

    /// Starts a program on this GPU, with its output in `NAME.log`.
    pub fn start(&self, name: &str, command: &mut Command) -> Result<Started> {
        let log = PathBuf::from(format!("{name}.log"));
        let file = File::create(&log)?;
        command.env("CUDA_VISIBLE_DEVICES", &self.gpu()?.uuid);
        let child = spawn(command.stdout(file.try_clone()?).stderr(file))?;
        Ok(Started { child, log })
    }
}

pub fn judge(assumption: Assumption, holds: bool, evidence: impl Into<String>) -> Result<()> {
    record(assumption, Some(holds), evidence.into())
}

/// The first word on an assumption counts, so this leaves one that is already judged.
pub fn skip(assumption: Assumption, reason: &str) -> Result<()> {
    record(assumption, None, reason.into())
}

fn record(assumption: Assumption, holds: Option<bool>, evidence: String) -> Result<()> {
    append(
        RESULTS,
        &serde_json::to_string(&Judgement {
            assumption,
            holds,
            evidence,
        })?,
    )
}

pub fn note_time(what: &str, time: Duration) -> Result<()> {
    append("timings.tsv", &format!("{:.6}\t{what}", time.as_secs_f64()))
}

fn append(file: &str, line: &str) -> Result<()> {
    let mut file = File::options().append(true).create(true).open(file)?;
    Ok(file.write_all(format!("{line}\n").as_bytes())?)
}

/// A file of the pack.
pub fn packed(name: &str) -> Result<PathBuf> {
    let path = std::env::current_exe()?.with_file_name(name);
    ensure!(path.is_file(), "the pack lacks {}", path.display());
    Ok(path)
}

/// This program, in one of its other parts.
pub fn part(arguments: &[&str]) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(arguments);
    Ok(command)
}

/// `outer`, with `inner` as its last arguments.
pub fn wrap(mut outer: Command, inner: &Command) -> Command {
    outer.arg(inner.get_program()).args(inner.get_args());
    outer.envs(
        inner
            .get_envs()
            .filter_map(|(name, value)| Some((name, value?))),
    );
    outer
}

/// Runs it to its end. Its output is kept in `file`, and its errors in the check's log.
pub fn output(file: &str, command: &mut Command) -> Result<Vec<u8>> {
    let start = Instant::now();
    spawn(command.stdout(File::create(file)?))?.wait()?;
    note_time(file, start.elapsed())?;
    Ok(fs::read(file)?)
}

fn spawn(command: &mut Command) -> Result<Child> {
    println!("+ {command:?}");
    let child = command.stdin(Stdio::null()).spawn();
    child.with_context(|| format!("cannot run {}", command.get_program().display()))
}

/// A child. The supervisor ends it with the check.
pub struct Started {
    child: Child,
    pub log: PathBuf,
}

impl Started {
    pub fn status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().ok().flatten()
    }

    pub fn wait(&mut self) -> Result<ExitStatus> {
        Ok(self.child.wait()?)
    }

    /// Waits until it, or a process below it, writes its PID to this file.
    pub fn reaches(&mut self, mark: &str) -> Result<Process> {
        poll(LONG, || {
            (marked_pid(mark).is_some() || self.status().is_some()).then_some(())
        });
        let pid =
            marked_pid(mark).with_context(|| format!("it ended early: {}", tail(&self.log)))?;
        Ok(Process {
            pid,
            handle: pidfd_open(pid, PidfdFlags::empty())?,
        })
    }
}

/// Writes this process's PID, for [`Started::reaches`].
pub fn mark(file: &Path) -> Result<()> {
    Ok(fs::write(file, format!("{}\n", std::process::id()))?)
}

pub fn marked_pid(file: &str) -> Option<Pid> {
    let text = fs::read_to_string(file).ok()?;
    Pid::from_raw(text.strip_suffix('\n')?.parse().ok()?)
}

pub struct Process {
    pub pid: Pid,
    /// Signals go through this, so that none can reach a later process with the same PID.
    pub handle: OwnedFd,
}

impl Process {
    pub fn signal(&self, signal: Signal) -> Result<()> {
        pidfd_send_signal(&self.handle, signal).context("the process ended too early")
    }

    pub fn has_ended(&self) -> Result<bool> {
        let mut handle = [PollFd::new(&self.handle, PollFlags::IN)];
        Ok(rustix::event::poll(&mut handle, Some(&Timespec::default()))? > 0)
    }

    /// Keeps its maps and the names of its open files, and returns the maps.
    pub fn save_files(&self, name: &str) -> Result<String> {
        let files = format!("/proc/{}/fd", self.pid);
        output(
            &format!("{name}-files.txt"),
            Command::new("ls").args(["-l", &files]),
        )?;
        let maps = fs::read_to_string(format!("/proc/{}/maps", self.pid))?;
        fs::write(format!("{name}-maps.txt"), &maps)?;
        Ok(maps)
    }
}

/// Whether any visible process maps a library whose name starts with one of these.
pub fn is_mapped(libraries: &[&str]) -> bool {
    let mut maps =
        family::all_pids().flat_map(|pid| fs::read_to_string(format!("/proc/{pid}/maps")));
    maps.any(|maps| {
        libraries
            .iter()
            .any(|name| maps.contains(&format!("/{name}")))
    })
}

pub fn poll<T>(limit: Duration, mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        let result = attempt();
        if result.is_some() || start.elapsed() >= limit {
            return result;
        }
        sleep(Duration::from_millis(20));
    }
}

/// The end of a log, as evidence.
pub fn tail(log: &Path) -> String {
    let text = String::from_utf8_lossy(&fs::read(log).unwrap_or_default()).into_owned();
    let lines: Vec<_> = text.lines().collect();
    lines[lines.len().saturating_sub(12)..].join("\n")
}
