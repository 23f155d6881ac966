//! The summary of a timeline.

use gpuprof_timeline::trace::Device;
use gpuprof_timeline::{KernelTimes, Timeline, Trace};

use super::times::{summary_of, timed};
use super::{Environment, Kernel, Summary, Totals};

impl Summary {
    pub fn of_trace(trace: &Trace) -> Self {
        let machine = &trace.machine;
        let launches_on = |it: &&Device| it.operations.iter().any(|it| it.kind.is_launch());
        let environment = Environment {
            gpu: listed(machine.models.iter().map(|it| it.0.as_str())),
            gpu_count: Some(trace.devices.iter().filter(launches_on).count() as u64),
            compute_capability: listed(machine.models.iter().filter_map(|it| it.1.as_deref())),
            driver: machine.driver.clone(),
            tool: Some(machine.tool.into()),
            ..Environment::default()
        };
        let kernels = Vec::from_iter(trace.kernels().into_iter().map(kernel));
        let launches = (kernels.iter().map(|it| it.launches)).fold(0, u64::saturating_add);
        let totals = Totals {
            launches,
            measured_launches: Some(launches),
            duration_ns: kernels.iter().map(|it| it.duration_ns).sum(),
            ..Totals::default()
        };
        Self {
            timeline: Some(Timeline::of(trace)),
            ..summary_of(environment, totals, kernels)
        }
    }
}

fn kernel(times: KernelTimes) -> Kernel {
    let launches = times.durations.len() as u64;
    Kernel {
        name: times.name.into(),
        mangled_name: times.mangled_name.map(Into::into),
        launches,
        measured_launches: Some(launches),
        duration_ns: Some(times.durations.iter().sum()),
        follows: times.follows.map(Into::into),
        ..timed(&times.durations)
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
