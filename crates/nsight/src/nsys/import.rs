//! Reads a timeline by having nsys export it to SQLite.
//!
//! The export is also the only check of a report: `nsys profile` and `nsys stats` exit 0 on nothing.

use std::ffi::OsString;
use std::path::Path;
use std::process::Command;

use gpuprof_timeline::Trace;

use super::sections::written_by;
use crate::error::excerpt;
use crate::invoke::run;
use crate::{Error, Nsys, Summary, is_communication};

/// CPU samples and the system's calls would make the export slow and large.
const TABLES: &str = concat!(
    "--tables=^CUPTI_ACTIVITY_KIND_KERNEL$,^CUPTI_ACTIVITY_KIND_GRAPH_TRACE$,^StringIds$,",
    "^CUPTI_ACTIVITY_KIND_MEMCPY$,^CUPTI_ACTIVITY_KIND_MEMSET$,^CUPTI_ACTIVITY_KIND_RUNTIME$,",
    "^NVTX_EVENTS$,^PROFILER_OVERHEAD$,^GPU_METRICS$,^DIAGNOSTIC_EVENT$,^MPI_RANKS$,",
    "^META_DATA_CAPTURE$,^TARGET_INFO_GPU$,^TARGET_INFO_CUDA_DEVICE$,^TARGET_INFO_SYSTEM_ENV$,",
    "^TARGET_INFO_GPU_METRICS$,^TARGET_INFO_SESSION_START_TIME$,^ANALYSIS_DETAILS$",
);

impl Nsys {
    /// A timeline's figures, and its kernels' times and counts. It has nothing of FLOPs or throughput.
    pub fn summarise(&self, report: &Path, tmp: &Path) -> Result<Summary, Error> {
        Ok(Summary::of_trace(&self.read(report, tmp)?))
    }

    /// Needs no GPU, and a release no older than the one that wrote the report.
    pub fn read(&self, report: &Path, tmp: &Path) -> Result<Trace, Error> {
        let database = tmp.join("timeline.sqlite");
        let trace = (self.export(report, &database, tmp))
            .and_then(|()| Ok(gpuprof_timeline::read(&database, is_communication)?));
        // It may not have been made.
        std::fs::remove_file(&database).ok();
        trace
    }

    fn export(&self, report: &Path, database: &Path, tmp: &Path) -> Result<(), Error> {
        let report = report.canonicalize().map_err(Error::unusable(report))?;
        let (_, help) = run(Command::new(self.path()).args(["export", "--help"]))?;
        let mut output = OsString::from("--output=");
        output.push(database);
        let mut export = self.command("export", tmp);
        export
            .args(["--type=sqlite", "--lazy=false", "--quiet=true"])
            .args(help.contains("--tables").then_some(TABLES))
            .arg("--force-overwrite=true")
            .arg(output)
            .arg(&report);
        match run(&mut export)? {
            (true, _) => Ok(()),
            (false, output) => {
                let damaged = Error::Damaged(excerpt(&output));
                Err(self.too_old_for(&report).unwrap_or(damaged))
            }
        }
    }

    fn too_old_for(&self, report: &Path) -> Option<Error> {
        let (wrote, installed) = (written_by(report)?, self.release().ok()?);
        (wrote > installed).then_some(Error::Newer { wrote, installed })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Kernel;
    use gpuprof_crds::options::{Capture, NsysOptions};

    fn summary_of(export: &Path) -> Summary {
        Summary::of_trace(&gpuprof_timeline::read(export, is_communication).unwrap())
    }

    /// No GPU is here to launch kernels, so they are put into the export of a real recording.
    const LAUNCHES: &str = "
        INSERT INTO StringIds VALUES (9001, 'gemm<float, 2>(a, \"b\")'), (9002, 'gemm<half, 2>()');
        INSERT INTO TARGET_INFO_GPU (vmId, id, name, computeMajor, computeMinor)
            VALUES (0, 0, 'NVIDIA L20', 8, 9), (0, 1, 'NVIDIA L20', 8, 9);
        WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 10000)
        INSERT INTO CUPTI_ACTIVITY_KIND_KERNEL (start, end, demangledName, shortName, deviceId,
            contextId, streamId, registersPerThread, gridX, gridY, gridZ, blockX, blockY, blockZ,
            staticSharedMemory, dynamicSharedMemory, localMemoryPerThread, localMemoryTotal, gridId)
        SELECT i * 10000, i * 10000 + 1 + (i * i) % 7919, 9001 + (i % 3 = 0), 9001,
            0, 1, 7, 32, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, i FROM n;";

