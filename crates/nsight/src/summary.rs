//! The summary of a report: the JSON of `gpuprof report`. `None` always means "not measured".

pub(crate) mod detail;
pub(crate) mod fold;
mod order;
pub(crate) mod tally;
mod times;
mod traced;

use std::collections::BTreeMap;
use std::fmt;

use gpuprof_timeline::{Timeline, Trace};
use serde::{Deserialize, Serialize};

use detail::{MetricValue, OccupancyLimit, Stall};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Summary {
    /// [`Summary::FORMAT`] when it was written. Fields are added without changing it.
    pub format: u32,
    pub environment: Environment,
    pub totals: Totals,
    /// Longest total time first.
    pub kernels: Vec<Kernel>,
    /// Whether a limit on launches or time cut the run short. Only whoever ran the profiler knows.
    pub truncated: Option<bool>,
    /// How the run failed, if it is known to have. The kernels may then be only a part of the program's.
    pub failure: Option<String>,
    /// The pods of a session that attached to running ones. The other figures are over all of them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub members: Vec<MemberSummary>,
    /// Where the time went. A kernel report has none.
    pub timeline: Option<Timeline>,
}

impl Summary {
    pub const FORMAT: u32 = 1;

    /// Whether `ncu` or `nsys` made it. A stored summary tells only by its tool's name.
    pub fn is_from(&self, tool: &str) -> bool {
        (self.environment.tool.as_ref()).is_some_and(|it| it.starts_with(tool))
    }

    /// The limit that cut the run short, if one did.
    pub fn cut_by(&self) -> Option<Cutoff> {
        let limit = if self.is_from("nsys") {
            Cutoff::Time
        } else {
            Cutoff::Launches
        };
        (self.truncated == Some(true)).then_some(limit)
    }
}

/// One pod of a session that attached to running pods.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MemberSummary {
    pub pod: String,
    pub rank: Option<u32>,
    pub node: Option<String>,
    /// None if it left no summary.
    pub launches: Option<u64>,
    /// The total time of its kernels.
    pub duration_ns: Option<f64>,
    pub failure: Option<String>,
}

#[derive(Clone, Copy, Debug)]
pub enum Cutoff {
    Launches,
    Time,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Environment {
    /// The model. Several are joined by commas.
    pub gpu: Option<String>,
    /// How many GPUs the launches ran on.
    pub gpu_count: Option<u64>,
    pub compute_capability: Option<String>,
    pub driver: Option<String>,
    pub cuda: Option<String>,
    /// The profiler that collected the report, such as `ncu 2025.3.1`.
    pub tool: Option<String>,
    /// The workload's image. Only whoever ran the profiler knows.
    pub image: Option<String>,
    pub sm_clock_hz: Option<f64>,
    pub dram_clock_hz: Option<f64>,
    #[serde(default)]
    pub peaks: Peaks,
}

/// The roofs of the roofline: what the GPU can do at the highest clocks seen.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Peaks {
    pub flops_per_second: Flops,
    pub dram_bytes_per_second: Option<f64>,
}

impl Peaks {
    /// Keeps the higher of each pair, so that no launch lies above its roof.
    pub fn raise_to(&mut self, other: &Self) {
        let (flops, others) = (&mut self.flops_per_second, &other.flops_per_second);
        for (peak, other) in [
            (&mut self.dram_bytes_per_second, other.dram_bytes_per_second),
            (&mut flops.fp16, others.fp16),
            (&mut flops.fp32, others.fp32),
            (&mut flops.fp64, others.fp64),
        ] {
            *peak = peak.iter().copied().chain(other).reduce(f64::max);
        }
        for (path, other) in others.tensor.iter().flatten() {
            let paths = flops.tensor.get_or_insert_default();
            let peak = paths.entry(path.clone()).or_default();
            *peak = peak.max(*other);
        }
    }
}

/// Sums over the measured launches.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Totals {
    pub launches: u64,
    pub measured_launches: Option<u64>,
    pub duration_ns: Option<f64>,
    /// Empty if any kernel did tensor work that was not counted.
    #[serde(default)]
    pub flops: Flops,
    pub dram_bytes: Option<f64>,
    pub intensity: Option<f64>,
}

