//! The processes of a pod that gpuprof did not make.

use std::path::Path;

use gpuprof_diagnosis::Owner;
use gpuprof_probe::Host;
use gpuprof_session::container::Container;
use procfs::process::{Process, StatFlags};

use super::processes::pids;
use crate::loan::PodProcess;

const CONTAINER_ID_DIGITS: usize = 64;

fn open(proc: &Path, pid: u32) -> Option<Process> {
    Process::new_with_root(proc.join(pid.to_string())).ok()
}

/// Leaves out zombies.
pub(super) fn processes(machine: &Host, proc: &Path, uid: &str) -> Vec<PodProcess> {
    let describe = |pid: u32| {
        let is_ours = matches!(machine.owner_of(pid)?, Owner::Pod { uid: it } if it == uid);
        let stat = open(proc, is_ours.then_some(pid)?)?.stat().ok()?;
        let cgroup = std::fs::read(proc.join(format!("{pid}/cgroup"))).ok()?;
        (stat.state != 'Z' || stat.num_threads > 1).then(|| PodProcess {
            pid,
            parent: stat.ppid.unsigned_abs(),
            start_ticks: stat.starttime,
            container: container_in(&String::from_utf8_lossy(&cgroup)).to_owned(),
            is_fork: stat.flags & StatFlags::PF_FORKNOEXEC.bits() != 0,
            name: stat.comm,
        })
    };
    pids(proc).filter_map(describe).collect()
}

/// The runtime's id in a process's cgroups. Without one, the cgroups themselves tell containers apart.
fn container_in(cgroups: &str) -> &str {
    let mut words = cgroups.split(|c: char| !c.is_ascii_hexdigit());
    (words.find(|it| it.len() == CONTAINER_ID_DIGITS)).unwrap_or(cgroups)
}

/// None if the container with this id has no process.
pub(super) fn container(machine: &Host, proc: &Path, uid: &str, id: &str) -> Option<Container> {
    let mut all = processes(machine, proc, uid);
    all.retain(|it| it.container.contains(id));
    all.sort_by_key(|it| it.start_ticks);
    let status = |it: &PodProcess| open(proc, it.pid)?.status().ok();
    let first = all.first()?;
    let (main, root) = (status(first)?, proc.join(format!("{}/root", first.pid)));
    let (files, all) = (Host::live(root), all.iter().filter_map(status));
    Some(Container {
        uid: main.euid,
        // The runtime's helper for an exec or a probe has every capability for a moment.
        capabilities: all.fold(0, |sum, it| sum | it.capeff) & main.capbnd.unwrap_or(u64::MAX),
        has_gpu_devices: files.exists("dev/nvidiactl"),
        has_profiler_device: machine.profiler_device().is_some_and(|it| files.exists(it)),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_container_is_found_under_every_cgroup_layout() {
        let (id, pod) = ("1f".repeat(32), "ab".repeat(16));
        for path in [
            format!("/kubepods/pod{pod}/{id}"),
            format!("/kubepods-pod{pod}.slice/cri-containerd-{id}.scope/init.scope"),
            format!("/kubepods-pod{pod}.slice/crio-{id}.scope/container"),
            format!("/kubepods-pod{pod}.slice:cri-containerd:{id}"),
        ] {
            assert_eq!(container_in(&format!("9:rdma:/\n0::{path}\n")), id);
        }
    }
}
