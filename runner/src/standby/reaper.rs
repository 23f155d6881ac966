//! The program's only child of ours, and one that its `wait` never sees.
//!
//! A program may wait until it has no children, or take any child's end for a worker's. So the reaper is made
//! with no exit signal, which hides it from `wait`, and it adopts all that would otherwise fall to the program.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use rustix::process::{Pid, WaitOptions, getpid, getppid, set_child_subreaper, setsid, wait};

use super::family;
use super::folder::Folder;

const POLL: Duration = Duration::from_secs(1);

/// Returns only in the caller, which must have no other thread.
pub fn start(folder: &Folder) -> io::Result<()> {
    let mut helper = Command::new(std::env::current_exe()?);
    helper.arg("--dir").arg(&folder.volume);
    helper.arg("serve-standby");
    helper.env("LD_PRELOAD", folder.loopback_library());
    helper.env("HOME", folder.tmp()).env("TMPDIR", folder.tmp());
    let program = getpid();
    let null = File::options().read(true).write(true).open("/dev/null")?;

    // SAFETY: with no flags this is a fork, of a process with one thread. The child never execs, which would
    // give it an exit signal, and never returns.
    match unsafe { libc::syscall(libc::SYS_clone, 0usize, 0usize, 0usize, 0usize, 0usize) } {
        -1 => Err(io::Error::last_os_error()),
        0 => {
            for stream in 0..=2 {
                // SAFETY: nothing here owns the standard streams, which are the program's to close.
                unsafe { libc::dup2(null.as_raw_fd(), stream) };
            }
            keep(program, helper)
        }
        _ => Ok(()),
    }
}

fn keep(program: Pid, mut helper: Command) -> ! {
    // What the program sends to its process group is not for us.
    setsid().ok();
    set_child_subreaper(Some(getpid())).ok();
    // Where the kernel kills one process for lack of memory, it should be one of ours.
    std::fs::write("/proc/self/oom_score_adj", "1000").ok();
    helper.env(family::REAPER, getpid().as_raw_pid().to_string());
    let mut running = None;
    while getppid() == Some(program) {
        while let Ok(Some((pid, _))) = wait(WaitOptions::NOHANG) {
            running.take_if(|helper| *helper == pid);
        }
        running = running.or_else(|| Some(Pid::from_child(&helper.spawn().ok()?)));
        sleep(POLL);
    }
    // In a pod that shares its PID namespace, the program's end takes nothing else with it.
    family::kill_below(getpid().as_raw_pid(), |_| true);
    std::process::exit(0)
}
