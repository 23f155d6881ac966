//! Adds launches up as they stream by. Only each one's duration is kept, for the median.

use std::collections::BTreeMap;

use super::order::Order;
use super::times::{ratio, summary_of, timed};
use super::{Bound, Environment, Flops, Kernel, Peaks, Summary, Totals};
use crate::metrics::{LaunchFigures, NEGLIGIBLE_FP16};

#[derive(Default)]
pub(crate) struct Tally {
    pub order: Order,
    all: Group,
    peaks: Peaks,
    /// The tensor peaks of the instructions in use, which may not be the GPU's fastest.
    used_peaks: BTreeMap<String, f64>,
    kernels: BTreeMap<String, Group>,
}

impl Tally {
    pub fn add(&mut self, name: &str, launch: &LaunchFigures) {
        self.all.add(launch);
        self.peaks.raise_to(&launch.peaks);
        let work = |path| launch.flops.tensor.as_ref()?.get(path).copied();
        let peaks = launch.peaks.flops_per_second.tensor.iter().flatten();
        for (path, peak) in peaks.filter(|(path, _)| work(*path) > Some(0.0)) {
            let highest = self.used_peaks.entry(path.clone()).or_default();
            *highest = highest.max(*peak);
        }
        self.kernels.entry(name.to_owned()).or_default().add(launch);
    }

    pub fn is_empty(&self) -> bool {
        self.kernels.is_empty()
    }

    pub fn finish(mut self, environment: Environment) -> Summary {
        let kernels = Vec::from_iter(self.kernels.into_iter().map(|(name, group)| Kernel {
            follows: self.order.most_often_before(&name),
            ..group.kernel(name)
        }));
        if let Some(peaks) = &mut self.peaks.flops_per_second.tensor {
            peaks.extend(self.used_peaks);
        }
        if kernels.iter().any(Kernel::has_uncounted_tensor_work) || self.all.lacks_fp16() {
            self.all.flops = Flops::default();
        }
        let environment = Environment {
            sm_clock_hz: self.all.sm_clock.get(),
            dram_clock_hz: self.all.dram_clock.get(),
            peaks: self.peaks,
            ..environment
        };
        let totals = Totals {
            launches: self.all.launches,
            measured_launches: Some(self.all.measured),
            duration_ns: self.all.duration_ns,
            dram_bytes: self.all.dram_bytes,
            intensity: ratio(self.all.flops.total(), self.all.dram_bytes),
            flops: self.all.flops,
        };
        summary_of(environment, totals, kernels)
    }
}

/// Sums over some launches. A launch with no figures is only counted. If a measured launch lacks
/// an amount, the sum is unknown, since a partial sum would pass for the whole.
#[derive(Default)]
struct Group {
    launches: u64,
    measured: u64,
    durations: Vec<f64>,
    duration_ns: Option<f64>,
    dram_bytes: Option<f64>,
    flops: Flops,
    /// Of the launches whose FP16 work is known.
    known_fp16: f64,
    sm: Mean,
    memory: Mean,
    occupancy: Mean,
    tensor_pipe: Mean,
    roof: Mean,
    sm_clock: Mean,
    dram_clock: Mean,
}

impl Group {
    fn add(&mut self, launch: &LaunchFigures) {
        self.launches += 1;
        if !launch.is_measured() {
            return;
        }
        if self.measured == 0 {
            self.duration_ns = launch.duration_ns;
            self.dram_bytes = launch.dram_bytes;
            self.flops = launch.flops.clone();
        } else {
            for (sum, more) in [
                (&mut self.duration_ns, launch.duration_ns),
                (&mut self.dram_bytes, launch.dram_bytes),
                (&mut self.flops.fp16, launch.flops.fp16),
                (&mut self.flops.fp32, launch.flops.fp32),
                (&mut self.flops.fp64, launch.flops.fp64),
            ] {
                *sum = sum.zip(more).map(|(sum, more)| sum + more);
            }
            let tensor = self.flops.tensor.take().zip(launch.flops.tensor.as_ref());
            self.flops.tensor = tensor.map(|(mut sums, more)| {
                for (path, count) in more {
                    *sums.entry(path.clone()).or_default() += count;
                }
                sums
            });
        }
        self.measured += 1;
        self.known_fp16 += launch.flops.fp16.unwrap_or(0.0);
        self.durations.extend(launch.duration_ns);
        let duration = launch.duration_ns.unwrap_or(0.0);
        for (mean, value) in [
            (&mut self.sm, launch.sm_percent),
            (&mut self.memory, launch.memory_percent),
            (&mut self.occupancy, launch.occupancy_percent),
            (&mut self.tensor_pipe, launch.tensor_pipe_percent),
            (&mut self.roof, launch.roof_percent),
            (&mut self.sm_clock, launch.sm_clock_hz),
            (&mut self.dram_clock, launch.dram_clock_hz),
        ] {
            // With no durations at all, launches weigh the same.
            mean.add(value, duration.max(1.0));
        }
    }

    /// Whether one launch's unknown FP16 work took the others' out of the sum, and that matters.
    fn lacks_fp16(&self) -> bool {
        let rest = self.flops.total().unwrap_or(0.0);
        self.flops.fp16.is_none() && self.known_fp16 > NEGLIGIBLE_FP16 * rest
    }

