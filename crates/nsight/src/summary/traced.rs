//! The summary of a timeline.

use gpuprof_timeline::{KernelTimes, Timeline, Trace};

use super::tally::{ratio, standard_deviation};
use super::{Environment, Kernel, Summary, Totals};

impl Summary {
    pub fn of_trace(trace: &Trace) -> Self {
        let machine = &trace.machine;
        let launches_on = |it: &&gpuprof_timeline::trace::Device| {
            it.operations.iter().any(|it| it.kind.is_launch())
        };
        let environment = Environment {
            gpu: listed(machine.models.iter().map(|it| it.0.as_str())),
            gpu_count: Some(trace.devices.iter().filter(launches_on).count() as u64),
            compute_capability: listed(machine.models.iter().filter_map(|it| it.1.as_deref())),
            driver: machine.driver.clone(),
            tool: Some(machine.tool.into()),
            ..Environment::default()
        };
        let mut kernels = Vec::from_iter(trace.kernels().into_iter().map(kernel));
        let time = |kernel: &Kernel| kernel.duration_ns.unwrap_or(0.0);
        let duration_ns = Some(kernels.iter().map(time).sum());
        let launches = (kernels.iter().map(|it| it.launches)).fold(0, u64::saturating_add);
        for kernel in &mut kernels {
            kernel.time_percent = ratio(Some(100.0 * time(kernel)), duration_ns);
        }
        kernels.sort_by(|a, b| time(b).total_cmp(&time(a)));
        Self {
            format: Self::FORMAT,
            environment,
            totals: Totals {
                launches,
                measured_launches: Some(launches),
                duration_ns,
                ..Totals::default()
            },
            kernels,
            truncated: None,
            failure: None,
            members: Vec::new(),
            timeline: Some(Timeline::of(trace)),
        }
    }
}

fn kernel(times: KernelTimes) -> Kernel {
    let (sorted, count) = (&times.durations, times.durations.len());
    Kernel {
        name: times.name.into(),
        mangled_name: times.mangled_name.map(Into::into),
        launches: count as u64,
        measured_launches: Some(count as u64),
        duration_ns: Some(sorted.iter().sum()),
        median_ns: Some(sorted[(count - 1) / 2].midpoint(sorted[count / 2])),
        min_ns: sorted.first().copied(),
        max_ns: sorted.last().copied(),
        stddev_ns: standard_deviation(sorted),
        follows: times.follows.map(Into::into),
        ..Kernel::default()
    }
}

/// Each once, joined by commas.
pub(super) fn listed<'a>(texts: impl Iterator<Item = &'a str>) -> Option<String> {
    let mut seen = Vec::new();
    for text in texts {
        if !seen.contains(&text) {
            seen.push(text);
        }
    }
    (!seen.is_empty()).then(|| seen.join(", "))
}
