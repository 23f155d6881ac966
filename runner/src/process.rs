//! The profiler's process, and everything that it leaves behind.

use std::fs::File;
use std::io::{self, PipeWriter, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use gpuprof_diagnosis::Code;
use gpuprof_injection::companion::Companion;
use gpuprof_injection::leftovers::{self, Leftovers};
use gpuprof_nsight::crash::{Launch, Progress, children};
use gpuprof_session::runner::{Event, Look};
use gpuprof_session::wire::MAX_LOG_BYTES;
use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, WaitOptions, getpid, kill_process, set_child_subreaper,
    wait, waitid,
};

use crate::input::Input;
use crate::log::{self, Log};
use crate::output::{Logged, lock};

/// A process stuck in the driver ignores SIGKILL, and the node must not wait for it.
const SWEEP_LIMIT: Duration = Duration::from_secs(2);

/// The load's part of the log.
const LOAD_LOG_BYTES: usize = 256 << 10;
const LOAD_HEADING: &str = "\n[gpuprof: the load's output follows]\n";

/// Absent once the profiler has ended, when its PID may be another's.
type Running = Arc<Mutex<Option<Launch>>>;

pub struct ProfilerProcess {
    running: Running,
    program: Logged,
    load: Option<Logged>,
    pub leftovers: Leftovers,
}

impl ProfilerProcess {
    /// Starts the profiler with `launch`, and its load beside it. [`Input::Exited`] follows once the profiler
    /// has ended and every descendant of either is gone. `mirror` gets the profiler's output as it comes.
    pub fn start(
        mut command: Command,
        launch: impl FnOnce(Command) -> io::Result<Launch>,
        load: Option<Command>,
        companion: Option<Companion>,
        mirror: &Path,
        first_line: Option<String>,
        inputs: Sender<Input>,
    ) -> io::Result<Self> {
        // Orphans become our children, so none can hide from the sweep.
        set_child_subreaper(Some(getpid()))?;
        let limit = MAX_LOG_BYTES as usize - load.as_ref().map_or(0, |_| LOAD_LOG_BYTES);
        let log = Log::with_limit(limit).mirrored_to(File::create(mirror)?);
        let waker = inputs.clone();
        let on_launch = move || drop(waker.send(Input::Launched));
        let (program, mut remarks) = Logged::attach(&mut command, log, companion, on_launch)?;
        first_line
            .iter()
            .for_each(|line| remark(&mut remarks, line));
        let mut log = remarks.try_clone()?;
        let watch = leftovers::Watch::start(move |line| remark(&mut log, line));
        let leftovers = watch.leftovers().clone();
        let (load, load_pid) = load.map(start_load).transpose()?.unzip();
        let running = Arc::new(Mutex::new(Some(launch(command).inspect_err(|_| sweep())?)));

        let watched = Arc::clone(&running);
        thread::spawn(move || {
            let status = reap_until_ended(&watched, remarks, load_pid, &inputs);
            drop(watch);
            lock(&watched).take();
            sweep();
            inputs.send(Input::Exited(status)).ok();
        });
        Ok(Self {
            running,
            program,
            load,
            leftovers,
        })
    }

    pub fn signal(&self, signal: Signal) {
        self.program.expect_kill();
        send(&self.running, signal);
    }

    /// Runs `first` in the background, and then kills the profiler.
    pub fn kill_after(&self, first: impl FnOnce() + Send + 'static) {
        let running = Arc::clone(&self.running);
        thread::spawn(move || {
            first();
            send(&running, Signal::KILL);
        });
    }

    /// What ncu has said of its launches, and what is left of the program.
    pub fn look(&self) -> Look {
        Look {
            only_leftovers: self.leftovers.are_alone(),
            uses_cuda: self.leftovers.use_cuda(),
            ..self.program.look()
        }
    }

    /// Whether the ended profiler's output may mean that the counters were busy.
    pub fn met_busy_counters(&self) -> bool {
        let causes = log::causes(&self.program.drained());
        causes.iter().any(|cause| cause.code == Code::COUNTERS_BUSY)
    }

    pub fn log(&self) -> Vec<u8> {
        let mut log = self.program.drained();
        if let Some(load) = &self.load {
            log.extend(LOAD_HEADING.bytes().chain(load.drained()));
        }
        log
    }
}

fn remark(log: &mut PipeWriter, line: &str) {
    writeln!(log, "gpuprof: {line}").ok();
}

fn send(running: &Running, signal: Signal) {
    if let Some(launch) = &mut *lock(running) {
        launch.make_last();
        // It may have ended a moment ago.
        kill_process(launch.pid(), signal).ok();
    }
}

fn start_load(mut command: Command) -> io::Result<(Logged, Pid)> {
    let log = Log::with_limit(LOAD_LOG_BYTES - LOAD_HEADING.len());
    let (logged, _) = Logged::attach(&mut command, log, None, || ())?;
    Ok((logged, Pid::from_child(&command.spawn()?)))
}

fn reap_until_ended(
    running: &Running,
    mut remarks: PipeWriter,
    mut load: Option<Pid>,
    inputs: &Sender<Input>,
) -> Option<ExitStatus> {
    loop {
        // Reap nothing yet: `poll` reads a crashed profiler's zombie to learn whether its program began.
        match waitid(WaitId::All, WaitIdOptions::EXITED | WaitIdOptions::NOWAIT) {
            Ok(_) | Err(rustix::io::Errno::INTR) => {}
            Err(_) => return None,
        }
        let mut running = lock(running);
        let launch = running.as_mut()?;
        match launch.poll().ok()? {
            Progress::Ended(status) => return Some(status),
            Progress::StartedAgain(why) => {
                // A full pipe must not keep the profiler from being signalled.
                drop(running);
                remark(&mut remarks, &why);
            }
            Progress::Running => match wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) if pid == launch.pid() => {
                    return Some(ExitStatus::from_raw(status.as_raw()));
                }
                Ok(Some((pid, status))) if Some(pid) == load => {
                    load = None;
                    let ended = Event::LoadEnded(status.exit_status());
                    inputs.send(Input::Event(ended)).ok();
                }
                _ => {}
            },
        }
    }
}

/// Kills our children until there are none. A dead child's own children become ours.
fn sweep() {
    let limit = Instant::now() + SWEEP_LIMIT;
    while wait(WaitOptions::NOHANG).is_ok() && Instant::now() < limit {
        for child in children().iter().filter_map(|it| Pid::from_raw(it.pid)) {
            kill_process(child, Signal::KILL).ok();
        }
        thread::sleep(Duration::from_millis(2));
    }
}
