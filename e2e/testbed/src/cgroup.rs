//! A memory limit of the kernel's own, for a container on a bare host.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::wait_until;

const V1: &str = "/sys/fs/cgroup/memory";

/// Drop it after its processes.
pub struct MemoryCgroup(PathBuf);

impl MemoryCgroup {
    pub fn new() -> Result<Self> {
        let path = Path::new(by_version(V1, "/sys/fs/cgroup"));
        let path = path.join(format!("gpuprof-test-{}", std::process::id()));
        fs::create_dir(&path).with_context(|| format!("cannot make {}", path.display()))?;
        Ok(Self(path))
    }

    /// A shell command that enters it, and shows it where a container runtime would.
    pub fn entry(&self) -> String {
        let path = self.0.display();
        let show = format!("mount --bind {path} {V1}");
        format!(
            "echo 0 >{path}/cgroup.procs && {}",
            by_version(&show, "true")
        )
    }

    /// Sets the limit this far above what the kernel cannot reclaim.
    pub fn leave_mib(&self, room: u64) -> Result<()> {
        let read = |name: &str| fs::read_to_string(self.0.join(name));
        let used: u64 = read(by_version("memory.usage_in_bytes", "memory.current"))?
            .trim()
            .parse()?;
        let statistics = read("memory.stat")?;
        let cached = statistics
            .lines()
            .filter_map(|line| match line.split_once(' ')? {
                ("active_file" | "inactive_file", bytes) => bytes.parse::<u64>().ok(),
                _ => None,
            });
        let limit = used - cached.sum::<u64>() + (room << 20);
        let file = self
            .0
            .join(by_version("memory.limit_in_bytes", "memory.max"));
        Ok(fs::write(file, limit.to_string())?)
    }
}

impl Drop for MemoryCgroup {
    fn drop(&mut self) {
        wait_until("the cgroup is empty", 30, || Ok(fs::remove_dir(&self.0)?)).ok();
    }
}

fn by_version<'a>(v1: &'a str, v2: &'a str) -> &'a str {
    if Path::new(V1).exists() { v1 } else { v2 }
}
