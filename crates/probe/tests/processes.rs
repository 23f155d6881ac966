//! The process scan, on this machine's real `/proc`. Plain files stand in for the devices.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Child, Command};
use std::sync::atomic::{AtomicBool, Ordering};

use gpuprof_probe::Host;

fn with_open(root: &Path, device: &str, seconds: &str) -> Child {
    fs::create_dir_all(root.join("dev")).expect("a folder");
    let file = File::create(root.join("dev").join(device)).expect("a file");
    Command::new("sleep")
        .arg(seconds)
        .stdin(file)
        .spawn()
        .expect("sleep")
}

#[test]
fn a_process_is_found_by_its_open_files_and_stops_running_as_a_zombie() {
    let (dir, host) = (tempfile::tempdir().unwrap(), Host::live("/"));
    for (device, minors) in [("nvidia7", vec![7]), ("nvidiactl", vec![])] {
        let mut child = with_open(dir.path(), device, "600");
        let found = host
            .gpu_processes()
            .into_iter()
            .find(|process| process.pid == child.id());
        let running = found
            .as_ref()
            .map(|p| [0, 1].map(|later| host.is_running(p.pid, p.start_ticks + later)));
        child.kill().unwrap();
        let found = found.unwrap();
        assert_eq!(Vec::from_iter(found.minors.clone()), minors);
        assert_eq!(running, Some([true, false]));
        assert_eq!(host.owner_of(found.pid), Some(found.owner.clone()));

        let pid = rustix::process::Pid::from_child(&child);
        let unreaped =
            rustix::process::WaitIdOptions::EXITED | rustix::process::WaitIdOptions::NOWAIT;
        rustix::process::waitid(rustix::process::WaitId::Pid(pid), unreaped).unwrap();
        assert!(!host.is_running(found.pid, found.start_ticks));
        child.wait().unwrap();
        assert_eq!(host.owner_of(found.pid), None);
    }
}

#[test]
fn processes_that_end_during_a_scan_do_not_hide_one_that_stays() {
    let (dir, host) = (tempfile::tempdir().unwrap(), Host::live("/"));
    let mut steady = with_open(dir.path(), "nvidia0", "600");
    let done = AtomicBool::new(false);
    let always_found = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                with_open(dir.path(), "nvidia1", "0").wait().unwrap();
            }
        });
        let found = (0..100).all(|_| host.gpu_processes().iter().any(|p| p.pid == steady.id()));
        done.store(true, Ordering::Relaxed);
        found
    });
    steady.kill().unwrap();
    steady.wait().unwrap();
    assert!(always_found);
}

#[test]
fn a_crowded_machines_scan_finds_each_process_once_and_in_order() {
    let root = tempfile::tempdir().unwrap();
    for pid in 1..=1200 {
        let process = root.path().join(format!("proc/{pid}"));
        fs::create_dir_all(process.join("fd")).unwrap();
        fs::write(process.join("comm"), "app\n").unwrap();
        let target = ["/dev/nvidia0", "/dev/null", "/dev/null"][pid % 3];
        std::os::unix::fs::symlink(target, process.join("fd/3")).unwrap();
    }
    let found = Host::files(root.path()).gpu_processes();
    let pids: Vec<u32> = found.iter().map(|process| process.pid).collect();
    assert_eq!(pids, Vec::from_iter((3..=1200).step_by(3)));
}