/// All launches of one kernel. Amounts are sums, and percentages are means weighted by time.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Kernel {
    /// Demangled, so that template instances stay apart. It is the program's text: sanitise it.
    pub name: String,
    pub launches: u64,
    /// The launches that the other figures cover. Early summaries lack it.
    pub measured_launches: Option<u64>,
    pub duration_ns: Option<f64>,
    pub median_ns: Option<f64>,
    pub min_ns: Option<f64>,
    pub max_ns: Option<f64>,
    /// The sample standard deviation of the launches' durations. One launch has none.
    pub stddev_ns: Option<f64>,
    /// Its share of the time of all profiled launches.
    pub time_percent: Option<f64>,
    pub sm_percent: Option<f64>,
    pub memory_percent: Option<f64>,
    pub occupancy_percent: Option<f64>,
    /// How much of the time the tensor cores were busy.
    pub tensor_pipe_percent: Option<f64>,
    /// What was counted. [`Kernel::flop_total`] knows whether that is all.
    #[serde(default)]
    pub flops: Flops,
    pub dram_bytes: Option<f64>,
    /// Operations for each byte of DRAM traffic.
    pub intensity: Option<f64>,
    /// How near it comes to the roofline.
    pub roof_percent: Option<f64>,
    pub bound: Option<Bound>,
    pub advice: Option<Advice>,
    /// The other kernel that most often ran just before it on its stream. Early summaries lack it.
    pub follows: Option<String>,
    /// Its symbol, which only an nsys timeline gives.
    pub mangled_name: Option<String>,
    /// The launch's shape and resources, and the findings, are those of its slowest launch.
    pub grid: Option<[u64; 3]>,
    pub block: Option<[u64; 3]>,
    pub registers_per_thread: Option<u64>,
    /// A block's, static and dynamic.
    pub shared_memory_bytes: Option<u64>,
    pub occupancy_limit: Option<OccupancyLimit>,
    pub l1_hit_percent: Option<f64>,
    pub l2_hit_percent: Option<f64>,
    /// The largest first.
    pub stalls: Option<Vec<Stall>>,
    /// Those that the user asked for.
    pub metrics: Option<BTreeMap<String, MetricValue>>,
    /// The highest estimated gain first. `advice` is the first of them.
    pub findings: Option<Vec<Advice>>,
}

impl Kernel {
    /// The name of the row for CUDA graphs that were traced whole, whose kernels no timeline has.
    pub const WHOLE_GRAPHS: &str = Trace::WHOLE_GRAPHS;

    /// The launches that its figures are about.
    pub fn measured(&self) -> u64 {
        self.measured_launches.unwrap_or(self.launches)
    }

    pub fn has_uncounted_tensor_work(&self) -> bool {
        self.tensor_pipe_percent > Some(0.0) && self.flops.tensor_total() <= Some(0.0)
    }

    /// All of its operations, unless it did tensor work that was not counted.
    pub fn flop_total(&self) -> Option<f64> {
        (self.flops.total()).filter(|_| !self.has_uncounted_tensor_work())
    }

    pub fn flop_rate(&self) -> Option<f64> {
        self.flop_total()
            .and(self.flops.per_second(self.duration_ns))
    }

    /// Early summaries also hold advice with an estimated speedup of 0%.
    pub fn useful_advice(&self) -> Option<&Advice> {
        let advice = self.advice.as_ref()?;
        (!advice.speedup_percent.is_some_and(Advice::is_no_gain)).then_some(advice)
    }
}

/// Operations by precision: counts, except in [`Peaks`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Flops {
    pub fp16: Option<f64>,
    pub fp32: Option<f64>,
    pub fp64: Option<f64>,
    /// By NVIDIA's name for the path, such as `bf16_dst_fp32`. Integer paths are included.
    pub tensor: Option<BTreeMap<String, f64>>,
}

impl Flops {
    /// The sum of the tensor paths.
    pub fn tensor_total(&self) -> Option<f64> {
        self.tensor
            .as_ref()
            .map(|paths| paths.values().fold(0.0, |sum, count| sum + count))
    }

    /// The sum of whatever was measured.
    pub fn total(&self) -> Option<f64> {
        [self.fp16, self.fp32, self.fp64, self.tensor_total()]
            .into_iter()
            .flatten()
            .reduce(|a, b| a + b)
    }

    /// The rate of [`Flops::total`] over that time.
    pub fn per_second(&self, duration_ns: Option<f64>) -> Option<f64> {
        Some(self.total()? / duration_ns? * 1e9).filter(|rate| rate.is_finite())
    }
}

/// What limits a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Bound {
    Compute,
    Memory,
    Latency,
    Balanced,
}

impl Bound {
    /// The thresholds are those of ncu's own bottleneck rule.
    fn of(sm_percent: f64, memory_percent: f64) -> Self {
        let higher = sm_percent.max(memory_percent);
        if higher < 60.0 {
            Self::Latency
        } else if higher < 80.0 && (sm_percent - memory_percent).abs() < 10.0 {
            Self::Balanced
        } else if sm_percent >= memory_percent {
            Self::Compute
        } else {
            Self::Memory
        }
    }
}

impl fmt::Display for Bound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}"))
    }
}

/// One thing that ncu's rules say about a kernel's slowest launch.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Advice {
    pub rule: String,
    pub title: Option<String>,
    pub text: String,
    /// ncu's estimate of the time that the whole kernel could save.
    pub speedup_percent: Option<f64>,
    /// Its estimate for one unit of the GPU, which says nothing of the kernel's time.
    pub local_speedup_percent: Option<f64>,
}

impl Advice {
    /// Whether the estimate would be shown as 0%.
    pub(crate) fn is_no_gain(speedup_percent: f64) -> bool {
        speedup_percent <= 0.5
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bound_follows_the_tools_thresholds() {
        for (sm, memory, bound) in [
            (59.9, 10.0, Bound::Latency),
            (60.0, 50.0, Bound::Compute),
            (65.0, 74.9, Bound::Balanced),
            (79.0, 80.0, Bound::Memory),
        ] {
            assert_eq!(Bound::of(sm, memory), bound, "{sm} {memory}");
        }
    }
}
