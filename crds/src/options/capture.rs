//! Which part of a run is profiled, under either tool.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const DEFAULT_IDLE_SECONDS: u32 = 30;

/// Which part of the program's run is profiled.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Capture {
    /// Launch profiles from the first kernel, Load from the start of `load`, ProfilerApi between
    /// cudaProfilerStart and cudaProfilerStop, and Nvtx inside `nvtxRange`. The default is Load if
    /// there is a `load`, or else Nvtx if `nvtxRange` is given, or else Launch. Load ignores the
    /// profiler API. It does not go with range replay, ncu's `--range-filter` or nsys's `nvtxRange`,
    /// which keep the other defaults.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start: Option<CaptureStart>,

    /// The NVTX range to profile, as NAME or DOMAIN@NAME. Both push/pop and start/end ranges match.
    /// With Load, only those during the load count.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 1024))]
    pub nvtx_range: Option<String>,

    /// What becomes of the program once enough launches are profiled. Stop, the default, ends it.
    /// Continue lets it finish.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub then: Option<CaptureThen>,

    /// After this long with no launch to profile, collectors return until the next one. The
    /// default is 30.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 86400))]
    pub idle_seconds: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum CaptureStart {
    Launch,
    Load,
    ProfilerApi,
    Nvtx,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum CaptureThen {
    Stop,
    Continue,
}

impl Capture {
    /// Whether the profiler ends the program once it has enough launches.
    pub fn stops_program(&self) -> bool {
        self.then != Some(CaptureThen::Continue)
    }

    /// How long collectors stay paused with no launch to profile.
    pub fn idle(&self) -> Duration {
        Duration::from_secs(self.idle_seconds.unwrap_or(DEFAULT_IDLE_SECONDS).into())
    }

    pub fn starts_with_load(&self) -> bool {
        self.start == Some(CaptureStart::Load)
    }

    /// For a capture from [`crate::ProfilingSessionSpec::effective_capture`], which knows of the load.
    pub fn effective_start(&self) -> CaptureStart {
        match (self.start, &self.nvtx_range) {
            (Some(start), _) => start,
            (None, Some(_)) => CaptureStart::Nvtx,
            (None, None) => CaptureStart::Launch,
        }
    }
}
