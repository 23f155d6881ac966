//! From the profiler's end to the verdict: its files are packed, fetched and judged.

use std::collections::VecDeque;
use std::time::Duration;

use gpuprof_crds::{CaptureStage, RunPhase, RunStatus};
use gpuprof_diagnosis::{Finding, RunFacts};

use super::{CaptureMachine, PACK_TIMEOUT, State, Transition, first};
use crate::member::protocol::{Effect, Job};
use crate::outcome::{self, StoredFiles, not_stored, refusal};
use crate::wire::{File, FileKind, MAX_LOG_BYTES, Request, Stage};

const MAX_SUMMARY_BYTES: u64 = 16 << 20;

impl CaptureMachine {
    /// The collectors return while the runner still works on the report.
    pub(super) fn release(
        &mut self,
        stage: &Stage,
        now: Duration,
        status: &mut RunStatus,
    ) -> Transition {
        (status.phase, status.cause) = (RunPhase::Collecting, None);
        if let Some(progress) = status
            .progress
            .as_mut()
            .filter(|_| status.limit_seconds.is_some())
        {
            progress.stage = CaptureStage::Over;
        }
        let collecting = self.collect(stage, now, status);
        first(Effect::Leave { ended: true }, collecting)
    }

    pub(super) fn collect(
        &mut self,
        stage: &Stage,
        now: Duration,
        status: &mut RunStatus,
    ) -> Transition {
        match stage {
            Stage::Ended { outcome } => {
                self.ending.outcome = outcome.clone();
                (
                    State::Packing,
                    vec![Job::Ask(Request::Pack).until(now + PACK_TIMEOUT)],
                )
            }
            Stage::Packed {
                outcome,
                report,
                files,
            } => {
                let offered = FileKind::ALL
                    .iter()
                    .filter_map(|kind| files.iter().find(|file| file.kind == *kind));
                let (fitting, too_large): (VecDeque<File>, _) =
                    offered.partition(|file| self.too_large(file).is_none());
                let too_large = too_large.front().and_then(|file| self.too_large(file));
                self.ending.outcome = outcome.clone();
                self.ending.report = too_large.map_or_else(|| Ok(report.clone()), Err);
                status.artifacts.clear();
                self.fetch(fitting, status)
            }
            _ => self.lose_files(refusal(stage), status),
        }
    }

    fn too_large(&self, file: &File) -> Option<Finding> {
        let (most, whose) = match file.kind {
            FileKind::Log => (MAX_LOG_BYTES >> 20, "the limit"),
            FileKind::Summary => (MAX_SUMMARY_BYTES >> 20, "the limit"),
            _ => (self.max_report_mib, "storage.maxReportMiB"),
        };
        let mib = file.bytes.div_ceil(1 << 20);
        (mib > most).then(|| {
            not_stored(
                file.kind,
                format!("it has {mib} MiB, and {whose} is {most}"),
            )
        })
    }

    pub(super) fn fetch(&self, mut left: VecDeque<File>, status: &RunStatus) -> Transition {
        if let Some(file) = left.pop_front() {
            return (State::Fetching(left), vec![Job::Fetch(file).start()]);
        }
        let facts = RunFacts {
            counters_were_free: status.counters_tested,
            access_granted: true,
            kernel_filter: self.needs.filters_kernels,
        };
        (State::Reading, vec![Job::Read(facts).start()])
    }

    /// The log is still read, if it was stored.
    pub(super) fn lose_files(&mut self, cause: Finding, status: &RunStatus) -> Transition {
        self.ending.report = Err(cause);
        self.fetch(VecDeque::new(), status)
    }

    pub(super) fn judge(
        &self,
        mut files: StoredFiles,
        status: &mut RunStatus,
    ) -> Result<(), Finding> {
        let report = self.needs.report.map(|kind| kind.file_name());
        let has_report =
            (status.artifacts.iter()).any(|it| report.is_some_and(|name| it.name.ends_with(name)));
        if self.ending.report.is_ok() {
            status.summary = files.summary.filter(|it| has_report && it.launches > 0);
        }
        files.summary = status.summary.clone();
        outcome::judge(&self.grant, &self.ending, &files, has_report)
    }
}
