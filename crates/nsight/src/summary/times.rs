//! What follows from launches' durations, whichever profiler measured them.

use super::{Environment, Kernel, Summary, Totals};

/// Gives each kernel its share of the total time, and puts the longest first.
pub(super) fn summary_of(
    environment: Environment,
    totals: Totals,
    mut kernels: Vec<Kernel>,
) -> Summary {
    for kernel in &mut kernels {
        kernel.time_percent = ratio(kernel.duration_ns.map(|ns| 100.0 * ns), totals.duration_ns);
    }
    Summary {
        format: Summary::FORMAT,
        environment,
        totals,
        kernels: longest_first(kernels),
        truncated: None,
        failure: None,
        members: Vec::new(),
        timeline: None,
    }
}

pub(super) fn longest_first(mut kernels: Vec<Kernel>) -> Vec<Kernel> {
    let time = |kernel: &Kernel| kernel.duration_ns.unwrap_or(-1.0);
    kernels.sort_by(|a, b| time(b).total_cmp(&time(a)));
    kernels
}

/// A kernel with only the spread of these durations, which come shortest first.
pub(super) fn timed(sorted: &[f64]) -> Kernel {
    let (low, high) = (sorted.len().saturating_sub(1) / 2, sorted.len() / 2);
    Kernel {
        median_ns: sorted.get(high).map(|high| sorted[low].midpoint(*high)),
        min_ns: sorted.first().copied(),
        max_ns: sorted.last().copied(),
        stddev_ns: standard_deviation(sorted),
        ..Kernel::default()
    }
}

fn standard_deviation(values: &[f64]) -> Option<f64> {
    let count = values.len() as f64;
    let mean = values.iter().sum::<f64>() / count;
    let squares: f64 = values.iter().map(|value| (value - mean).powi(2)).sum();
    ratio(Some(squares.sqrt()), Some((count - 1.0).sqrt()))
}

/// To six significant digits, which is more than the inputs have and keeps the JSON readable.
pub(super) fn ratio(part: Option<f64>, whole: Option<f64>) -> Option<f64> {
    let ratio = Some(part? / whole?).filter(|ratio| ratio.is_finite())?;
    format!("{ratio:.5e}").parse().ok()
}
