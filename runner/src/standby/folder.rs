//! What an armed pod keeps in its volume.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use gpuprof_crds::options::{CudaGraphs, NsysOptions};
use gpuprof_diagnosis::GpuProcess;
use gpuprof_nsight::{Error, Nsys, Resident};
use gpuprof_session::wire::STANDBY_SOCKET;

use crate::workspace::Workspace;

const LOOPBACK_LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/loopback.so"));
const GUARD_LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/guard.so"));

#[derive(Clone)]
pub struct Folder {
    pub volume: PathBuf,
    /// What lasts only as long as one start of the container.
    life: PathBuf,
}

impl Folder {
    pub fn new(volume: &Path) -> Self {
        Self {
            volume: volume.into(),
            life: volume.join("standby"),
        }
    }

    pub fn tool(&self) -> PathBuf {
        self.volume.join(GpuProcess::STANDBY_FOLDER)
    }

    pub fn staging_error(&self) -> PathBuf {
        self.volume.join("staging-error")
    }

    /// The init container leaves this if the pod was armed to show the kernels of graphs.
    pub fn graph_kernels(&self) -> PathBuf {
        self.volume.join("graph-kernels")
    }

    pub fn options(&self) -> NsysOptions {
        Resident::options(if self.graph_kernels().exists() {
            CudaGraphs::Kernels
        } else {
            CudaGraphs::Whole
        })
    }

    /// The pod's nsys, for its session of this name.
    pub fn resident(&self, name: String) -> Result<Resident, Error> {
        let (nsys, tmp) = (Nsys::find(Some(&self.tool()))?, self.tmp());
        Ok(Resident { nsys, tmp, name })
    }

    pub fn socket(&self) -> PathBuf {
        self.volume.join(STANDBY_SOCKET)
    }

    pub fn loopback_library(&self) -> PathBuf {
        self.life.join("loopback.so")
    }

    pub fn guard_library(&self) -> PathBuf {
        self.life.join("guard.so")
    }

    /// nsys's TMPDIR and HOME.
    pub fn tmp(&self) -> PathBuf {
        self.life.join("tmp")
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.life.join(name)
    }

    /// One capture's files.
    pub fn capture(&self) -> Workspace {
        Workspace::new(self.life.join("capture"))
    }

    /// Removes what the container's last start has left.
    pub fn renew(&self) -> io::Result<()> {
        fs::remove_file(self.socket()).ok();
        fs::remove_dir_all(&self.life).ok();
        for folder in [&self.life, &self.tmp()] {
            fs::create_dir(folder)?;
            // A program that changes its user must still reach nsys.
            fs::set_permissions(folder, Permissions::from_mode(0o755))?;
        }
        fs::write(self.loopback_library(), LOOPBACK_LIBRARY)?;
        fs::write(self.guard_library(), GUARD_LIBRARY)
    }

    /// Deletes the file that nsys keeps for each CUDA process, once that process has ended.
    pub fn forget_ended_processes(&self) {
        let sessions = entries(&self.tmp().join("nvidia/nsight_systems"));
        for file in sessions.flat_map(|session| entries(&session.join("injection_files"))) {
            let pid = name(&file)
                .split('_')
                .nth(1)
                .and_then(|it| it.parse::<u32>().ok());
            if pid.is_some_and(|pid| !Path::new(&format!("/proc/{pid}")).exists()) {
                fs::remove_file(file).ok();
            }
        }
    }

    /// Deletes a capture's files, and the recordings that nsys has not turned into a report.
    pub fn clear_capture(&self) {
        fs::remove_dir_all(self.capture().dir()).ok();
        // It logs each capture in a folder of its own there.
        let logs = entries(&self.tmp().join("nvidia/nsight_systems")).flat_map(|it| entries(&it));
        for file in entries(&self.tmp())
            .chain(logs)
            .filter(|it| name(it).starts_with("nsys-"))
        {
            fs::remove_file(file).ok();
        }
    }
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| entry.path())
}

fn name(path: &Path) -> &str {
    path.file_name()
        .and_then(|it| it.to_str())
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_preloaded_libraries_need_no_particular_glibc_and_no_libgcc() {
        for library in [LOOPBACK_LIBRARY, GUARD_LIBRARY] {
            // Linked against a glibc before 2.34, it names the first version that arm64 had.
            let text = String::from_utf8_lossy(library).replace("GLIBC_2.17\0", "");
            assert!(text.contains("libdl.so.2"));
            assert!(!text.contains("GLIBC_") && !text.contains("libgcc"));
        }
    }
}
