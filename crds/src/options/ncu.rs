//! Nsight Compute's options.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::capture::{Capture, CaptureStart};
use super::extra;

const DEFAULT_LAUNCH_COUNT: u32 = 20;
/// How many `ncu.kernels` may list.
pub const MAX_KERNELS: usize = 20;

/// What Nsight Compute measures.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NcuOptions {
    /// Quick measures time, throughput and occupancy. Roofline adds FLOPs and DRAM traffic. Full
    /// collects every section, and is much slower. The default is Roofline, unless `sections` or
    /// `metrics` is given.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub preset: Option<Preset>,

    /// Profile only kernels with this function name, with this name as gpuprof's tables print it, or
    /// that match `regex:EXPRESSION`. Communication kernels, such as NCCL's, hang when they are replayed,
    /// so they are left out unless this names them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 1024))]
    pub kernel_name: Option<String>,

    /// Profile each of these kernels, by the `mangledName` in a timeline's summary. `launchSkip`
    /// and `launchCount`, at most 100, then count for each one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = MAX_KERNELS), inner(length(min = 1, max = 16384)))]
    pub kernels: Vec<String>,

    /// How many matching launches to let pass before profiling starts. With a capture that starts
    /// with the load, they count from there.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = 1_000_000_000))]
    pub launch_skip: Option<u32>,

    /// How many matching launches to profile. The default, 20, keeps the pause short.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 1_000_000))]
    pub launch_count: Option<u32>,

    /// Sections to collect, as `ncu --list-sections` names them, on top of any preset.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), inner(length(min = 1, max = 1024)))]
    pub sections: Vec<String>,

    /// Metrics to collect, one an item, on top of any preset. An item may start with `regex:`,
    /// `group:` or `breakdown:`. Each kernel's duration is always collected. A name that the GPU
    /// does not have fails the session.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256), inner(length(min = 1, max = 1024)))]
    pub metrics: Vec<String>,

    /// What is repeated when the metrics need several passes. Kernel, the default, repeats each
    /// launch. Application reruns the whole program, which must be deterministic. Range and
    /// AppRange do the same for ranges marked by the profiler API or NVTX.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replay_mode: Option<ReplayMode>,

    /// Locks the GPU's clocks for steadier figures: Base, or Boost (Nsight Compute 2026.1 or
    /// later). The default is None, since a lock affects everyone on the GPU and outlives a
    /// profiler that is killed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub clock_control: Option<ClockControl>,

    /// More ncu flags by their full long names, such as `--cache-control=none`. Only flags that
    /// tune or filter the collection are accepted.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), inner(length(min = 1, max = 1024)))]
    pub extra_args: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Preset {
    Quick,
    Roofline,
    Full,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ReplayMode {
    #[default]
    Kernel,
    Application,
    Range,
    AppRange,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ClockControl {
    #[default]
    None,
    Base,
    Boost,
}

impl NcuOptions {
    pub fn launch_count(&self) -> u32 {
        self.launch_count.unwrap_or(DEFAULT_LAUNCH_COUNT)
    }

    /// The number of launches after which profiling ends.
    pub fn launch_limit(&self) -> u32 {
        (self.launch_count()).saturating_mul(self.kernels.len().max(1) as u32)
    }

    /// Whether a run with this many launches, in all and on its busiest GPU, met the limit.
    pub fn reached_limit(&self, launches: u64, most_on_a_gpu: u64) -> Option<bool> {
        let limit = u64::from(self.launch_limit());
        match self.filter_mode() {
            Some("per-gpu") => Some(most_on_a_gpu >= limit),
            // It counts by grid, block and shared memory, which the summary does not tell apart.
            Some("per-launch-config") if launches >= limit => None,
            _ => Some(launches >= limit),
        }
    }

    /// After how many launches the program is to be ended, where ncu will not do that itself. It
    /// takes no more than the limit from any one GPU, so by then each has given its share.
    pub fn stop_after(&self, capture: &Capture, gpus: usize) -> Option<u64> {
        let runs_once = self.replay_mode.unwrap_or_default() == ReplayMode::Kernel;
        (runs_once && capture.stops_program() && gpus > 0 && self.filter_mode() == Some("per-gpu"))
            .then(|| u64::from(self.launch_limit()) * gpus as u64)
    }

    /// After how many launches ncu profiles no more. None where its output cannot show that.
    pub fn enough_launches(&self, gpus: usize) -> Option<u64> {
        let (limit, mode) = (self.launch_limit().into(), self.replay_mode);
        match self.filter_mode() {
            _ if matches!(mode, Some(ReplayMode::Application | ReplayMode::AppRange)) => None,
            Some("per-gpu") => (gpus > 0).then(|| limit * gpus as u64),
            Some("per-launch-config") => None,
            _ => Some(limit),
        }
    }

    fn filter_mode(&self) -> Option<&str> {
        let extra = extra::parse(&self.extra_args).ok()?;
        extra.iter().rfind(|flag| flag.name == "filter-mode")?.value
    }

    /// Whether the user narrowed what is profiled, so that an empty run may be the filter's doing.
    pub fn filters_kernels(&self, capture: &Capture) -> bool {
        self.kernel_name.is_some()
            || !self.kernels.is_empty()
            || self.launch_skip.is_some_and(|skip| skip > 0)
            || self.replays_ranges()
            || capture.effective_start() != CaptureStart::Launch
            || extra::parse(&self.extra_args).is_ok_and(|args| args.iter().any(|arg| arg.filters))
    }

    pub fn effective_preset(&self) -> Option<Preset> {
        let nothing_chosen = self.sections.is_empty() && self.metrics.is_empty();
        self.preset.or(nothing_chosen.then_some(Preset::Roofline))
    }

    /// The option that leaves it to the program's own marks when the capture starts, if there is one.
    pub(crate) fn needs_marks(&self) -> Option<&'static str> {
        if self.replays_ranges() {
            return Some("range replay, which measures the ranges that the program marks");
        }
        let extra = extra::parse(&self.extra_args).ok()?;
        (extra.iter().any(|arg| arg.name == "range-filter"))
            .then_some("--range-filter, which numbers the program's ranges from its start")
    }

    pub fn replays_ranges(&self) -> bool {
        matches!(
            self.replay_mode,
            Some(ReplayMode::Range | ReplayMode::AppRange)
        )
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    #[test]
    fn only_the_users_own_narrowing_counts_as_a_filter() {
        let filters = |ncu: Value, capture: Value| {
            let ncu: NcuOptions = from_value(ncu).unwrap();
            ncu.filters_kernels(&from_value(capture).unwrap())
        };
        assert!(!filters(json!({}), json!({})));
        assert!(!filters(
            json!({"launchSkip": 0, "extraArgs": ["--call-stack"]}),
            json!({"start": "Launch"})
        ));
        assert!(filters(json!({"launchSkip": 1}), json!({})));
        assert!(filters(json!({"kernelName": "gemm"}), json!({})));
        assert!(filters(json!({"replayMode": "Range"}), json!({})));
        assert!(filters(json!({"extraArgs": ["--devices", "1"]}), json!({})));
        assert!(filters(json!({}), json!({"nvtxRange": "step"})));
        assert!(filters(json!({}), json!({"start": "ProfilerApi"})));
    }

    #[test]
    fn only_a_count_for_each_gpu_is_ours_to_enforce() {
        let stop = |mode: &str, replay: &str, then: &str| {
            let ncu = json!({"launchCount": 5, "replayMode": replay, "extraArgs": ["--filter-mode", mode]});
            let ncu: NcuOptions = from_value(ncu).unwrap();
            ncu.stop_after(&from_value(json!({"then": then})).unwrap(), 2)
        };
        assert_eq!(stop("per-gpu", "Kernel", "Stop"), Some(10));
        assert_eq!(stop("per-gpu", "Kernel", "Continue"), None);
        assert_eq!(stop("per-gpu", "Application", "Stop"), None);
        assert_eq!(stop("global", "Kernel", "Stop"), None);
    }

    #[test]
    fn every_field_is_optional_and_described_and_fits_a_crd() {
        for schema in [
            schemars::schema_for!(NcuOptions),
            schemars::schema_for!(Capture),
        ] {
            let schema = schema.to_value();
            assert_eq!(schema.get("required"), None);
            assert!(!schema.to_string().contains("oneOf"));
            for (name, field) in schema["properties"].as_object().unwrap() {
                assert!(field["description"].is_string(), "{name}");
            }
        }
    }
}
