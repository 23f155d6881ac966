//! The processes of a pod that gpuprof did not make.

use gpuprof_probe::Host;
use gpuprof_session::container::Container;
use procfs::process::StatFlags;

use super::processes::{RunProcesses, pids};
use crate::loan::PodProcess;

const CONTAINER_ID_DIGITS: usize = 64;

/// Leaves out zombies.
pub(super) fn processes(pod: &RunProcesses) -> Vec<PodProcess> {
    let describe = |pid: u32| {
        let stat = pod.stat(pid.cast_signed())?;
        let cgroup = std::fs::read(pod.proc.join(format!("{pid}/cgroup"))).ok()?;
        (stat.state != 'Z' || stat.num_threads > 1).then(|| PodProcess {
            pid,
            parent: stat.ppid.unsigned_abs(),
            start_ticks: stat.starttime,
            container: container_in(&String::from_utf8_lossy(&cgroup)).to_owned(),
            is_fork: stat.flags & StatFlags::PF_FORKNOEXEC.bits() != 0,
            name: stat.comm,
        })
    };
    let own = pids(&pod.proc).filter(|pid| pod.has(*pid));
    own.filter_map(describe).collect()
}

/// The runtime's id in a process's cgroups. Without one, the cgroups themselves tell containers apart.
fn container_in(cgroups: &str) -> &str {
    let mut words = cgroups.split(|c: char| !c.is_ascii_hexdigit());
    (words.find(|it| it.len() == CONTAINER_ID_DIGITS)).unwrap_or(cgroups)
}

/// None if the container with this id has no process.
pub(super) fn container(pod: &RunProcesses, id: &str) -> Option<Container> {
    let mut all = processes(pod);
    all.retain(|it| it.container.contains(id));
    all.sort_by_key(|it| it.start_ticks);
    let status = |it: &PodProcess| pod.open(it.pid.cast_signed())?.status().ok();
    let first = all.first()?;
    let (main, root) = (status(first)?, pod.proc.join(format!("{}/root", first.pid)));
    let (files, all) = (Host::live(root), all.iter().filter_map(status));
    let device = pod.machine.profiler_device();
    Some(Container {
        uid: main.euid,
        // The runtime's helper for an exec or a probe has every capability for a moment.
        capabilities: all.fold(0, |sum, it| sum | it.capeff) & main.capbnd.unwrap_or(u64::MAX),
        has_gpu_devices: files.exists("dev/nvidiactl"),
        has_profiler_device: device.is_some_and(|it| files.exists(it)),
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
