//! The checks, most valuable first. None rests on another.
//!
//! A check refutes only on evidence. If it fails, what it has not judged by then is "not testable".

mod access;
mod gate;
mod holders;
mod machine;
mod monitors;
mod probe;
mod reports;
mod runner;
mod standby;

use anyhow::Result;

use crate::assumption::Assumption::{self, *};
use crate::bench::Bench;
use crate::driver::Resource;

pub struct Check {
    pub name: &'static str,
    /// Its own limit. The visit's deadline comes first.
    pub seconds: u64,
    pub decides: &'static [Assumption],
    pub(crate) run: fn(&Bench) -> Result<()>,
}

const fn check(
    name: &'static str,
    seconds: u64,
    run: fn(&Bench) -> Result<()>,
    decides: &'static [Assumption],
) -> Check {
    Check {
        name,
        seconds,
        decides,
        run,
    }
}

#[rustfmt::skip]
pub const ALL: &[Check] = &[
    check("machine", 30, machine::save, &[ProcFiles, ClockQuery]),
    check("exec", 90, reports::exec, &[ExecProfiles, ExecFreesCounters, RooflineMetrics, FlopCounts]),
    check("probe", 60, probe::prove, &[ProbeCalls, PmaRecipe, ProbeIsQuick, KernelRuns, FreeMeansSuccess]),
    check("gate", 45, gate::waits, &[LockGates]),
    check("one-pass", 60, runner::one_pass, &[LockReturnsCounters]),
    check("outside-start", 45, gate::starts_from_outside, &[LoadStartsCapture]),
    check("standby", 90, standby::windows, &[StopSparesProgram]),
    check("holder-hwpm", 45, holders::hwpm, &[
        BusyStatus, BusyMeansFailure, HolderIsNamed, RefusalIsQuiet, OtherGpuStaysFree, SigstopKeeps, SigkillFrees,
    ]),
    check("holder-smpc", 30, |bench| holders::other(bench, Resource::Smpc), &[AnyCounterBlocks]),
    check("holder-pma", 30, |bench| holders::other(bench, Resource::Pma), &[AnyCounterBlocks, KernelLogsRefusal]),
    check("ncu-idle", 60, holders::idle_ncu, &[
        IdleNcuHolds, BusyStatus, HolderIsNamed, HolderIsMapped, SigstopKeeps, SigkillFrees,
    ]),
    check("ncu-busy", 60, holders::busy_ncu, &[PassesRelease, PassiveIsHarmless]),
    check("denied", 30, access::denied, &[NcuNeedsLegacyClass]),
    check("access", 60, access::restricted, &[AdminOnlyRefuses, PerfmonIsRefused, AccessIsMeasured]),
    check("gpm", 30, monitors::gpm, &[GpmIsFree]),
    check("dcgm", 20, monitors::dcgm, &[DcgmHolds, DcgmWithGpmIsFree]),
    check("runner", 60, runner::to_the_limit, &[RunnerProfiles]),
    check("early-stop", 45, runner::stopped_early, &[StopKeepsReport]),
    check("full", 60, reports::full, &[FullProfiles]),
    check("graph", 30, reports::graph, &[GraphKernels]),
    check("profiler-api", 30, reports::profiler_api, &[RangeCaptures]),
    check("nvtx", 30, reports::nvtx, &[RangeCaptures]),
    check("two-processes", 45, reports::two_processes, &[TwoProcesses]),
    check("pytorch", 90, reports::pytorch, &[TensorCounts]),
    check("shared-file", 20, holders::shared_file, &[SharedFileKeeps]),
    check("nsys", 45, monitors::nsys, &[NsysMetricsHold]),
    check("cupti", 60, monitors::cupti, &[CuptiTracingIsFree]),
    check("speed", 30, probe::speed, &[]),
];
