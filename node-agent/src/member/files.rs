//! Takes a member's files into the store, and reads them back.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::fd::OwnedFd;
use std::path::Path;

use gpuprof_crds::{Artifact, KernelSummary, RunSummary};
use gpuprof_diagnosis::{Finding, RunFacts};
use gpuprof_nsight::Summary;
use gpuprof_nsight::ncu_report::{copy_without_names, intact_length};
use gpuprof_pause::files::Pinned;
use gpuprof_pause::host::blocking;
use gpuprof_session::outcome::{StoredFiles, cut, not_stored};
use gpuprof_session::wire::{FileKind, MAX_LOG_BYTES};
use tokio::io::AsyncRead;

use super::pod::MemberPod;
use crate::store::Incoming;

const TOP_KERNELS: usize = 5;

/// The members of one session share its folder.
fn name_of(pod: &MemberPod, kind: FileKind) -> String {
    let prefix = pod.grant.attach.as_ref().map_or("", |it| &it.file_prefix);
    format!("{prefix}{}", kind.file_name())
}

pub async fn store(
    pod: &MemberPod,
    kind: FileKind,
    bytes: u64,
    source: impl AsyncRead + Unpin,
) -> Result<Artifact, Finding> {
    let (session, name) = (&pod.grant.session_uid, &name_of(pod, kind));
    let file = Incoming {
        namespace: &pod.grant.namespace,
        session,
        name,
        bytes,
        copy_of: None,
    };
    let stored = pod.node.store.receive(&file, source).await;
    Ok(Artifact {
        name: name.to_owned(),
        bytes,
        sha256: stored.map_err(|error| not_stored(kind, error))?,
        location: Artifact::node_location(&pod.node.config.node, session, name),
    })
}

/// A file that was not stored reads as empty.
pub async fn read(pod: &MemberPod, facts: RunFacts) -> StoredFiles {
    let (store, session) = (pod.node.store.clone(), pod.grant.session_uid.clone());
    let names = [FileKind::Log, FileKind::Summary].map(|kind| name_of(pod, kind));
    blocking(move || {
        let [log, summary] = names.map(|name| {
            let path = store.path(&session, &name);
            path.and_then(std::fs::read).unwrap_or_default()
        });
        let summary = serde_json::from_slice(&summary).ok().map(top_kernels);
        StoredFiles::new(
            &log,
            &facts,
            gpuprof_nsight::Launches::begun_in(&log),
            summary,
        )
    })
    .await
}

/// Stores what a killed runner left in its volume. On cgroup v2 the kernel kills a container that runs
/// out of memory as a whole, the runner included.
pub async fn salvage(pod: &MemberPod) -> Vec<Artifact> {
    let (volume, mut artifacts) = (pod.volume(), Vec::new());
    let max_report_bytes = pod.node.config.max_report_mib.saturating_mul(1 << 20);
    // Both files are opened at once: the kubelet removes the volume seconds after the pod's end.
    for (kind, file, bytes) in blocking(move || remains(&volume, max_report_bytes)).await {
        match store(pod, kind, bytes, tokio::fs::File::from_std(file)).await {
            Ok(artifact) => artifacts.push(artifact),
            Err(cause) => tracing::warn!(session = pod.grant.session, "{}", cause.summary),
        }
    }
    artifacts
}

/// Opens the log's end and the report's whole launches. Each file is at its first byte to keep, and comes with a length.
fn remains(volume: &Path, max_report_bytes: u64) -> Vec<(FileKind, File, u64)> {
    let [log, report] =
        [FileKind::Log, FileKind::Report].map(|it| open(&volume.join(it.file_name())));
    let log = log.and_then(|mut file| {
        let size = file.metadata().ok()?.len();
        let bytes = size.min(MAX_LOG_BYTES);
        file.seek(SeekFrom::Start(size - bytes)).ok()?;
        Some((FileKind::Log, file, bytes))
    });
    let report = report.and_then(|file| {
        file.metadata()
            .ok()
            .filter(|it| it.len() <= max_report_bytes)?;
        let bytes = intact_length(&file)?;
        Some((FileKind::Report, without_names(file, bytes).ok()?, bytes))
    });
    log.into_iter().chain(report).collect()
}

/// Only the runner knew which of the NVTX names hold a Secret.
fn without_names(report: File, bytes: u64) -> io::Result<File> {
    let (reader, mut writer) = io::pipe()?;
    // A failure shows as a file that is too short, which is not stored.
    std::thread::spawn(move || copy_without_names(&report, bytes, &mut writer));
    Ok(OwnedFd::from(reader).into())
}

/// The pod owns the name, and could make it a link, a pipe or a device. Only a plain file is ever opened.
fn open(path: &Path) -> Option<File> {
    let pinned = Pinned::open(path).ok()?;
    pinned.file_type().ok().filter(|it| it.is_file())?;
    File::open(pinned.path()).ok()
}

/// The API server's integers are signed, and one out of range would block the node's whole status.
fn top_kernels(summary: Summary) -> RunSummary {
    let count = |launches: u64| launches.min(u32::MAX.into());
    let kernels = summary
        .kernels
        .into_iter()
        .take(TOP_KERNELS)
        .map(|kernel| KernelSummary {
            name: cut(&kernel.name, 256),
            launches: count(kernel.launches),
            duration_ns: kernel.duration_ns,
            sm_percent: kernel.sm_percent,
            memory_percent: kernel.memory_percent,
            bound: kernel.bound.map(|bound| bound.to_string()),
        });
    RunSummary {
        launches: count(summary.totals.launches),
        truncated: summary.truncated == Some(true),
        kernels: kernels.collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_plain_files_are_kept_and_of_a_long_log_its_end() {
        let dir = tempfile::tempdir().unwrap();
        let (log, other) = (dir.path().join("profiler.log"), dir.path().join("other"));
        File::create(&other)
            .unwrap()
            .set_len(MAX_LOG_BYTES + 5)
            .unwrap();
        std::os::unix::fs::symlink(&other, &log).unwrap();
        let report = dir.path().join("report.ncu-rep");
        rustix::fs::mkfifoat(rustix::fs::CWD, report, rustix::fs::Mode::RWXU).unwrap();
        assert!(remains(dir.path(), u64::MAX).is_empty());

        std::fs::rename(other, log).unwrap();
        let [(FileKind::Log, file, bytes)] = &mut remains(dir.path(), u64::MAX)[..] else {
            panic!("the log alone is kept")
        };
        assert_eq!(
            (file.stream_position().unwrap(), *bytes),
            (5, MAX_LOG_BYTES)
        );
    }
}