    /// Two ranks that each see one GPU as their device 0, beside an idle GPU of another model.
    const GRAPHS: &str = "
        INSERT INTO CUPTI_ACTIVITY_KIND_GRAPH_TRACE (start, end, deviceId, contextId, streamId,
            globalPid, graphId, graphExecId)
        VALUES (0, 4e8, 0, 1, 7, (1 << 48) + (11 << 24), 1, 1), (0, 6e8, 0, 1, 7, (1 << 48) + (12 << 24), 1, 1);
        CREATE TABLE IF NOT EXISTS TARGET_INFO_CUDA_DEVICE (gpuId, cudaId, pid);
        INSERT INTO TARGET_INFO_CUDA_DEVICE (gpuId, cudaId, pid) VALUES (0, 0, 11), (1, 0, 12);
        INSERT INTO TARGET_INFO_GPU (vmId, id, name, computeMajor, computeMinor)
            VALUES (0, 2, 'NVIDIA T400', 7, 5);";

    #[test]
    fn the_summary_agrees_with_the_tools_own_statistics_and_counts_graphs_and_gpus() {
        for release in ["2024.3", "2025.3", "2026.1"] {
            let nsys = Nsys::find(Some(&gpuprof_tools::nsight_root(release).unwrap())).unwrap();
            let dir = tempfile::tempdir().unwrap();
            let (tmp, report) = (dir.path(), dir.path().join("r.nsys-rep"));
            let (options, capture) = (NsysOptions::default(), Capture::default());
            let record = nsys.profile(&options, &capture, &report, tmp, &["true".into()]);
            run(&mut record.unwrap()).unwrap();

            let (ours, whole) = (tmp.join("ours.sqlite"), tmp.join("whole.sqlite"));
            nsys.export(&report, &ours, tmp).unwrap();
            let mut export = Command::new(nsys.path());
            export.args(["export", "--type=sqlite", "--lazy=false", "--output"]);
            run(export.arg(&whole).arg(&report)).unwrap();
            for database in [&ours, &whole] {
                let inserted = run(Command::new(nsys.sqlite()).arg(database).arg(LAUNCHES));
                assert!(matches!(inserted, Ok((true, _))), "{inserted:?}");
            }
            let mut stats = Command::new(nsys.path());
            stats.args(["stats", "-q", "--format=tsv", "--report=cuda_gpu_kern_sum"]);
            let (_, stats) = run(stats.arg(&whole)).unwrap();

            let summary = summary_of(&ours);
            assert_eq!(summary.totals.launches, 10_000);
            assert_eq!(summary.environment.gpu.as_deref(), Some("NVIDIA L20"));
            assert_eq!(summary.kernels[0].name, r#"gemm<float, 2>(a, "b")"#);
            let theirs: Vec<&str> = stats.lines().filter(|row| row.contains("gemm")).collect();
            assert_eq!((summary.kernels.len(), theirs.len()), (2, 2), "{stats}");
            for (kernel, row) in summary.kernels.iter().zip(theirs) {
                let cells: Vec<_> = row.split('\t').map(|cell| cell.parse().ok()).collect();
                let launches = Some(kernel.launches as f64);
                assert_eq!(
                    [
                        kernel.duration_ns,
                        launches,
                        kernel.median_ns,
                        kernel.min_ns,
                        kernel.max_ns
                    ],
                    [1, 2, 4, 5, 6].map(|column| cells[column]),
                    "{release}: {row}"
                );
                assert_eq!((kernel.sm_percent, kernel.flops.total()), (None, None));
            }
            assert_eq!(summary.environment.gpu_count, Some(1));
            assert!(summary.timeline.unwrap().window_start.is_some());

            let inserted = run(Command::new(nsys.sqlite()).arg(&ours).arg(GRAPHS));
            assert!(matches!(inserted, Ok((true, _))), "{inserted:?}");
            let Summary {
                environment,
                kernels,
                timeline,
                ..
            } = summary_of(&ours);
            assert_eq!(environment.gpu.as_deref(), Some("NVIDIA L20"));
            assert_eq!(environment.gpu_count, Some(2));
            let busy = Vec::from_iter(timeline.unwrap().gpus.iter().map(|gpu| gpu.busy_ns));
            assert_eq!(
                busy,
                [400_000_000, 600_000_000],
                "graphs count, and kernels within them do not"
            );
            assert_eq!(
                (
                    kernels[0].name.as_str(),
                    kernels[0].launches,
                    kernels[0].duration_ns
                ),
                (Kernel::WHOLE_GRAPHS, 2, Some(1e9))
            );
        }
    }
}
