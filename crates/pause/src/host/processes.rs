//! Ends a run's processes. Nothing else is ever signalled.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use gpuprof_diagnosis::Owner;
use gpuprof_probe::{Host, since_boot};
use procfs::process::{Process, Stat, StatFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open, pidfd_send_signal};

/// The last resort's name. A process with this name is never one of a run's.
pub const UNDO_PROGRAM: &str = "gpuprof-undo";
/// A process stuck in the driver ignores SIGKILL, and monitoring must come back all the same.
pub(super) const LIMIT: Duration = Duration::from_secs(5);
const MOST_ANCESTORS: usize = 256;

/// Names a command's run in its environment, so that its processes are known even once their parent is gone.
pub const RUN_VARIABLE: &str = "GPUPROF_RUN";
/// Its value for a pause's own commands. They are our children too, and one may start the collector.
pub(super) const NO_RUN: &str = "none";

/// Names the run that consists of this process's future children. Earlier children do not count,
/// since a shell's `exec` may have passed them on. Any other run is named by its pod's UID.
pub fn own_run() -> procfs::ProcResult<String> {
    let stat = Process::myself()?.stat()?;
    // Start times are in ticks, and no earlier child may share the run's first.
    let tick = Duration::from_secs(1).div_f64(procfs::ticks_per_second() as f64);
    std::thread::sleep(tick);
    let now = since_boot().as_nanos() / tick.as_nanos();
    Ok(format!("exec-{}-{}-{now}", stat.pid, stat.starttime))
}

/// The PID and start time of the process that started a command's run, and the run's own start.
pub(super) fn starter_of(run: &str) -> Option<((i32, u64), u64)> {
    let mut parts = run.strip_prefix("exec-")?.split('-');
    let starter = (parts.next()?.parse().ok()?, parts.next()?.parse().ok()?);
    Some((starter, parts.next()?.parse().ok()?))
}

pub(super) struct RunProcesses {
    pub machine: Host,
    pub proc: PathBuf,
    pub name: String,
}

pub(super) fn pids(proc: &Path) -> impl Iterator<Item = u32> + use<> {
    let entries = std::fs::read_dir(proc).into_iter().flatten();
    entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}

fn wait_for_exit(process: &OwnedFd, limit: Instant) {
    let wait = || {
        let left = Timespec::try_from(limit.saturating_duration_since(Instant::now()));
        poll(
            &mut [PollFd::new(process, PollFlags::IN)],
            Some(&left.unwrap_or_default()),
        )
    };
    while wait() == Err(rustix::io::Errno::INTR) {}
}

/// Kills those that are still `meant`, waits for them until `limit`, and counts them.
pub(super) fn kill(
    pids: impl Iterator<Item = u32>,
    meant: impl Fn(u32) -> bool,
    limit: Instant,
) -> usize {
    let handle = |raw: u32| {
        let pid = Pid::from_raw(i32::try_from(raw).ok()?)?;
        // Opened before the owner is checked, so a reused PID cannot lead the signal astray.
        let handle = pidfd_open(pid, PidfdFlags::empty());
        meant(raw).then_some((pid, handle))
    };
    // All are found first: a child may be known only by its parent.
    let members: Vec<_> = pids.filter_map(handle).collect();
    for (pid, handle) in &members {
        let _already_gone = match handle {
            Ok(handle) => pidfd_send_signal(handle, Signal::KILL),
            // Kernels before 5.3, or more processes than this one may have open files.
            Err(rustix::io::Errno::NOSYS | rustix::io::Errno::MFILE) => {
                kill_process(*pid, Signal::KILL)
            }
            Err(error) => Err(*error),
        };
    }
    // A dying process lists no open files in /proc before its last thread has closed the GPU.
    for handle in members.iter().flat_map(|(_, handle)| handle) {
        wait_for_exit(handle, limit);
    }
    members.len()
}

