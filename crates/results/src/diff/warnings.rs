//! Reasons, other than the code, why two runs' times may differ.

use gpuprof_nsight::{Cutoff, Environment, Summary};
use serde::Serialize;

use super::change::{ENOUGH_LAUNCHES, KernelChange, Verdict, growth};
use crate::figures::counted;
use crate::names::one_line;
use crate::notes::{failed_launches, megahertz};

/// A mean clock wanders this much, in percent, even when it is locked.
const CLOCK_TOLERANCE: f64 = 2.0;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Warning {
    /// The summary's field that it is about.
    pub field: &'static str,
    pub message: String,
}

type Field<T> = (&'static str, &'static str, fn(&Environment) -> Option<T>);

const FACTS: [Field<String>; 6] = [
    ("gpu", "GPU", |e| e.gpu.clone()),
    ("driver", "driver", |e| e.driver.clone()),
    ("cuda", "CUDA version", |e| e.cuda.clone()),
    ("tool", "tool", |e| e.tool.clone()),
    ("image", "image", |e| e.image.clone()),
    ("gpuCount", "number of GPUs", |e| {
        Some(e.gpu_count?.to_string())
    }),
];

const CLOCKS: [Field<f64>; 2] = [
    ("smClockHz", "SM clock", |e| e.sm_clock_hz),
    ("dramClockHz", "DRAM clock", |e| e.dram_clock_hz),
];

pub(super) fn of(before: &Summary, after: &Summary, changes: &[KernelChange]) -> Vec<Warning> {
    let mut warnings = Vec::new();
    let mut warn = |field, message: String| warnings.push(Warning { field, message });
    let differs =
        |what, old: String, new: String| format!("The {what} differs: {old}, then {new}.");
    for (field, what, get) in FACTS {
        if let (Some(old), Some(new)) = (get(&before.environment), get(&after.environment))
            && old != new
        {
            warn(field, differs(what, one_line(&old), one_line(&new)));
        }
    }
    for (field, what, get) in CLOCKS {
        if let (Some(old), Some(new)) = (get(&before.environment), get(&after.environment))
            && growth(Some(old), Some(new)).is_some_and(|change| change.abs() > CLOCK_TOLERANCE)
        {
            warn(field, differs(what, megahertz(old), megahertz(new)));
        }
    }

    let kernels = |wanted: fn(&KernelChange) -> bool| {
        let count = changes.iter().filter(|change| wanted(change)).count();
        (count > 0).then(|| counted(count as u64, "kernel"))
    };
    if let Some(kernels) = kernels(|change| !change.has_equal_launches()) {
        warn("launches", format!("Launch counts differ for {kernels}."));
    }
    if let Some(kernels) = kernels(|change| {
        change.verdict == Verdict::Slower
            && change.before.launches.min(change.after.launches) < ENOUGH_LAUNCHES
    }) {
        warn(
            "stddevNs",
            format!(
                "For {kernels} marked slower there are under {ENOUGH_LAUNCHES} launches, too few to rule out noise."
            ),
        );
    }
    // One that may have been fused is `Unknown` too, but has its times.
    if let Some(kernels) =
        kernels(|it| it.verdict == Verdict::Unknown && it.change_percent.is_none())
    {
        warn(
            "durationNs",
            format!("The time of {kernels} is not known for both runs."),
        );
    }
    for (side, run) in [("first", before), ("second", after)] {
        if let Some(note) = failed_launches(run) {
            warn("measuredLaunches", format!("In the {side} run, {note}"));
        }
    }
    let cut = match (before.cut_by(), after.cut_by()) {
        (Some(_), Some(limit)) => Some(("Both runs", limit)),
        (Some(limit), None) => Some(("The first run", limit)),
        (None, limit) => limit.map(|limit| ("The second run", limit)),
    };
    if let Some((which, limit)) = cut {
        let limit = match limit {
            Cutoff::Launches => "the launch limit",
            Cutoff::Time => "the recording's time limit",
        };
        warn(
            "truncated",
            format!("{which} stopped at {limit}, so later launches are not compared."),
        );
    }
    warnings
}
