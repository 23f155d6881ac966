//! The profiler's process, and everything that it leaves behind.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use gpuprof_gate::MAX_LOG_BYTES;
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, set_child_subreaper, wait};

use crate::log::Log;
use crate::session::Event;

/// A process stuck in the driver ignores SIGKILL, and the node must not wait for it.
const SWEEP_LIMIT: Duration = Duration::from_secs(2);
const STOP_RETRY: Duration = Duration::from_millis(200);

/// The load's part of the log.
const LOAD_LOG_BYTES: usize = 256 << 10;
const LOAD_HEADING: &str = "\n[gpuprof: the load's output follows]\n";

pub struct Profiler {
    program: Logged,
    load: Option<Logged>,
}

/// A child process whose output is kept.
struct Logged {
    pid: Pid,
    log: Arc<Mutex<Log>>,
    output: thread::JoinHandle<()>,
}

impl Profiler {
    /// Starts the profiler, and its load beside it. [`Event::Exited`] follows once the profiler has ended
    /// and every descendant of either is gone. `mirror` gets the profiler's output as it comes.
    pub fn start(
        command: Command,
        load: Option<Command>,
        mirror: &Path,
        events: Sender<Event>,
    ) -> io::Result<Self> {
        // Orphans become our children, so none can hide from the sweep.
        set_child_subreaper(Some(getpid()))?;
        let load = load
            .map(|load| Logged::start(load, Log::with_limit(LOAD_LOG_BYTES - LOAD_HEADING.len())))
            .transpose()?;
        let limit = MAX_LOG_BYTES as usize - load.as_ref().map_or(0, |_| LOAD_LOG_BYTES);
        let log = Log::with_limit(limit).mirrored_to(File::create(mirror)?);
        let program = Logged::start(command, log).inspect_err(|_| sweep())?;

        let (pid, load_pid) = (program.pid, load.as_ref().map(|load| load.pid));
        thread::spawn(move || {
            let exit_code = reap_until(pid, load_pid, &events);
            sweep();
            events.send(Event::Exited(exit_code)).ok();
        });
        Ok(Self { program, load })
    }

    pub fn signal(&self, signal: Signal) {
        // It may have ended a moment ago.
        kill_process(self.program.pid, signal).ok();
    }

    /// Kills nsys once its `stop` command has had an answer, without waiting for that here.
    pub fn kill_after(&self, mut stop: Command) {
        let pid = self.program.pid;
        thread::spawn(move || {
            // The command waits only 3 s for a busy nsys.
            while complaint(&mut stop).is_ok_and(|text| text.contains("timed out")) {
                thread::sleep(STOP_RETRY);
            }
            kill_process(pid, Signal::KILL).ok();
        });
    }

    pub fn log(&self) -> Vec<u8> {
        let mut log = self.program.drained();
        if let Some(load) = &self.load {
            log.extend(LOAD_HEADING.bytes().chain(load.drained()));
        }
        log
    }
}

impl Logged {
    fn start(mut command: Command, log: Log) -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        command
            .stdin(Stdio::null())
            .stderr(writer.try_clone()?)
            .stdout(writer)
            .process_group(0);
        let pid = Pid::from_child(&command.spawn()?);
        let log = Arc::new(Mutex::new(log));
        let kept = Arc::clone(&log);
        let output = thread::spawn(move || tee(reader, &kept));
        Ok(Self { pid, log, output })
    }

    /// All the output, once the pipe is drained. A stuck process can keep it open, so the wait is bounded.
    fn drained(&self) -> Vec<u8> {
        let limit = Instant::now() + SWEEP_LIMIT;
        while !self.output.is_finished() && Instant::now() < limit {
            thread::sleep(Duration::from_millis(5));
        }
        self.log
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .contents()
    }
}

/// Copies the output to the log and to our own, where `kubectl logs` shows it.
fn tee(mut output: impl Read, log: &Mutex<Log>) {
    let mut buffer = [0; 16 << 10];
    while let Ok(length @ 1..) = output.read(&mut buffer) {
        log.lock()
            .unwrap_or_else(PoisonError::into_inner)
            .push(&buffer[..length]);
        let mut stdout = io::stdout().lock();
        stdout
            .write_all(&buffer[..length])
            .and_then(|()| stdout.flush())
            .ok();
    }
}

/// Runs a command, and returns its standard error.
fn complaint(command: &mut Command) -> io::Result<String> {
    let mut child = command
        .stdin(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()?;
    let text = child.stderr.take().map(io::read_to_string).transpose();
    // The reaper may take its status first. Either way it has ended.
    child.wait().ok();
    Ok(text?.unwrap_or_default())
}

fn reap_until(profiler: Pid, mut load: Option<Pid>, events: &Sender<Event>) -> Option<i32> {
    loop {
        match wait(WaitOptions::empty()) {
            Ok(Some((pid, status))) if pid == profiler => return status.exit_status(),
            Ok(Some((pid, status))) if Some(pid) == load => {
                load = None;
                events.send(Event::LoadEnded(status.exit_status())).ok();
            }
            Ok(_) | Err(rustix::io::Errno::INTR) => {}
            Err(_) => return None,
        }
    }
}

/// Kills our children until there are none. Each death hands us the next generation.
fn sweep() {
    let limit = Instant::now() + SWEEP_LIMIT;
    while wait(WaitOptions::NOHANG).is_ok() && Instant::now() < limit {
        let processes = procfs::process::all_processes()
            .into_iter()
            .flatten()
            .flatten();
        for stat in processes.filter_map(|process| process.stat().ok()) {
            if let Some(child) =
                Pid::from_raw(stat.pid).filter(|_| stat.ppid == getpid().as_raw_pid())
            {
                kill_process(child, Signal::KILL).ok();
            }
        }
        thread::sleep(Duration::from_millis(2));
    }
}
