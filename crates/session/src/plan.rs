//! What the operator tells the runner.

use std::path::PathBuf;

use gpuprof_crds::options::Capture;
use serde::{Deserialize, Serialize};

use crate::profiler::Profiler;
use crate::remote::Guard;

/// What the runner is to collect. The operator passes it as an argument.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Plan {
    pub profiler: Profiler,
    pub capture: Capture,
    /// A profiler in the workload's image, to use in place of the staged one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool_path: Option<PathBuf>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub load: Option<LoadPlan>,
    /// The runner adds them, since only it sees the arguments that come from the image.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub append_args: Vec<String>,
    /// For a copy: variables that must not name another host, and whose values only the runner sees.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub own_addresses: Vec<String>,
    /// For a copy that may not use its original's remote data.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remote_guard: Option<Guard>,
}

/// A command that drives the profiled program.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LoadPlan {
    pub command: Vec<String>,
    pub wait_for: Option<Target>,
}

/// A port on the loopback address, and with a path, a page there.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Target {
    pub port: u16,
    pub path: Option<String>,
}