impl RunProcesses {
    /// Kills its processes that have a GPU open, or with `all` every one. Returns how many of the
    /// former outlived the wait.
    pub fn end(&self, all: bool) -> usize {
        let limit = Instant::now() + LIMIT;
        if all {
            self.kill(pids(&self.proc), limit);
        }
        loop {
            let users = self.machine.gpu_processes();
            let left = self.kill(users.iter().map(|process| process.pid), limit);
            if left == 0 || Instant::now() >= limit {
                self.await_dying(limit);
                return left;
            }
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    /// One that another has killed is no longer among the GPU's users, but keeps the counters until it is gone.
    fn await_dying(&self, limit: Instant) {
        let is_dying = |stat: &Stat| stat.flags & StatFlags::PF_EXITING.bits() != 0;
        let all = pids(&self.proc).filter_map(|pid| self.stat(pid.cast_signed()));
        let ours = all.filter(|it| is_dying(it) && self.has(it.pid.cast_unsigned()));
        let handles =
            ours.filter_map(|it| pidfd_open(Pid::from_raw(it.pid)?, PidfdFlags::empty()).ok());
        handles.for_each(|handle| wait_for_exit(&handle, limit));
    }

    fn kill(&self, pids: impl Iterator<Item = u32>, limit: Instant) -> usize {
        kill(pids, |pid| self.has(pid), limit)
    }

    pub fn has(&self, pid: u32) -> bool {
        match starter_of(&self.name) {
            Some((starter, since)) => self.descends(pid, starter, since).unwrap_or(false),
            None => {
                matches!(self.machine.owner_of(pid), Some(Owner::Pod { uid }) if uid == self.name)
            }
        }
    }

    /// Whether the process or an ancestor is the starter's child, or carries the run's mark.
    fn descends(&self, pid: u32, starter: (i32, u64), since: u64) -> Option<bool> {
        let mut process = self.stat(i32::try_from(pid).ok()?)?;
        for _ in 0..MOST_ANCESTORS {
            if process.starttime < since || process.comm == UNDO_PROGRAM {
                break;
            }
            let parent = self.stat(process.ppid)?;
            let environment = std::fs::read(self.proc.join(format!("{}/environ", process.pid)));
            let environment = environment.unwrap_or_default();
            let has = |run: &str| {
                let mark = format!("{RUN_VARIABLE}={run}");
                (environment.split(|byte| *byte == 0)).any(|entry| entry == mark.as_bytes())
            };
            if has(NO_RUN) {
                break;
            }
            if (parent.pid, parent.starttime) == starter || has(&self.name) {
                return Some(true);
            }
            process = parent;
        }
        Some(false)
    }

    pub fn open(&self, pid: i32) -> Option<Process> {
        Process::new_with_root(self.proc.join(pid.to_string())).ok()
    }

    pub fn stat(&self, pid: i32) -> Option<Stat> {
        self.open(pid)?.stat().ok()
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    /// As in a process that is closing its GPU, the first thread is gone and another is not.
    const DIES_SLOWLY: &str = "#include <pthread.h>
        #include <unistd.h>
        void *linger(void *none) { sleep(1); return none; }
        int main() { pthread_t other; pthread_create(&other, 0, linger, 0); pthread_exit(0); }";

    #[test]
    fn a_process_that_is_already_dying_is_waited_for() {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join("a.c"), DIES_SLOWLY).unwrap();
        let mut cc = Command::new("cc");
        let built = cc.args(["-pthread", "a.c"]).current_dir(&dir).status();
        assert!(built.unwrap().success());
        let run = RunProcesses {
            machine: Host::live("/"),
            proc: "/proc".into(),
            name: own_run().unwrap(),
        };
        let mut child = Command::new(dir.path().join("a.out")).spawn().unwrap();
        while run.stat(child.id().cast_signed()).unwrap().state != 'Z' {
            std::thread::sleep(Duration::from_millis(1));
        }
        assert_eq!(run.end(false), 0);
        assert!(child.try_wait().unwrap().is_some_and(|it| it.success()));
    }
}
