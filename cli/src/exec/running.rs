//! The command while it runs, and the signals that are passed on to it.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use anyhow::Result;
use gpuprof_injection::leftovers;
use gpuprof_nsight::crash::{Launch, Progress};
use rustix::process::{Signal, kill_process};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use super::say::say;

pub struct Running {
    launch: Launch,
    pub signalled: bool,
    pub watch: leftovers::Watch,
}

pub struct Caught {
    signal: i32,
    /// The terminal sends its keys' signals to the command too.
    from_keyboard: bool,
}

impl Running {
    pub fn new(launch: Launch) -> Self {
        Self {
            launch,
            signalled: false,
            watch: leftovers::Watch::start(say),
        }
    }

    /// Its exit code, once it has ended. An ncu that has crashed at its start is started again.
    pub fn poll(&mut self) -> Result<Option<u8>> {
        match self.launch.poll()? {
            Progress::Running => {}
            Progress::StartedAgain(why) => say(&why),
            Progress::Ended(status) => return Ok(Some(exit_code(status))),
        }
        Ok(None)
    }

    /// Waits for its end or a signal, which is passed on, for at most `limit`.
    pub fn wait(&mut self, signals: &Receiver<Caught>, limit: Duration) {
        match signals.recv_timeout(limit) {
            Ok(caught) if caught.from_keyboard => self.note_signal(),
            Ok(caught) if caught.signal != SIGCHLD => self.signal(caught.signal),
            _ => {}
        }
    }

    pub fn signal(&mut self, signal: i32) {
        self.note_signal();
        // It has not been waited for, so the PID is still its own.
        if let Some(signal) = Signal::from_named_raw(signal) {
            kill_process(self.launch.pid(), signal).ok();
        }
    }

    fn note_signal(&mut self) {
        self.signalled = true;
        self.launch.make_last();
    }
}

/// The code that a shell would report.
fn exit_code(status: ExitStatus) -> u8 {
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    code.and_then(|code| u8::try_from(code).ok()).unwrap_or(1)
}

/// Takes the signals that have come, up to the first that asks us to stop.
pub fn request_to_stop(signals: &Receiver<Caught>) -> Option<i32> {
    let mut caught = signals.try_iter().map(|it| it.signal);
    caught.find(|signal| [SIGHUP, SIGINT, SIGQUIT, SIGTERM].contains(signal))
}

pub fn catch_signals() -> Result<Receiver<Caught>> {
    // What is ignored, as under nohup, must stay so for the command.
    let ignored = procfs::process::Process::myself()?.status()?.sigign;
    let wanted = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2].into_iter();
    let wanted = wanted.filter(|signal| ignored & (1 << (signal - 1)) == 0);
    let mut signals = SignalsInfo::<WithRawSiginfo>::new(wanted.chain([SIGCHLD]))?;
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || {
        signals.forever().try_for_each(|info| {
            let caught = Caught {
                signal: info.si_signo,
                from_keyboard: info.si_code == libc::SI_KERNEL && info.si_signo != SIGHUP,
            };
            sender.send(caught).ok()
        })
    });
    Ok(receiver)
}