    fn kernel(mut self, name: String) -> Kernel {
        if self.lacks_fp16() {
            self.flops = Flops::default();
        }
        if self.duration_ns.is_none() {
            self.durations.clear();
        }
        self.durations.sort_by(f64::total_cmp);
        let (sm_percent, memory_percent) = (self.sm.get(), self.memory.get());
        let mut kernel = Kernel {
            name,
            launches: self.launches,
            measured_launches: Some(self.measured),
            duration_ns: self.duration_ns,
            sm_percent,
            memory_percent,
            occupancy_percent: self.occupancy.get(),
            tensor_pipe_percent: self.tensor_pipe.get(),
            flops: self.flops,
            dram_bytes: self.dram_bytes,
            roof_percent: self.roof.get(),
            bound: sm_percent
                .zip(memory_percent)
                .map(|(sm, memory)| Bound::of(sm, memory)),
            ..timed(&self.durations)
        };
        kernel.intensity = ratio(kernel.flop_total(), kernel.dram_bytes);
        if kernel.has_uncounted_tensor_work() {
            // The mean over its launches can fall below the pipe's, which is the least that it reached.
            let pipe = kernel.tensor_pipe_percent.unwrap_or(0.0);
            kernel.roof_percent = kernel.roof_percent.map(|roof| roof.max(pipe));
        }
        kernel
    }
}

/// Over the launches that have the figure.
#[derive(Default)]
pub(crate) struct Mean {
    sum: f64,
    weight: f64,
}

impl Mean {
    pub fn add(&mut self, value: Option<f64>, weight: f64) {
        if let Some(value) = value {
            self.sum += value * weight;
            self.weight += weight;
        }
    }

    pub fn get(&self) -> Option<f64> {
        ratio(Some(self.sum), Some(self.weight))
    }

    pub fn to_digits(&self, digits: usize) -> Option<f64> {
        let mean = Some(self.sum / self.weight).filter(|mean| mean.is_finite())?;
        format!("{mean:.*e}", digits - 1).parse().ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn summary(launches: &[(&str, f64, Option<f64>)]) -> Summary {
        let mut tally = Tally::default();
        for &(name, ns, figure) in launches {
            let launch = LaunchFigures {
                duration_ns: Some(ns),
                sm_percent: figure,
                dram_bytes: figure,
                ..LaunchFigures::default()
            };
            tally.add(name, &launch);
        }
        tally.finish(Environment::default())
    }

    #[test]
    fn amounts_add_up_and_percentages_are_weighted_by_time() {
        let summary = summary(&[
            ("a", 100.0, Some(1.0)),
            ("b", 300.0, Some(80.0)),
            ("b", 100.0, Some(40.0)),
        ]);
        let b = &summary.kernels[0];
        assert_eq!(
            (b.name.as_str(), b.launches, b.time_percent),
            ("b", 2, Some(80.0))
        );
        assert_eq!(
            (b.min_ns, b.median_ns, b.max_ns),
            (Some(100.0), Some(200.0), Some(300.0))
        );
        assert_eq!(
            (b.stddev_ns, summary.kernels[1].stddev_ns),
            (Some(141.421), None)
        );
        assert_eq!((b.sm_percent, b.dram_bytes), (Some(70.0), Some(120.0)));
    }

    #[test]
    fn an_amount_that_one_launch_lacks_is_unknown_and_a_mean_is_of_the_others() {
        let summary = summary(&[
            ("a", 1.0, Some(5.0)),
            ("a", 1.0, None),
            ("a", 1.0, Some(5.0)),
        ]);
        let a = &summary.kernels[0];
        assert_eq!((a.sm_percent, a.dram_bytes), (Some(5.0), None));
        assert_eq!(
            (summary.totals.dram_bytes, summary.totals.duration_ns),
            (None, Some(3.0))
        );
    }

    #[test]
    fn a_total_never_leaves_out_much_fp16_work_because_one_launchs_is_unknown() {
        for (fp16, total) in [(1.0, Some(200.0)), (1000.0, None)] {
            let mut tally = Tally::default();
            for fp16 in [Some(fp16), None] {
                let mut launch = LaunchFigures::default();
                (launch.flops.fp16, launch.flops.fp32) = (fp16, Some(100.0));
                tally.add("k", &launch);
            }
            let summary = tally.finish(Environment::default());
            assert_eq!(summary.totals.flops.total(), total);
            assert_eq!(summary.kernels[0].flop_total(), total);
        }
    }

    #[test]
    fn uncounted_tensor_work_leaves_no_total_for_its_kernel_or_the_run() {
        let mut tally = Tally::default();
        for (name, pipe) in [("gemm", 0.0), ("gemm", 50.0), ("add", 0.0)] {
            let mut launch = LaunchFigures {
                duration_ns: Some(1.0),
                dram_bytes: Some(2.0),
                tensor_pipe_percent: Some(pipe),
                ..LaunchFigures::default()
            };
            launch.flops.fp32 = Some(8.0);
            tally.add(name, &launch);
        }
        let summary = tally.finish(Environment::default());
        let figures = |k: &Kernel| (k.flop_total(), k.flop_rate(), k.intensity);
        assert_eq!(figures(&summary.kernels[0]), (None, None, None));
        assert_eq!(
            figures(&summary.kernels[1]),
            (Some(8.0), Some(8e9), Some(4.0))
        );
        let totals = summary.totals;
        assert_eq!((totals.flops, totals.intensity), (Flops::default(), None));
    }

    #[test]
    fn a_tensor_roof_is_that_of_the_instructions_in_use() {
        let mut tally = Tally::default();
        for (work, peak) in [(5.0, 100.0), (0.0, 150.0)] {
            let mut launch = LaunchFigures::default();
            launch.flops.tensor = Some([("fp16".into(), work), ("fp8".into(), 0.0)].into());
            launch.peaks.flops_per_second.tensor =
                Some([("fp16".into(), peak), ("fp8".into(), 300.0)].into());
            tally.add("k", &launch);
        }
        let peaks = tally.finish(Environment::default()).environment.peaks;
        let expected = [("fp16".into(), 100.0), ("fp8".into(), 300.0)];
        assert_eq!(peaks.flops_per_second.tensor, Some(expected.into()));
    }
}
