//! What the checks can settle. `docs/hardware.md` has the words of each claim.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Assumption {
    ExecProfiles,
    RunnerProfiles,
    StopKeepsReport,
    LockGates,
    LockReturnsCounters,
    LoadStartsCapture,
    IdleNcuHolds,
    PassesRelease,
    HolderIsMapped,
    BusyMeansFailure,
    NcuNeedsLegacyClass,
    FullProfiles,
    RangeCaptures,
    GraphKernels,
    TwoProcesses,
    NsysMetricsHold,

    ProcFiles,
    ProbeCalls,
    PmaRecipe,
    ProbeIsQuick,
    KernelRuns,
    FreeMeansSuccess,
    PassiveIsHarmless,
    RooflineMetrics,
    FlopCounts,
    TensorCounts,
    BusyStatus,
    AnyCounterBlocks,
    HolderIsNamed,
    RefusalIsQuiet,
    KernelLogsRefusal,
    OtherGpuStaysFree,
    SigstopKeeps,
    SigkillFrees,
    SharedFileKeeps,
    AdminOnlyRefuses,
    PerfmonIsRefused,
    AccessIsMeasured,
    ClockQuery,
    GpmIsFree,
    CuptiTracingIsFree,
    DcgmHolds,
    DcgmWithGpmIsFree,
    ExecFreesCounters,
    StopSparesProgram,
}

impl Assumption {
    /// Whether it is about what NVIDIA's programs do. The others are about the driver's answers or
    /// the GPU's figures, where the simulator only repeats our own belief.
    pub fn simulator_can_show(self) -> bool {
        self <= Self::NsysMetricsHold
    }
}
